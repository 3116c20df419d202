"""One event loop's worth of gateway: the front door, the proxy, the engine and their store."""

import asyncio
import contextlib
import gc
import logging
import socket
from functools import partial
from time import monotonic

from gateway.config.certificates import renew, server_context
from gateway.config.schema import Settings
from gateway.engine.engine import Engine
from gateway.engine.ledger import Ledger
from gateway.proxy.app import Proxy
from gateway.proxy.hashing import Hasher
from gateway.proxy.table import Table
from gateway.server.front_door import FrontDoor, House
from gateway.server.listening import Server
from gateway.store.contract import StoreUnavailable
from gateway.store.encoding import Sealer
from gateway.store.opening import make_store
from gateway.telemetry.log import Log, event
from gateway.telemetry.metrics import Metrics


class Worker:
    restarts = 0

    def __init__(self, settings: Settings, log: Log) -> None:
        self._settings = settings
        self._metrics = Metrics()
        self._store = make_store(settings.store)
        self._engine = Engine(Ledger(self._store, Sealer(settings.store.encryption_keys), self._metrics), settings)
        self._hasher = Hasher()
        self._proxy = Proxy(Table(settings), self._engine, self._hasher, log, settings.limits.max_in_flight)
        self._metrics.expect(self._proxy.table.names)
        self._house = House(self._proxy, settings.limits)
        self._tls = server_context(settings.tls.cert_file, settings.tls.key_file) if settings.tls else None
        self._server = Server(self._proxy, self._tls, http=partial(FrontDoor, self._house))
        self._deadline = float("inf")
        self.serving = 0

    async def start(self, listener: socket.socket) -> None:
        with contextlib.suppress(StoreUnavailable):  # the main process has judged the store, and says so
            await self._store.open()
        await self._server.start(listener)
        self.serving = 1
        # Requests make many short-lived objects and hardly a cycle; by default the collector costs a fifth of the CPU.
        gc.freeze()
        gc.set_threshold(50_000, 10, 10)

    async def reload(self, settings: Settings) -> None:
        """Builds the new table whole before it swaps. Raises ValueError if a file it names has just changed."""
        if self._tls and settings.tls:
            renew(self._tls, settings.tls.cert_file, settings.tls.key_file)
        before = self._proxy.table
        table = Table(settings, before)
        self._metrics.expect(table.names)
        self._proxy.table = table
        await before.close(table)

    async def metrics(self) -> Metrics:
        snapshot = Metrics()
        snapshot.add(self._metrics)
        return snapshot

    def hurry(self) -> None:
        self._deadline = 0

    async def drain(self) -> None:
        house, drain = self._house, self._settings.limits.drain
        # The end of the drain is kept for marking what could not finish.
        reserve = min(self._settings.store.timeout, drain / 4)
        self._deadline = min(self._deadline, monotonic() + drain - reserve)
        self._server.stop_accepting()
        await asyncio.sleep(0.01)  # connections that were accepted just now
        house.closing = True
        for door in list(house.doors):
            door.shutdown()
        while (house.tasks or house.doors or len(self._engine.keeper.retries)) and monotonic() < self._deadline:
            await asyncio.sleep(0.02)
        if unfinished := list(house.tasks.values()):
            event("drain_cut", f"Cutting {len(unfinished)} requests that did not finish in time", logging.WARNING)
            for task in unfinished:
                task.cancel()
            await asyncio.wait(unfinished)
        for door in list(house.doors):
            door.abort()
        await self._engine.close(max(reserve, 0.25))
        await self._proxy.table.close()
        await self._store.close()
        self._hasher.close()
        self.serving = 0
