"""What the gateway tells a model about its tool call: what happened, and what to do next. A model knows of no keys."""

from gateway.core.calls import Retold
from gateway.core.errors.messages import time_of
from gateway.core.problems import KINDS, Problem

_SAME = "with the same arguments"
_CHECK = "Check with a tool that only reads, or ask the user"
_UNSURE = f"It is not known whether this call took effect. Don't assume that it did, or that it didn't. {_CHECK}."
_STILL_RUNNING = f"Call again {_SAME} to get its result. That will not run it twice."
# The words, and whether the operation has run: yes, no, running or unknown.
_REFUSALS = {
    "repeated_at_once": (
        "This call was not run, because an equal one was made a moment ago, and is still running. If you meant it "
        "twice, wait for that one's result, and then call again.",
        "running",
    ),
    "request_in_progress": (f"An equal call is still running, and this one was not run. {_STILL_RUNNING}", "running"),
    "outcome_pending": (f"It is being checked whether this call took effect. {_STILL_RUNNING}", "unknown"),
    "caller_changed": (
        "An equal call has already run, and this one was not run. Its result can't be shown here, because it came from "
        f"another session or with no sign-in. {_CHECK}.",
        "yes",
    ),
    "response_not_stored": (
        f"An equal call has already run, and this one was not run. Its result was not kept. {_CHECK}.",
        "yes",
    ),
    "key_reused": (
        "This call was not run. An earlier call had the same id or the same arguments, but differed in something else, "
        f"and may have taken effect. If this is a retry, repeat that call exactly. Otherwise: {_CHECK.lower()}.",
        "unknown",
    ),
}


def about_a_refusal(problem: Problem) -> tuple[str, str]:
    """The words, and whether the operation has run."""
    until = problem.held_until and time_of(problem.held_until)
    held = f" An equal call is refused until {until}, and after that it would run again." if until else ""
    if problem.code in _REFUSALS:
        return _REFUSALS[problem.code][0] + held, _REFUSALS[problem.code][1]
    if problem.code == "upstream_timeout" and problem.retry:
        return f"This call is still running. {_STILL_RUNNING}", "running"
    if problem.code in ("outcome_unknown", "upstream_timeout", "internal_error"):
        return _UNSURE + (held or " Don't call again before that."), "unknown"
    if problem.retry:
        return f"This call was not run: {KINDS[problem.code].title.lower()}. Call again {_SAME} in a moment.", "no"
    return f"This call was not run. {problem.detail}", "no"


def about_a_task(about: Retold, task: str) -> str:
    started = f"An equal call started the task {task} at {time_of(about.ran_at)}, which may have finished or still run"
    return f"This call was not run again. {started}. If you lack its result: {_CHECK.lower()}. {_calling_again(about)}"


def _calling_again(about: Retold) -> str:
    if about.runs_again_in is None:
        return f"Calling again {_SAME} now would not run it either, and would give this result."
    when = f" after {about.runs_again_in:g} seconds" if about.runs_again_in else ""
    return f"If you do want it to happen a second time, call again {_SAME}{when}: that will run it again."


def about_a_replay(about: Retold) -> str:
    again = _calling_again(about)
    return f"This call was not run again. An equal call ran at {time_of(about.ran_at)}, and its result follows. {again}"
