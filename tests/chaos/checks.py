"""One check for each promise. Each yields its violations."""

import statistics
from collections import Counter
from dataclasses import replace
from math import inf

from tests.chaos.faults import OF_THE_API
from tests.harness import agents

# The gateway's answers that tell a client "this attempt was not run".
_NOT_RUN = {
    "upstream_unreachable",
    "store_unavailable",
    "overloaded",
    "auth_unavailable",
    "request_in_progress",
    "key_reused",
    "caller_changed",
}


# Of the route whose clients never retry. Faults follow each other closely, and one cuts requests for half a second.
ATTEMPTS = 10
_A_MOMENT = 0.15


def _never_retried(history):
    return [attempt for attempt in history.attempts if attempt.key.startswith("once")]


def at_most_once(history):
    acted = [execution for execution in history.executions if not execution.declined]
    # Where the API names the callers, they are independent. Elsewhere a key runs once, whoever sends whatever with it.
    runs = Counter((e.key, e.caller if e.key.startswith("stable") else "anyone") for e in acted)
    for (key, value), count in runs.items():
        if count > 1:
            yield f"{key} ran {count} times for {value}"
    for (attempt, key), count in Counter((e.attempt, e.key) for e in history.executions).items():
        if count > (ATTEMPTS if key.startswith("once") else 1 + history.fenced):  # if the fence has said "not acted"
            yield f"attempt {attempt} was sent {count} times"
    yield from agents.second_runs(
        [_as_its_gateway_saw(call, history) for call in history.tool_calls], history.tool_runs
    )


def _as_its_gateway_saw(call, history):
    """It reads a call and sees a hang-up a moment later, or after a freeze. A cancellation also needs the store."""
    late, gave_up = _A_MOMENT, call.gave_up
    for name, (start, end) in zip(history.faults, history.fault_times, strict=False):
        if start <= min(call.gave_up, call.sent + 1) + 1 and call.sent <= end + 1:
            late = max(late, end - call.sent + _A_MOMENT) if "gateway" in name or "worker" in name else late
            gave_up = inf if call.cancelled else gave_up
    return replace(call, gave_up=gave_up + late, patience=call.patience + late)


def exact_replay(history):
    executions = {execution.id: execution for execution in history.executions}
    for attempt in history.attempts:
        if attempt.status and not attempt.code:
            source = executions.get(attempt.execution)
            if source is None or attempt.essence not in (None, source.essence):
                yield f"attempt {attempt.id} got a response that the upstream never sent"
            elif (source.key, source.request) != (attempt.key, attempt.request):
                yield f"attempt {attempt.id} got the response to another request"
            elif attempt.replayed == (source.attempt == attempt.id):
                yield f"attempt {attempt.id} has the wrong Idempotent-Replayed"
            elif attempt.replayed and source.declined:
                yield f"attempt {attempt.id} got a replay of a request that did not act"


def no_leak(history):
    callers = {execution.id: execution.caller for execution in history.executions}
    for attempt in history.attempts:
        if callers.get(attempt.execution, attempt.caller) != attempt.caller:
            yield f"attempt {attempt.id} by {attempt.caller} got the response of {callers[attempt.execution]}"
    # Nor does a caller get it with another field, unless that is harmless or a cookie which this response rewrote.
    attempts = {attempt.id: attempt for attempt in history.attempts}
    sources = {execution.id: attempts[execution.attempt] for execution in history.executions}
    for attempt in history.attempts:
        if attempt.replayed and not attempt.key.startswith("stable") and (first := sources.get(attempt.execution)):
            allowed = [first.fields]
            if attempt.key.startswith("random"):
                allowed.append(first.fields | {"session": f"{first.caller}.{attempt.execution}"})
            if attempt.fields not in allowed:
                yield f"attempt {attempt.id} got the response of {first.id}, which had other headers or cookies"
    yield from agents.misplaced_results(history.tool_calls, history.tool_runs)


def no_guess(history):
    reached = {e.attempt for e in history.executions if not (history.fenced and e.declined)}
    acted = {execution.key for execution in history.executions if not execution.declined}
    for attempt in history.attempts:
        if attempt.code in _NOT_RUN and attempt.id in reached:
            yield f"attempt {attempt.id} was told {attempt.code}, but reached the upstream"
        if attempt.code == "caller_changed" and attempt.key not in acted:
            yield f"attempt {attempt.id} was told that its request had run, and it had not"
        if attempt.final and attempt.code == "request_in_progress":
            yield f"{attempt.key} is still in progress"
        if attempt.code == "internal_error":
            yield f"attempt {attempt.id} made the gateway fail"
    for record in history.unsettled:
        if record["state"] == "in_flight":
            yield f"{record['key']} is in flight with no owner"
    yield from agents.wrong_words(history.tool_calls, history.tool_runs)


def exactly_once(history):
    """With a fence, each operation is in the ledger once, and its client has had that execution's whole response."""
    ledger = [execution for execution in history.executions if not execution.declined]
    runs = Counter((execution.key, execution.caller) for execution in ledger)
    gave_up = {attempt.key for attempt in _never_retried(history) if not attempt.essence or attempt.code}
    ledger = [execution for execution in ledger if execution.key not in gave_up]
    for key, caller in {(attempt.key, attempt.caller) for attempt in history.attempts}:
        if runs[key, caller] != 1 and key not in gave_up:
            yield f"{key} was applied {runs[key, caller]} times for {caller}"
    held = {attempt.execution for attempt in history.attempts if attempt.essence and attempt.status == 201}
    for execution in held.symmetric_difference(execution.id for execution in ledger):
        yield f"execution {execution} {'is not in the ledger' if execution in held else 'never reached its client'}"
    for record in history.unsettled:
        yield f"{record['key']} is left {record['state']}"
    for line in history.marks:
        yield f"a route was marked: {line}"


def no_client_notices(history):
    """While only the API fails."""
    for attempt in _never_retried(history):
        if attempt.status != 201 or not attempt.essence:
            yield f"attempt {attempt.id}, by a client that never retries, got {attempt.code or attempt.status}"


PROMISES = {"at most once": at_most_once, "exact replay": exact_replay, "no leak": no_leak, "no guess": no_guess}


def violations(history):
    promises = PROMISES | ({"exactly once": exactly_once} if history.fenced else {})
    if history.fenced and set(history.faults) <= set(OF_THE_API):
        promises["no client notices"] = no_client_notices
    return {name: list(check(history)) for name, check in promises.items()}


def settling_times(history):
    """From the start of a fault to the settling of each attempt that was open during it. Planned 500s don't count."""
    planned = {execution.attempt for execution in history.executions if execution.status == 500}
    for attempt in history.attempts:
        if attempt.id in history.settled and attempt.id not in planned:
            settled = history.settled[attempt.id]
            starts = [start for start, end in history.fault_times if start <= settled and attempt.sent <= end]
            if starts:
                yield settled - starts[0]


def describe_times(times):
    return f"{len(times):,} keys, {statistics.median(times):.2f} s in the median, {max(times):.2f} s at most"


def figures(history):
    sent = {execution.attempt for execution in history.executions}
    unknown = [record for record in history.unsettled if record["state"] == "unknown" and record["route"] != "/mcp"]
    return {
        "requests": len(history.attempts),
        "keys": len({attempt.key for attempt in history.attempts}),
        "faults": len(history.faults),
        "partitions": sum(name.startswith("partition") for name in history.faults),
        "quick failovers": history.quick_failovers,
        "executions": sum(not execution.declined for execution in history.executions),
        "replays": sum(attempt.replayed for attempt in history.attempts),
        "caller_changed": sum(attempt.code == "caller_changed" for attempt in history.attempts),
        "key_reused": sum(attempt.code == "key_reused" for attempt in history.attempts),
        "tool calls": len(history.tool_calls),
        "tool runs": len(history.tool_runs),
        "tool replays": sum(call.has_notice for call in history.tool_calls),
        "never retried": len(_never_retried(history)),
        "never retried, and failed": sum(1 for _ in no_client_notices(history)),
        "audits": history.audits,
        "settled": len(history.settled),
        "unknown": len(unknown),
        # The cost to users: a person has to release these, though nothing happened.
        "unknown, never arrived": sum(record["request_id"] not in sent for record in unknown),
    }
