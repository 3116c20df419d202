"""Which primary holds each bucket of keys."""

import asyncio
import contextlib
from time import monotonic
from typing import Any, NamedTuple

from gateway.aio.tasks import Tasks
from gateway.config.store_url import RedisAddress, RedisUrl
from gateway.store.contract import StoreRefused, StoreUnavailable
from gateway.store.redis.link import Link
from gateway.store.redis.pipeline import ErrorReply
from gateway.store.redis.primary import Durability, Primary
from gateway.store.redis.replicas import Opinion, agreed

BUCKETS = 256
# How soon a failover is noticed.
_REFRESH_EVERY = 0.5
_WATCH_EVERY = 1.0


class Layout(NamedTuple):
    owners: list[RedisAddress]  # by bucket
    opinions: dict[RedisAddress, list[Opinion]]  # of each primary, by those who take it for one
    voters: int


class Topology:
    """One fixed server. The subclasses find theirs, and go on looking."""

    def __init__(self, url: RedisUrl, timeout: float, durability: Durability) -> None:
        self._url = url
        self._timeout = timeout
        self._durability = durability
        self._known: dict[RedisAddress, Primary] = {}
        self._discovery_links: dict[RedisAddress, Link] = {}
        self._tasks = Tasks()
        self._refreshing: asyncio.Task[None] | None = None
        self._trouble: StoreUnavailable | None = None
        self.primaries: list[Primary] = []  # by bucket; empty until the first refresh works
        self.fullness: float | None = None
        self.missing_replicas = 0
        self._most_replicas = [0] * BUCKETS  # by bucket, since a failover makes another server the primary

    async def _locate(self) -> Layout:
        return Layout([self._url.addresses[0]] * BUCKETS, {}, 0)

    async def open(self) -> None:
        if self._url.mode != "standalone":
            self._tasks.keep(self._follow)
        self._tasks.keep(self._watch)
        await self.refresh()
        links = {primary.link for primary in self.primaries}
        results = await asyncio.gather(*(link.command(b"PING") for link in links), return_exceptions=True)
        for fault in [*(link.refusal for link in links), *results]:
            if isinstance(fault, Exception):
                raise fault

    async def close(self) -> None:
        await self._tasks.cancel()
        await asyncio.gather(
            *(primary.close() for primary in self._known.values()),
            *(link.close() for link in self._discovery_links.values()),
        )

    async def refresh(self) -> None:
        """Keeps the last known primaries if nobody answers, and raises only when there are none."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = self._tasks.spawn(self._refresh())
        await asyncio.shield(self._refreshing)
        if not self.primaries:
            assert self._trouble
            raise self._trouble.with_traceback(None)

    async def _refresh(self) -> None:
        # Long enough to last until the next refresh, though each waits for a server that is silent.
        trusted_until = monotonic() + 2 * _REFRESH_EVERY + self._timeout / 2
        try:
            layout = await self._locate()
        except StoreUnavailable as error:
            error.maybe_applied = False
            self._trouble = error
            return
        for address in set(layout.owners):
            if address not in self._known:
                self._known[address] = Primary(
                    address, self._url.login, timeout=self._timeout, durability=self._durability, mode=self._url.mode
                )
            opinions = layout.opinions.get(address, [])
            if replicas := agreed(opinions, voters=layout.voters, trusted_until=trusted_until):
                self._known[address].replicas = replicas
        primaries = [self._known[address] for address in layout.owners]
        self._durability.lost_connections += bool(self.primaries) and primaries != self.primaries
        self.primaries = primaries

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_EVERY)
            with contextlib.suppress(StoreUnavailable):
                await self.refresh()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_EVERY)
            primaries = set(self.primaries)
            await asyncio.gather(*(primary.watch() for primary in primaries))
            self.fullness = max((one.fullness for one in primaries if one.fullness is not None), default=None)
            self._count_replicas()

    def _count_replicas(self) -> None:
        missing = 0
        for bucket, primary in enumerate(self.primaries):
            live, known = len(primary.live), len(primary.replicas.promotable) if primary.replicas else 0
            self._most_replicas[bucket] = max(self._most_replicas[bucket], live, self._durability.min_replicas)
            missing = max(missing, max(self._most_replicas[bucket], known) - live)
        self.missing_replicas = missing

    async def _ask_all(
        self, addresses: set[RedisAddress], *commands: tuple[bytes, ...]
    ) -> dict[RedisAddress, list[Any]]:
        """The replies of those that answer every command. Raises if none does."""
        login = self._url.sentinel_login or self._url.login
        for address in addresses - set(self._discovery_links):
            self._discovery_links[address] = Link(address, login, self._timeout / 4)
        links = [self._discovery_links[address] for address in addresses]
        asked = (asyncio.gather(*(link.command(*one) for one in commands), return_exceptions=True) for link in links)
        answers, faults = {}, []
        for link, replies in zip(links, await asyncio.gather(*asked), strict=True):
            if fault := next((reply for reply in replies if isinstance(reply, BaseException)), None):
                faults.append((bool(link.refusal) or isinstance(fault, ErrorReply), fault))
            else:
                answers[link.address] = replies
        if answers:
            return answers
        if all(for_good for for_good, _ in faults):
            names = ", ".join(b" ".join(command).decode() for command in commands)
            raise StoreRefused(f"One of {names} failed; check store.url and the user's rights. {faults[0][1]}")
        raise StoreUnavailable(str(faults[0][1]))
