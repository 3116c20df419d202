"""One check for each promise. They read what the clients and the API saw, and what was left in the calm."""

import itertools
import traceback
from math import inf

from tests.harness import agents
from tests.simulation.loop import Injected

# The gateway's answers that tell a client "this attempt was not run".
_NOT_RUN = {
    "upstream_unreachable", "store_unavailable", "overloaded", "request_in_progress", "key_reused", "caller_changed",
}  # fmt: skip


def _is_promised(world, key):
    """Nothing is promised once a record has gone, under `on_unknown: retry` or a wrong fence, or with no record."""
    unpromised = "retry", "brief", "lying", "keyless", "read", "passing"
    return not world.records.has_forgotten and not key.startswith(unpromised)


def _responses(world):
    """Each request that got the whole of an execution's response, or of a response that none gave."""
    executions = {execution.body.encode(): execution for execution in world.api.executions}
    for request in world.requests:
        if request.whole and not request.code and request.status not in (409, 502):
            yield request, executions.get(request.answer)


def _ran_again(world):
    """Two callers may share a key only if a stable rule has told them apart."""
    acted = [execution for execution in world.api.executions if execution.acted]
    for first, second in itertools.combinations(acted, 2):
        stable = any(world.rules_of(world.request_of(one)).caller.stable for one in (first, second))
        if first.key == second.key and (first.caller == second.caller or not stable):
            yield first, second


def at_most_once(world):
    for first, second in _ran_again(world):
        if _is_promised(world, first.key):
            yield f"{first.key} ran as {first.id} and as {second.id}"


def a_marked_fence_releases_nothing(world):
    for first, second in _ran_again(world):
        marked_at = world.records.marked_at.get(first.key.partition("-")[0])
        if marked_at and marked_at < first.at and not world.records.has_forgotten:
            yield f"{first.key} ran as {first.id} and as {second.id}, though its route was marked"


def a_retry_gets_its_own_record(world):
    for request in world.requests:
        refused = (
            request.final and request.code in ("caller_changed", "key_reused") and _is_promised(world, request.key)
        )
        if refused and world.acted_for(request.key, request.caller, request.body):
            yield f"{request.id} was refused, under the very config that it had run under"


def erased_stays_erased(world):
    for request, source in _responses(world):
        if source and world.erased.get(source.id, inf) < request.at and _is_promised(world, request.key):
            yield f"{request.id} got the response of {source.id}, which had been erased"


def no_resend_without_proof(world):
    for execution in world.api.executions:
        route = execution.key.partition("-")[0]
        most = 2 if route == "read" else world.rules[route].attempts
        if len(execution.earlier) >= most or not (all(execution.earlier) or route == "read"):
            yield f"{execution.request} was sent again, as {execution.id}"


def a_generated_key_acts_once(world):
    for request in world.requests:
        executions = [execution for execution in world.api.executions if execution.request == request.id]
        if request.key.startswith("keyless") and executions:
            if sum(one.acted for one in executions) > 1 or len({one.sent_key for one in executions}) > 1:
                yield f"{request.id} acted twice, or had two keys"
            if request.code and (request.headers[b"X-Should-Retry"] == b"true" or b"Retry-After" in request.headers):
                yield f"{request.id} had been sent, and was asked to retry"


def exact_replay(world):
    bodies = {request.id: request.body for request in world.requests}
    for request, source in _responses(world):
        replayed, settled = (name in request.headers for name in (b"Idempotent-Replayed", b"Oncegate-Settled"))
        compares = world.rules_of(request).identity.compares_content
        if source is None or source.key != request.key:
            yield f"{request.id} got a response that the API never gave to its key"
        elif bodies[source.request] != request.body and _is_promised(world, request.key) and compares:
            yield f"{request.id} got the response to another request"
        elif not settled and replayed == (source.request == request.id):
            yield f"{request.id} has the wrong Idempotent-Replayed"
        elif replayed and not source.acted:
            yield f"{request.id} got a replay of a request that did not act"


def no_leak(world):
    for request, source in _responses(world):
        if source and source.caller != request.caller:
            yield f"{request.id} by {request.caller} got the response of {source.caller}"


def no_guess(world):
    acted = {execution.request for execution in world.api.executions if execution.acted}
    for request in world.requests:
        if request.code in _NOT_RUN and request.id in acted and not request.key.startswith("lying"):
            yield f"{request.id} was told {request.code}, but it acted"
        if request.final and (request.code == "request_in_progress" or not request.whole):
            yield f"{request.id} got no answer, though the faults had ended"


def exactly_once(world):
    held = {source.key for request, source in _responses(world) if source and source.acted and request.status == 201}
    held |= {execution.key for execution in world.api.executions if execution.id in world.erased}
    for key in world.key_names.values():
        if key.startswith("fenced") and _is_promised(world, key) and not world.left and key not in held:
            yield f"no client has the response of {key}"


def no_false_mark(world):
    if world.records.marked_at.keys() - {"lying"}:
        yield "the audit has marked a route whose fence is right"


def a_tool_runs_once(world):
    if not world.records.has_forgotten:
        yield from agents.second_runs(world.agents.calls, world.agents.runs)


def a_result_goes_only_to_its_own(world):
    yield from agents.misplaced_results(world.agents.calls, world.agents.runs)


def a_model_is_told_the_truth(world):
    yield from agents.wrong_words(world.agents.calls, world.agents.runs)


def no_stray_fault(world):
    for error in world.loop.errors:
        if not isinstance(error, Injected):
            yield "".join(traceback.format_exception(error))


CHECKS = [
    at_most_once,
    a_marked_fence_releases_nothing,
    a_retry_gets_its_own_record,
    erased_stays_erased,
    no_resend_without_proof,
    a_generated_key_acts_once,
    exact_replay,
    no_leak,
    no_guess,
    exactly_once,
    no_false_mark,
    a_tool_runs_once,
    a_result_goes_only_to_its_own,
    a_model_is_told_the_truth,
    no_stray_fault,
]


def violations(world):
    return [*((check.__name__.replace("_", " "), case) for check in CHECKS for case in check(world)), *world.left]


def report(seed, world, lines=60):
    broken = [f"seed {seed}: {promise}: {case}" for promise, case in violations(world)]
    story = [line for line in world.story() if " renew " not in line or "False" in line]
    if len(story) > lines:
        story[lines * 3 // 4 : -lines // 4] = ["    ..."]
    return "\n".join([*broken, f"faults: {', '.join(world.faults) or 'only the API'}", *story])
