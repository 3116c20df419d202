"""The lease on a key that has been claimed, and the last write to its record, which is retried until the store has it.

A lease is renewed only inside the `async with` of its attempt, or the task that retries that write. Each lets it go in
a `finally`, and a lease that nobody renews ends as unknown. So no fault can leave a key in flight.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import partial
from time import monotonic

from gateway.aio.spool import Spool
from gateway.aio.tasks import Tasks, wake
from gateway.core.errors import messages
from gateway.core.life import Change, Outcome, change_for
from gateway.core.records import REMOVE, Claim, Receiver, Ref, StoredResponse, Update
from gateway.core.rules import Rules
from gateway.engine.metered_store import MeteredStore
from gateway.store.contract import StoreUnavailable, Unreadable
from gateway.store.encoding import decode_meta
from gateway.telemetry.log import event
from gateway.telemetry.trace import Trace

logger = logging.getLogger(__name__)

_FIRST_RETRY = 0.05
# A write that fails by a bug is tried this often in the background.
_TRIES_AFTER_A_BUG = 2
# A store may take renewals and never a certain write. Its lease is kept for give_up_after, and this much longer.
_RENEWED_LONGER = 60.0

Write = Callable[[], Awaitable[bool]]


@dataclass(slots=True)
class Recording:
    """What is kept of a response."""

    status: int
    lines: bytes  # its headers
    body: Spool | None  # None if it could not be kept
    delivered_to: Receiver | None = None


@dataclass(slots=True, eq=False)
class Lease:
    """The right to send a key's request, and to finish its record. It doesn't keep the request's body."""

    claim: Claim
    rules: Rules
    trace: Trace
    until: float  # counted from before the store was asked, so it never overstates
    ttl: float  # of its response
    generated: bool  # the key is the gateway's own
    renewal: asyncio.Task[None] | None = None

    def holds(self) -> bool:
        return monotonic() < self.until


class Leases:
    def __init__(self, storage: MeteredStore, duration: float, on_finished: Callable[[Ref], None]) -> None:
        self.duration = duration
        self.to_renew: dict[Lease, None] = {}
        self._storage = storage
        self._store = storage.store
        self._on_finished = on_finished
        self._renewals, self._writes, self._retries = Tasks(), Tasks(), Tasks()
        self.pending_writes = self._retries.running  # those that have failed, and are being tried again
        self._turns: dict[Hashable, deque[asyncio.Future[None]]] = {}  # by the part of the store that they wait for
        self._renewals.keep(self._keep_renewing)

    @property
    def idle(self) -> bool:
        return not len(self._writes) and not len(self._retries)

    async def close(self, seconds: float) -> None:
        """Gives unwritten responses `seconds` more to reach the store."""
        give_up = monotonic() + seconds
        while not self.idle and monotonic() < give_up:
            for tasks in (self._writes, self._retries):
                await tasks.wait(give_up - monotonic())
        for tasks in (self._writes, self._retries, self._renewals):  # a write that is cancelled starts a retry
            await tasks.cancel()
        await self._storage.losses.close()

    # Renewing

    async def regain(self, lease: Lease) -> None:
        """For a lease that ran out before its request was sent: an operator or a takeover may have moved the key."""
        if not await self._renew(lease):
            raise messages.in_progress()
        if not lease.holds():
            raise StoreUnavailable("the lease is shorter than the store's round trip")

    async def until_held(self, lease: Lease) -> None:
        """Before each chunk of a large body. If we freeze, its key may be released, and it must never be whole."""
        give_up = monotonic() + lease.rules.timeout
        while not lease.holds():
            try:
                await self.regain(lease)
                continue
            except StoreUnavailable:
                if monotonic() > give_up:
                    raise
            await asyncio.sleep(self.duration / 8)

    async def _renew(self, lease: Lease) -> bool:
        asked_at = monotonic()
        if await self._storage.run("renew", self._update(lease, Update(Change.RENEW))):
            lease.until = max(lease.until, asked_at + self.duration)
            return True
        self.to_renew.pop(lease, None)
        return False

    async def _keep_renewing(self) -> None:
        # Four tries fit in the half-lease of grace that follows a store outage.
        while True:
            await asyncio.sleep(self.duration / 8)
            due = monotonic() + self.duration * 2 / 3
            for lease in self.to_renew:
                if lease.until < due and (not lease.renewal or lease.renewal.done()):
                    lease.renewal = self._renewals.spawn(self._renew_in_background(lease))

    async def _renew_in_background(self, lease: Lease) -> None:
        with contextlib.suppress(StoreUnavailable):
            if lease in self.to_renew:
                await self._renew(lease)

    # The last write

    async def finish(self, lease: Lease, outcome: Outcome, recording: Recording | None) -> None:
        """Makes the change that core/life.py names. It tries once, and after a failure goes on in the background."""
        claim = lease.claim
        change = change_for(outcome, takeover=bool(claim.takes_over), generated=lease.generated)
        write: Write
        if change is Change.COMPLETE:
            assert recording
            write = self._completion(lease, recording)
        elif change is Change.RELEASE:
            write = partial(self._update, lease, REMOVE if outcome is Outcome.ACTED else claim.release_update)
        else:
            await self._abandon(lease, recording.status if recording and outcome is Outcome.AMBIGUOUS_RESPONSE else 0)
            return
        started = monotonic()
        try:
            owned = await write()
        except BaseException as error:
            self._retries.spawn(self._keep_trying(claim, change, write, lease))
            self._storage.note(change, started, lease.trace, error)
            if not isinstance(error, Exception):
                raise
            if not isinstance(error, StoreUnavailable):
                logger.exception("A write failed inside the gateway")
        else:
            self._storage.note(change, started, lease.trace)
            if owned and change is Change.COMPLETE:
                self._storage.losses.completed(claim, started + lease.ttl)
            self._written(claim, change, owned, lease)

    def finish_later(self, lease: Lease, outcome: Outcome, recording: Recording | None) -> None:
        self._writes.spawn(self.finish(lease, outcome, recording))

    def withdraw(self, claim: Claim) -> None:
        """For a claim that got no answer, and may have been applied or still land."""
        change = change_for(Outcome.NOT_SENT, takeover=bool(claim.takes_over), generated=False)
        write = partial(
            self._store.withdraw, claim, claim.release_update if change is Change.RELEASE else Update(change)
        )
        self._retries.spawn(self._keep_trying(claim, Change.RELEASE, write, None))

    def _update(self, lease: Lease, update: Update) -> Awaitable[bool]:
        return self._store.update(lease.claim.ref, lease.claim.token, update)

    async def _abandon(self, lease: Lease, status: int) -> None:
        """Needs no retry: a lease that nobody renews ends as unknown."""
        self.to_renew.pop(lease, None)
        if lease.renewal:  # if that landed later, it would undo this
            await asyncio.wait([lease.renewal])
        with contextlib.suppress(StoreUnavailable):
            await self._storage.run(Change.ABANDON, self._update(lease, Update(Change.ABANDON, status)), lease.trace)
        self._on_finished(lease.claim.ref)

    def _completion(self, lease: Lease, recording: Recording) -> Write:
        status, lines, body, receiver = recording.status, recording.lines, recording.body, recording.delivered_to
        if body is None or body.file is None:
            return partial(
                self._complete, lease, StoredResponse(status, lines, bytes(body.data) if body else None, receiver)
            )
        storage = self._storage
        give_up = monotonic() + lease.rules.give_up_after
        first = True

        async def write_large() -> bool:
            nonlocal first
            hurried, first = first, False
            if hurried and storage.failing and storage.large.locked():
                raise StoreUnavailable("the store is failing")  # don't queue with a client waiting
            try:
                async with storage.large:
                    return await self._complete(lease, StoredResponse(status, lines, await body.read(), receiver))
            except Unreadable:
                raise
            except (StoreUnavailable, OSError) as error:
                if monotonic() <= give_up or not lease.holds():
                    raise StoreUnavailable(str(error)) from None
            # The store takes renewals, but never this body.
            return await self._complete(lease, StoredResponse(status, b"", None, receiver))

        return write_large

    def _complete(self, lease: Lease, response: StoredResponse) -> Awaitable[bool]:
        claim = lease.claim
        payload = self._storage.sealer.seal(response, claim.ref, claim.fingerprint)
        self._storage.count_toward_quota(claim, len(payload))
        return self._update(lease, Update(Change.COMPLETE, response.status, payload, int(lease.ttl * 1000)))

    async def _keep_trying(self, claim: Claim, change: Change, write: Write, lease: Lease | None) -> None:
        pause, longest, bugs = 0.0, self.duration / 8, 0
        let_go_at = monotonic() + _RENEWED_LONGER + (lease.rules.give_up_after if lease else 0)
        try:
            if lease:
                self.to_renew[lease] = None
            while bugs < _TRIES_AFTER_A_BUG:
                await (asyncio.sleep(pause) if pause < longest else self._turn(claim, longest))
                if lease and monotonic() > let_go_at:
                    self.to_renew.pop(lease, None)
                try:
                    owned = await self._storage.run(change, write())
                except Unreadable:
                    owned = False
                except Exception as error:
                    if not isinstance(error, StoreUnavailable):
                        logger.exception("A write failed inside the gateway")
                        bugs += 1
                    pause = min(pause * 4 or _FIRST_RETRY, longest)
                    continue
                for turn in self._turns.pop(self._store.part_of(claim.ref), ()):  # that part is back
                    wake(turn)
                self._written(claim, change, owned, lease)
                return
        finally:
            if lease:
                self.to_renew.pop(lease, None)

    def _turn(self, claim: Claim, pause: float) -> asyncio.Future[None]:
        """While a part of the store keeps failing, one write in each pause tries for all of that part's."""
        loop, part = asyncio.get_running_loop(), self._store.part_of(claim.ref)

        def next_in(queue: deque[asyncio.Future[None]]) -> None:
            if self._turns.get(part) is queue:
                wake(queue.popleft())
                loop.call_later(pause, next_in, queue) if queue else self._turns.pop(part)

        if part not in self._turns:
            loop.call_later(pause, next_in, self._turns.setdefault(part, deque()))
        self._turns[part].append(turn := loop.create_future())
        return turn

    def _written(self, claim: Claim, change: Change, owned: bool, lease: Lease | None) -> None:
        self._on_finished(claim.ref)
        if not owned and change is Change.COMPLETE:
            if lease and lease.holds():  # so nobody may have removed it
                self._storage.losses.report()
            message = "A response was not stored: its key has been settled or erased, taken over or lost"
            meta = decode_meta(claim.meta)
            event("response_dropped", message, logging.WARNING, key=meta.key, request_id=meta.request_id)
