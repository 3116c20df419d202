"""An upstream that sends small events one by one, in an event stream or over a WebSocket, and their readers."""

import asyncio
import contextlib
import hashlib
import sys
import uuid
from base64 import b64encode

import uvloop

from tests.harness.calls import STREAM, chunk
from tests.harness.client import encode

EVENTS = 1500
_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": 13,
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


def _event(number):
    return (
        b'data: {"id":"chatcmpl-9x2","model":"a-model","choices":[{"index":0,"delta":{"content":"%07d"}}]}\n\n' % number
    )


async def _answer(reader, writer):
    with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
        head = await reader.readuntil(b"\r\n\r\n")
        events, is_websocket = int(head.split()[1][1:]), head.startswith(b"GET")
        accept = b64encode(hashlib.sha1(_UPGRADE["Sec-WebSocket-Key"].encode() + _GUID).digest())
        switching = b"HTTP/1.1 101 X\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %b\r\n\r\n"
        writer.write(switching % accept if is_websocket else STREAM.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
        for event in map(_event, range(events)):
            await asyncio.sleep(0.001)
            writer.write(bytes((0x81, len(event))) + event if is_websocket else chunk(event))
        writer.write(b"" if is_websocket else chunk(b""))


def read_streams(port, feature):
    """Each connection reads one to its end. Gives the number of events."""
    events = int(feature.target[1:])

    async def read():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        if feature.workload == "messages":
            writer.write(encode("GET", feature.target, _UPGRADE))
        else:
            writer.write(
                encode("POST", feature.target, {"Connection": "close"}, key=uuid.uuid4() if feature.keyed else None)
            )
        with contextlib.closing(writer):
            assert (await reader.read()).count(b"data: ") == events

    async def read_all():
        await asyncio.gather(*(read() for _ in range(feature.connections)))

    uvloop.run(read_all())
    return events * feature.connections


async def _serve(port):
    await (await asyncio.start_server(_answer, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
