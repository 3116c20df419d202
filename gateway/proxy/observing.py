"""`mode: observe`: forwards everything, and counts what `enforce` would have done."""

import asyncio
from time import monotonic

from gateway.core.admission import ReadBody, Refuse
from gateway.core.life import Outcome, Verdict, outcome_of
from gateway.core.problems import Problem
from gateway.engine import hearing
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
    forwarding = Forwarding(
        hearing.readable(request, rules), unidentified.route, upload=unidentified.upload, sink=sink, trace=trace
    )
    if isinstance(step, Refuse) or not await _read(unidentified):
        await forwarding.run()
        trace.outcome = "would_reject"
        return

    # The claim runs beside the request, so that neither a slow store nor a slow JWKS holds it up.
    judging = asyncio.create_task(_judge(engine, unidentified, step, trace=trace))
    exchange, failed = forwarding.exchange, False
    says: Outcome | None = Outcome.ACTED  # after a timeout too: `enforce` would have listened on

    async def on_head() -> None:
        nonlocal says
        body = await hearing.hear_body(exchange, rules) if hearing.needs_body(exchange, rules) else None
        says = hearing.judge(exchange, request, rules, body)

    try:
        await forwarding.run(on_head)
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
            if forwarding.cut and says is Outcome.ACTED:
                says = None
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
    except (StoreUnavailable, ClientLeft):
        return "passed", None
    if isinstance(found, Lease):
        return "would_execute", found
    waits = found.verdict is Verdict.BUSY and keyed.rules.wait > 0
    same = has_same_caller(claim, found, keyed.rules.caller) and not changed_fields(keyed, claim, found)
    return "would_replay" if waits or same else "would_reject", None
