"""What one report shows to be so: each cause of trouble, in words."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gateway.http.client.proxies import advice_about
from gateway.telemetry.exposition import Report
from gateway.telemetry.metrics import SILENT_AFTER, Silence

# For what comes in short bursts, in seconds.
LINGER = 3.0


@dataclass
class Condition:
    cause: str
    level: str
    detail: str = ""
    outcome: str | None = None  # what to say of it once it is over, if not the detail
    routes: list[str] = field(default_factory=list)
    private: str = ""  # more of the detail, for those who have the token
    failed: Counter[str] = field(default_factory=Counter)  # requests by route, since it began
    linger: float = 0.0
    since: float = 0.0
    until: float = 0.0


def of_the_store(report: Report) -> Iterator[Condition]:
    health, metrics = report.health, report.metrics
    if not report.store_up:
        yield Condition("store_unavailable", "failing", health.store_trouble or metrics.store_refusal or "")
    elif health.count_trouble and not health.counted:
        yield Condition("uncounted", "note", health.count_trouble)
    if (fullness := min(health.store_fullness or 0, 1)) >= 0.8:
        yield Condition("store_quota", "warning", f"It is {fullness:.0%} full", "")
    if metrics.pending_writes:
        yield Condition("pending", "warning", many(metrics.pending_writes, "write"), "", linger=LINGER)
    if health.missing_replicas and report.store_up:
        yield Condition("replicas", "warning", f"{many(health.missing_replicas, 'replica')} of one primary")


def of_the_api(report: Report) -> Iterator[Condition]:
    health, metrics = report.health, report.metrics
    for upstream, names in metrics.peers_of.items():
        peers, routes = {name: metrics.peers[name] for name in sorted(names)}, health.routes_of.get(upstream, [])
        down = {name: f"{name} {state.trouble}" for name, state in peers.items() if state.trouble}
        # Where there is only one upstream, its routes go without saying.
        where = f", for {some(routes)}" * (len(health.routes_of) > 1)
        if len(down) == len(peers):
            yield Condition("upstream_unreachable", "failing", some(down.values()) + where, some(down) + where, routes)
        elif down:
            detail = f"{len(down)} of {len(peers)}: {some(down.values())}"
            yield Condition("instances", "warning", detail + where, some(down) + where)
    yield from _of_silence({name: state.silence for name, state in metrics.peers.items() if not state.trouble})
    if resenders := sorted(metrics.resenders):
        yield Condition("resender", "note", ". ".join(map(advice_about, resenders)), some(resenders))
    if health.unfenced_routes:
        yield Condition("unfenced", "failing", f"On {some(health.unfenced_routes)}", routes=health.unfenced_routes)


def _of_silence(instances: dict[str, Silence]) -> Iterator[Condition]:
    if frozen := [name for name, silence in instances.items() if silence.total]:
        detail = f"{some(frozen)} has answered nothing for over {SILENT_AFTER:g} s"
        yield Condition("upstream_timeout", "failing", detail, some(frozen))
    together = Silence(False, {})
    for silence in instances.values():
        for route, unanswered in silence.routes.items():
            together.add(route, unanswered)
    if routes := sorted(together.routes, key=together.routes.__getitem__, reverse=True):
        oldest, count = together.routes[routes[0]], sum(one.requests for one in together.routes.values())
        detail = f"{many(count, 'request')} on {some(routes)}. The oldest has waited for {oldest.seconds:.0f} s"
        detail += f", and has the request id {oldest.request_id}"
        yield Condition("upstream_timeout", "warning", detail, f"On {some(routes)}", routes, f"It is {oldest.request}")


def of_the_fences(report: Report, *, only_answered: bool) -> Iterator[Condition]:
    health = report.health
    waiting = f". {many(health.unknown_keys, 'unknown key')} will settle once it answers" * bool(health.unknown_keys)
    fences = {url: one for url, one in report.metrics.fences.items() if one.answered or not only_answered}
    for cause, denied in (("token", True), ("fence", False)):
        if named := {url: one for url, one in fences.items() if one.denied == denied}:
            reasons = some(f"{url}: {one.reason}" for url, one in named.items())
            advice = ". Make `settle.token` the same as the API's" * denied
            yield Condition(cause, "warning", reasons + advice + waiting, some(named), linger=LINGER)


def of_the_gateway(report: Report) -> Iterator[Condition]:
    health = report.health
    if health.workers_silent:
        silent, level = health.workers_silent, "failing" if len(health.workers_silent) >= health.workers else "warning"
        yield Condition("workers", level, f"{len(silent)} of {health.workers}: process {some(map(str, silent))}")
    if not health.workers and not health.draining:
        yield Condition("no_workers", "failing")
    if health.reload_error:
        yield Condition("reload", "warning", health.reload_error, "")
    if health.restart_needed:
        yield Condition("restart", "warning", ", ".join(health.restart_needed))
    if health.draining:
        yield Condition("draining", "warning")


def some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def many(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
