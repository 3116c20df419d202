"""The upstream, as a process that can be killed and frozen. SIGUSR1 cuts all its connections."""

import asyncio
import contextlib
import json
import os
import re
import signal
import sys
import time
from dataclasses import asdict

import uvloop

from tests.chaos.history import Execution, essence
from tests.harness.agents import ToolRun, result_of
from tests.harness.calls import STREAM, chunk


class Bank:
    def __init__(self, journal):
        self._journal = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._writers = set()

    async def serve(self, port):
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGUSR1, lambda: [writer.transport.abort() for writer in list(self._writers)]
        )
        server = await asyncio.start_server(self._talk, "127.0.0.1", port, backlog=4096)
        await server.serve_forever()

    async def _talk(self, reader, writer):
        self._writers.add(writer)
        with contextlib.suppress(OSError, EOFError, RuntimeError):
            while True:
                await self._answer(reader, writer)
        self._writers.discard(writer)
        writer.close()

    async def _answer(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
        got = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
        target = first.split()[1]
        if target == "/mcp":
            return await self._run_the_tool(
                json.loads(await reader.readexactly(int(got["content-length"]))), got, writer
            )
        if target not in ("/me", "/pay", "/stable", "/once"):
            answer = await self.control(target, await reader.readexactly(int(got["content-length"])))
            return await _respond(writer, 200, [], json.dumps(answer).encode())
        # Each starts with its owner's name and a dot.
        session = re.search(r"session=([^;]+)", got.get("cookie", ""))
        credential = session[1] if session else got.get("authorization") or got["x-branch"]
        caller = credential.partition(".")[0]
        if target == "/me":
            return await _respond(writer, 200, [("X-User", caller)], b"")
        name, plan = os.urandom(8).hex(), json.loads(got["tracestate"])
        headers = [
            ("Set-Cookie", f"session={caller}.{name}"),
            ("X-Execution", name),
            ("Date", name),
            ("Set-Cookie", "b=2"),
        ]
        response = plan["status"], headers, (name * (plan["size"] // 16 + 1)).encode()
        entry = Execution(
            id=name,
            attempt=got["x-request-id"],
            key=plan.get("key", got["idempotency-key"]),
            caller=caller,
            request=plan["what"],
            declined=plan["status"] == 429,
            essence=essence(*response),
            status=plan["status"],
        )
        os.write(self._journal, json.dumps(asdict(entry)).encode() + b"\n")
        await reader.readexactly(int(got["content-length"]))
        return await _respond(writer, *await self.act(got, plan, name, response, writer), chunked=plan["chunked"])

    async def _run_the_tool(self, call, got, writer):
        plan, now = json.loads(got["tracestate"]), time.time()
        run = ToolRun(os.urandom(8).hex(), call["id"], now, now + plan["delay"] - 0.01)  # a timer may be early
        os.write(self._journal, json.dumps(asdict(run)).encode() + b"\n")
        result = result_of(run.id, run.call).encode()
        if not plan["chunked"]:
            await asyncio.sleep(plan["delay"])
            return await _respond(writer, 200, [("Content-Type", "application/json")], result)
        writer.write(STREAM + chunk(b": working\n\n"))
        await asyncio.sleep(plan["delay"])
        return writer.write(chunk(b"data: %b\n\n" % result) + chunk(b""))

    async def control(self, target, body):
        raise ConnectionAbortedError(f"this bank has no {target}")

    async def act(self, got, plan, execution, response, writer):
        await asyncio.sleep(plan["delay"])
        return response


async def _respond(writer, status, headers, body, chunked=False):
    head = f"HTTP/1.1 {status} X\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers)
    if chunked:
        writer.write(f"{head}Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n".encode() + body)
        await asyncio.sleep(0.01)
        writer.write(b"\r\n0\r\n\r\n")
    else:
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)


if __name__ == "__main__":
    uvloop.run(Bank(sys.argv[2]).serve(int(sys.argv[1])))
