"""Turns refusals, and what observe mode has found, into a few lines for each route, with the settings that help."""

from collections import Counter
from collections.abc import Iterator, Mapping

from gateway.admin.views import View
from gateway.core.advice import lines
from gateway.core.advice.callers import cause_of, merged
from gateway.core.advice.requests import SAYING_NOT_ACTED, about_dropped_forwarding
from gateway.telemetry.observed import (
    FORWARDING_DROPPED,
    NO_KEY,
    NOT_JUDGED,
    RETRY_SUCCEEDED,
    WOULD_BE_UNKNOWN,
    WOULD_DIFFER,
    WOULD_SPARE,
    Cause,
    Observed,
    Refusals,
)

_OF_AN_EXAMPLE = ("time", "client", "key", "method", "path", "request_id")
_NOT_REFUSED = {
    NO_KEY: ("had no key, and would not be protected", "Have these clients send one, or name where theirs is in `key`"),
    NOT_JUDGED: ("could not be judged, since the store was down", "Their duplicates are not counted here"),
    WOULD_BE_UNKNOWN: ("would leave a key unknown", "Each needs a person, unless the route has `settle`"),
    WOULD_SPARE: (
        "were retries that failed, and would be replayed",
        "They may have run twice, which enforcing would prevent",
    ),
    WOULD_DIFFER: (
        "would be replayed with another status than the API gave",
        "That is right where the API refuses duplicates itself",
    ),
}
# What happened, and what to do, where the refusal has brought no advice of its own.
PLAIN = {
    "key_missing": ("had no key", "Have these clients send one, or name where theirs is in `key`"),
    "key_invalid": ("had a key that is not valid", "Fix the clients, or the route's `key`"),
    "request_too_large": ("had a body over the limit", "Raise `max_request_size`"),
    "response_not_stored": ("retried a request whose response was over the limit", "Raise `max_response_size`"),
    "request_in_progress": ("came while the first was running, and it outlasted their `wait`", "Raise `wait`"),
    "outcome_unknown": (
        "retried a key whose outcome would be unknown",
        "A fence or a look-up in `settle` would answer these",
    ),
}


def report(routes: Mapping[str, Observed], *, examples: bool) -> list[View]:
    """Examples have keys and addresses, so they are not for everyone."""
    views = []
    for name, observed in routes.items():
        outcomes, findings = observed.outcomes, []
        keyed = outcomes["would_execute"] + outcomes["would_replay"] + outcomes["would_reject"]
        for about, finding in _findings(observed):
            seen = observed.examples.get(about, []) if examples else []
            findings.append(finding | {"examples": [{n: getattr(one, n) for n in _OF_AN_EXAMPLE} for one in seen]})
        views.append({
            "route": name, "since": observed.since,
            "requests": keyed + observed.findings[NO_KEY] + observed.findings[NOT_JUDGED],
            "duplicates": outcomes["would_replay"], "turned_away": outcomes["would_reject"],
            "refused": sum(refusals.count for cause, refusals in observed.refusals.items() if cause.enforced),
            "findings": findings,
        })  # fmt: skip
    return sorted(views, key=lambda route: (-route["refused"], -route["turned_away"], route["route"]))


def _findings(observed: Observed) -> Iterator[tuple[str | Cause, View]]:
    findings = observed.findings.copy()
    for cause, refusals in sorted(observed.refusals.items(), key=lambda item: (-item[1].count, item[0])):
        yield cause, _about_refusals(cause, refusals)
        if not cause.enforced:
            findings[_code_of(cause)] -= refusals.count
    for name, count in sorted((+findings).items(), key=lambda item: (-item[1], item[0])):
        if name in _NOT_REFUSED:
            yield name, _finding(name, count, *_NOT_REFUSED[name])
        else:
            what, advice = PLAIN.get(name, (f"would get {name}", "See docs/errors.md"))
            yield name, _finding(name, count, f"would be turned away: they {what}", advice)
    if statuses := sorted(observed.got_past):
        what = f"succeeded after a first {' or '.join(map(str, statuses))}, and would not be sent"
        advice = f"{SAYING_NOT_ACTED}. Or, if such an answer has a header of its own, put this in the route"
        setting = lines.releasing(observed.release_on, statuses)
        yield RETRY_SUCCEEDED, _finding(RETRY_SUCCEEDED, observed.got_past.total(), what, advice, setting)
    repeats = {tool: outcomes.total() - outcomes["would_execute"] for tool, outcomes in observed.tools.items()}
    for tool, count in (+Counter(repeats)).most_common():
        what = f"of {observed.tools[tool].total():,} calls of {tool} repeated a call whose result may not have arrived"
        advice = "List it in `tools` if it changes anything. A tool that only reads needs no protection"
        yield f"tool {tool}", _finding("tool_repeated", count, what, advice)
    if count := observed.forwarding_dropped:
        what = "lost their forwarding headers, such as X-Forwarded-Proto, because `trusted_proxies` is empty"
        peers = [peer for peer, _ in observed.untrusted_proxies.most_common(3)]
        yield FORWARDING_DROPPED, _finding(FORWARDING_DROPPED, count, what, *about_dropped_forwarding(peers))


def _finding(name: str, count: int, what: str, advice: str, setting: str | None = None) -> View:
    return {"finding": name, "count": count, "what": what, "advice": advice, "setting": setting}


def _code_of(cause: Cause) -> str:
    return "key_reused" if cause.finding == "key_collision" else cause.finding


def _about_refusals(cause: Cause, refusals: Refusals) -> View:
    why = cause.words or cause_of(cause.finding, [name for name, _ in refusals.fields.most_common(10)])
    if callers := [caller for caller, _ in refusals.callers.most_common(6)]:
        why += f" (callers {', '.join(callers)}{' and more' * (len(refusals.callers) > len(callers))})"
    fate = "would not be protected" if cause.finding == NO_KEY else "would be turned away"
    what = f"got {_code_of(cause)}: {why}" if cause.enforced else f"{fate}: {why}"
    advice, setting = merged(refusals.advice) if refusals.advice else ("See docs/errors.md", None)
    return _finding(cause.finding, refusals.count, what, advice, setting)
