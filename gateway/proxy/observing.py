"""`mode: observe`: forwards everything, and counts what `enforce` would have done."""

import asyncio
from time import monotonic

from gateway.core.admission import ReadBody, Refuse
from gateway.core.life import Outcome, Verdict, outcome_of
from gateway.core.problems import Problem
from gateway.engine.engine import Engine
from gateway.engine.keyed import changed_fields, has_same_caller
from gateway.engine.leases import Lease
from gateway.engine.recording import Recording
from gateway.engine.sink import ResponseSink
from gateway.proxy.identifying import Unidentified
from gateway.proxy.passing import Forwarding
from gateway.proxy.upload import ClientLeft
from gateway.store.contract import StoreUnavailable
from gateway.telemetry.trace import Trace


async def observe(
    engine: Engine, unidentified: Unidentified, step: Refuse | ReadBody, *, sink: ResponseSink, trace: Trace
) -> None:
    request, rules = unidentified.request, unidentified.route.rules
    forwarding = Forwarding(request, unidentified.route, upload=unidentified.upload, sink=sink, trace=trace)
    if isinstance(step, Refuse) or not await _read(unidentified):
        await forwarding.run()
        trace.outcome = "would_reject"
        return

    # The claim runs beside the request, so that neither a slow store nor a slow JWKS holds it up.
    judging = asyncio.create_task(_judge(engine, unidentified, step, trace=trace))
    exchange, failed = forwarding.exchange, False
    try:
        await forwarding.run(hear_head=True)
    except ClientLeft:
        pass
    except Problem as problem:
        failed = True
        await sink.refuse(problem.detached())
    finally:
        answered = monotonic()
        outcome, lease = await judging
        if exchange.status and not failed:
            trace.outcome = outcome
        trace.waited += monotonic() - answered
        if lease:
            says: Outcome | None = None if forwarding.cut else Outcome.ACTED  # a timeout too: `enforce` listens on
            if rules.release_on.matches(request, exchange.status, exchange.headers):
                says = Outcome.NOT_ACTED
            engine.writes.settle_later(lease, outcome_of(exchange.delivery, says), Recording(exchange.status, [], None))


async def _read(unidentified: Unidentified) -> bool:
    try:
        await unidentified.read()
    except Problem as problem:
        problem.detached()
        return False
    return True


async def _judge(
    engine: Engine, unidentified: Unidentified, step: ReadBody, *, trace: Trace
) -> tuple[str, Lease | None]:
    try:
        keyed = await unidentified.examine(step)
        if keyed is None:
            return "passed", None
        claim, found = await engine.claims.take(keyed, engine.observed_claim(keyed), trace)
    except Problem as problem:
        problem.detached()
        return "would_reject", None
    except StoreUnavailable:
        return "passed", None
    if isinstance(found, Lease):
        return "would_execute", found
    waits = found.verdict is Verdict.BUSY and keyed.rules.wait > 0
    same = has_same_caller(claim, found, keyed.rules.caller) and not changed_fields(keyed, claim, found)
    return "would_replay" if waits or same else "would_reject", None
