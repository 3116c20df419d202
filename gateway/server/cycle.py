"""One request and its response on a client's connection: ASGI's `receive` and `send`."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING

from gateway.aio.tasks import wake
from gateway.core.headers import BODILESS, serialize
from gateway.core.problems import Problem
from gateway.engine.call import Message

if TYPE_CHECKING:
    from gateway.server.front_door import FrontDoor

_STATUS_LINES = {status.value: b"HTTP/1.1 %d %b" % (status.value, status.phrase.encode()) for status in HTTPStatus}


class Cycle:
    __slots__ = (
        "_chunked", "_door", "_head", "_silent", "buffered", "chunks", "complete", "error", "expects_continue",
        "finished", "gone", "keep_alive", "legacy", "on_leave", "refusal", "target", "tunnel", "waiter", "websocket",
    )  # fmt: skip

    def __init__(self, door: "FrontDoor", target: bytes, head_only: bool, legacy: bool, keep_alive: bool) -> None:
        self._door = door
        self.target = target
        self.legacy = legacy  # HTTP/1.0
        self.keep_alive = keep_alive
        self.expects_continue = False
        self.websocket = False
        self.tunnel = False  # the upstream has accepted the WebSocket
        self.refusal: Problem | None = None
        self.gone = False
        self.on_leave: Callable[[], None] | None = None

        self.chunks: list[bytes] = []
        self.buffered = 0
        self.complete = False  # the request is whole
        self.error: Problem | None = None  # or never will be
        self.waiter: asyncio.Future[None] | None = None

        self._head = b""
        self._silent = head_only
        self._chunked = False
        self.finished = False  # the response is whole

    def leave(self) -> None:
        self.gone = True
        wake(self.waiter)
        if self.on_leave:
            self.on_leave()

    async def receive(self) -> Message:
        """Raises a Problem for a body that is malformed or too slow."""
        while not self.chunks and not self.complete:
            if self.error:
                raise self.error
            if self.gone or self.finished:
                return {"type": "http.disconnect"}
            if self.expects_continue:
                # Only now, so that a request refused for its head is never uploaded.
                self.expects_continue = False
                self._door.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.waiter = asyncio.get_running_loop().create_future()
            await self._door.wait_for_body(self)
        body = b"".join(self.chunks)
        self.chunks.clear()
        self.buffered = 0
        return {"type": "http.request", "body": body, "more_body": not self.complete}

    async def send(self, message: Message) -> None:
        if self.gone:
            return
        if message["type"] == "http.response.start":
            self._start(message["status"], message["headers"])
            return
        door, more = self._door, message["more_body"]
        body = b"" if self._silent else message["body"]
        if self._chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + (b"" if more else b"0\r\n\r\n")
        head, self._head = self._head, b""
        if more:
            door.write(head)
            door.write(body)  # apart, since joining would copy a body that many clients share
            if door.writable:
                await asyncio.shield(door.writable)
        else:
            self.finished = True
            door.write_last(self, head + body)

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.expects_continue = False
        head = serialize(_STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status, headers)
        if status == 101:
            self.tunnel = True
            self._head = head
            return
        framing = b""
        if status in BODILESS:
            self._silent = True
        elif not self._silent and b"\r\ncontent-length:" not in head.lower():
            if self.legacy:
                self.keep_alive = False
            else:
                self._chunked = True
                framing = b"Transfer-Encoding: chunked\r\n"
        if not self.keep_alive or not self.complete or self._door.house.closing:
            self.keep_alive = False
            framing += b"Connection: close\r\n"
        elif self.legacy:
            framing += b"Connection: keep-alive\r\n"
        self._head = b"%b%b\r\n" % (head[:-2], framing) if framing else head
