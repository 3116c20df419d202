"""One request and its response on a client's connection: ASGI's `receive` and `send`."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Protocol

from gateway.aio.tasks import wake
from gateway.core.http.headers import BODILESS, Headers, serialize, to_lines, tokens, values_of
from gateway.core.http.request import Head
from gateway.core.problems import Problem
from gateway.http.asgi import Message
from gateway.http.client.exchange import Owner

# A connection stops reading while it holds more than this that the app has not taken.
HIGH_WATER = 64 * 1024

_STATUS_LINES = {status.value: b"HTTP/1.1 %d %b" % (status.value, status.phrase.encode()) for status in HTTPStatus}


class Connection(Protocol):
    """What a cycle needs of its connection."""

    writable: asyncio.Future[None] | None
    owner: Owner
    origin: tuple[str, str]

    @property
    def closing(self) -> bool: ...
    def write(self, data: bytes | memoryview) -> None: ...
    def write_last(self, cycle: "Cycle", data: bytes) -> None: ...
    def read_on(self) -> None: ...
    def interrupt(self, cycle: "Cycle", problem: Problem) -> None: ...
    async def wait_for_body(self, cycle: "Cycle") -> None: ...


class Cycle:
    """The `Client` of http/asgi.py."""

    def __init__(self, connection: Connection, head: Head, keep_alive: bool) -> None:
        self._connection = connection
        self.origin = connection.origin
        self.head = head
        self.legacy = head.version == "1.0"
        self.keep_alive = keep_alive
        self._may_continue = not self.legacy  # a "100 Continue" is still possible
        self.tunnel = False  # the upstream has accepted the WebSocket
        self.batched = False
        self.gone = self.half_closed = False
        self.may_half_close = True
        self.on_leave: Callable[[], None] | None = None

        self.chunks: list[bytes] = []
        self.buffered = 0
        self.complete = False  # the request is whole
        self.failure: Problem | None = None  # or never will be
        self.behind = 0.0  # seconds by which the body lags `min_body_rate`
        self.taken = False  # the app has had all of it
        self.waiter: asyncio.Future[None] | None = None

        self._response_head = b""
        self._silent = head.method == "HEAD"
        self._chunked = False
        self.finished = False  # the response is whole

    @property
    def owner(self) -> Owner:
        return self._connection.owner

    def leave(self) -> None:
        self.gone = True
        wake(self.waiter)
        if self.on_leave:
            self.on_leave()

    def take_half_closing_for_leaving(self) -> None:
        self.may_half_close = False
        if self.half_closed:
            self.leave()

    async def receive(self) -> Message:
        while not self.chunks and (self.taken or not self.complete):
            if self.failure or self.gone or self.finished:
                return {"type": "http.disconnect"}
            if self._may_continue and not self.complete:
                # Only now, so that a request refused for its head is never uploaded.
                self._may_continue = False
                if b"100-continue" in tokens(values_of(self.head.headers, b"expect")):
                    self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if self.waiter is None or self.waiter.done():
                self.waiter = asyncio.get_running_loop().create_future()
            await self._connection.wait_for_body(self)
        body = b"".join(self.chunks)
        self.chunks.clear()
        if self.buffered > HIGH_WATER:
            self._connection.read_on()  # even if the body is whole: only a read shows that the client has left
        self.buffered = 0
        self.taken = self.complete
        return {"type": "http.request", "body": body, "more_body": not self.complete}

    def interrupt(self, problem: Problem) -> None:
        self._connection.interrupt(self, problem)

    def inform(self, status: int, headers: Headers) -> None:
        if not self.legacy and not self.gone:
            self._connection.write(serialize(_STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status, headers))

    def small_body(self) -> bytes | None:
        if not self.complete or self.taken or self.buffered > HIGH_WATER:
            return None
        body, self.chunks, self.taken = b"".join(self.chunks), [], True
        return body

    async def send(self, message: Message) -> None:
        if self.gone or self.finished:
            return
        if message["type"] == "http.response.start":
            self._start(message["status"], to_lines([(name, value) for name, value in message.get("headers", ())]))
            return
        more = message.get("more_body", False)
        self._write(message.get("body", b""), more)
        if more and self._connection.writable:
            await asyncio.shield(self._connection.writable)

    def respond(self, status: int, lines: bytes, body: bytes) -> bool:
        if not self.gone:
            self._start(status, lines)
            self._write(body, False)
        return True

    def _write(self, body: bytes | memoryview, more: bool) -> None:
        if self._silent:
            body = b""
        elif self._chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), bytes(body)) if body else b"") + (b"" if more else b"0\r\n\r\n")
        head, self._response_head = self._response_head, b""
        if more:
            self._connection.write(head)
            self._connection.write(body)  # apart, since joining would copy a body that many clients share
        else:
            self.finished = True
            self._connection.write_last(self, head + body)

    def _start(self, status: int, lines: bytes) -> None:
        self._may_continue = False
        framing = b""
        if status == 101:
            self.tunnel = True
        else:
            if status in BODILESS:
                self._silent = True
            elif not self._silent and not _has_length(lines):
                if self.legacy:
                    self.keep_alive = False
                else:
                    self._chunked = True
                    framing = b"Transfer-Encoding: chunked\r\n"
            if not self.keep_alive or not self.complete or self._connection.closing:
                self.keep_alive = False
                framing += b"Connection: close\r\n"
            elif self.legacy:
                framing += b"Connection: keep-alive\r\n"
        status_line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status
        self._response_head = b"%b\r\n%b%b\r\n" % (status_line, lines, framing)


def _has_length(lines: bytes) -> bool:
    return b"\ncontent-length:" in b"\n" + lines.lower()
