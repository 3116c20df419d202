"""`mode: observe`: forwards everything, and counts what `enforce` would have done."""

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from gateway.core.problems import Problem
from gateway.core.states import Verdict
from gateway.engine.call import Call
from gateway.engine.engine import Engine
from gateway.engine.leases import Lease
from gateway.proxy.passing import pass_through
from gateway.proxy.upload import Upload
from gateway.store.contract import Claim, StoreUnavailable
from gateway.upstream.errors import NotSent
from gateway.upstream.reply import Reply

MakeClaim = Callable[[], Coroutine[Any, Any, Claim | None]]


async def observe(engine: Engine, call: Call, upload: Upload, make_claim: MakeClaim) -> None:
    """The claim runs beside the request, so that neither a slow store nor a slow JWKS holds it up."""
    judging = asyncio.create_task(_judge(engine, call, make_claim))
    replies: list[Reply] = []
    cut = False
    try:
        await pass_through(call, upload, replies)
    except Problem as problem:
        cut = problem.code == "outcome_unknown"
        await call.refuse(problem)
    finally:
        answered = monotonic()
        outcome, lease = await judging
        if call.outcome == "passed":
            call.outcome = outcome
        call.waited += monotonic() - answered
        if lease:
            engine.keeper.retries.spawn(_settle(engine, call, lease, replies[0] if replies else None, cut))


async def _judge(engine: Engine, call: Call, make_claim: MakeClaim) -> tuple[str, Lease | None]:
    try:
        claim = await make_claim()
        found = await engine.claim(call, claim) if claim else None
    except Problem:
        return "would_reject", None
    except StoreUnavailable:
        found = None
    if found is None:
        return "passed", None
    if isinstance(found, Lease):
        return "would_execute", found
    waits = found.verdict is Verdict.BUSY and call.rules.wait > 0
    return "would_replay" if waits or found.verdict is Verdict.COMPLETED else "would_reject", None


async def _settle(engine: Engine, call: Call, lease: Lease, reply: Reply | None, cut: bool) -> None:
    keeper, rules = engine.keeper, call.rules
    if (
        reply is None
        or isinstance(reply.error, NotSent)
        or rules.release_on.matches(call.request, reply.status, reply.headers)
    ):
        await keeper.release(lease)
    elif cut:
        await keeper.abandon(lease)
    else:  # a timeout too: `enforce` would have listened on
        ttl = int(rules.ttl * 1000)
        await keeper.settle(
            lease, "complete", lambda: engine.ledger.store.complete(lease.claim, reply.status, b"", ttl)
        )
