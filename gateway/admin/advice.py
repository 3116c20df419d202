"""Turns what observe mode has found into a few lines for each route, with the setting that would mend each."""

import json
from collections.abc import Iterator

from gateway.admin.views import View
from gateway.config.rule_schema import RuleSettings
from gateway.core.callers.names import Kind, kind_of
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.observed import NO_KEY, WOULD_BE_UNKNOWN, WOULD_DIFFER, Observed

_RELEASE_ON = RuleSettings.model_fields["release_on"].default
# What happened, what to do, and the setting.
_PLAIN: dict[str, tuple[str, str, str | None]] = {
    "key_missing": ("had no key", "Have these clients send one, or let them through", "require_key: false"),
    "key_invalid": ("had a key that is not valid", "Mend the clients, or the route's `key`", None),
    "caller_unverified": ("had no identity that `caller` accepts", "Check the route's `caller`", None),
    "request_too_large": ("had a body over the limit", "Raise `max_request_size`", None),
    "request_in_progress": ("came while the first was running", "Let them wait", "wait: 10s"),
    "key_reused": (
        "reused a key for a different request",
        "If only a time or a signature differs, name it in `fingerprint.ignore`. Otherwise mend the clients",
        None,
    ),
    "outcome_unknown": (
        "retried a key whose outcome would be unknown",
        "A fence or a look-up in `settle` would answer these",
        None,
    ),
}


def report(metrics: Metrics) -> list[View]:
    routes = []
    for name, counts in metrics.routes.items():
        outcomes, findings = counts.outcomes, counts.observed.findings
        keyed = outcomes["would_execute"] + outcomes["would_replay"] + outcomes["would_reject"]
        if keyed or findings:
            routes.append({
                "route": name, "requests": keyed + findings[NO_KEY], "duplicates": outcomes["would_replay"],
                "turned_away": outcomes["would_reject"], "findings": list(_findings(counts.observed)),
            })  # fmt: skip
    return sorted(routes, key=lambda route: -route["turned_away"])


def _findings(observed: Observed) -> Iterator[View]:
    def finding(name: str, count: int, *, what: str, advice: str, setting: str | None = None) -> View:
        return {"finding": name, "count": count, "what": what, "advice": advice, "setting": setting}

    for name, count in observed.findings.most_common():
        if name == "caller_changed":
            what, advice, setting = _about_callers(observed)
            yield finding(name, count, what=f"would be turned away: {what}", advice=advice, setting=setting)
        elif name == NO_KEY:
            advice = "Have these clients send one, or name where theirs is in `key`"
            yield finding(name, count, what="had no key, and would not be protected", advice=advice)
        elif name == WOULD_BE_UNKNOWN:
            advice = "Each needs a person, unless the route has `settle`"
            yield finding(name, count, what="would leave a key unknown", advice=advice)
        elif name == WOULD_DIFFER:
            advice = "That is right where the API refuses duplicates itself"
            yield finding(name, count, what="would be replayed with another status than the API gave", advice=advice)
        else:
            what, advice, setting = _PLAIN.get(name, (f"would get {name}", "See docs/errors.md", None))
            yield finding(name, count, what=f"would be turned away: they {what}", advice=advice, setting=setting)
    got_past = {pair: count for pair, count in observed.statuses.items() if pair[0] >= 400 > pair[1]}
    if statuses := sorted({str(first) for first, _ in got_past}):
        named = " or ".join(statuses)
        yield finding(
            "retry_succeeded",
            sum(got_past.values()),
            what=f"succeeded after a first {named}, and would not be sent",
            advice=f"Only if the API has done nothing whenever it answers {named}, add that to `release_on`",
            setting=f"release_on: [{', '.join([*_RELEASE_ON, *statuses])}]",
        )


def _about_callers(observed: Observed) -> tuple[str, str, str | None]:
    names = [name for name, _ in observed.fields.most_common(10)]
    parts = {name: name.partition(":") for name in names}
    strays = [
        name
        for name, (place, _, own) in parts.items()
        if place in ("header", "cookie") and kind_of(place, own.encode("latin-1")) is Kind.OTHER
    ]
    what, advice, setting = f"their {' or '.join(names) or 'credentials'} changed between attempts", [], None
    if strays:
        advice.append(f"If {' and '.join(strays)} can't tell one caller from another, ignore that")
        setting = f"caller: {{ignore: {json.dumps(strays)}}}"
    if strays != names or not names:
        advice.insert(0, "For credentials that get refreshed, use `caller.auth` or `caller.jwt`")
    return what, ". ".join(advice), setting
