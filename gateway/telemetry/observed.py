"""What observe mode has found on one route, and the refusals that have advice. Metrics and reports count alike."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

# Besides the codes of the errors that `enforce` would have given.
WOULD_DIFFER, WOULD_SPARE, WOULD_BE_UNKNOWN, NO_KEY = "would_differ", "would_spare", "would_be_unknown", "no_key"
NOT_JUDGED, RETRY_SUCCEEDED, FORWARDING_DROPPED = "not_judged", "retry_succeeded", "forwarding_dropped"
FINDINGS = (
    WOULD_DIFFER, WOULD_SPARE, WOULD_BE_UNKNOWN, NO_KEY, NOT_JUDGED, "key_missing", "key_invalid", "key_reused",
    "caller_changed", "caller_unverified", "outcome_unknown", "request_in_progress", "request_too_large",
    "response_not_stored",
)  # fmt: skip
# Clients choose the names of their fields.
_MAX_DETAILS, _MAX_TEXT = 100, 4000
_EXAMPLES = 10
# Clients choose the names of tools too, where `tools` has a pattern.
_MAX_TOOLS = 100


class Sighting(msgspec.Struct, kw_only=True):
    """One such request, with the names that its log line has."""

    route: str
    outcome: str
    status: int
    rules: str = ""  # their version
    time: str = ""
    request_id: str = ""
    method: str = ""
    path: str = ""
    key: str | None = None
    tool: str = ""
    client: str | None = None
    reason: str | None = None  # None under `mode: enforce`
    # As in a Diagnosis:
    finding: str | None = None
    cause: str | None = None
    differs: list[str] | None = None
    callers: list[str] | None = None
    advice: str | None = None
    setting: str | None = None

    untrusted_proxy: str | None = None
    first_status: int = 0
    release_on: tuple[str, ...] = ()  # the route's own, if its first status might be added


class Cause(NamedTuple):
    finding: str
    enforced: bool
    words: str  # empty where they would name fields, so that those add up


@dataclass(slots=True)
class Refusals:
    count: int = 0
    fields: Counter[str] = field(default_factory=Counter)
    callers: Counter[str] = field(default_factory=Counter)
    advice: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # each with its setting


@dataclass(slots=True)
class Observed:
    """Under one version of the route's rules."""

    since: str = ""
    outcomes: Counter[str] = field(default_factory=Counter)
    findings: Counter[str] = field(default_factory=Counter)
    refusals: defaultdict[Cause, Refusals] = field(default_factory=lambda: defaultdict(Refusals))
    got_past: Counter[int] = field(default_factory=Counter)  # errors after which a retry succeeded
    release_on: tuple[str, ...] = ()
    untrusted_proxies: Counter[str] = field(default_factory=Counter)
    forwarding_dropped: int = 0
    tools: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # their outcomes
    examples: defaultdict[str | Cause, list[Sighting]] = field(default_factory=lambda: defaultdict(list))  # the latest

    def count(self, seen: Sighting) -> None:
        self.since = self.since or seen.time
        self.outcomes[seen.outcome] += 1
        names: list[str | Cause] = [seen.reason] if seen.reason else []
        if seen.reason:
            self.findings[seen.reason] += 1
        cause = Cause(seen.finding or "", not seen.reason, "" if seen.differs else seen.cause or "")
        if seen.finding and (cause in self.refusals or len(self.refusals) < _MAX_DETAILS):
            names, refusals = [cause], self.refusals[cause]
            refusals.count += 1
            _count(refusals.fields, seen.differs or [])
            _count(refusals.callers, seen.callers or [])
            _count(refusals.advice, [(seen.advice or "", seen.setting)])
        if seen.tool and seen.outcome.startswith("would_"):
            self.tools[label_for(seen.tool, self.tools)][seen.outcome] += 1
            names += [f"tool {label_for(seen.tool, self.tools)}"] * (seen.outcome != "would_execute")
        if seen.untrusted_proxy:
            self.forwarding_dropped += 1
            _count(self.untrusted_proxies, [seen.untrusted_proxy])
            names.append(FORWARDING_DROPPED)
        if seen.first_status >= 400 > seen.status:
            self.got_past[seen.first_status] += 1
            self.release_on = seen.release_on
            names.append(RETRY_SUCCEEDED)
        for name in names:
            self.examples[name] = [*self.examples[name][1 - _EXAMPLES :], seen]

    def add(self, other: "Observed") -> None:
        self.since = min(self.since or other.since, other.since)
        self.outcomes += other.outcomes
        self.findings += other.findings
        self.got_past += other.got_past
        self.untrusted_proxies += other.untrusted_proxies
        self.forwarding_dropped += other.forwarding_dropped
        self.release_on = self.release_on or other.release_on
        for tool, outcomes in other.tools.items():
            self.tools[label_for(tool, self.tools)].update(outcomes)
        for name, examples in other.examples.items():
            self.examples[name] = sorted(self.examples[name] + examples, key=lambda seen: seen.time)[-_EXAMPLES:]
        for cause, theirs in other.refusals.items():
            ours = self.refusals[cause]
            ours.count += theirs.count
            ours.fields += theirs.fields
            ours.callers += theirs.callers
            ours.advice += theirs.advice


def label_for(tool: str, known: Collection[str]) -> str:
    return tool if tool in known or len(known) < _MAX_TOOLS else "(others)"


def _count(counter: Counter[T], details: list[T]) -> None:
    for detail in details:
        if detail in counter or (len(counter) < _MAX_DETAILS and len(str(detail)) <= _MAX_TEXT):
            counter[detail] += 1
