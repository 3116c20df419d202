"""What is so just now, in words: one line for each cause, the most harmful first. And what has been, with its time."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import monotonic

from gateway.admin.failures import Failures, Spell
from gateway.admin.views import View
from gateway.http.client.proxies import advice_about
from gateway.telemetry.exposition import Report
from gateway.telemetry.metrics import SILENT_AFTER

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
    "token": ("A fence refuses the gateway's token", "A fence refused the gateway's token"),
    "fence": ("A fence gives no usable answer", "A fence gave no usable answer"),
    "5xx": ("The API answers 5xx", "The API answered 5xx"),
    "outcome_unknown": ("Requests end with no sure answer", "Requests ended with no sure answer"),
    "store_quota": ("The store is nearly full", "The store was nearly full"),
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
# For what comes in short bursts, in seconds. If it is back soon after it has ended, it has never ended.
_LINGER, _SAME_WITHIN = 3.0, 5.0


@dataclass
class Condition:
    cause: str
    level: str
    detail: str = ""
    outcome: str | None = None  # what to say of it once it is over, if not the detail
    routes: list[str] = field(default_factory=list)
    linger: float = 0.0
    since: float = 0.0
    until: float = 0.0


class Conditions:
    def __init__(self) -> None:
        self._failures = Failures()
        self._present: dict[str, Condition] = {}
        self._ended: deque[Condition] = deque(maxlen=20)
        self._counters: dict[str, tuple[int, int, float]] = {}  # its value, that before its spell, and when it grew
        self._started = time.time()

    def note(self, report: Report) -> None:
        now, found = time.time(), {one.cause: one for one in self._find(report)}
        for cause, spell in self._failures.note(report.metrics).items():
            _add_failures(found, cause, spell)
        for cause, before in self._present.items():
            if cause not in found and now >= before.until + before.linger:
                self._ended.appendleft(before)
        for cause, one in found.items():
            earlier = self._present.get(cause)
            if not earlier and (earlier := next((e for e in self._ended if _is_resumed(e, one, now)), None)):
                self._ended.remove(earlier)
            one.since, one.until = earlier.since if earlier else now, now
        self._present = {cause: one for cause, one in self._present.items() if now < one.until + one.linger} | found

    def present(self) -> list[View]:
        order = sorted(self._present.values(), key=lambda one: (LEVELS.index(one.level), [*_CAUSES].index(one.cause)))
        return [_view(one, _CAUSES[one.cause][0], one.detail) | {"routes": one.routes} for one in order]

    def past(self) -> list[View]:
        """The latest first."""
        details = ((one, one.detail if one.outcome is None else one.outcome) for one in self._ended)
        ended = [_view(one, _CAUSES[one.cause][1], detail) for one, detail in details]
        start = Condition("started", "note", since=self._started, until=self._started)
        return [*ended, _view(start, "The gateway started", "All counts here are from then on")]

    def _grown(self, name: str, value: int, *, busy: object = False, lasting: float = _LINGER) -> int:
        """By how much a counter has grown in its present spell."""
        last, base, at = self._counters.get(name, (0, 0, -lasting))
        if value > last or busy:
            at = monotonic()
        elif monotonic() > at + lasting:
            base = last
        self._counters[name] = max(value, last), base, at
        return max(value, last) - base

    def _find(self, report: Report) -> Iterator[Condition]:
        yield from _of_the_store(report)
        yield from _of_the_api(report)
        yield from _of_the_gateway(report)
        health, metrics = report.health, report.metrics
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


def _of_the_store(report: Report) -> Iterator[Condition]:
    health, metrics = report.health, report.metrics
    if not report.store_up:
        yield Condition("store_unavailable", "failing", health.store_trouble or metrics.store_refusal or "")
    elif health.count_trouble and not health.counted:
        yield Condition("uncounted", "note", health.count_trouble)
    if (fullness := min(health.store_fullness or 0, 1)) >= 0.8:
        yield Condition("store_quota", "warning", f"It is {fullness:.0%} full", "")
    if metrics.pending_writes:
        yield Condition("pending", "warning", many(metrics.pending_writes, "write"), "", linger=_LINGER)
    if by_hand := health.stuck - (health.unanswered_keys if metrics.fences else 0):
        yield Condition("by_hand", "warning", f"{many(by_hand, 'key')} to resolve or release", "")


def _of_the_api(report: Report) -> Iterator[Condition]:
    health, peers = report.health, report.metrics.peers
    down = [f"{name} {state.trouble}" for name, state in peers.items() if state.trouble]
    silent = {name: state.silence for name, state in peers.items() if any(state.silence) and not state.trouble}
    if down and len(down) == len(peers):
        yield Condition("upstream_unreachable", "failing", _some(down), _some(peers))
    elif down:
        names = _some(name for name, state in peers.items() if state.trouble)
        yield Condition("instances", "warning", f"{len(down)} of {len(peers)}: {_some(down)}", names)
    if frozen := [name for name, silence in silent.items() if silence.total]:
        detail = f"{_some(frozen)} has answered nothing for over {SILENT_AFTER:g} s"
        yield Condition("upstream_timeout", "failing", detail, _some(frozen))
    elif silent:
        count = many(sum(silence.waiting for silence in silent.values()), "request")
        detail = f"{count} at {_some(silent)} for over {SILENT_AFTER:g} s, while others are answered"
        yield Condition("upstream_timeout", "warning", detail, _some(silent))
    if resenders := sorted(report.metrics.resenders):
        yield Condition("resender", "note", ". ".join(map(advice_about, resenders)), _some(resenders))
    if health.unfenced_routes:
        yield Condition("unfenced", "failing", f"On {_some(health.unfenced_routes)}", routes=health.unfenced_routes)
    waiting = f". {many(health.unknown_keys, 'unknown key')} will settle once it answers" * bool(health.unknown_keys)
    for cause, denied in (("token", True), ("fence", False)):
        # An API that is away has its own line.
        fences = {url: one for url, one in report.metrics.fences.items() if one.answered or not (down or frozen)}
        if named := {url: one for url, one in fences.items() if one.denied == denied}:
            reasons = _some(f"{url}: {one.reason}" for url, one in named.items())
            advice = ". Make `settle.token` the same as the API's" * denied
            yield Condition(cause, "warning", reasons + advice + waiting, _some(named), linger=_LINGER)


def _of_the_gateway(report: Report) -> Iterator[Condition]:
    health = report.health
    if health.workers_silent:
        yield Condition("workers", "failing", f"{health.workers_silent} of {health.workers}")
    if not health.workers and not health.draining:
        yield Condition("no_workers", "failing")
    if health.reload_error:
        yield Condition("reload", "warning", health.reload_error, "")
    if health.restart_needed:
        yield Condition("restart", "warning", ", ".join(health.restart_needed))
    if health.draining:
        yield Condition("draining", "warning")


def _add_failures(found: dict[str, Condition], cause: str, spell: Spell) -> None:
    """Failed requests join the line of the condition that explains them."""
    if cause == "outcome_pending":
        cause = next((name for name in ("token", "fence") if name in found), "outcome_unknown")
    one = found.setdefault(cause, Condition(cause, spell.level))
    one.level = min(one.level, spell.level, key=LEVELS.index)
    one.routes = [route for route, _ in spell.routes.most_common()]
    share = f", {spell.share:.0%} of theirs" if 0.01 <= spell.share < 0.995 else ""
    if (quiet := monotonic() - spell.failed_at) > 2 * _LINGER:
        share += f". The last was {quiet:.0f} s ago"
    failed = f"{many(spell.routes.total(), 'request')} failed on {_some(one.routes)}"
    one.outcome = ". ".join(filter(None, [one.detail if one.outcome is None else one.outcome, failed]))
    one.detail = ". ".join(filter(None, [one.detail, failed + share]))


def _is_resumed(ended: Condition, one: Condition, now: float) -> bool:
    return ended.cause == one.cause and one.level != "working" and now < ended.until + _SAME_WITHIN


def _view(one: Condition, text: str, detail: str) -> View:
    return {
        "cause": one.cause,
        "level": one.level,
        "text": text,
        "detail": detail,
        "since": one.since,
        "until": one.until,
    }


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def many(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
