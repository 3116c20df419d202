"""Keeps the background settler going, under the current settings."""

import asyncio
import contextlib
from time import monotonic

from gateway.aio.tasks import Tasks
from gateway.config.routing import Plan
from gateway.config.schema import Settings
from gateway.core.settling import LookupRule
from gateway.engine.metered_store import MeteredStore
from gateway.engine.settling.asking import SLOW
from gateway.engine.settling.background import BackgroundSettler, Round
from gateway.engine.settling.marks import RouteMarks
from gateway.engine.settling.settler import Settler
from gateway.proxy.route_table import RouteTable
from gateway.store.contract import Store, StoreUnavailable
from gateway.store.encoding import Sealer
from gateway.telemetry.exposition import Health
from gateway.telemetry.metrics import Metrics

_TICK = 0.5
# After a round that settled nothing, the next waits this many times as long as it took.
_REST = 5
_LONGEST_REST = 15.0
_MARKS_EVERY = 2.0


class Settling:
    def __init__(self, store: Store, settings: Settings, health: Health) -> None:
        self.metrics = Metrics()
        self._health = health
        self._marks = RouteMarks(store, settings.store.namespace)
        settler = Settler(
            MeteredStore(store, Sealer(settings.store.encryption_keys), Metrics()), self._marks, self.metrics
        )
        self._background = BackgroundSettler(store, settler, settings.store.namespace)
        self._routes: RouteTable | None = None
        self.use(self.routes_for(settings))

    def routes_for(self, settings: Settings, compiled: list[Plan] | None = None) -> RouteTable | None:
        settles = any(rules.settle != "off" for rules in (settings.defaults, *settings.routes))
        return RouteTable(settings, self._routes, compiled) if settles else None

    def use(self, routes: RouteTable | None) -> None:
        before, self._routes = self._routes, routes
        if before:
            before.retire()
        self._background.reloaded_at = monotonic()
        self._health.recounted.set()
        if self._routes and self._routes.fences:
            self._routes.watch_upstreams()

    async def snapshot(self) -> Metrics:
        if self._routes:
            await self._routes.check(instances=False)
        self.metrics.fences = self._routes.fences.troubles() if self._routes else {}
        return self.metrics

    def start(self, tasks: Tasks) -> None:
        tasks.keep(self._settle_forever)
        tasks.keep(self._watch_marks)

    async def close(self) -> None:
        if self._routes:
            self._routes.retire()
        await self._background.close()

    async def _settle_forever(self) -> None:
        health = self._health
        while True:
            routes, rest = self._routes, 0.0
            health.recounted.clear()
            if routes is None:
                health.stuck_keys, health.unanswered_keys = None, 0
            elif not health.unknown_keys:
                health.stuck_keys = health.unanswered_keys = 0
            else:
                started, result = monotonic(), Round(0, 0, 0)
                lookups = {
                    rules.route: rules.patience for rules in routes.rules if isinstance(rules.settle, LookupRule)
                }
                with contextlib.suppress(StoreUnavailable):
                    result = await self._background.go_round(routes.fences, lookups)
                    health.stuck_keys, health.unanswered_keys = result.stuck, result.unanswered
                rest = 0 if result.settled else min(max(monotonic() - started - SLOW, 0) * _REST, _LONGEST_REST)
            await (asyncio.sleep(_TICK + rest) if routes and health.unknown_keys else health.recounted.wait())

    async def _watch_marks(self) -> None:
        while True:
            with contextlib.suppress(StoreUnavailable):
                fenced = self._routes and self._routes.fences
                self._health.unfenced_routes = sorted(await self._marks.find()) if fenced else []
            await asyncio.sleep(_MARKS_EVERY)
