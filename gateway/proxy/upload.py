"""A request's body, as it arrives from the client."""

from collections.abc import AsyncIterator
from time import monotonic

from gateway.aio.spool import Spool
from gateway.core.problems import Problem
from gateway.engine import answers
from gateway.engine.call import Call, Receive


class ClientLeft(Exception):
    """The client hung up before its request was whole."""


class Upload:
    __slots__ = ("_call", "_receive", "_unspooled", "complete", "spool")

    def __init__(self, call: Call, receive: Receive) -> None:
        self._call = call
        self._receive = receive
        self._unspooled = b""
        self.spool = Spool()
        self.complete = False  # the client has sent all of it

    async def _next(self) -> bytes:
        message = await self._receive()
        if message["type"] != "http.request":
            raise ClientLeft
        self.complete = not message["more_body"]
        body: bytes = message["body"]
        return body

    async def read_all(self, limit: int) -> None:
        """Whatever this refuses, `chunks` still gives the whole body."""
        call = self._call
        if call.request.length > limit:
            raise _too_large(limit)
        started = monotonic()
        try:
            while not self.complete:
                chunk = self._unspooled = await self._next()
                if self.spool.size + len(chunk) > limit:
                    raise _too_large(limit)
                await self.spool.append(chunk)
                self._unspooled = b""
        except OSError:
            raise answers.overloaded("has no disk space for a large request") from None
        finally:
            call.waited += monotonic() - started

    async def to_forward(self) -> bytes | AsyncIterator[bytes]:
        """A small body that has arrived goes out in one write with its head. Any other streams."""
        request = self._call.request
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


def _too_large(limit: int) -> Problem:
    return Problem("request_too_large", f"The body may have at most {limit:,} bytes on this route. Nothing was run.")
