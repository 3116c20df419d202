"""A worker's counts. They are plain numbers, which cost little and add up over processes."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.core.problems import KINDS
from gateway.telemetry.observed import Observed, label_for
from gateway.telemetry.trace import MAX_PATH, Trace

OUTCOMES = (
    "executed", "replayed", "released", "passed", "held_back", "client_closed",
    "would_execute", "would_replay", "would_reject", *KINDS,
)  # fmt: skip
# The outcomes of requests that the gateway or the API has failed, and not their client.
FAILURES = frozenset((
    "outcome_unknown", "outcome_pending", "upstream_unreachable", "upstream_timeout", "store_unavailable",
    "store_quota", "auth_unavailable", "overloaded", "internal_error",
))  # fmt: skip
# The outcomes of requests that their client has to mend, or the route's rules.
REFUSALS = frozenset((
    "key_missing", "key_invalid", "key_reused", "caller_changed", "caller_unverified", "request_too_large",
))  # fmt: skip
# Seconds for which an upstream may say nothing before the console does.
SILENT_AFTER = 5.0
_REQUEST_ID = re.compile(rb"(?i)\r\nx-request-id: *([^\r]{0,200})")
STORE_OPERATIONS = ("claim", "peek", "load", "renew", "complete", "release", "abandon", "settle")
CLASSES = ("1xx", "2xx", "3xx", "4xx", "5xx")
_CLASS_OF = {status: CLASSES[min(status // 100, 5) - 1] for status in range(100, 1000)}
DETOURS = ("held", "resent", "attempts_spent")
SETTLERS = ("fence", "lookup")
# A route's series take 6 KB of a scrape.
_EXPECTED_ROUTES = 500
BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0)


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds

    def add(self, other: "Histogram") -> None:
        self.counts = [ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True)]
        self.total += other.total


@dataclass(slots=True)
class RouteCounts:
    outcomes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(OUTCOMES, 0))
    responses: dict[str, int] = field(default_factory=lambda: dict.fromkeys(CLASSES, 0))
    detours: dict[str, int] = field(default_factory=lambda: dict.fromkeys(DETOURS, 0))
    failed: Counter[tuple[str, str]] = field(default_factory=Counter)  # each request once, by its outcome and its cause
    tools: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # their outcomes
    observed: defaultdict[str, Observed] = field(default_factory=lambda: defaultdict(Observed))  # by Rules.version
    request: Histogram = field(default_factory=Histogram)
    upstream: Histogram = field(default_factory=Histogram)
    overhead: Histogram = field(default_factory=Histogram)


class Unanswered(NamedTuple):
    """A route's requests that have waited too long, and the oldest of them."""

    seconds: float
    request: str  # its method and path
    request_id: str
    requests: int = 1

    @classmethod
    def of(cls, head: bytes, seconds: float) -> "Unanswered":
        method, target, *_ = head[:MAX_PATH].decode("latin-1").split(" ", 2)
        request_id = _REQUEST_ID.search(head)
        return cls(
            seconds, f"{method} {target.partition('?')[0]}", request_id[1].decode("latin-1") if request_id else ""
        )


class Silence(NamedTuple):
    total: bool  # it has been asked for SILENT_AFTER, and has answered nothing
    routes: dict[str, Unanswered]

    def add(self, route: str, more: Unanswered) -> None:
        ours = self.routes.get(route)
        self.routes[route] = max(ours, more)._replace(requests=ours.requests + more.requests) if ours else more


class InstanceState(NamedTuple):
    trouble: str  # empty while it is up
    running: int
    silence: Silence


class FenceTrouble(NamedTuple):
    reason: str
    denied: bool  # it doesn't take the token
    answered: bool


class Metrics:
    def __init__(self) -> None:
        self.routes: defaultdict[str, RouteCounts] = defaultdict(RouteCounts)
        self.store = {operation: Histogram() for operation in STORE_OPERATIONS}
        self.store_errors = dict.fromkeys(STORE_OPERATIONS, 0)
        self.store_forgot = 0
        self.settled = {(by, action): 0 for by in SETTLERS for action in ("resolve", "release")}
        self.settle_errors = dict.fromkeys(SETTLERS, 0)
        self.audits = dict.fromkeys(("acted", "not_acted", "error"), 0)
        # Copied in at each scrape from the parts that keep these numbers.
        self.in_flight = 0
        self.streams = 0
        self.waiting = 0
        self.holding = 0
        self.examining = 0
        self.pending_writes = 0
        self.store_refusal: str | None = None  # why every new key fails
        self.observing: set[str] = set()  # routes
        self.resenders: set[str] = set()  # proxies behind the gateway
        self.peers: dict[str, InstanceState] = {}
        self.peers_of: dict[str, set[str]] = {}  # by the upstream's URLs
        self.fences: dict[str, FenceTrouble] = {}  # those whose last question failed, by URL

    def expect(self, routes: list[str]) -> None:
        """Makes series exist before traffic, so that a first error shows as an increase. The last is the default."""
        for route in routes[: _EXPECTED_ROUTES - 1] + routes[-1:]:
            self.routes.setdefault(route, RouteCounts())

    def add_instance(self, name: str, state: InstanceState) -> None:
        if ours := self.peers.get(name):
            silence = Silence(ours.silence.total or state.silence.total, dict(ours.silence.routes))
            for route, unanswered in state.silence.routes.items():
                silence.add(route, unanswered)
            state = InstanceState(ours.trouble or state.trouble, ours.running + state.running, silence)
        self.peers[name] = state

    def count(self, trace: Trace) -> None:
        counts, seconds = self.routes[trace.route], trace.seconds
        counts.outcomes[trace.outcome] += 1
        counts.request.observe(seconds)
        if trace.upstream:
            counts.upstream.observe(trace.upstream)
            if trace.upstream_status:
                counts.responses[_CLASS_OF[trace.upstream_status]] += 1
        if trace.held or trace.attempts > 1 or trace.attempts_spent:
            for name, taken in zip(DETOURS, (trace.held > 0, trace.attempts > 1, trace.attempts_spent), strict=True):
                counts.detours[name] += taken
        if trace.outcome in FAILURES or trace.status >= 500 <= trace.upstream_status:
            counts.failed[trace.outcome, "5xx" if trace.upstream_status >= 500 else trace.outcome] += 1
        if trace.tool:
            counts.tools[label_for(trace.tool, counts.tools)][trace.outcome] += 1
        if trace.sighting:
            counts.observed[trace.sighting.rules].count(trace.sighting)
        overhead = seconds - trace.upstream - trace.waited
        counts.overhead.observe(overhead if overhead > 0 else 0.0)

    def add(self, other: "Metrics", gauges: bool = True) -> None:
        for route, theirs in other.routes.items():
            ours = self.routes[route]
            for outcome, count in theirs.outcomes.items():
                ours.outcomes[outcome] += count
            for name, count in theirs.responses.items():
                ours.responses[name] += count
            for name, count in theirs.detours.items():
                ours.detours[name] += count
            ours.failed.update(theirs.failed)
            for tool, outcomes in theirs.tools.items():
                ours.tools[label_for(tool, ours.tools)].update(outcomes)
            for version, observed in theirs.observed.items():
                ours.observed[version].add(observed)
            ours.request.add(theirs.request)
            ours.upstream.add(theirs.upstream)
            ours.overhead.add(theirs.overhead)
        for operation in STORE_OPERATIONS:
            self.store[operation].add(other.store[operation])
            self.store_errors[operation] += other.store_errors[operation]
        self.store_forgot += other.store_forgot
        for kind in self.settled:
            self.settled[kind] += other.settled[kind]
        for result in self.audits:
            self.audits[result] += other.audits[result]
        for by in SETTLERS:
            self.settle_errors[by] += other.settle_errors[by]
        if gauges:
            self.in_flight += other.in_flight
            self.streams += other.streams
            self.waiting += other.waiting
            self.holding += other.holding
            self.examining += other.examining
            self.pending_writes += other.pending_writes
            self.store_refusal = self.store_refusal or other.store_refusal
            self.observing |= other.observing
            self.resenders |= other.resenders
            self.fences |= other.fences
            self.peers_of |= other.peers_of
            for name, state in other.peers.items():
                self.add_instance(name, state)
