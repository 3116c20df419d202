"""Carries out the steps that core/decide.py names for a keyed request."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from time import monotonic

from gateway.config.schema import Settings
from gateway.core.decide import NEW_KEY, Decision, LastAttempt, Step, without_retry
from gateway.core.errors import messages
from gateway.core.life import State
from gateway.core.problems import Problem
from gateway.core.repeats import Note, note_in
from gateway.engine.attempt import Attempt
from gateway.engine.claimer import Claimer
from gateway.engine.duplicates import WaitingDuplicates
from gateway.engine.foreground_settler import ForegroundSettler
from gateway.engine.keyed import KeyedRequest
from gateway.engine.leases import Lease, Leases
from gateway.engine.metered_store import MeteredStore
from gateway.engine.notes import Notes
from gateway.engine.outages import OutageQueue
from gateway.engine.replay import Replays
from gateway.engine.settling.marks import NO_ECHO, Audit, RouteMarks
from gateway.engine.settling.settler import Settler
from gateway.engine.watched_attempt import WatchedAttempt
from gateway.store.contract import StoreUnavailable, Unreadable
from gateway.store.namespaces import NamespaceGuard
from gateway.telemetry.log import event
from gateway.telemetry.metrics import Metrics

_OVERTAKES_BY = 0.2


class NoStore(Exception):
    """The store failed before it showed whether the key has a record. Only then does `on_store_error` apply."""


class Engine:
    def __init__(self, storage: MeteredStore, settings: Settings, metrics: Metrics, *, max_in_flight: int) -> None:
        self.namespace = settings.store.namespace
        self.outage_queue = OutageQueue(most=max_in_flight // 2)
        self.duplicates = WaitingDuplicates(storage)
        self.leases = Leases(storage, settings.store.lease, on_finished=self.duplicates.wake)
        self.claimer = Claimer(
            storage,
            self.leases,
            NamespaceGuard(storage.store, settings.store),
            max_pending=settings.limits.max_in_flight,
        )
        self.notes = Notes(storage)
        self._replays = Replays(storage, self.notes)
        self._marks = RouteMarks(storage.store, self.namespace)
        self._audit = Audit(self._marks, metrics, workers=settings.workers)
        self._settler = ForegroundSettler(storage, Settler(storage, self._marks, metrics))

    async def protect(
        self, keyed: KeyedRequest, new_attempt: Callable[[KeyedRequest, Lease, Leases], Attempt] | None = None
    ) -> bool:
        """Nothing else sends a protected request. It returns True for one that is to pass through instead.

        Raises Problem for the gateway's own answers, and NoStore if the key's records could not be looked for.
        """
        attempt: Attempt | None = None  # the last one
        keyed.wait_until = monotonic() + keyed.facts.rules.wait
        if keyed.facts.identity.generated:
            keyed.sink.reword = partial(without_retry, keyed.progress)
        try:
            try:
                decision = NEW_KEY
                if self.claimer.must_read_first(keyed):
                    await self.claimer.read_first(keyed)
                    decision = keyed.decide()
                while True:
                    keyed.trace.decision = decision.reason
                    match decision.step:
                        case Step.RUN:
                            if lease := await self.claimer.claim(keyed, decision):
                                if attempt:
                                    attempt.close()
                                attempt = (new_attempt or self._new_attempt)(keyed, lease, self.leases)
                                async with attempt:
                                    await attempt.send()
                                    if attempt.echo_missing:
                                        await self._marks.set(keyed.facts.meta, NO_ECHO)
                                if await self._answer_if_clear(keyed, attempt):
                                    return False
                        case Step.REPLAY:
                            assert decision.record
                            await self._replays.send(keyed, decision.record)
                            if keyed.facts.identity.generated:
                                await self.claimer.delete_generated(decision.record)
                            return False
                        case Step.LOAD:
                            assert decision.record
                            await self._replays.load(keyed, decision.record)
                        case Step.READ_NOTE:
                            await self._read_note(keyed, decision)
                        case Step.PASS:
                            if not await self.notes.write(
                                keyed.namespace, decision.note, Note.OVERLAPPED, keyed.facts.rules.note_ttl
                            ):
                                raise StoreUnavailable("a note was not written in time")
                            return True
                        case Step.WAIT:
                            assert decision.record
                            if (found := await self.duplicates.wait(keyed, decision.record)) is not None:
                                self.claimer.adopt(keyed, found)
                        case Step.HOLD:
                            if not await self._hold(keyed):
                                return False
                        case Step.SETTLE:
                            await self._settler.ask(keyed, decision.record, attempt)
                            await self.claimer.read(keyed)
                        case Step.READ_OLDER:
                            keyed.facts.older = await keyed.older_facts(keyed.facts, None)
                            await self.claimer.read(keyed)
                        case Step.OWN_ANSWER:
                            assert attempt
                            await attempt.answer(
                                released=keyed.progress.last_attempt is LastAttempt.NOT_ACTED_WITH_ERROR
                            )
                            return False
                        case Step.STOP:
                            return False
                        case Step.GIVE_UP | Step.REFUSE:
                            raise _refusal(keyed, decision)
                    decision = keyed.decide()
            except StoreUnavailable as error:
                if keyed.progress.last_attempt is not LastAttempt.NONE_SENT:
                    raise messages.pending() from None  # it may be neither forwarded nor called unsent
                if not keyed.has_seen_a_record and not isinstance(error, Unreadable):
                    raise NoStore from None
                raise
            except asyncio.CancelledError:
                pass
            # The drain has run out.
            if attempt:
                await attempt.answer_at_once()
            raise asyncio.CancelledError
        finally:
            if attempt:
                attempt.close()

    def _new_attempt(self, keyed: KeyedRequest, lease: Lease, leases: Leases) -> Attempt:
        if keyed.facts.identity.call or keyed.facts.meta.listener:
            return WatchedAttempt(keyed, lease, leases, self.notes)
        return Attempt(keyed, lease, leases)

    async def _read_note(self, keyed: KeyedRequest, decision: Decision) -> None:
        assert decision.record
        record = decision.record.record
        since = record.created + decision.note_since
        note = note_in(await self.notes.read(keyed.namespace, decision.note), since)
        if not note and record.state is State.IN_FLIGHT:  # a retry can overtake its client's cancellation
            await asyncio.sleep(_OVERTAKES_BY)
            note = note_in(await self.notes.read(keyed.namespace, decision.note), since)
        keyed.progress.notes[decision.note] = note

    async def _answer_if_clear(self, keyed: KeyedRequest, attempt: Attempt) -> bool:
        """False if the attempt was not sent, or has to be settled first. The request's progress then says which."""
        if not attempt.was_sent:
            keyed.records, keyed.progress.upstream_down = [], True
            return False
        if attempt.awaits_settling:
            keyed.wait_until = monotonic() + keyed.facts.rules.wait
            await self.claimer.read(keyed)
            return False
        await attempt.answer()
        if attempt.surely_acted:
            self._audit.offer(keyed.facts.meta, attempt.claim.token, keyed.fences)
        return True

    async def _hold(self, keyed: KeyedRequest) -> bool:
        """False if its client has left. The time does not count against its `wait`."""
        started, outage, seconds = monotonic(), keyed.upstream.outage, keyed.facts.rules.reconnect_for
        keyed.held_since = keyed.held_since or started
        if not await self.outage_queue.wait(
            outage, keyed.sink.client, keyed.trace, since=keyed.held_since, seconds=seconds
        ):
            return False
        keyed.wait_until += monotonic() - started
        await self.claimer.read(keyed)
        return True

    async def close(self, seconds: float) -> None:
        """Gives unwritten responses `seconds` more to reach the store."""
        await asyncio.gather(self.leases.close(seconds), self.notes.close(seconds))
        await self._settler.close()
        await self._audit.close()
        await self._marks.close()
        await self.duplicates.close()


def _refusal(keyed: KeyedRequest, decision: Decision) -> Problem:
    """The client's answer. What the operator needs to know goes to the log."""
    facts, trace = keyed.facts, keyed.trace
    if decision.step is Step.GIVE_UP:
        trace.attempts_spent = True
        message = "A request has used up its attempts, and none got an answer. It may be what stops the API"
        names = {"key": facts.meta.key, "route": facts.meta.route, "request_id": facts.meta.request_id}
        event("attempts_spent", message, logging.WARNING, **names, attempts=keyed.progress.attempts)
    assert decision.problem
    return decision.problem
