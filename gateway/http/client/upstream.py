"""One configured upstream: which of its instances gets a request, and with what Host and path."""

import asyncio
import re
from collections.abc import Awaitable, Iterable
from itertools import count
from time import monotonic
from urllib.parse import urlsplit

from gateway.config.certificates import client_context
from gateway.config.upstream_schema import UpstreamSettings
from gateway.core.http.forwarding import Delivery, forwarded_head, without_forwarding
from gateway.core.http.redirects import Redirects, origin_of
from gateway.core.http.request import Request
from gateway.http.client.exchange import Exchange, Owner
from gateway.http.client.instances import Instance, InstanceGroup
from gateway.http.client.outage import Outage
from gateway.http.client.pool import CONNECT_TIMEOUT
from gateway.http.client.proxies import ProxiesBehind

# While there is another instance to try: time for one lost SYN.
_HURRIED_CONNECT = 2.0
_HOST_LINE = re.compile(rb"(?i)(?<=\r\nhost: )[^\r]*")


class Upstream:
    def __init__(self, settings: UpstreamSettings, before: Iterable["Upstream"] = ()) -> None:
        """Its instances keep the health that they had in any of `before`."""
        tls = client_context(settings.ca_file, settings.cert_file, settings.key_file) if settings.secure else None
        self.outage = Outage(self._connects)
        self.proxies = ProxiesBehind()
        self.groups = [InstanceGroup(url, settings, tls, self.outage.end, self.proxies) for url in settings.urls]
        earlier = {group.url: (upstream, group) for upstream in before for group in upstream.groups}
        for group in self.groups:
            if group.url in earlier:
                self.proxies.names |= earlier[group.url][0].proxies.names
                group.inherit(earlier[group.url][1])
        fixed = len(self.groups) == 1 and not self.groups[0].is_named
        self._only = self.groups[0].instances[0] if fixed else None  # then there is nothing to choose
        self._turns = count()
        self._tells_of_us, self.shown = settings.forwarded_headers, settings.shown
        self.prefix = settings.urls[0].prefix
        self._prefix = self.prefix.encode()
        self._authority = settings.urls[0].authority
        own_name = (settings.host_header or ("upstream" if tls else "preserve")).lower() == "upstream"
        self._host = self._authority if own_name else settings.fixed_host  # None keeps the client's
        self._host_per_instance = own_name and len(self.groups) > 1
        scheme = "https" if tls else "http"
        names = [url.authority for url in settings.urls if url.port] + ([self._host] if self._host else [])
        origins = frozenset(origin_of(scheme, name.decode()) for name in names)
        self.redirects = Redirects(origins, scheme, self.prefix, is_foreign=not settings.forwarded_headers)

    @classmethod
    def serving(cls, url: str) -> "Upstream":
        """The server of a whole URL. It gets its own name as Host."""
        parts = urlsplit(url)
        return cls(UpstreamSettings(url=f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", host_header="upstream"))

    @property
    def instances(self) -> list[Instance]:
        return [instance for group in self.groups for instance in group.instances]

    def start(self) -> None:
        for group in self.groups:
            group.start()

    def close(self) -> None:
        self.outage.close()
        for group in self.groups:
            group.close()

    def host_for(self, clients: bytes) -> bytes:
        """The Host to send, given the one that the client sent."""
        return self._host or clients or self._authority

    def head_for(self, request: Request, extra: bytes = b"") -> bytes:
        """`extra` is further header lines, each with its line break."""
        host = self.host_for(request.host_header) if self._host or b"host" not in request.fields else None
        target = self._prefix + request.target if self._prefix and request.target != b"*" else request.target
        return forwarded_head(request, target=target, host=host, extra=extra)

    def send(self, exchange: Exchange, timeout: float) -> Awaitable[Delivery]:
        """As `Pool.send`. The request moves on to another instance only while it is provably unsent."""
        if not self._tells_of_us:  # here, so that it holds for the gateway's own questions too
            exchange.head = without_forwarding(exchange.head)
        return self._only.send(exchange, timeout) if self._only else self._send_to_any(exchange, timeout)

    async def _send_to_any(self, exchange: Exchange, timeout: float) -> Delivery:
        groups, started = self.groups, monotonic()
        for group in groups:
            if started > group.fresh_until:
                group.resolve()
        for group in groups:
            if started > group.fresh_until and group.instances:
                await group.wait_if_stale(started + timeout / 2)
        untried = self.instances or await self._first_addresses(timeout)
        if not untried:
            exchange.failure = groups[0].trouble or f"can't resolve {groups[0].url.host} in time"
        while untried:
            instance = untried.pop(self._choose(untried, exchange.owner) if len(untried) > 1 else 0)
            if self._host_per_instance:
                exchange.head = _HOST_LINE.sub(instance.authority, exchange.head, count=1)
            delivery = await instance.send(exchange, timeout, _HURRIED_CONNECT if untried else CONNECT_TIMEOUT)
            if delivery is not Delivery.NOT_SENT:
                return delivery
            if not exchange.may_send() or monotonic() > started + timeout:
                break
        else:
            for group in groups:
                if group.is_named:
                    group.resolve()  # the name may have moved
        return exchange.delivery

    async def _connects(self) -> bool:
        for group in self.groups:
            if group.is_named:
                group.resolve()  # the next try finds it if the name has moved
        tries = [asyncio.create_task(instance.accepts(CONNECT_TIMEOUT)) for instance in self.instances]
        try:
            for accepted in asyncio.as_completed(tries):
                if await accepted:
                    return True
            return False
        finally:
            for task in tries:
                task.cancel()

    async def _first_addresses(self, timeout: float) -> list[Instance]:
        await asyncio.wait([group.resolve() for group in self.groups], timeout=min(timeout, CONNECT_TIMEOUT))
        return self.instances

    def _choose(self, untried: list[Instance], owner: Owner | None) -> int:
        """The one with the fewest requests running, of those that are up. Equals take turns."""
        places = [place for place, instance in enumerate(untried) if instance.up] or list(range(len(untried)))
        if owner:  # a client stays with the instance on which it is signing in
            places = [place for place in places if untried[place].has_connection_of(owner)] or places
        turn = next(self._turns) % len(places)
        return min(places[turn:] + places[:turn], key=lambda place: untried[place].running)
