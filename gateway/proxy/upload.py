"""A request's body, as it arrives from the client."""

from collections.abc import AsyncIterator
from time import monotonic

from gateway.aio.spool import Spool
from gateway.core.request import Request
from gateway.http.asgi import Receive
from gateway.telemetry.trace import Trace


class ClientLeft(Exception):
    """The request will never be whole, or nobody is left to take its answer."""


class Upload:
    __slots__ = ("_receive", "_request", "_trace", "_unspooled", "broken", "complete", "spool")

    def __init__(self, request: Request, receive: Receive, *, whole: bytes | None, trace: Trace) -> None:
        """`whole` is the body, if the server had it at hand."""
        self._request = request
        self._receive = receive
        self._trace = trace
        self._unspooled = b""
        self.spool = Spool(whole or b"")
        self.complete = whole is not None  # the client has sent all of it
        self.broken = False  # or never will

    async def _next(self) -> bytes:
        message = await self._receive()
        if message["type"] != "http.request":
            self.broken = True
            raise ClientLeft
        self.complete = not message.get("more_body")
        body: bytes = message.get("body", b"")
        return body

    async def read_up_to(self, limit: int) -> int:
        """The body's size, or as much as has come once that passes `limit`. `chunks` still gives all of it."""
        spool, started = self.spool, monotonic()
        try:
            while not self.complete:
                chunk = self._unspooled = await self._next()
                if spool.size + len(chunk) > limit:
                    return spool.size + len(chunk)
                await spool.append(chunk)
                self._unspooled = b""
        finally:
            self._trace.waited += monotonic() - started
        return spool.size

    async def to_forward(self) -> bytes | AsyncIterator[bytes]:
        """A small body that has arrived goes out in one write with its head. Any other streams."""
        request = self._request
        if not self.spool.size and not self._unspooled and not request.chunked and not self.complete:
            if not request.length:
                return b""
            self._unspooled = await self._next()
        if self.complete and not request.chunked and not self.spool.file:
            return bytes(self.spool.data) + self._unspooled
        return self.chunks()

    async def chunks(self) -> AsyncIterator[bytes]:
        async for chunk in self.spool.chunks():
            yield chunk
        chunk, self._unspooled = self._unspooled, b""
        yield chunk
        while not self.complete:
            yield await self._next()
