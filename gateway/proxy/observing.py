"""`mode: observe`: forwards everything, and lets the engine rehearse what `enforce` would have done.

The rehearsal is `Engine.protect` itself. It has a namespace of its own, its answer goes nowhere, and where it would
send the request, it is handed the exchange that has been forwarded anyway.
"""

import asyncio
from functools import partial
from time import monotonic
from types import SimpleNamespace
from typing import cast

from gateway.aio.spool import Spool
from gateway.core.admission import ReadBody, Refuse
from gateway.core.callers.matching import cookies_set, masked
from gateway.core.errors import messages
from gateway.core.http.forwarding import Delivery
from gateway.core.http.headers import from_lines, to_lines
from gateway.core.life import Outcome
from gateway.core.outcomes import MAX_JUDGED
from gateway.core.problems import Problem
from gateway.engine.attempt import asking_for_a_readable_response
from gateway.engine.engine import Engine, NoStore
from gateway.engine.keyed import KeyedRequest
from gateway.engine.leases import Lease, Leases, Recording
from gateway.engine.notes import Notes
from gateway.engine.sink import ResponseSink
from gateway.engine.watched_attempt import WatchedAttempt
from gateway.http.asgi import Client
from gateway.proxy.identifying import IncomingRequest
from gateway.proxy.passing import Forwarding
from gateway.proxy.upload import ClientLeft
from gateway.store.contract import StoreUnavailable, observed
from gateway.telemetry.observed import NO_KEY, NOT_JUDGED, WOULD_BE_UNKNOWN, WOULD_DIFFER, WOULD_SPARE
from gateway.telemetry.trace import Trace


class Observation:
    def __init__(self, engine: Engine, incoming: IncomingRequest) -> None:
        self._engine, self._incoming = engine, incoming
        route, upload, sink, trace = incoming.route, incoming.upload, incoming.sink, incoming.trace
        request = asking_for_a_readable_response(incoming.request, route.rules)
        self.forwarding = Forwarding(request, route, upload=upload, sink=sink, trace=trace)
        self.answered = asyncio.Event()  # the real client has had all that it will get
        self.failed = False  # and that was an error of the gateway's
        self.outcome: Outcome | None = None  # if the rehearsal has run it
        self.answered_at = 0.0
        self._rehearsal_trace = Trace(trace.route, trace.request_id, None, trace.started)

    async def run(self, step: Refuse | ReadBody) -> None:
        if refusal := step.problem if isinstance(step, Refuse) else await self._refusal_of_its_body():
            await self.forwarding.run(self._engine.outage_queue)
            trace = self._incoming.trace
            trace.outcome, trace.reason, trace.diagnosis = "would_reject", refusal.code, refusal.diagnosis
            return
        assert isinstance(step, ReadBody)
        # The rehearsal runs beside the request, so that neither a slow store nor a wait holds it up.
        rehearsal = asyncio.create_task(self._rehearse(step))
        self.forwarding.exchange.keep_up_to = MAX_JUDGED
        try:
            failure = None
            try:
                await self.forwarding.run(self._engine.outage_queue, observed=True)
            except ClientLeft:
                pass
            except Problem as problem:
                self.failed, failure = True, problem.detached()
            if failure:
                await self._incoming.sink.refuse(failure)
            self.answered_at = monotonic()
            self.answered.set()
            self.report(*await rehearsal)
        finally:
            rehearsal.cancel()
            self.forwarding.exchange.abort()

    async def _refusal_of_its_body(self) -> Problem | None:
        try:
            await self._incoming.read_body()
        except Problem as problem:
            return problem.detached()
        return None

    async def _rehearse(self, step: ReadBody) -> tuple[str, str | None, int]:
        """What to `report`."""
        trace, keyed, namespace = self._rehearsal_trace, None, observed(self._engine.namespace)
        real = self._incoming
        nobody = SimpleNamespace(gone=False, head=real.sink.client.head, send=_drop, respond=lambda *_: True)
        sink = ResponseSink(cast(Client, nobody), trace)
        incoming = IncomingRequest(real.request, real.route, real.upload, real.body_worker, sink, trace)
        try:
            if not (keyed := await incoming.identify(step, namespace)):
                await incoming.holds_back(self._engine.notes, namespace)
                call = incoming.sink.call
                return "passed", NO_KEY if not call or call.is_protected else None, 0
            if await self._engine.protect(keyed, partial(_ObservedAttempt, notes=self._engine.notes, observation=self)):
                return "would_execute", None, 0
        except Problem as problem:
            problem.detached()
            if not self.outcome:
                trace.diagnosis = problem.diagnosis
                first = keyed.decide().record if keyed and problem.code == "outcome_unknown" else None
                return "would_reject", problem.code, first.record.status if first else 0
        except (NoStore, StoreUnavailable):
            return "passed", NOT_JUDGED, 0
        except ClientLeft:
            return "passed", None, 0
        if not self.outcome:
            return "would_replay", None, trace.status
        unknown = self.outcome in (Outcome.AMBIGUOUS_RESPONSE, Outcome.NO_RESPONSE)
        return "would_execute", WOULD_BE_UNKNOWN if unknown and not incoming.route.rules.retry_unknown else None, 0

    def report(self, outcome: str, reason: str | None, first_status: int) -> None:
        """Only the first call counts. A request that has failed keeps its error as its outcome."""
        trace, rehearsed, status = self._incoming.trace, self._rehearsal_trace, self.forwarding.exchange.status
        trace.key, trace.tool, trace.store, trace.reason = rehearsed.key, rehearsed.tool, rehearsed.store, reason
        trace.decision, trace.diagnosis = rehearsed.decision, rehearsed.diagnosis
        if status and not self.failed:
            trace.outcome, trace.first_status = outcome, first_status
            if outcome == "would_replay" and first_status not in (0, status):
                trace.reason = WOULD_DIFFER
        elif outcome == "would_replay":
            trace.reason = WOULD_SPARE
        trace.finish(early=True, at=self.answered_at)


class _ObservedAttempt(WatchedAttempt):
    def __init__(
        self, keyed: KeyedRequest, lease: Lease, leases: Leases, notes: Notes, observation: Observation
    ) -> None:
        super().__init__(keyed, lease, leases, notes)
        self._observation = observation

    async def send(self) -> None:
        observation = self._observation
        await observation.answered.wait()
        self._exchange, self._sink.client.gone = observation.forwarding.exchange, True
        if self._exchange.delivery is Delivery.NOT_SENT:
            raise messages.unreachable()
        if self._exchange.wire and observation.failed:  # its log line can't wait for a late response
            observation.report("would_execute", None, 0)
        self._exchange.rewind()
        await self._listen()

    async def _judge_body(self, body: Spool | None) -> Outcome | None:
        """Only the start of a large one has been kept."""
        return await super()._judge_body(body) if body and body.size == self._exchange.received else Outcome.ACTED

    def _note_leaving(self) -> None:
        """Its own client is nobody."""

    def _to_store(self, body: Spool | None) -> Recording:
        """Only what decides a retry's answer: the status, whether there is a body, and digests of the cookies."""
        observation, client = self._observation, self._sink.client
        in_time = observation.forwarding.received_in_time
        client.gone = observation.failed or (in_time is not None and in_time < self._exchange.received)
        whole = super()._to_store(body)
        client.gone = True  # it was the real one's for that moment
        cookies = [
            (b"Set-Cookie", one.name + b"=" + masked(value)) for one, value in cookies_set(from_lines(whole.lines))
        ]
        return Recording(whole.status, to_lines(cookies), whole.body and Spool(), whole.delivered_to)

    def close(self) -> None:
        self._observation.outcome = self.outcome
        super().close()

    def _log(self, name: str, message: str, level: int) -> None:
        """No real key is in trouble."""


async def _drop(_: object) -> None:
    pass
