"""Which primary holds each bucket of keys."""

import asyncio
import contextlib
from typing import Any

from redis.crc import key_slot

from gateway.aio.tasks import Tasks
from gateway.config.store_url import Address, RedisUrl
from gateway.store.contract import StoreRefused, StoreUnavailable
from gateway.store.redis.link import Link
from gateway.store.redis.pipeline import Refusal
from gateway.store.redis.primary import Durability, Primary

BUCKETS = 256
# How soon a failover is noticed.
_REFRESH_EVERY = 0.5


class Topology:
    """One fixed server. The subclasses find theirs, and go on looking."""

    def __init__(self, url: RedisUrl, timeout: float, durability: Durability) -> None:
        self._url = url
        self._timeout = timeout
        self._durability = durability
        self._primaries: dict[Address, Primary] = {}
        self._discovery_links: dict[Address, Link] = {}
        self._tasks = Tasks()
        self._refreshing: asyncio.Task[None] | None = None
        self._trouble: StoreUnavailable | None = None
        self.links: list[Primary] = []  # by bucket; empty until the first refresh works

    async def _locate(self) -> list[Address]:
        return [self._url.addresses[0]] * BUCKETS

    async def open(self) -> None:
        if self._url.mode != "standalone":
            self._tasks.spawn(self._follow())
        await self.refresh()
        links = set(self.links)
        results = await asyncio.gather(*(link.command(b"PING") for link in links), return_exceptions=True)
        for fault in [*(link.refusal for link in links), *results]:
            if isinstance(fault, Exception):
                raise fault

    async def close(self) -> None:
        await self._tasks.cancel()
        await asyncio.gather(*(link.close() for link in (*self._primaries.values(), *self._discovery_links.values())))

    async def refresh(self) -> None:
        """Keeps the last known primaries if nobody answers, and raises only when there are none."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = self._tasks.spawn(self._refresh())
        await asyncio.shield(self._refreshing)
        if not self.links:
            assert self._trouble
            raise self._trouble.with_traceback(None)

    async def _refresh(self) -> None:
        try:
            addresses = await self._locate()
        except StoreUnavailable as error:
            error.maybe_applied = False
            self._trouble = error
            return
        for address in set(addresses) - set(self._primaries):
            self._primaries[address] = Primary(
                address, self._url.login, timeout=self._timeout, durability=self._durability, mode=self._url.mode
            )
        self.links = [self._primaries[address] for address in addresses]

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_EVERY)
            with contextlib.suppress(StoreUnavailable):
                await self.refresh()

    async def _ask_all(self, addresses: set[Address], *command: bytes) -> list[Any]:
        """The answers of those that answer. Raises if none does."""
        login = self._url.sentinel_login or self._url.login
        for address in addresses - set(self._discovery_links):
            self._discovery_links[address] = Link(address, login, self._timeout / 4)
        links = [self._discovery_links[address] for address in addresses]
        replies = await asyncio.gather(*(link.command(*command) for link in links), return_exceptions=True)
        if answers := [reply for reply in replies if not isinstance(reply, BaseException)]:
            return answers
        if all(link.refusal or isinstance(reply, Refusal) for link, reply in zip(links, replies, strict=True)):
            raise StoreRefused(f"{b' '.join(command).decode()} failed; check store.url. {replies[0]}")
        raise StoreUnavailable(str(replies[0]))


def _fields(reply: list[Any]) -> dict[bytes, Any]:
    return dict(zip(reply[::2], reply[1::2], strict=True))


class SentinelTopology(Topology):
    def __init__(self, url: RedisUrl, timeout: float, durability: Durability) -> None:
        super().__init__(url, timeout, durability)
        if durability.auto:
            durability.still_primary = self._still_primary

    async def _views(self) -> list[dict[bytes, bytes]]:
        command = (b"SENTINEL", b"MASTER", self._url.service.encode())
        return [_fields(reply) for reply in await self._ask_all(set(self._url.addresses), *command)]

    @staticmethod
    def _address(view: dict[bytes, bytes]) -> Address:
        return view[b"ip"].decode(), int(view[b"port"])

    async def _locate(self) -> list[Address]:
        # During a failover a Sentinel has raised its epoch but still names the old primary here.
        views = await self._views()
        newest = max(
            views, key=lambda view: (int(view[b"config-epoch"]), b"failover_in_progress" not in view[b"flags"])
        )
        return [self._address(newest)] * BUCKETS

    async def _still_primary(self, address: Address) -> bool:
        try:
            views = await self._views()
        except StoreUnavailable:
            return False
        agreed = all(self._address(view) == address and view[b"flags"] == b"master" for view in views)
        return agreed and len(views) > len(self._url.addresses) / 2


class ClusterTopology(Topology):
    _SLOTS = tuple(key_slot(b"%02x" % bucket) for bucket in range(BUCKETS))
    _turn = 0

    async def _locate(self) -> list[Address]:
        # One node at a time: if it is behind, a MOVED or the next refresh asks another.
        known = sorted({*self._url.addresses, *(link.address for link in self.links)})
        trouble = StoreUnavailable("the cluster does not serve all its slots")
        for _ in known:
            self._turn = (self._turn + 1) % len(known)
            asked = known[self._turn]
            try:
                (ranges,) = await self._ask_all({asked}, b"CLUSTER", b"SLOTS")
            except StoreUnavailable as error:
                trouble = error
                continue
            owners = [
                ((host.decode() if host else asked[0]), port)
                for slot in self._SLOTS
                for first, last, (host, port, *_), *_ in ranges
                if first <= slot <= last
            ]
            if len(owners) == BUCKETS:
                return owners
        raise trouble


TOPOLOGIES = {"standalone": Topology, "sentinel": SentinelTopology, "cluster": ClusterTopology}
