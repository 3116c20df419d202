"""The kept-alive connections to one server."""

import asyncio
import ssl

from gateway.core.delivery import Delivery
from gateway.http.client.connection import UpstreamConnection
from gateway.http.client.exchange import Exchange

# Long enough for three lost SYNs, and well short of a client's patience.
CONNECT_TIMEOUT = 10.0


class Pool:
    """Never resends, follows, decodes or remembers anything."""

    def __init__(self, host: str, port: int, *, tls: ssl.SSLContext | None = None, keep_alive: float = 1.0) -> None:
        self._host = host
        self._port = port
        self._tls = tls
        self._keep_alive = keep_alive
        self._idle: dict[UpstreamConnection, None] = {}  # a stack; idle connections close and leave by themselves

    async def send(self, exchange: Exchange, timeout: float) -> Delivery:
        """Returns once the response's head has come, the exchange has failed, or `timeout` has passed in silence."""
        if self._idle:
            self._idle.popitem()[0].carry(exchange)
            if await exchange.wait_for_head(timeout) is not Delivery.NOT_SENT or not exchange.may_send():
                return exchange.delivery
        try:
            async with asyncio.timeout(min(timeout, CONNECT_TIMEOUT)):
                connection = await self._connect()
        except OSError as error:
            exchange.failure = f"can't connect to {self._host}:{self._port}: {str(error) or 'timed out'}"
            return exchange.delivery
        connection.carry(exchange)
        return await exchange.wait_for_head(timeout)

    async def _connect(self) -> UpstreamConnection:
        """Resolves the server's name anew."""
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: UpstreamConnection(self._keep_alive, self._idle), self._host, self._port, ssl=self._tls
        )
        return connection

    def close(self) -> None:
        """Running exchanges go on."""
        for connection in list(self._idle):
            connection.close()
