"""The metrics as Prometheus reads them."""

import asyncio
import platform
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gateway import __version__
from gateway.telemetry.metrics import BOUNDS, Histogram, Metrics
from gateway.telemetry.observed import FINDINGS

_EDGES = [*map(str, BOUNDS), "+Inf"]


@dataclass
class Health:
    """What the main process knows, beside the workers' counts."""

    store: str  # sqlite, redis or postgresql
    store_up: bool = False
    store_trouble: str | None = None
    store_reached: bool = False  # it has answered at least once
    store_fullness: float | None = None
    missing_replicas: int = 0
    store_losses: dict[str, int] = field(default_factory=lambda: {"evicted": 0, "forgot": 0})
    counted: bool = False  # whether the next figures are up to date
    recounted: asyncio.Event = field(default_factory=asyncio.Event)
    count_trouble: str | None = None
    unknown_keys: int = 0
    stuck_keys: int | None = None  # those of them that need a person; None where all do
    unanswered_keys: int = 0  # those of these that wait for a fence
    unfenced_routes: list[str] = field(default_factory=list)
    oldest_unknown: float = 0.0  # seconds
    reload_error: str | None = None
    loaded_at: float = 0.0
    restart_needed: list[str] = field(default_factory=list)  # the settings
    workers: int = 0
    workers_silent: list[int] = field(default_factory=list)  # their process ids
    routes_of: dict[str, list[str]] = field(default_factory=dict)  # by their upstream's URLs
    worker_restarts: int = 0
    draining: bool = False

    @property
    def stuck(self) -> int:
        return self.unknown_keys if self.stuck_keys is None else min(self.stuck_keys, self.unknown_keys)


@dataclass(eq=False)
class Report(Collector):
    metrics: Metrics
    health: Health

    @property
    def store_up(self) -> bool:
        return self.health.store_up and not self.metrics.store_refusal

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        metrics, health = self.metrics, self.health
        requests = CounterMetricFamily("oncegate_requests", "Requests answered.", labels=["route", "outcome"])
        for route, counts in metrics.routes.items():
            for outcome, count in counts.outcomes.items():
                requests.add_metric([route, outcome], count)
        responses = CounterMetricFamily("oncegate_responses", "The upstream's statuses.", labels=["route", "class"])
        observed = CounterMetricFamily("oncegate_observed", "What observe mode found.", labels=["route", "reason"])
        for route, counts in metrics.routes.items():
            for name, count in counts.responses.items():
                responses.add_metric([route, name], count)
            expected = dict.fromkeys(FINDINGS if route in metrics.observing else (), 0)
            found = sum((one.findings for one in counts.observed.values()), Counter[str]())
            for reason, count in (expected | found).items():
                observed.add_metric([route, reason], count)
        tools = CounterMetricFamily(
            "oncegate_tool_calls", "Calls of protected tools.", labels=["route", "tool", "outcome"]
        )
        for route, counts in metrics.routes.items():
            for tool, outcomes in counts.tools.items():
                for outcome, count in outcomes.items():
                    tools.add_metric([route, tool, outcome], count)
        yield from (requests, responses, observed, tools)
        for name, text in (
            ("held", "Requests that waited for the upstream to accept connections."),
            ("resent", "Requests that the gateway sent more than once."),
            ("attempts_spent", "Requests that used up settle.attempts with no answer."),
        ):
            detours = CounterMetricFamily(f"oncegate_{name}", text, labels=["route"])
            for route, counts in metrics.routes.items():
                detours.add_metric([route], counts.detours[name])
            yield detours

        for name, part, text in (
            ("request_duration", "request", "From a request's head to its answer's last byte."),
            ("upstream_duration", "upstream", "From connecting to the upstream to its last byte."),
            ("overhead", "overhead", "The time that the gateway and its store add."),
        ):
            yield _histograms(
                name, text, "route", {route: getattr(counts, part) for route, counts in metrics.routes.items()}
            )
        yield _histograms("store_duration", "Store operations that worked.", "operation", metrics.store)

        errors = CounterMetricFamily("oncegate_store_errors", "Store operations that failed.", labels=["operation"])
        for operation, count in metrics.store_errors.items():
            errors.add_metric([operation], count)
        yield errors
        settled = CounterMetricFamily(
            "oncegate_settled", "Unknown keys that settled themselves.", labels=["by", "action"]
        )
        for labels, count in metrics.settled.items():
            settled.add_metric(labels, count)
        failed = CounterMetricFamily("oncegate_settle_errors", "Questions that got no usable answer.", labels=["by"])
        for by, count in metrics.settle_errors.items():
            failed.add_metric([by], count)
        audits = CounterMetricFamily("oncegate_audits", "What fences said of attempts that acted.", labels=["result"])
        for result, count in metrics.audits.items():
            audits.add_metric([result], count)
        losses = CounterMetricFamily("oncegate_store_losses", "Losses of keys by the store.", labels=["how"])
        for how, count in health.store_losses.items():
            losses.add_metric([how], count + metrics.store_forgot * (how == "forgot"))
        yield from (settled, failed, audits, losses)
        yield GaugeMetricFamily("oncegate_store_fullness", "From 0 to 1, if the store can tell.", health.store_fullness)
        yield CounterMetricFamily("oncegate_worker_restarts", "Workers that died.", health.worker_restarts)

        for name, text, value in (
            ("in_flight", "Requests being worked on, waiting ones included.", metrics.in_flight),
            ("streams", "Open event streams and WebSockets.", metrics.streams),
            ("store_replicas_missing", "Replicas that a Redis primary has lost.", health.missing_replicas),
            ("waiting", "Duplicates that wait for a first request.", metrics.waiting),
            ("holding", "Requests that wait for the upstream to accept connections.", metrics.holding),
            ("examining", "Large bodies that are being compared, or wait for it.", metrics.examining),
            ("pending_writes", "Store writes that failed and are being retried.", metrics.pending_writes),
            ("unknown_keys", "Unresolved unknown keys in the store, whichever gateway ran them.", health.unknown_keys),
            ("stuck_keys", "Those of them that will not be settled without a person.", health.stuck),
            ("unfenced_routes", "Routes whose fence is not trusted.", len(health.unfenced_routes)),
            ("unknown_oldest_age_seconds", "How long the oldest of them has been unknown.", health.oldest_unknown),
            ("store_up", "Whether the store answers, and takes new keys.", self.store_up),
            ("config_last_reload_successful", "Whether the last reload worked.", not health.reload_error),
            ("config_last_reload_success_timestamp_seconds", "When the running rules were loaded.", health.loaded_at),
            (
                "config_restart_needed",
                "Whether the file holds changes that only a restart applies.",
                bool(health.restart_needed),
            ),
            ("workers", "Workers that are serving.", health.workers),
        ):
            yield GaugeMetricFamily(f"oncegate_{name}", text, value)
        up = GaugeMetricFamily("oncegate_peer_up", "Whether every worker uses this instance.", labels=["peer"])
        running = GaugeMetricFamily("oncegate_peer_requests", "Requests running at this instance.", labels=["peer"])
        for peer, state in metrics.peers.items():
            up.add_metric([peer], not state.trouble)
            running.add_metric([peer], state.running)
        yield from (up, running)
        build = GaugeMetricFamily("oncegate_build_info", "Always 1.", labels=["version", "python", "store"])
        build.add_metric([__version__, platform.python_version(), health.store], 1)
        yield build


def _histograms(name: str, text: str, label: str, histograms: dict[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(f"oncegate_{name}_seconds", text, labels=[label])
    for value, histogram in histograms.items():
        family.add_metric([value], list(zip(_EDGES, accumulate(histogram.counts), strict=True)), histogram.total)
    return family
