"""One event loop's proxy, engine and store, put together."""

import asyncio
import logging
import os
from typing import TYPE_CHECKING

from gateway.config.schema import Settings
from gateway.engine.engine import Engine
from gateway.engine.metered_store import MeteredStore
from gateway.proxy.app import Proxy
from gateway.proxy.body_worker import BodyWorker
from gateway.proxy.route_table import RouteTable
from gateway.runtime.listening import capacity
from gateway.store.encoding import Sealer
from gateway.store.opening import make_store
from gateway.telemetry.log import Log, event
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.reporting import Reporter

if TYPE_CHECKING:
    from gateway.telemetry.tracing import Spans


class Service:
    def __init__(self, settings: Settings, log: Log) -> None:
        self._metrics = Metrics()
        self._body_worker = BodyWorker()
        self._spans = _spans()
        self._reporter = Reporter(log, self._metrics, self._spans.export if self._spans else None)
        self.store = make_store(settings.store)
        storage = MeteredStore(self.store, Sealer(settings.store.encryption_keys), self._metrics)
        places, streams, _ = capacity(settings.limits)
        self.engine = Engine(storage, settings, self._metrics, max_in_flight=places)
        self.proxy = Proxy(
            RouteTable(settings),
            engine=self.engine,
            body_worker=self._body_worker,
            reporter=self._reporter,
            limits=settings.limits.model_copy(update={"max_in_flight": places, "max_streams": streams}),
        )
        self._metrics.expect(self.proxy.routes.names)
        self.proxy.routes.start()

    async def open_store(self) -> None:
        await self.store.open()
        await self.engine.claimer.guard.check()

    def swap(self, routes: RouteTable) -> None:
        before, self.proxy.routes = self.proxy.routes, routes
        self._metrics.expect(routes.names)
        routes.start()
        before.retire(routes)

    def metrics(self) -> Metrics:
        self._reporter.flush()
        snapshot = Metrics()
        snapshot.add(self._metrics)
        snapshot.in_flight, snapshot.streams = self.proxy.places.requests, self.proxy.places.streams
        snapshot.waiting = self.engine.duplicates.count
        snapshot.holding = len(self.engine.outage_queue)
        snapshot.examining = self._body_worker.count
        snapshot.pending_writes = len(self.engine.leases.pending_writes)
        snapshot.store_refusal = self.engine.claimer.refusal
        snapshot.observing = self.proxy.routes.observing
        for upstream in self.proxy.routes.upstreams:
            for group in upstream.groups:
                for name, state in group.states().items():
                    snapshot.add_instance(name, state)
                    snapshot.peers_of.setdefault(upstream.shown, set()).add(name)
        snapshot.resenders = self.proxy.routes.resenders
        snapshot.fences = self.proxy.routes.fences.troubles()
        return snapshot

    async def close(self, seconds: float) -> None:
        """Gives unwritten responses `seconds` more to reach the store."""
        self._reporter.flush()
        await self.engine.close(seconds)
        self.proxy.routes.retire()
        await self.store.close()
        self._body_worker.close()
        if self._spans:
            await asyncio.to_thread(self._spans.close)


def _spans() -> "Spans | None":
    """The standard variables turn them on."""
    setting = os.environ.get
    exporter = setting("OTEL_TRACES_EXPORTER", "")
    endpoint = setting("OTEL_EXPORTER_OTLP_ENDPOINT") or setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not (exporter or endpoint) or exporter == "none" or setting("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    protocol = setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or setting("OTEL_EXPORTER_OTLP_PROTOCOL")
    if exporter not in ("", "otlp") or protocol not in (None, "", "http/protobuf"):
        event("tracing_off", "No spans are sent: only OTLP with http/protobuf is built in", logging.WARNING)
        return None
    try:
        from gateway.telemetry.tracing import Spans
    except ImportError:
        event("tracing_off", "No spans are sent: they need pip install 'oncegate[otel]'", logging.WARNING)
        return None
    return Spans()
