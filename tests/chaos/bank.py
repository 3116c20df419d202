"""The upstream, as a process that can be killed and frozen. SIGUSR1 cuts all its connections."""

import asyncio
import contextlib
import json
import os
import re
import signal
import sys
from dataclasses import asdict

import uvloop

from tests.chaos.history import Execution, essence


async def serve(port, journal_path):
    journal = os.open(journal_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    writers = set()

    async def answer(reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
        got = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
        # Each starts with its owner's name and a dot.
        session = re.search(r"session=([^;]+)", got.get("cookie", ""))
        credential = session[1] if session else got.get("authorization") or got["x-branch"]
        caller = credential.partition(".")[0]
        if first.startswith("GET /me"):
            writer.write(f"HTTP/1.1 204 X\r\nX-User: {caller}\r\n\r\n".encode())
            return
        name, plan = os.urandom(8).hex(), json.loads(got["baggage"])
        status, body = plan["status"], (name * (plan["size"] // 16 + 1)).encode()
        headers = [
            ("Set-Cookie", f"session={caller}.{name}"),
            ("X-Execution", name),
            ("Date", name),
            ("Set-Cookie", "b=2"),
        ]
        entry = Execution(
            id=name,
            attempt=got["x-request-id"],
            key=got["idempotency-key"],
            caller=caller,
            request=plan["what"],
            declined=status == 429,
            essence=essence(status, headers, body),
            credential=credential,
        )
        os.write(journal, json.dumps(asdict(entry)).encode() + b"\n")

        await reader.readexactly(int(got["content-length"]))
        await asyncio.sleep(plan["delay"])
        head = "".join(f"{name}: {value}\r\n" for name, value in headers)
        if plan["chunked"]:
            writer.write(
                f"HTTP/1.1 {status} X\r\n{head}Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n".encode() + body
            )
            await asyncio.sleep(0.01)
            rest = b"\r\n0\r\n\r\n"
        else:
            rest = f"HTTP/1.1 {status} X\r\n{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
        writer.write(rest)

    async def connection(reader, writer):
        writers.add(writer)
        with contextlib.suppress(OSError, EOFError, RuntimeError):
            while True:
                await answer(reader, writer)
        writers.discard(writer)
        writer.close()

    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, lambda: [w.transport.abort() for w in list(writers)])
    server = await asyncio.start_server(connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), sys.argv[2]))
