"""A request's body, as it arrives from the client."""

import asyncio
from collections.abc import AsyncIterator
from time import monotonic

from gateway.aio.chunks import chunks_of
from gateway.aio.spool import IN_MEMORY, Spool
from gateway.core.errors import messages
from gateway.core.http.request import Request
from gateway.http.asgi import Client
from gateway.proxy.upload_budget import BRISK, UploadBudget
from gateway.telemetry.trace import Trace


class ClientLeft(Exception):
    """The request will never be whole, or nobody is left to take its answer."""


class Upload:
    def __init__(self, request: Request, client: Client, budget: UploadBudget) -> None:
        self._request = request
        self.client = client
        self._budget = budget
        self._unspooled, self._is_streaming = b"", False
        whole = client.small_body()
        self.spool = Spool(whole or b"")
        self.complete = whole is not None  # the client has sent all of it
        self.broken = False  # or never will
        self.in_memory = self.on_disk = 0  # what it has taken of the room
        self.items = 0  # roughly how many JSON values it has, which is what makes a body costly to compare
        self._behind = self._waiting_since = 0.0
        self._turn: asyncio.Future[bool] | None = None

    @property
    def sender(self) -> bytes:
        forwarded = self._request.fields.get(b"x-forwarded-for")  # only a trusted proxy's is still there
        return forwarded[-1].rpartition(b",")[2].strip() if forwarded else self._request.peer.address

    def behind(self, now: float) -> float:
        """How many seconds it is behind a brisk pace. Sending fast earns no credit for stalling later."""
        return self._behind + now - self._waiting_since

    def give_way(self) -> None:
        if self._turn is None:
            self.client.interrupt(messages.too_slow())
        elif not self._turn.done():
            self._turn.set_result(False)

    async def wait_for(self, turn: asyncio.Future[bool]) -> None:
        """Waits to be examined. It gives up its turn only if its room is needed, and not if its client leaves."""
        self._turn, self._behind, self._waiting_since = turn, 0.0, monotonic()
        self._budget.stalled.add(self)
        try:
            if not await turn:
                raise ClientLeft if self.client.gone else messages.overloaded("has too many large bodies to compare")
        finally:
            self._budget.stalled.discard(self)

    def close(self) -> None:
        self._budget.hold(self)

    async def _next(self) -> bytes:
        self._waiting_since = monotonic()
        if not self._request.websocket:
            self._budget.stalled.add(self)
        try:
            message = await self.client.receive()
        finally:
            self._budget.stalled.discard(self)
        if message["type"] != "http.request":
            self.broken = True
            raise ClientLeft
        self.complete = not message.get("more_body")
        body: bytes = message.get("body", b"")
        self._behind = max(self.behind(monotonic()) - len(body) / BRISK, 0)
        return body

    async def read_up_to(self, limit: int, trace: Trace) -> int:
        """The body's size, or as much as has come once that passes `limit`. `to_forward` gives all of it."""
        if self.complete and not self._unspooled:
            return self.spool.size
        spool, budget, started = self.spool, self._budget, monotonic()
        try:
            while self._unspooled or not self.complete:  # an earlier call may have stopped at a lower limit
                chunk = self._unspooled = self._unspooled or await self._next()
                size = spool.size + len(chunk)
                if size > limit:
                    return size
                if size > IN_MEMORY:
                    if size > self.on_disk:
                        await budget.take_disk(self, size, declared=self._request.length)
                    self.items += chunk.count(b",") + chunk.count(b"[")
                elif not self.complete:
                    await budget.take_memory(self, size)
                await spool.append(chunk)
                self._unspooled = b""
        finally:
            if self.in_memory:
                budget.hold(self, on_disk=self.on_disk)
            trace.waited += monotonic() - started
        return spool.size

    def in_one_piece(self) -> bytes | None:
        """A small body that has arrived, which can go out in one write with its head."""
        if self.complete and not (self._request.chunked or self._request.websocket or self.spool.file):
            return bytes(self.spool.data) + self._unspooled
        return None

    async def to_forward(self) -> bytes | AsyncIterator[bytes]:
        """The body in one piece if its first chunk is all of it. Any other streams."""
        request = self._request
        if not (self.spool.size or self._unspooled or self.complete or request.chunked or request.websocket):
            if not request.length:
                return b""
            self._unspooled = await self._next()
        body = self.in_one_piece()
        return chunks_of(self.spool, then=self._rest) if body is None else body

    async def _rest(self) -> bytes | None:
        """The next chunk that is not in the spool. The first may be empty, so that the head need not wait for it."""
        if not self._is_streaming:
            chunk, self._unspooled, self._is_streaming = self._unspooled, b"", True
            return chunk
        return None if self.complete else await self._next()
