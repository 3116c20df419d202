"""From settings to a store."""

from pathlib import Path

from gateway.config.schema import StoreSettings
from gateway.store.contract import Store


def make_store(settings: StoreSettings) -> Store:
    # Imported here, because each costs start-up time and memory that the other's users shouldn't pay.
    location = settings.location
    if isinstance(location, Path):
        from gateway.store.sqlite.store import SqliteStore

        return SqliteStore(location, settings.timeout)
    from gateway.store.redis.store import RedisStore

    min_replicas = None if settings.min_replicas == "auto" else int(settings.min_replicas)
    return RedisStore(location, settings.timeout, allow_volatile=settings.allow_volatile, min_replicas=min_replicas)
