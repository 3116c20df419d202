"""The gateway as an app for any ASGI server: `uvicorn --factory gateway.asgi:create_app`."""

import asyncio
import logging
import os
from pathlib import Path

from gateway.aio.tasks import Tasks
from gateway.config.document import ConfigError
from gateway.config.loading import Sources
from gateway.config.schema import Settings
from gateway.http.asgi import App, Receive, Scope, Send
from gateway.runtime.service import Service
from gateway.runtime.settling import Settling
from gateway.runtime.sweeping import watch_store
from gateway.store.contract import StoreRefused, StoreUnavailable
from gateway.telemetry.exposition import Health
from gateway.telemetry.log import Log, event


def create_app(config: str | Path | None = None) -> App:
    """Reads `config`, or else the file in ONCEGATE_CONFIG, and the ONCEGATE_* variables. Raises ConfigError."""
    file = config or os.environ.get("ONCEGATE_CONFIG")
    sources = Sources(Path(file) if file else None)
    settings = sources.load()
    if mistake := sources.unnamed_store(settings, embedded=True):
        raise ConfigError([mistake])
    return _Embedded(settings)


class _Embedded:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tasks = Tasks()
        self._starting: asyncio.Task[Service] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await (await self._service()).proxy(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._live(receive, send)
        else:
            await send({"type": "websocket.close"})  # only our own server can carry one through

    async def _service(self) -> Service:
        """Starts on first use, since a mounted app gets no lifespan messages."""
        self._starting = self._starting or asyncio.create_task(self._start())
        return await asyncio.shield(self._starting)

    async def _start(self) -> Service:
        self._log = Log(whole_process=False)
        service = Service(self._settings, self._log)
        try:
            await service.open_store()
        except StoreRefused:
            await service.close(0)
            raise
        except StoreUnavailable as error:
            event("store_down", f"The store is down, and keyed requests get 503 until it is up: {error}", logging.ERROR)
        health = Health("", store_up=True)
        watch_store(service.store, service.engine.claimer.guard, self._settings.store, health, self._tasks)
        self._settling = Settling(service.store, self._settings, health)
        self._settling.start(self._tasks)
        return service

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            service = await self._service()
        except StoreRefused as refusal:
            await send({"type": "lifespan.startup.failed", "message": str(refusal)})
            return
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._tasks.cancel()
        await self._settling.close()
        await service.close(self._settings.store.timeout)
        self._log.close()
        await send({"type": "lifespan.shutdown.complete"})
