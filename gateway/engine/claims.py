"""Asks the store for a key, and waits while another request has it."""

from time import monotonic

from gateway.core import answers
from gateway.core.life import Claim, Verdict
from gateway.engine.keyed import KeyedRequest, taking_over
from gateway.engine.leases import Lease, LeaseRenewer
from gateway.engine.sink import ResponseSink
from gateway.engine.storage import Storage
from gateway.engine.waiters import Waiters
from gateway.engine.writes import Writes
from gateway.store.contract import Found, StoreUnavailable, Unreadable
from gateway.telemetry.trace import Trace


class NoStore(Exception):
    """The store failed before it showed whether the key has a record. Only then does `on_store_error` apply."""


class Claims:
    def __init__(
        self, storage: Storage, *, renewer: LeaseRenewer, writes: Writes, waiters: Waiters, max_pending: int
    ) -> None:
        self._storage = storage
        self._renewer = renewer
        self._writes = writes
        self._waiters = waiters
        self._max_pending = max_pending

    async def take_or_wait(
        self, keyed: KeyedRequest, claim: Claim, *, sink: ResponseSink, trace: Trace
    ) -> Lease | Found:
        """The lease, or the record that stands in its way once `wait` is over."""
        try:
            found = await self._ask(keyed, claim, trace)
        except Unreadable:
            raise
        except StoreUnavailable:
            raise NoStore from None
        if not isinstance(found, Lease) and _may_take_over(keyed, found):
            found = await self._ask(keyed, taking_over(claim, found), trace)
        if isinstance(found, Lease) or found.verdict is not Verdict.BUSY:
            return found

        free = (Verdict.CLAIMED, Verdict.UNKNOWN) if keyed.rules.retry_unknown else (Verdict.CLAIMED,)
        started = monotonic()
        try:
            while (left := started + keyed.rules.wait - monotonic()) > 0 and not sink.client.gone:
                seen = await self._waiters.wait(claim, sink.client, seconds=left, free=free)
                if seen is None:
                    break
                found = await self.take(keyed, claim, trace) if seen.verdict in free else seen
                if isinstance(found, Lease) or found.verdict is not Verdict.BUSY:
                    return found
        finally:
            trace.waited += monotonic() - started
        raise answers.in_progress()

    async def take(self, keyed: KeyedRequest, claim: Claim, trace: Trace) -> Lease | Found:
        found = await self._ask(keyed, claim, trace)
        if not isinstance(found, Lease) and _may_take_over(keyed, found):
            return await self._ask(keyed, taking_over(claim, found), trace)
        return found

    async def _ask(self, keyed: KeyedRequest, claim: Claim, trace: Trace) -> Lease | Found:
        storage = self._storage
        if self._writes.pending >= self._max_pending:
            # No new work while so much is unwritten. Replays need no write.
            found = await storage.run("peek", storage.store.peek(claim), trace)
            if found.verdict is Verdict.CLAIMED:
                raise StoreUnavailable("too many writes are pending")
            return found
        asked_at = monotonic()
        try:
            found = await storage.run("claim", storage.store.claim(claim), trace)
        except BaseException as error:
            if not isinstance(error, StoreUnavailable) or error.maybe_applied:
                self._writes.withdraw(claim)
            raise
        if found.verdict is Verdict.CLAIMED:
            return self._renewer.hold(keyed, claim, asked_at=asked_at, trace=trace)
        return found


def _may_take_over(keyed: KeyedRequest, found: Found) -> bool:
    return found.verdict is Verdict.UNKNOWN and keyed.rules.retry_unknown
