"""Keeps the leases of claimed keys alive, and sees each one through to its last write."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from time import monotonic

from gateway.aio.tasks import Tasks
from gateway.engine.ledger import Ledger
from gateway.store.contract import Claim, StoreUnavailable, Unreadable
from gateway.telemetry.log import event
from gateway.telemetry.trace import Trace

_FIRST_RETRY = 0.05


class Lease:
    __slots__ = ("claim", "renewing", "settling", "trace", "until")

    def __init__(self, claim: Claim, trace: Trace, until: float) -> None:
        self.claim = claim
        self.trace = trace
        self.until = until  # counted from before the store was asked, so it never overstates
        self.renewing = False
        self.settling = False


Write = Callable[[], Awaitable[bool]]


class Keeper:
    def __init__(self, ledger: Ledger, duration: float, on_settled: Callable[[Claim], None]) -> None:
        self._ledger = ledger
        self._store = ledger.store
        self._duration = duration
        self._on_settled = on_settled
        self._held: set[Lease] = set()
        self._renewals = Tasks()
        self._renewals.spawn(self._tick())
        self.retries = Tasks()

    def hold(self, claim: Claim, trace: Trace, asked_at: float) -> Lease:
        lease = Lease(claim, trace, asked_at + self._duration)
        self._held.add(lease)
        return lease

    async def renew(self, lease: Lease) -> bool:
        asked_at = monotonic()
        if await self._ledger.run("renew", self._store.renew(lease.claim)):
            lease.until = max(lease.until, asked_at + self._duration)
            return True
        self._held.discard(lease)
        return False

    async def _tick(self) -> None:
        # Four tries fit in the half-lease of grace that follows a store outage.
        while True:
            await asyncio.sleep(self._duration / 8)
            due = monotonic() + self._duration * 2 / 3
            for lease in self._held:
                if lease.until < due and not lease.renewing:
                    lease.renewing = True
                    self._renewals.spawn(self._renew_in_background(lease))

    async def _renew_in_background(self, lease: Lease) -> None:
        with contextlib.suppress(StoreUnavailable):
            if lease in self._held:  # a renewal after `abandon` would undo it
                await self.renew(lease)
        lease.renewing = False

    async def settle(self, lease: Lease, operation: str, write: Write) -> None:
        """Tries once. After a failure the write goes on in the background, under a renewed lease."""
        lease.settling = True
        try:
            owned = await self._ledger.run(operation, write(), lease.trace)
        except StoreUnavailable:
            self._retry(lease, operation, write)
        except BaseException:
            self._retry(lease, operation, write)
            raise
        else:
            self._settled(lease, operation, owned)

    async def release(self, lease: Lease) -> None:
        await self.settle(lease, "release", lambda: self._store.release(lease.claim))

    async def abandon(self, lease: Lease) -> None:
        """Needs no retry: a lease that nobody renews ends as unknown."""
        lease.settling = True
        self._held.discard(lease)
        with contextlib.suppress(StoreUnavailable):
            await self._ledger.run("abandon", self._store.abandon(lease.claim), lease.trace)
        self._on_settled(lease.claim)

    def withdraw(self, claim: Claim, trace: Trace) -> None:
        """For a claim that got no answer, and may have been applied or still land."""
        self._retry(Lease(claim, trace, 0), "release", lambda: self._store.release(claim, withdraw=True), 0)

    def _retry(self, lease: Lease, operation: str, write: Write, pause: float = _FIRST_RETRY) -> None:
        self._ledger.metrics.pending_writes += 1
        self.retries.spawn(self._keep_trying(lease, operation, write, pause))

    async def _keep_trying(self, lease: Lease, operation: str, write: Write, pause: float) -> None:
        try:
            while True:
                await asyncio.sleep(pause)
                try:
                    self._settled(lease, operation, await self._ledger.run(operation, write()))
                    return
                except Unreadable:
                    return
                except StoreUnavailable:
                    pause = min(pause * 2 or _FIRST_RETRY, self._duration / 8)
        finally:
            self._held.discard(lease)
            self._ledger.metrics.pending_writes -= 1

    def _settled(self, lease: Lease, operation: str, owned: bool) -> None:
        self._held.discard(lease)
        self._on_settled(lease.claim)
        if not owned and operation == "complete":
            trace = lease.trace
            message = "A response was not stored: its key has been settled by an operator, taken over or lost"
            event("response_dropped", message, logging.WARNING, key=trace.key, request_id=trace.request_id)

    async def close(self) -> None:
        await self.retries.cancel()
        await self._renewals.cancel()
