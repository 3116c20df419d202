"""One event loop's proxy, engine and store, put together."""

from gateway.config.schema import Settings
from gateway.engine.engine import Engine
from gateway.engine.storage import Storage
from gateway.proxy.app import Proxy
from gateway.proxy.examining import Examiner
from gateway.proxy.routes import RouteTable
from gateway.runtime.capacity import capacity
from gateway.store.encoding import Sealer
from gateway.store.opening import make_store
from gateway.telemetry.log import Log
from gateway.telemetry.metrics import Metrics, PeerState


class Service:
    def __init__(self, settings: Settings, log: Log) -> None:
        self._metrics = Metrics()
        self._examiner = Examiner()
        self.store = make_store(settings.store)
        self.engine = Engine(
            Storage(self.store, Sealer(settings.store.encryption_keys), self._metrics), settings, self._metrics
        )
        self.proxy = Proxy(
            RouteTable(settings),
            engine=self.engine,
            examiner=self._examiner,
            log=log,
            metrics=self._metrics,
            limits=settings.limits.model_copy(update={"max_in_flight": capacity(settings.limits).requests}),
        )
        self._metrics.expect(self.proxy.routes.names)
        self.proxy.routes.start()

    def swap(self, routes: RouteTable) -> None:
        before, self.proxy.routes = self.proxy.routes, routes
        self._metrics.expect(routes.names)
        routes.start()
        before.retire(routes)

    def metrics(self) -> Metrics:
        snapshot = Metrics()
        snapshot.add(self._metrics)
        snapshot.in_flight = self.proxy.in_flight
        snapshot.waiting = self.engine.waiters.count
        snapshot.examining = self._examiner.count
        snapshot.pending_writes = self.engine.writes.pending
        snapshot.store_refusing = self.engine.claims.refusing
        for upstream in self.proxy.routes.upstreams:
            for peer in upstream.peers:
                snapshot.add_peer(str(peer.address), PeerState(peer.up, peer.running))
        return snapshot

    async def close(self, seconds: float) -> None:
        """Gives unwritten responses `seconds` more to reach the store."""
        await self.engine.close(seconds)
        self.proxy.routes.retire()
        await self.store.close()
        self._examiner.close()
