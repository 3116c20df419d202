"""The main process: it opens the ports, runs the workers and the admin port, reloads and stops."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from gateway import __version__
from gateway.admin.app import make_admin
from gateway.admin.conditions import Conditions
from gateway.admin.keys import key_routes
from gateway.admin.records import KeyAdmin
from gateway.admin.searching import Searches
from gateway.aio.tasks import Tasks
from gateway.aio.threads import beside_the_loop
from gateway.config.document import ConfigError
from gateway.config.loading import Sources, reloaded
from gateway.config.routing import Plan, plans
from gateway.config.store_url import RedisUrl
from gateway.runtime.listening import Server, StartError, bind, capacity, raise_file_limit, url_of
from gateway.runtime.settling import Settling
from gateway.runtime.sweeping import watch_store
from gateway.runtime.worker import Worker
from gateway.runtime.worker_pool import WorkerPool
from gateway.store.contract import Store, StoreRefused, StoreUnavailable
from gateway.store.namespaces import NamespaceGuard
from gateway.store.opening import make_store
from gateway.telemetry.exposition import Health, Report
from gateway.telemetry.log import Log, event


class Gateway:
    def __init__(self, sources: Sources, log: Log) -> None:
        self._sources = sources
        self._log = log
        self._settings = sources.load()
        if mistake := sources.unnamed_store(self._settings):
            raise ConfigError([mistake])
        self._tasks = Tasks()
        self._stop = asyncio.Event()
        self._interrupted_at = 0.0
        self._reloading = asyncio.Lock()
        self._workers: Worker | WorkerPool | None = None
        self._settling: Settling | None = None
        location = self._settings.store.location
        kind = "sqlite" if isinstance(location, Path) else "redis" if isinstance(location, RedisUrl) else "postgresql"
        self.health = Health(kind, loaded_at=time.time())
        self.conditions = Conditions()
        self.name, self.started = self._settings.name or socket.gethostname(), time.time()
        self._describe(plans(self._settings))

    def _describe(self, compiled: list[Plan]) -> None:
        self.rules, self.health.routes_of = [plan.rules for plan in compiled], {}
        for plan in compiled:
            self.health.routes_of.setdefault(plan.upstream.shown, []).append(plan.rules.route)

    async def run(self, on_started: Callable[[str, str], Awaitable[None]] | None = None) -> None:
        """Serves until a signal. `on_started` gets the URLs of the two ports."""
        settings = self._settings
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        loop.add_signal_handler(signal.SIGINT, self._on_interrupt)
        loop.add_signal_handler(signal.SIGHUP, lambda: self._tasks.spawn(self._reload_quietly()))
        raise_file_limit()
        async with contextlib.AsyncExitStack() as stack:
            async with self._reloading:  # an early SIGHUP waits for the workers
                listener = stack.enter_context(bind(settings.listen, "listen", "--listen"))
                admin_listener = stack.enter_context(bind(settings.admin.listen, "admin.listen", "--admin-listen"))
                urls = url_of(listener, "https" if settings.tls else "http"), url_of(admin_listener)

                # A connection of its own, so that an operator's scan never queues ahead of a claim.
                store = make_store(settings.store)
                stack.push_async_callback(store.close)
                stack.push_async_callback(self._tasks.cancel)
                guard = NamespaceGuard(store, settings.store)
                await self._open(store, guard)
                workers = Worker(settings, self._log) if settings.workers == 1 else WorkerPool(settings)
                await workers.start(listener)
                self._workers = workers
                self._settling = Settling(store, settings, self.health)
                stack.push_async_callback(self._settling.close)

            key_commands = key_routes(KeyAdmin(store, settings.store), Searches(settings.store), self._log)
            admin = Server(make_admin(self, key_commands, settings.admin.token))
            await admin.start(admin_listener)
            stack.push_async_callback(admin.stop)
            watch_store(store, guard, settings.store, self.health, self._tasks)
            self._settling.start(self._tasks)
            self._tasks.keep(self._keep_looking)
            self._announce(*urls)
            try:
                if on_started:
                    await on_started(*urls)
                await self._stop.wait()
            finally:
                self.health.draining = True
                event("draining", "Stopping once the running requests are done. A second Ctrl-C cuts them short")
                await workers.drain()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # only the log is left to write
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
        event("stopped", "Stopped")

    async def _open(self, store: Store, guard: NamespaceGuard) -> None:
        try:
            await store.open()
            await guard.check()
            for doubt in store.unchecked:
                event("store_unchecked", doubt, logging.WARNING)
            self.health.store_up = self.health.store_reached = True
        except StoreRefused as refusal:
            raise StartError(str(refusal)) from None
        except StoreUnavailable as error:
            self.health.store_trouble = str(error)
            event("store_down", f"The store is down, and keyed requests get 503 until it is up: {error}", logging.ERROR)

    def _announce(self, url: str, admin_url: str) -> None:
        settings = self._settings
        location = settings.store.location
        store = f"{location} (SQLite, one host only)" if isinstance(location, Path) else location.shown
        api = settings.upstream.shown
        message = f"Oncegate {__version__} listens on {url} for {api}; admin on {admin_url}; store {store}"
        event("started", message, listen=url, admin=admin_url, store=store, workers=settings.workers, pid=os.getpid())
        if (requests := capacity(settings.limits).requests) < settings.limits.max_in_flight:
            message = f"The limit on open files allows {requests:,} requests in a worker. Raise it with `ulimit -n`"
            event("few_files", message, logging.WARNING)

    def _on_interrupt(self) -> None:
        # Only a person may cut requests short, and wrappers such as sudo and timeout pass one signal on twice.
        self._interrupted_at = self._interrupted_at or time.monotonic()
        if self._workers and time.monotonic() > self._interrupted_at + 0.5:
            self._workers.hurry()
        self._stop.set()

    async def report(self, probe: bool = False) -> Report:
        assert self._workers and self._settling
        metrics, settling = await asyncio.gather(self._workers.metrics(probe), self._settling.snapshot())
        self.health.workers, self.health.worker_restarts = self._workers.serving, self._workers.restarts
        self.health.workers_silent = list(self._workers.silent)
        metrics.add(settling)
        self.conditions.note(report := Report(metrics, self.health))
        return report

    async def _keep_looking(self) -> None:
        """So that the console knows what has happened before it was opened."""
        while True:
            await asyncio.sleep(5)
            await self.report()

    async def reload(self) -> list[str]:
        """Returns the changed settings that need a restart. After a ConfigError the old rules run on."""
        async with self._reloading:
            assert self._workers and self._settling
            try:
                settings, need_restart = reloaded(self._settings, await beside_the_loop(self._sources.load))
                compiled = await beside_the_loop(partial(plans, settings))
                to_settle = await beside_the_loop(partial(self._settling.routes_for, settings, compiled))
                await self._workers.reload(settings, compiled)
                self._settling.use(to_settle)
            except (ConfigError, ValueError) as error:
                self.health.reload_error = str(error)
                event("reload_failed", f"The reload failed, and the old rules run on:\n{error}", logging.ERROR)
                raise error if isinstance(error, ConfigError) else ConfigError([str(error)]) from None
            self._settings = settings
            self._describe(compiled)
            self.health.reload_error = None
            self.health.loaded_at = time.time()
            self.health.restart_needed = need_restart
            if need_restart:
                message = f"Reloaded the rules. These need a restart: {', '.join(need_restart)}"
                event("reloaded", message, logging.WARNING, restart_needed=need_restart)
            elif not self._sources.file:
                message = "There is no config file to reload. To use one, start the gateway again with --config FILE"
                event("reloaded", message, logging.WARNING)
            else:
                event("reloaded", "Reloaded the rules")
            return need_restart

    async def _reload_quietly(self) -> None:
        with contextlib.suppress(ConfigError):  # it has been logged
            await self.reload()
