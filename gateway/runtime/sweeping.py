"""Looks over the store, so that a crashed gateway's keys show up even if nobody retries them."""

import asyncio
import logging

from gateway.config.schema import StoreSettings
from gateway.store.contract import Store, StoreUnavailable, observed
from gateway.telemetry.exposition import Health
from gateway.telemetry.log import event

_LONGEST_PAUSE = 5.0


async def sweep_forever(store: Store, settings: StoreSettings, health: Health) -> None:
    rounds = 0
    while True:
        try:
            census = await store.sweep(settings.namespace)
            if rounds % 12 == 11:  # nobody waits on these
                await store.sweep(observed(settings.namespace))
        except StoreUnavailable as error:
            if health.store_up:
                event("store_down", f"The store is down: {error}", logging.ERROR)
            health.store_up = False
        else:
            if not health.store_up:
                event("store_up", "The store is up")
            health.store_up, health.unknown_keys, health.oldest_unknown = True, census.unknown, census.oldest / 1000
        rounds += 1
        await asyncio.sleep(min(settings.lease / 2, _LONGEST_PAUSE))
