"""One response, as it arrives."""

import asyncio
from copy import copy
from math import inf
from time import monotonic
from typing import Protocol

from gateway.aio.alarm import Alarm
from gateway.core.headers import Headers
from gateway.upstream.errors import MaybeSent


class Wire(Protocol):
    """What a reply needs of its connection."""

    alarm: Alarm

    def resume(self) -> None: ...
    def fail(self, error: Exception) -> None: ...


class Reply:
    __slots__ = (
        "buffered", "chunks", "done", "error", "headers", "length", "quiet_since", "status", "waiter", "wire",
    )  # fmt: skip

    def __init__(self, wire: Wire) -> None:
        self.wire: Wire | None = wire  # None once the connection is no longer ours
        self.status = 0
        self.headers: Headers = []  # end-to-end only
        self.length: int | None = None  # of the body, if the head tells
        self.chunks: list[bytes] = []
        self.buffered = 0
        self.done = False  # the last byte has arrived; the next `take` or `read` ends the body
        self.error: Exception | None = None
        self.quiet_since = monotonic()
        self.waiter: asyncio.Future[None] | None = None

    async def head(self, silence: float) -> bool:
        """False if there is no head `silence` seconds after the request's last byte. It may still come."""
        while not self.status:
            if not (waiter := self._next_event(silence)):
                return False
            await waiter
        return True

    async def read(self, silence: float) -> bytes:
        """The next bytes of the body. They are the last if `done` is now set."""
        if self.quiet_since != inf:
            self.quiet_since = monotonic()
        while not self.chunks and not self.done:
            if waiter := self._next_event(silence):
                await waiter
            else:
                self.abort("the response stalled")
        return self.take()

    def take(self) -> bytes:
        data = b"".join(self.chunks)
        self.chunks.clear()
        self.buffered = 0
        if self.wire:
            self.wire.resume()
        return data

    def abort(self, reason: str = "the gateway hung up") -> None:
        if self.wire:
            self.wire.fail(MaybeSent(reason))

    def _next_event(self, silence: float) -> asyncio.Future[None] | None:
        if self.error:
            raise copy(self.error)  # a stored error with a traceback is a cycle, which keeps spool files open
        assert self.wire
        now = monotonic()
        if now >= self.quiet_since + silence:
            return None
        self.wire.alarm.set(min(self.quiet_since, now) + silence)
        self.waiter = asyncio.get_running_loop().create_future()
        return self.waiter
