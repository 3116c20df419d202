"""What the gateway tells a client: what happened, and what to do."""

from datetime import UTC, datetime

from gateway.core.problems import Diagnosis, Problem
from gateway.core.rules import Rules

_FOR_THE_OPERATOR = (
    "For the operator, `oncegate report` and this request's log line name what differs, and what to do about it."
)


def time_of(milliseconds: float) -> str:
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"


def key_missing(rules: Rules) -> Problem:
    return Problem(
        "key_missing",
        f"This route needs an idempotency key ({rules.identity.key}). Nothing was run. "
        "Send a unique key, such as a UUID, and the same one with each retry.",
    )


def too_large(rules: Rules) -> Problem:
    limit = rules.max_request_size
    return Problem("request_too_large", f"The body may have at most {limit:,} bytes on this route. Nothing was run.")


def in_progress() -> Problem:
    return Problem(
        "request_in_progress", "A request with this key is still running. Retry with the same key to get its response."
    )


def repeated_at_once() -> Problem:
    detail = "An equal request was made a moment ago, and is still running. Send this again once that has its answer."
    return Problem("repeated_at_once", detail)


def first_did_not_act() -> Problem:
    return Problem("upstream_unreachable", "The request that this one waited for did not act. It is safe to retry.")


def not_for_guests() -> Problem:
    return Problem(
        "caller_changed",
        "An equal request has already been answered, and this one was not run. It has no credential, so it may be "
        "someone else's, and is not shown that answer. Check whether it took effect.",
    )


def overlapped() -> Problem:
    return Problem(
        "caller_changed",
        "Several equal requests ran at the same time, and it can't be told which of them this one retries. It was not "
        "run, and is shown none of their answers. Send it as a new request if it should run again.",
    )


def key_reused() -> Problem:
    return Problem(
        "key_reused",
        "This key was used for a different request. Method, host, path, query, media type and body are compared, "
        "with the headers that override them. "
        "This request was not run: repeat the first one exactly, or use a new key for a new operation.",
    )


def key_collision() -> Problem:
    return Problem(
        "key_reused",
        "This key was used here for a different request, with other credentials, cookies or headers, and this one was "
        "not run. Either that was your own earlier attempt: then repeat it exactly, or check whether it took effect. "
        f"Or another caller chose the same key: then use a random one, such as a UUID. {_FOR_THE_OPERATOR}",
    )


def caller_changed() -> Problem:
    return Problem(
        "caller_changed",
        "This request has already been answered under this key, for a caller with other credentials, cookies or "
        "headers. It was not sent again, and that answer is shown only to the first caller. Check whether it took "
        f"effect before you use a new key. {_FOR_THE_OPERATOR}",
    )


def not_stored(status: int) -> Problem:
    """`status` is 0 if a fence knows only that the request acted."""
    what = f"has already been answered, with status {status}" if status else "has already taken effect"
    return Problem(
        "response_not_stored",
        f"This request {what}. Its response is not stored: it was too large to keep, or has been erased. "
        "Don't resend it with a new key; fetch the result from the API.",
        original_status=status or None,
    )


def pending() -> Problem:
    return Problem(
        "outcome_pending",
        "An attempt at this request got no clear answer, and the gateway is finding out whether it took effect. "
        "Retry with the same key: you will get its response, or it will run.",
    )


def unknown(*, will_retry: bool, status: int = 0, held_until: float = 0) -> Problem:
    what = "The request may have reached the upstream, and no whole response came back."
    if status:
        what = f"The request was answered with status {status}, which doesn't tell whether it took effect."
    if will_retry:
        advice = "A retry with the same key will run it again."
    elif held_until:
        advice = (
            f"Check with the API whether it took effect. An equal request is refused until {time_of(held_until)}, "
            "and after that it would run again."
        )
    else:
        advice = (
            "It will not be sent again. Don't resend it with a new key: check with the API whether it took effect, "
            "or give the key to the operator, who can settle it."
        )
    problem = Problem("outcome_unknown", f"{what} {advice}", will_retry, status or None)
    problem.held_until = 0 if will_retry else held_until
    return problem


def too_slow() -> Problem:
    return Problem("request_timeout", "The request arrived too slowly, and was dropped. Send it again.")


def unreachable() -> Problem:
    return Problem(
        "upstream_unreachable", "The upstream could not be reached. Nothing was run, so it is safe to retry."
    )


def still_running() -> Problem:
    return Problem(
        "upstream_timeout",
        "The upstream has not answered yet. The request runs on: retry with the same key to get its response.",
    )


def store_unavailable() -> Problem:
    return Problem(
        "store_unavailable",
        "The key's record could not be reached, so this attempt was not run. Retry with the same key.",
    )


def auth_unavailable(what: str, *, cause: str, advice: str) -> Problem:
    problem = Problem("auth_unavailable", f"{what} just now. This attempt was not run; retry with the same key.")
    return problem.because(Diagnosis(problem.code, cause, advice))


def overloaded(why: str) -> Problem:
    return Problem("overloaded", f"The gateway {why}. This attempt was not run; retry with the same key.")


def unprotected(code: str, method: str) -> Problem:
    """With no record, only the method says whether a retry is safe."""
    if method in ("GET", "HEAD", "OPTIONS", "TRACE", "QUERY"):
        what = "did not answer in time" if code == "upstream_timeout" else "gave no whole response"
        return Problem(code, f"The upstream {what}. It is safe to retry.", retry=True)
    return keyless_unknown(timed_out=code == "upstream_timeout")


def keyless_unknown(*, timed_out: bool) -> Problem:
    what = "did not answer in time" if timed_out else "gave no whole response"
    return Problem(
        "upstream_timeout" if timed_out else "outcome_unknown",
        f"The upstream {what}, and may have acted. No key protects this request, so a retry may act twice.",
        retry=False,
    )


def gave_up() -> Problem:
    return Problem(
        "upstream_unreachable",
        "The upstream failed while it had this request, which did not take effect. The gateway has stopped trying.",
        retry=False,
    )


def stopping() -> Problem:
    return overloaded("is stopping")


def over_quota() -> Problem:
    return Problem(
        "store_quota",
        "The gateway's store is nearly full, and this caller has lately added more to it than others have. "
        "This attempt was not run. Slow down, and retry with the same key.",
    )
