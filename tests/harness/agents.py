"""What agents and their tools have seen, and the checks of it that the simulation and the chaos run share."""

import itertools
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from math import inf

TIMED_OUT = "Request timed out"


@dataclass
class ToolCall:
    id: str
    user: str
    session: str
    item: str
    sent: float
    gave_up: float = inf  # from when on its gateway must know that
    patience: float = 4.5  # seconds, from docs/agents.md
    cancelled: bool = False
    in_calm: bool = False  # it is the last of three that followed each other at once, after the faults had ended
    answered_id: str | None = None
    run: str | None = None  # whose result it got
    has_notice: bool = False
    refusal: str | None = None
    ran: str | None = None  # what that refusal says

    def read(self, body):
        """Of a whole answer, as JSON or as an event stream."""
        message = json.loads(body if body.startswith(b"{") else re.findall(rb"(?m)^data: (.*)", body)[-1])
        self.answered_id, result = message.get("id"), message["result"]
        if refusal := result.get("_meta", {}).get("oncegate/refusal"):
            self.refusal, self.ran = refusal["code"], refusal["ran"]
        else:
            self.run, self.has_notice = result["content"][-1]["text"], len(result["content"]) > 1


@dataclass
class ToolRun:
    id: str
    call: str
    started: float
    earliest_end: float


def result_of(run_id, call_id):
    return json.dumps({"jsonrpc": "2.0", "id": call_id, "result": {"content": [{"type": "text", "text": run_id}]}})


def second_runs(calls, runs):
    """A tool runs again for a user only if its last result can have counted as delivered."""
    by_id, calls_of, runs_of = {call.id: call for call in calls}, defaultdict(list), defaultdict(list)
    for call in calls:
        calls_of[call.user, call.item].append(call)
    for run in sorted(runs, key=lambda run: run.started):
        runs_of[by_id[run.call].user, by_id[run.call].item].append(run)
    for wish, theirs in runs_of.items():
        for first, second in itertools.pairwise(theirs):
            session = by_id[first.call].session
            receivers = [
                call
                for call in calls_of[wish]
                if call.session == session and call.id != second.call and call.sent <= second.started
            ]
            in_time = any(first.earliest_end <= min(call.gave_up, call.sent + call.patience) for call in receivers)
            if first.call == second.call or second.started < first.earliest_end or not in_time:
                yield f"{wish} ran as {second.id}, though nobody can have had the result of {first.id}"


def misplaced_results(calls, runs):
    by_id, source_of = {call.id: call for call in calls}, {run.id: run.call for run in runs}
    for call in calls:
        if (call.run or call.refusal) and call.answered_id != call.id:
            yield f"{call.id} got an answer with the id {call.answered_id}"
        if call.run:
            source = by_id[source_of[call.run]]
            if (source.user, source.session, source.item) != (call.user, call.session, call.item):
                yield f"{call.id} got the result of {source.id}, which is of another user, session or item"
            if call.has_notice == (source is call):
                yield f"{call.id} is told wrongly whether it has run"


def wrong_words(calls, runs):
    ran = {run.call for run in runs}
    for call in calls:
        if call.ran in ("no", "yes") and call.id in ran:
            yield f"{call.id} was told {call.refusal}, but it ran"
        if call.in_calm and call.id not in ran and call.refusal not in ("outcome_unknown", "caller_changed"):
            yield f"{call.id} was meant, and did not run"
