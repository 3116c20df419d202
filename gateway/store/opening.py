"""From settings to a store."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from gateway.config.schema import StoreSettings
from gateway.config.store_url import PostgresUrl
from gateway.store.contract import Store


@contextlib.asynccontextmanager
async def open_to_look(settings: StoreSettings) -> AsyncIterator[Store]:
    """For an operator's tools. Whether the store is fit for new keys is the gateway's business."""
    store = make_store(settings.model_copy(update={"allow_volatile": True, "allow_eviction": True}))
    try:
        await store.open()
        yield store
    finally:
        await store.close()


def make_store(settings: StoreSettings) -> Store:
    # Imported here, because each costs start-up time and memory that the others' users shouldn't pay.
    location = settings.location
    if isinstance(location, Path):
        from gateway.store.sqlite.store import SqliteStore

        return SqliteStore(location, settings.timeout)
    if isinstance(location, PostgresUrl):
        from gateway.store.postgres.store import PostgresStore

        return PostgresStore(location, settings.timeout, allow_volatile=settings.allow_volatile)
    from gateway.store.redis.fitness import Accepted
    from gateway.store.redis.store import RedisStore

    accepted = Accepted(volatile=settings.allow_volatile, eviction=settings.allow_eviction)
    min_replicas = None if settings.min_replicas == "auto" else int(settings.min_replicas)
    return RedisStore(location, settings.timeout, accepted=accepted, min_replicas=min_replicas)
