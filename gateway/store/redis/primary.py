"""A primary: its links, whether it is fit for new keys, and the replicas that must confirm its writes."""

import asyncio
import contextlib
from dataclasses import dataclass
from time import monotonic

from gateway.config.store_url import Login, RedisAddress
from gateway.store.contract import LARGE_TIMEOUTS, StoreRefused, StoreUnavailable
from gateway.store.redis import fitness
from gateway.store.redis.link import Link
from gateway.store.redis.pipeline import ErrorReply, Pipeline
from gateway.store.redis.replicas import Replicas

# Of a link's timeout. A write may queue behind one WAIT before it has its own.
_WAIT_SHARE = 0.4
_RECOUNT_EVERY = 0.05
_RECONNECT_EVERY = 3.0


@dataclass
class Durability:
    """Shared by a store's primaries, so that a failover can't lower it."""

    accepted: fitness.Accepted
    min_replicas: int
    auto: bool
    lost_connections: int = 0  # how often a connection or a primary has been replaced


class Primary:
    def __init__(
        self, address: RedisAddress, login: Login, *, timeout: float, durability: Durability, mode: str
    ) -> None:
        self.address = address
        self.link = _PrimaryLink(self, login, timeout)
        # Each connects when it is first used. Small keys don't queue behind large ones, nor replays behind a WAIT.
        self.large = _PrimaryLink(self, login, timeout * LARGE_TIMEOUTS)
        self._confirming = _PrimaryLink(self, login, timeout), _PrimaryLink(self, login, timeout * LARGE_TIMEOUTS)
        self._links = self.link, self.large, *self._confirming
        self.durability = durability
        self._mode = mode
        self._by_majority = durability.auto and mode != "standalone"
        self.replicas: Replicas | None = None  # as a majority last saw them
        self.live: set[RedisAddress] = set()
        self._counted_at = self._connected_at = 0.0
        self._unfit: str | None = None
        self.doubtful = False  # whether to ask `refusal` before a claim
        self.fullness: float | None = None
        self.evicted: int | None = None
        self.unchecked: list[str] = []

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self._links))

    def link_for(self, *, write: bool, large: bool) -> Link:
        if write and self.durability.min_replicas:
            return self._confirming[large]
        return self.large if large else self.link

    async def greet(self, pipeline: Pipeline) -> None:
        info, where = fitness.parse_info(await pipeline.ask(b"INFO")), self.link.where
        mode = info.get("redis_mode") or info.get("server_mode")
        if mode in ("cluster", "sentinel") and mode != self._mode:
            raise StoreRefused(f"Redis at {where} runs in {mode} mode: use a redis+{mode}:// URL")
        if info.get("loading") == "1":  # it shows its append-only file as off meanwhile
            raise StoreUnavailable(f"Redis at {where} is loading its data")
        if info.get("role") != "master":
            raise StoreUnavailable(f"Redis at {where} is a replica, not the primary")
        if self.durability.auto and fitness.has_replicas(info):
            self.durability.min_replicas = 1
        appendfsync, alone = None, not self.durability.min_replicas and not fitness.has_replicas(info)
        if alone:
            with contextlib.suppress(ErrorReply, ValueError):  # many services keep CONFIG to themselves
                _, value = await pipeline.ask(b"CONFIG", b"GET", b"appendfsync")
                appendfsync = value.decode()
        fitness.check(info, where, self.durability.accepted, appendfsync)
        hidden = alone and appendfsync is None and not self.durability.accepted.volatile
        self.unchecked = fitness.unchecked(info, where, hides_appendfsync=hidden, waits_for_replicas=not alone)
        self._connected_at = monotonic()
        self._note(info)

    async def watch(self) -> None:
        """Every second or so: a server can be set up anew while we are connected."""
        with contextlib.suppress(StoreUnavailable):
            self._note(fitness.parse_info(await self.link.command(b"INFO")))
            if self.doubtful and self._shortfall() and monotonic() > self._connected_at + _RECONNECT_EVERY:
                self.reconnect()

    def reconnect(self) -> None:
        """Its name may lead to a new primary by now."""
        for link in self._links:
            link.reconnect()

    def _note(self, info: fitness.Info) -> None:
        self.fullness, self.evicted = fitness.fullness(info), int(info.get("evicted_keys", 0))
        self._unfit = None
        try:
            if info.get("loading") != "1":
                fitness.check(info, self.link.where, self.durability.accepted)
        except StoreRefused as refusal:
            self._unfit = str(refusal)
        self._count(info)

    def _count(self, info: fitness.Info) -> None:
        self.live, self._counted_at = fitness.live_replicas(info), monotonic()
        self.doubtful = bool(self._unfit or self._shortfall())

    def _wanted(self) -> int | None:
        if not self._by_majority:
            return self.durability.min_replicas
        return self.replicas.wanted(self.live, monotonic()) if self.replicas else None

    def _shortfall(self) -> str | None:
        wanted = self._wanted()
        if wanted is None:
            voters = "Sentinels" if self._mode == "sentinel" else "Cluster's primaries"
            return f"no majority of the {voters} has named Redis at {self.link.where} as a primary"
        if len(self.live) < wanted:
            return f"Redis at {self.link.where} has {len(self.live)} of the {wanted} replicas that must confirm a key"
        return None

    async def refusal(self) -> str | None:
        """Why a claim could not be confirmed now. One that isn't made need not be withdrawn."""
        if self.doubtful and monotonic() > self._counted_at + _RECOUNT_EVERY:
            self._counted_at = monotonic()
            self._count(fitness.parse_info(await self.link.command(b"INFO", b"replication")))
        return self._unfit or self._shortfall()

    async def confirm(self, pipeline: Pipeline, seconds: float) -> bool:
        if self.doubtful:
            self._count(fitness.parse_info(await pipeline.ask(b"INFO", b"replication")))
            if self._shortfall():
                return False  # at once, rather than after a WAIT
        wanted = self._wanted()
        if wanted is None:
            return False
        acks: int = await pipeline.ask(b"WAIT", b"%d" % wanted, b"%d" % max(1, seconds * 1000))
        if acks < wanted or (self.replicas and self.replicas.down):
            # A replica that we did not wait for may be back, and have answered in another's place.
            self._count(fitness.parse_info(await pipeline.ask(b"INFO", b"replication")))
            if wanted < (wanted := self._wanted() or wanted) and not self._shortfall():
                acks = await pipeline.ask(b"WAIT", b"%d" % wanted, b"%d" % max(1, seconds * 1000))
        return acks >= wanted


class _PrimaryLink(Link):
    def __init__(self, primary: Primary, login: Login, timeout: float) -> None:
        super().__init__(primary.address, login, timeout)
        self._primary = primary
        self._greeted = False

    async def _greet(self, pipeline: Pipeline) -> None:
        await self._primary.greet(pipeline)
        self._primary.durability.lost_connections += self._greeted
        self._greeted = True

    def _needs_replicas(self) -> bool:
        return self._primary.durability.min_replicas > 0

    async def _confirm(self, pipeline: Pipeline) -> bool:
        return await self._primary.confirm(pipeline, self.timeout * _WAIT_SHARE)
