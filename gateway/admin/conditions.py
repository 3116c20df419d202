"""What is so just now, in words: one line for each cause, the most harmful first. And what has been, with its time."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import inf
from time import monotonic

from gateway.admin.advice import PLAIN
from gateway.admin.causes import LINGER, Condition, many, of_the_api, of_the_fences, of_the_gateway, of_the_store, some
from gateway.admin.failures import FEW, REFUSED, Failures, Spell, level_of
from gateway.admin.views import View
from gateway.telemetry.exposition import Report

# "working" is what the gateway does by itself. Neither it nor a "note" needs anybody.
LEVELS = ("failing", "warning", "working", "note")
# Each cause as it is and as it was, in the order of their harm.
_CAUSES = {
    "lost": ("The store has lost keys in the last hour", "The store lost keys"),
    "unfenced": ("Work is done outside a fence", "Work was done outside a fence"),
    "no_workers": ("No worker is running", "No worker was running"),
    "workers": ("A worker does not answer", "A worker did not answer"),
    "store_unavailable": ("The store is down, or takes no new keys", "The store was down, or took no new keys"),
    "upstream_unreachable": ("The API can't be reached", "The API could not be reached"),
    "upstream_timeout": ("Requests get no answer from the API", "Requests got no answer from the API"),
    "internal_error": ("The gateway has a bug", "The gateway failed at some requests"),
    "overloaded": ("The gateway is overloaded", "The gateway was overloaded"),
    "auth_unavailable": ("The check of callers fails", "The check of callers failed"),
    REFUSED: ("Most keyed requests are refused", "Most keyed requests were refused"),
    "token": ("A fence refuses the gateway's token", "A fence refused the gateway's token"),
    "fence": ("A fence gives no usable answer", "A fence gave no usable answer"),
    "5xx": ("The API answers 5xx", "The API answered 5xx"),
    "outcome_unknown": ("Requests end with no sure answer", "Requests ended with no sure answer"),
    "store_quota": ("The store is nearly full", "The store was nearly full"),
    "replicas": ("The store has lost a replica", "The store had lost a replica"),
    "instances": ("An instance of the API is down", "An instance of the API was down"),
    "by_hand": ("Unknown keys need a person", "Unknown keys needed a person"),
    "uncounted": ("Unknown keys can't be counted", "Unknown keys could not be counted"),
    "reload": ("The last reload failed, and the old rules run on", "A reload had failed"),
    "pending": ("Writes are waiting for the store, so don't restart this gateway", "Writes waited for the store"),
    "restart": ("Changed settings need a restart", "Changed settings needed a restart"),
    "worker_died": ("A worker has died, and is being replaced", "A worker died, and was replaced"),
    "resender": ("A proxy behind the gateway can send a request again", "A proxy could send a request again"),
    "draining": ("The gateway is stopping", ""),
    "settling": ("Settling unknown keys", "Settled unknown keys"),
    "held": ("Holding requests until the API is back", "Held requests until the API was back"),
    "resent": ("Sending requests again that did not act", "Sent requests again that had not acted"),
}
_LOSS_MATTERS_FOR = 3600.0
# If a cause is back within this many seconds, it has never ended.
_SAME_WITHIN = 5.0
# After an outage, a fence is asked again within the first of these, and its keys are counted again within the second.
_FENCE_RECOVERS, _KEYS_RECOVER = 5.0, 30.0
_EXPLAIN_PENDING = ("token", "fence", "upstream_unreachable", "upstream_timeout")


class Conditions:
    def __init__(self) -> None:
        self._failures = Failures()
        self._present: dict[str, Condition] = {}
        self._ended: deque[Condition] = deque(maxlen=20)
        self._counters: dict[str, tuple[int, int, float]] = {}  # its value, that before its spell, and when it grew
        self._started = time.time()
        self._last_seen: dict[str, float] = {}  # of each cause

    def note(self, report: Report) -> None:
        now, found = time.time(), dict[str, Condition]()
        for one in self._find(report):
            found[one.cause] = _joined(found[one.cause], one) if one.cause in found else one
        self._last_seen |= dict.fromkeys(found, monotonic())
        for cause, spells in self._by_line(self._failures.note(report.metrics), found).items():
            _add_failures(found.setdefault(cause, Condition(cause, "note")), spells)
        for cause, before in self._present.items():
            if cause not in found and now >= before.until + before.linger:
                self._ended.appendleft(before)
            elif cause in found and (over := sorted(set(before.routes).difference(found[cause].routes))):
                failed = Counter({route: before.failed.pop(route, 0) for route in over})
                self._ended.appendleft(
                    replace(before, detail=f"On {some(over)}", outcome=None, routes=over, failed=+failed)
                )
        for cause, one in found.items():
            earlier = self._present.get(cause)
            if not earlier and (earlier := next((e for e in self._ended if _is_resumed(e, one, now)), None)):
                self._ended.remove(earlier)
            one.since, one.until = earlier.since if earlier else now, now
            one.failed |= earlier.failed if earlier else Counter()
        self._present = {cause: one for cause, one in self._present.items() if now < one.until + one.linger} | found

    def _by_line(
        self, spells: dict[tuple[str, str], Spell], found: dict[str, Condition]
    ) -> dict[str, dict[str, Spell]]:
        """Failed requests join the line of the condition that explains them, and end with it."""
        lines: dict[str, dict[str, Spell]] = {}
        for (cause, route), spell in spells.items():
            if cause == "outcome_pending":
                cause = next((name for name in _EXPLAIN_PENDING if name in found), "outcome_unknown")
                if cause == "outcome_unknown" and self._was_seen(_EXPLAIN_PENDING, spell.failed_at - _FENCE_RECOVERS):
                    continue
            if cause != REFUSED or spell.hits_most:  # some refusals are the gateway doing its job
                lines.setdefault(cause, {}).setdefault(route, spell)
        return lines

    def _was_seen(self, causes: Iterable[str], since: float) -> bool:
        return any(self._last_seen.get(cause, -inf) >= since for cause in causes)

    def present(self, *, private: bool = False) -> list[View]:
        order = sorted(self._present.values(), key=lambda one: (LEVELS.index(one.level), [*_CAUSES].index(one.cause)))
        return [
            _view(one, _CAUSES[one.cause][0], _sentences(one.detail, one.private * private)) | {"routes": one.routes}
            for one in order
        ]

    def past(self) -> list[View]:
        """The latest first."""
        ended = [_view(one, _CAUSES[one.cause][1], _in_hindsight(one)) for one in self._ended]
        start = Condition("started", "note", since=self._started, until=self._started)
        return [*ended, _view(start, "The gateway started", "All counts here are from then on")]

    def _grown(self, name: str, value: int, *, busy: object = False, lasting: float = LINGER) -> int:
        """By how much a counter has grown in its present spell."""
        last, base, at = self._counters.get(name, (0, 0, -lasting))
        if value > last or busy:
            at = monotonic()
        elif monotonic() > at + lasting:
            base = last
        self._counters[name] = max(value, last), base, at
        return max(value, last) - base

    def _find(self, report: Report) -> Iterator[Condition]:
        yield from of_the_store(report)
        trouble = list(of_the_api(report))
        yield from trouble
        yield from of_the_gateway(report)
        health, metrics, now = report.health, report.metrics, monotonic()
        # An API that is away has its own line, and its fence gets a moment to be asked again.
        if any(one.cause in ("upstream_unreachable", "upstream_timeout", "instances") for one in trouble):
            self._last_seen["away"] = now
        yield from of_the_fences(report, only_answered=self._was_seen(["away"], now - _FENCE_RECOVERS))
        if metrics.fences:
            self._last_seen["unanswered"] = now
        wait_for_a_fence = health.unanswered_keys * self._was_seen(["unanswered", "away"], now - _KEYS_RECOVER)
        if by_hand := max(health.stuck - wait_for_a_fence, 0):
            yield Condition("by_hand", "warning", f"{many(by_hand, 'key')} to resolve or release", "")
        if self._grown("lost", sum(health.store_losses.values()) + metrics.store_forgot, lasting=_LOSS_MATTERS_FOR):
            yield Condition("lost", "failing", "Their retries will run again", "")
        if self._grown("worker_died", health.worker_restarts):
            yield Condition("worker_died", "warning")

        waiting = health.unknown_keys - health.stuck if health.counted and not metrics.fences else 0
        settled = self._grown("settled", sum(metrics.settled.values()), busy=waiting)
        if settled or waiting:
            done = f"{many(settled, 'key')} by this gateway" if settled else ""
            yield Condition("settling", "working", done and f"{done} so far", done)
        for name, busy in (("held", metrics.holding), ("resent", 0)):
            count = self._grown(name, sum(route.detours[name] for route in metrics.routes.values()), busy=busy)
            if count or busy:
                yield Condition(name, "working", many(count + busy, "request"))


def _joined(one: Condition, other: Condition) -> Condition:
    """Two of one cause."""
    return replace(
        one,
        level=min(one.level, other.level, key=LEVELS.index),
        detail=_sentences(one.detail, other.detail),
        outcome=_sentences(one.outcome or "", other.outcome or ""),
        routes=[*one.routes, *other.routes],
        private=_sentences(one.private, other.private),
    )


def _add_failures(one: Condition, spells: dict[str, Spell]) -> None:
    one.failed = Counter({route: spell.outcomes.total() for route, spell in spells.items()})
    one.outcome = one.detail if one.outcome is None else one.outcome
    levels = {route: "failing" if one.cause == REFUSED else spell.level for route, spell in spells.items()}
    count = sum(spell.failed for spell in spells.values())
    share = count / sum(spell.requests for spell in spells.values())
    # Many quiet routes can show together what none does alone.
    one.level = min(one.level, *levels.values(), level_of(min(share, count / FEW)), key=LEVELS.index)
    # A route with a rare error doesn't turn red because another has many.
    named = [route for route, _ in one.failed.most_common() if levels[route] != "note" or one.level == "note"]
    one.routes = list(dict.fromkeys([*named, *one.routes]))
    failed = _failed(one) + (f", {share:.0%} of theirs" if 0.01 <= share < 0.995 else "")
    quiet = monotonic() - max(spell.failed_at for spell in spells.values())
    one.detail = _sentences(one.detail, failed, f"The last was {quiet:.0f} s ago" * (quiet > 2 * LINGER))
    if one.cause == REFUSED:
        for outcome, count in sum((spell.outcomes for spell in spells.values()), Counter[str]()).most_common():
            advice = f". {PLAIN[outcome][1]}" if outcome in PLAIN else ""
            one.detail = _sentences(one.detail, f"{count:,} got {outcome}{advice}")


def _failed(one: Condition) -> str:
    routes, verb = [route for route, _ in one.failed.most_common()], "refused" if one.cause == REFUSED else "failed"
    return f"{many(one.failed.total(), 'request')} {verb} on {some(routes)}" if routes else ""


def _in_hindsight(one: Condition) -> str:
    return _sentences(one.detail if one.outcome is None else one.outcome, _failed(one))


def _sentences(*parts: str) -> str:
    return ". ".join(filter(None, parts))


def _is_resumed(ended: Condition, one: Condition, now: float) -> bool:
    same = ended.cause == one.cause and (not ended.routes or not set(ended.routes).isdisjoint(one.routes))
    return same and one.level != "working" and now < ended.until + _SAME_WITHIN


def _view(one: Condition, text: str, detail: str) -> View:
    return {
        "cause": one.cause,
        "level": one.level,
        "text": text,
        "detail": detail,
        "since": one.since,
        "until": one.until,
    }
