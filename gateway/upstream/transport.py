"""A keep-alive pool for one upstream, which is also an httpx transport."""

import asyncio
import ssl
from collections.abc import AsyncIterator

import httpx

from gateway.core.headers import serialize
from gateway.upstream.connection import Connection, Framing
from gateway.upstream.errors import MaybeSent, NotSent
from gateway.upstream.reply import Reply

# Long enough for three lost SYNs, and well short of a client's patience.
CONNECT_TIMEOUT = 10.0


class Transport(httpx.AsyncBaseTransport):
    """Never resends, follows, decodes or remembers anything.

    The proxy takes a connection and sends on it in two steps, because it checks its lease in between.
    `handle_async_request` is the same two steps behind httpx's Request and Response.
    """

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None = None, keep_alive: float = 1.0) -> None:
        self._host = host
        self._port = port
        self._tls = tls
        self._keep_alive = keep_alive
        self._idle: dict[Connection, None] = {}  # a stack; idle connections close and leave by themselves

    def reuse(self) -> Connection | None:
        while self._idle:
            connection, _ = self._idle.popitem()
            if connection.usable():
                return connection
            connection.close()
        return None

    async def connect(self, seconds: float) -> Connection:
        """Opens a connection, resolving the upstream's name anew."""
        try:
            async with asyncio.timeout(min(seconds, CONNECT_TIMEOUT)):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self._keep_alive, self._idle), self._host, self._port, ssl=self._tls
                )
        except OSError as error:
            raise NotSent(f"can't connect to {self._host}:{self._port}: {str(error) or 'timed out'}") from error
        return connection

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        silence = request.extensions.get("timeout", {}).get("read") or 600.0
        head = serialize(b"%b %b HTTP/1.1" % (request.method.encode(), request.url.raw_path), request.headers.raw)
        framing: Framing = "chunked" if "transfer-encoding" in request.headers else "length"
        connection = self.reuse() or await self.connect(silence)
        assert isinstance(request.stream, httpx.AsyncByteStream)
        reply = connection.send(head, request.stream, framing)
        try:
            if not await reply.head(silence):
                raise MaybeSent("no response in time")
        except BaseException:
            reply.abort()
            raise
        return httpx.Response(reply.status, headers=reply.headers, stream=_Stream(reply, silence))

    async def aclose(self) -> None:
        for connection in list(self._idle):
            connection.close()


class _Stream(httpx.AsyncByteStream):
    def __init__(self, reply: Reply, silence: float) -> None:
        self._reply = reply
        self._silence = silence

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self._reply.read(self._silence):
            yield chunk

    async def aclose(self) -> None:
        self._reply.abort()
