"""Notices a store that has lost its newest keys, as in an asynchronous failover between two heartbeats."""

import asyncio
import logging
from collections.abc import Hashable
from time import monotonic

from gateway.aio.tasks import Tasks
from gateway.core.life import State
from gateway.core.records import Claim
from gateway.store.contract import Store, StoreUnavailable, Unreadable
from gateway.telemetry.log import Throttled
from gateway.telemetry.metrics import Metrics

# By then a heartbeat has followed the key, and stands for it.
_LOOK_AFTER = 10.0
_RETRY_EVERY = 1.0

_Written = tuple[Claim, int, float]  # with the store's count of lost connections, and a time until which it lives


class LossDetector:
    """A store loses its last writes first. So after a lost connection it is enough to look for the last key before."""

    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store, self._metrics = store, metrics
        self._last: dict[Hashable, _Written] = {}  # in each part of the store
        self._tasks = Tasks()
        self._log = Throttled()

    def completed(self, claim: Claim, lives_until: float) -> None:
        part, lost_connections = self._store.part_of(claim.ref), self._store.lost_connections
        if (before := self._last.get(part)) is None:
            self._tasks.spawn(self._look_later(part))
        elif before[1] != lost_connections:
            self._tasks.spawn(self._look_for(*before))
        self._last[part] = claim, lost_connections, lives_until

    def report(self) -> None:
        self._metrics.store_forgot += 1
        message = "The store has lost its newest keys, so their retries will run again"
        self._log.event("store_lost_keys", message, logging.ERROR, how="forgot")

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _look_later(self, part: Hashable) -> None:
        """A quiet worker would not learn of the lost connection."""
        await asyncio.sleep(_LOOK_AFTER)
        await self._look_for(*self._last.pop(part))

    async def _look_for(self, claim: Claim, lost_connections: int, lives_until: float) -> None:
        while monotonic() < lives_until:
            try:
                found = await self._store.read(claim.ref, claim.searches)
            except Unreadable:
                return
            except StoreUnavailable:
                found = None
            if found is None:
                await asyncio.sleep(_RETRY_EVERY)
                continue
            # With no lost connection, it is an operator who has released it.
            kept = any(record.state is State.COMPLETED and record.token == claim.token for record in found)
            if not kept and self._store.lost_connections != lost_connections and monotonic() < lives_until:
                self.report()
            return
