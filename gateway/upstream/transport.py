"""A keep-alive pool for one upstream, which is also an httpx transport."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from math import inf

import httpx

from gateway.core.headers import serialize
from gateway.upstream.connection import Body, Connection, Framing
from gateway.upstream.errors import MaybeSent, NotSent, Stale
from gateway.upstream.reply import Reply

# Long enough for three lost SYNs, and well short of a client's patience.
CONNECT_TIMEOUT = 10.0


class Transport(httpx.AsyncBaseTransport):
    """Never resends, follows, decodes or remembers anything.

    The proxy calls `exchange`. `handle_async_request` is the same behind httpx's Request and Response.
    """

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None = None, keep_alive: float = 1.0) -> None:
        self._host = host
        self._port = port
        self._tls = tls
        self._keep_alive = keep_alive
        self._idle: dict[Connection, None] = {}  # a stack; idle connections close and leave by themselves

    async def exchange(
        self,
        head: bytes,
        body: Body,
        framing: Framing,
        timeout: float,
        on_start: Callable[[Reply], None],
        by: float = inf,
    ) -> Reply:
        """Sends a request, unless `by` has passed, and waits for the response's head.

        After `timeout` the reply has no status yet, and is still live. `on_start` gets it early, to abort it.
        """
        if self._idle:
            on_start(reply := self._idle.popitem()[0].send(head, body, framing, by))
            try:
                await reply.head(timeout)
                return reply
            except Stale:
                pass
        on_start(reply := (await self._connect(timeout)).send(head, body, framing, by))
        await reply.head(timeout)
        return reply

    async def _connect(self, seconds: float) -> Connection:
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
        assert isinstance(request.stream, httpx.AsyncByteStream)
        started: list[Reply] = []
        try:
            reply = await self.exchange(head, request.stream, framing, silence, started.append)
            if not reply.status:
                raise MaybeSent("no response in time")
        except BaseException:
            for reply in started:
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
