"""The kept-alive connections to one server."""

import asyncio
import ssl
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from mypy_extensions import mypyc_attr

from gateway.core.http.forwarding import Delivery
from gateway.http.client.connection import Connections, UpstreamConnection
from gateway.http.client.exchange import Exchange, Owner
from gateway.http.client.proxies import ProxiesBehind
from gateway.telemetry.metrics import Silence

# Long enough for three lost SYNs, and well short of a client's patience.
CONNECT_TIMEOUT = 10.0
# How long a TLS server has to turn us away, beyond what connecting to it took.
_VERDICT_WITHIN = 0.1


class Address(NamedTuple):
    host: str  # or the path of a Unix socket
    port: int | None  # None for a Unix socket

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Tls(NamedTuple):
    context: ssl.SSLContext
    name: str  # that the certificate must have
    shows_certificate: bool = False


@mypyc_attr(allow_interpreted_subclasses=True)
class Pool:
    """Never resends, follows, decodes or remembers anything."""

    def __init__(
        self, address: Address, *, tls: Tls | None = None, keep_alive: float = 1.0, proxies: ProxiesBehind | None = None
    ) -> None:
        self.address = address
        self.name = str(address)
        self._tls = tls
        self._keep_alive = keep_alive
        self._connections = Connections(proxies or ProxiesBehind())
        self._connecting = 0
        self._sends_tickets = False
        self.refusing = False  # the last try to connect failed
        self.tls_trouble = ""  # why, if that was TLS
        self.has_accepted = False
        self.on_refusal: Callable[[], None] | None = None
        self.on_return: Callable[[], None] | None = None

    @property
    def running(self) -> int:
        connections = self._connections
        return len(connections.open) - len(connections.idle) - len(connections.reserved) + self._connecting

    def silence(self) -> Silence:
        return self._connections.silence()

    def has_connection_of(self, owner: Owner | None) -> bool:
        return owner in self._connections.reserved

    async def send(self, exchange: Exchange, timeout: float, connect_timeout: float = CONNECT_TIMEOUT) -> Delivery:
        """Returns once the response's head has come, the exchange has failed, or `timeout` has passed in silence."""
        idle, own = self._connections.idle, exchange.owner and self._connections.reserved.get(exchange.owner)
        exchange.server = self.name
        if own or idle:
            (own or idle.popitem()[0]).carry(exchange)
            while not exchange.status and (event := exchange.next_event(timeout)):  # `wait_for_head`, spelt out
                await event
            if exchange.delivery is not Delivery.NOT_SENT or not exchange.may_send():
                return exchange.delivery
        try:
            connection = await self.connect(min(timeout, connect_timeout))
        except OSError as error:
            exchange.failure = f"can't connect to {self.address}: {str(error) or 'timed out'}"
            return exchange.delivery
        connection.carry(exchange)
        return await exchange.wait_for_head(timeout)

    async def connect(self, seconds: float) -> UpstreamConnection:
        self._connecting += 1
        try:
            async with asyncio.timeout(seconds):
                connection = await self._open()
        except OSError as error:
            self.refusing, self.tls_trouble = True, str(error) if isinstance(error, ssl.SSLError) else ""
            if self.on_refusal:
                self.on_refusal()
            raise
        finally:
            self._connecting -= 1
        if self.refusing and self.on_return:
            self.on_return()
        self.refusing, self.has_accepted = False, True
        return connection

    async def _open(self) -> UpstreamConnection:
        loop, (host, port) = asyncio.get_running_loop(), self.address
        if port is None:
            return (await loop.create_unix_connection(self._new_connection, host))[1]
        if not (tls := self._tls):
            return (await loop.create_connection(self._new_connection, host, port))[1]
        started = monotonic()
        _, connection = await loop.create_connection(
            self._new_connection, host, port, ssl=tls.context, server_hostname=tls.name
        )
        # A request that was written first would be unknown. A certificate of ours can expire at any moment.
        if not self._connections.has_answered or (tls.shows_certificate and self._sends_tickets):
            try:
                self._sends_tickets = await connection.await_acceptance(monotonic() - started + _VERDICT_WITHIN)
            except asyncio.CancelledError:
                connection.close()
                raise
        return connection

    def _new_connection(self) -> UpstreamConnection:
        return UpstreamConnection(self._keep_alive, self._connections)

    def close(self) -> None:
        """Running exchanges go on."""
        for connection in [*self._connections.idle, *self._connections.reserved.values()]:
            connection.close()
