"""One worker: the service behind our own HTTP server, with reload and drain."""

import asyncio
import contextlib
import gc
import logging
import socket
from functools import partial
from time import monotonic

from gateway.aio.threads import beside_the_loop
from gateway.config.certificates import renew, server_context
from gateway.config.routing import Plan
from gateway.config.schema import Settings
from gateway.http.server.connection import ClientConnection, ServerState
from gateway.http.server.handshakes import TlsAcceptor
from gateway.proxy.route_table import RouteTable
from gateway.runtime.listening import Server, capacity
from gateway.runtime.service import Service
from gateway.store.contract import StoreUnavailable
from gateway.telemetry.log import Log, event
from gateway.telemetry.metrics import Metrics


class Worker:
    restarts = 0
    silent: tuple[int, ...] = ()

    def __init__(self, settings: Settings, log: Log) -> None:
        self._settings = settings
        self._service = Service(settings, log)
        proxy = self._service.proxy
        self._state = ServerState(proxy.serve, proxy.refuse, settings.limits, capacity(settings.limits).connections)
        self._tls = server_context(settings.tls.cert_file, settings.tls.key_file) if settings.tls else None
        self._server = (
            TlsAcceptor(self._state, self._tls)
            if self._tls
            else Server(proxy, http=partial(ClientConnection, self._state))
        )
        self._deadline = float("inf")
        self.serving = 0

    async def start(self, listener: socket.socket) -> None:
        with contextlib.suppress(StoreUnavailable):  # the main process has judged the store, and says so
            await self._service.open_store()
        await self._server.start(listener)
        self.serving = 1
        # Requests make many short-lived objects and hardly a cycle; by default the collector costs a fifth of the CPU.
        gc.freeze()
        gc.set_threshold(50_000, 10, 10)

    async def reload(self, settings: Settings, compiled: list[Plan] | None = None) -> None:
        """Builds all that is new before it changes anything. Raises ValueError if a file has just changed."""
        routes = await beside_the_loop(partial(RouteTable, settings, self._service.proxy.routes, compiled))
        if self._tls and settings.tls:
            renew(self._tls, settings.tls.cert_file, settings.tls.key_file)
        self._service.swap(routes)

    async def metrics(self, probe: bool) -> Metrics:
        """With `probe`, it first tries each instance of the upstream."""
        await self._service.proxy.routes.check(instances=probe)
        return self._service.metrics()

    def hurry(self) -> None:
        self._deadline = 0

    async def drain(self) -> None:
        state, drain = self._state, self._settings.limits.drain
        # The end of the drain is kept for marking what could not finish.
        reserve = min(self._settings.store.timeout, drain / 4)
        self._deadline = min(self._deadline, monotonic() + drain - reserve)
        self._server.stop_accepting()
        await asyncio.sleep(0.01)  # connections that were accepted just now
        state.closing = True
        self._service.engine.outage_queue.stop()
        for connection in list(state.connections):
            connection.shutdown()
        writes = self._service.engine.leases
        while (state.tasks or state.connections or not writes.idle) and monotonic() < self._deadline:
            await asyncio.sleep(0.02)
        if unfinished := list(state.tasks.values()):
            event("drain_cut", f"Cutting {len(unfinished)} requests that did not finish in time", logging.WARNING)
            for task in unfinished:
                task.cancel()
            await asyncio.wait(unfinished)
        for connection in list(state.connections):
            connection.abort()
        await self._service.close(max(reserve, 0.25))
        self.serving = 0
