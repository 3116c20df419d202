"""A link to a primary: it checks the server on connecting, and has replicas confirm writes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic

from gateway.config.store_url import Address, Login
from gateway.store.contract import StoreRefused, StoreUnavailable
from gateway.store.redis import fitness
from gateway.store.redis.link import Link
from gateway.store.redis.pipeline import Pipeline

# Of store.timeout. Replays queue behind a WAIT, and must still be answered in time.
_WAIT_SHARE = 0.4
_RECOUNT_EVERY = 1.0


@dataclass
class Durability:
    """Shared by a store's links, so that a failover can't lower it."""

    allow_volatile: bool
    min_replicas: int
    auto: bool
    # Asks the Sentinels. Where set, `auto` waits for every replica unless they vouch for the primary.
    still_primary: Callable[[Address], Awaitable[bool]] | None = None


class Primary(Link):
    def __init__(self, address: Address, login: Login, *, timeout: float, durability: Durability, mode: str) -> None:
        super().__init__(address, login, timeout)
        self._durability = durability
        self._mode = mode
        self._replicas = 0  # the most that this server has had, since the Sentinels last vouched for it
        self._counted_at = 0.0
        self._short = False

    async def _greet(self, pipeline: Pipeline) -> None:
        info = fitness.parse_info(await pipeline.ask(b"INFO"))
        mode = info.get("redis_mode") or info.get("server_mode")
        if mode in ("cluster", "sentinel") and mode != self._mode:
            raise StoreRefused(f"Redis at {self.where} runs in {mode} mode: use a redis+{mode}:// URL")
        if info.get("role") != "master":
            raise StoreUnavailable(f"Redis at {self.where} is a replica, not the primary")
        fitness.check(info, self.where, self._durability.allow_volatile)
        self._count(info)
        if self._durability.auto and int(info.get("connected_slaves", 0)):
            self._durability.min_replicas = 1

    def _count(self, info: fitness.Info) -> int:
        live = fitness.live_replicas(info)
        self._replicas = max(self._replicas, live)
        self._counted_at = monotonic()
        return live

    def _needs_replicas(self) -> bool:
        return self._durability.min_replicas > 0

    async def _confirm(self, pipeline: Pipeline) -> bool:
        durability = self._durability
        least = durability.min_replicas
        if self._short or monotonic() - self._counted_at > _RECOUNT_EVERY:
            live = self._count(fitness.parse_info(await pipeline.ask(b"INFO", b"replication")))
            if self._short and live < least:
                return False  # at once, rather than after another WAIT
        # With two replicas, the one that is not promoted goes on confirming the old primary's writes.
        wanted = max(least, self._replicas) if durability.still_primary else least
        acks: int = await pipeline.ask(b"WAIT", b"%d" % wanted, b"%d" % max(1, self.timeout * _WAIT_SHARE * 1000))
        self._short = acks < least
        if least <= acks < wanted and durability.still_primary and await durability.still_primary(self.address):
            self._replicas = wanted = acks
        return acks >= wanted
