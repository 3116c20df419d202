"""One try at settling one unknown attempt. Each ends in a compare-and-set on its record, or changes nothing."""

import logging
import time
from enum import Enum, auto
from typing import NamedTuple

from gateway.core.facts import Facts
from gateway.core.http.headers import no_content, to_lines
from gateway.core.life import Change
from gateway.core.records import TOKEN_OF, Meta, Record, StoredResponse, Update, release_update
from gateway.core.rules import Rules
from gateway.core.settling import LookupRule, NotActed, SuppliedResponse
from gateway.engine.metered_store import MeteredStore
from gateway.engine.settling.asking import Fence, Paused, Unanswered, look_up
from gateway.engine.settling.marks import RouteMarks
from gateway.http.client.upstream import Upstream
from gateway.store.contract import Result, result_of
from gateway.store.encoding import Sealer, decode_meta
from gateway.telemetry.log import Throttled, event
from gateway.telemetry.metrics import Metrics


class Settlement(Enum):
    DONE = auto()  # the record has been settled, by us or by another
    LATER = auto()
    FENCE_REJECTED = auto()  # the fence is up, and doesn't answer for it
    NEEDS_A_PERSON = auto()


class UnknownAttempt(NamedTuple):
    token: bytes
    meta: Meta
    age: float  # for how many seconds it had been unknown before the question, so that this never overstates
    record: Record | None  # None if that has gone, while the attempt's client still waits

    @classmethod
    def of(cls, record: Record) -> "UnknownAttempt":
        meta = decode_meta(record.meta)
        return cls(meta.erased_token or record.token, meta, record.age / 1000, record)


class Answer(NamedTuple):
    settlement: Settlement
    not_acted: bytes = b""  # the token of an attempt that is proven not to have acted


def update_to_settle(record: Record, response: SuppliedResponse | None, *, by: str, sealer: Sealer) -> Update:
    """With no `response` it is released. Either way it lives at least as long as it would have."""
    meta = decode_meta(record.meta)
    if response is None:
        return release_update(record, meta, by=by, at=int(time.time() * 1000))
    stored = StoredResponse(response.status, to_lines(response.headers), response.body)
    payload = sealer.seal(stored, record.ref, record.fingerprint)
    return Update(Change.COMPLETE, response.status, payload, meta.ttl, int(record.expires or 0), TOKEN_OF[by])


class Settler:
    def __init__(self, storage: MeteredStore, marks: RouteMarks, metrics: Metrics) -> None:
        self._storage = storage
        self._marks = marks
        self._metrics = metrics
        self._errors = Throttled()

    async def by_fence(self, attempt: UnknownAttempt, fence: Fence) -> Answer:
        try:
            answer = await fence.ask(attempt.token.hex(), attempt.meta)
        except Paused:
            return Answer(Settlement.LATER)
        except Unanswered as error:
            self._failed("fence", attempt.meta, error)
            return Answer(Settlement.FENCE_REJECTED if error.refused else Settlement.LATER)
        if isinstance(answer, SuppliedResponse):
            return await self._apply(attempt, _kept(answer, fence.rules), by="fence")
        if await self._storage.run("load", self._marks.has(attempt.meta.route)):
            return Answer(Settlement.NEEDS_A_PERSON)
        return await self._apply(attempt, None, by="fence")

    async def by_lookup(self, attempt: UnknownAttempt, retry: Facts, server: Upstream) -> Answer:
        rules, rule = retry.rules, retry.rules.settle
        assert isinstance(rule, LookupRule)
        try:
            answer = await look_up(retry, rule, server)
        except Unanswered as error:
            self._failed("lookup", attempt.meta, error)
        else:
            if isinstance(answer, SuppliedResponse):
                return await self._apply(attempt, _kept(answer, rules), by="lookup")
            assert answer is NotActed.SO_FAR
            if rule.release_after is not None and attempt.age >= rule.release_after:
                return await self._apply(attempt, None, by="lookup")
        return Answer(Settlement.LATER if attempt.age < rules.patience else Settlement.NEEDS_A_PERSON)

    async def _apply(self, attempt: UnknownAttempt, response: SuppliedResponse | None, *, by: str) -> Answer:
        """With no `response` it did not act, and this is the only place where that becomes a proof."""
        storage, record, meta = self._storage, attempt.record, attempt.meta
        if record is None and response:
            return Answer(Settlement.NEEDS_A_PERSON)
        if response and meta.erased:
            response = SuppliedResponse(response.status, [], None)
        if record is not None:
            action = "resolve" if response else "release"
            update = update_to_settle(record, response, by=by, sealer=storage.sealer)
            result, why = await result_of(storage.run("settle", storage.store.overrule(record, update)))
            if result is not Result.REFUSED:
                event(
                    "audit",
                    f"The {by} {'may have ' * bool(why)}{action}d a key",
                    by=by,
                    action=action,
                    result=result,
                    key=meta.key,
                    id=record.ref.id.hex(),
                    route=meta.route,
                    was="unknown",
                    status=response and (response.status or None),
                    request_id=meta.request_id,
                )
            if why:
                raise why
            self._metrics.settled[by, action] += result is Result.DONE
        return Answer(Settlement.DONE, b"" if response else attempt.token)

    def _failed(self, by: str, meta: Meta, error: Unanswered) -> None:
        self._metrics.settle_errors[by] += 1
        message = f"The {by} did not settle a key: {error}"
        self._errors.event("settle_error", message, logging.WARNING, key=meta.key, route=meta.route)


def _kept(response: SuppliedResponse, rules: Rules) -> SuppliedResponse:
    if rules.status_only:
        status = response.status or 200
        return SuppliedResponse(status, no_content(status), b"")
    return (
        SuppliedResponse(response.status, [], None) if len(response.body or b"") > rules.max_response_size else response
    )
