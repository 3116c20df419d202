"""Reads a request's key in the store, and claims it."""

import contextlib
from dataclasses import replace
from time import monotonic

from gateway.core.claims import claim_for
from gateway.core.decide import Decision
from gateway.core.digest import key_digest
from gateway.core.facts import facts_of
from gateway.core.life import State
from gateway.core.records import REMOVE, DecodedRecord, Record
from gateway.engine.keyed import KeyedRequest
from gateway.engine.leases import Lease, Leases
from gateway.engine.metered_store import MeteredStore
from gateway.store.contract import StoreUnavailable, Unreadable
from gateway.store.encoding import decode_meta, is_small
from gateway.store.namespaces import NamespaceGuard

# After this many claims have failed in a row, the gateway says for this many seconds that it takes no new keys.
_FAILURES, _FAILURES_COUNT_FOR = 3, 5.0
_TOO_MANY_PENDING = "too many writes are pending"


class Claimer:
    def __init__(self, storage: MeteredStore, leases: Leases, guard: NamespaceGuard, *, max_pending: int) -> None:
        self.guard = guard
        self._storage = storage
        self._leases = leases
        self._max_pending = max_pending
        self._failures, self._failed_at, self._failure = 0, 0.0, ""

    def must_read_first(self, keyed: KeyedRequest) -> bool:
        """Nearly always the first claim does the reading. But a request that can't run may still get a replay."""
        may_not_run = keyed.upstream.outage.since or self._is_backed_up or self._storage.is_nearly_full
        return bool(may_not_run or keyed.format_1_key or keyed.facts.identity.alias)

    async def read_first(self, keyed: KeyedRequest) -> None:
        """If the request's record is filed under another text of its key, it goes on with that one."""
        facts, others = keyed.facts, []
        if repeated := keyed.format_1_key:
            others.append(
                replace(facts, key_digest=key_digest(repeated), older=await keyed.older_facts(facts, repeated))
            )
        if alias := facts.identity.alias:
            under_alias = facts_of(facts.request, facts.rules, alias, facts.caller)
            others.append(replace(under_alias, older=await keyed.older_facts(under_alias, None)))
        for filed in [*others, facts]:
            keyed.facts = filed
            await self.read(keyed)
            decision = keyed.decide()
            if decision.record or decision.takes_over:
                return

    async def read(self, keyed: KeyedRequest) -> None:
        pending = self._storage.store.read(keyed.ref, keyed.facts.searches)
        self.adopt(keyed, await self._storage.run("peek", pending, keyed.trace))

    def adopt(self, keyed: KeyedRequest, found: list[Record]) -> None:
        """Makes these the records that the next decision rests on, and notes whether a request could be sent now."""
        self._decode(keyed, found)
        # An observed request is forwarded whatever its rehearsal does, so that need not wait for the upstream.
        keyed.progress.upstream_down = bool(keyed.upstream.outage.since) and keyed.facts.rules.mode == "enforce"
        keyed.progress.over_quota = self._storage.is_over_quota(keyed.facts.meta.caller)

    def _decode(self, keyed: KeyedRequest, found: list[Record]) -> None:
        keyed.records, keyed.loaded, keyed.progress.notes = [], None, {}
        for record in found:
            stored = DecodedRecord(record, decode_meta(record.meta))
            if record.state is State.COMPLETED and is_small(record.payload):
                try:
                    stored.response = self._storage.sealer.open(record)
                except Unreadable:
                    stored.response = None  # the step LOAD reports that, if the response is needed
            keyed.records.append(stored)
            keyed.has_seen_a_record = True

    async def claim(self, keyed: KeyedRequest, run: Decision) -> Lease | None:
        """None if the key's records are not those that `run` rests on. The request then has the ones that are there."""
        if self._is_backed_up:
            raise StoreUnavailable(_TOO_MANY_PENDING)
        if not self.guard.passed:  # the store was down when the gateway started
            await self.guard.check()
        facts, leases = keyed.facts, self._leases
        claim = claim_for(facts, run, keyed.records, namespace=keyed.namespace, lease=int(leases.duration * 1000))
        asked_at = monotonic()
        try:
            result = await self._storage.store.claim(claim)
        except BaseException as error:
            self._storage.note("claim", asked_at, keyed.trace, error)
            if not isinstance(error, StoreUnavailable) or error.maybe_applied:
                leases.withdraw(claim)
            if isinstance(error, StoreUnavailable) and not isinstance(error, Unreadable):
                self._failures, self._failed_at, self._failure = self._failures + 1, monotonic(), str(error)
            raise
        self._storage.note("claim", asked_at, keyed.trace)
        if not result.granted:
            self._decode(keyed, result.records)
            return None
        self._failures = 0
        return Lease(claim, facts.rules, keyed.trace, asked_at + leases.duration, facts.ttl, facts.identity.generated)

    async def delete_generated(self, replayed: DecodedRecord) -> None:
        """For a generated key, whose response a fence has given. If this fails, it expires in time."""
        with contextlib.suppress(StoreUnavailable):
            await self._storage.run("release", self._storage.store.overrule(replayed.record, REMOVE))

    @property
    def _is_backed_up(self) -> bool:
        return len(self._leases.pending_writes) >= self._max_pending

    @property
    def refusal(self) -> str | None:
        """Why every new key fails, whatever the store says of itself."""
        if self._failures >= _FAILURES and monotonic() < self._failed_at + _FAILURES_COUNT_FOR:
            return self._failure
        return _TOO_MANY_PENDING if self._is_backed_up else None
