"""Looks over the store: for a crashed gateway's keys, which nobody may retry, and for signs that it has lost some."""

import asyncio
import logging
from time import monotonic

from gateway.config.schema import StoreSettings
from gateway.store.contract import Store, StoreUnavailable, Vitals, observed
from gateway.telemetry.exposition import Health
from gateway.telemetry.log import event

_LONGEST_PAUSE = 5.0
_LOSSES = {
    "evicted": "The store has evicted keys, whose retries will run again",
    "forgot": "The store has come back empty or older, so retries of the keys that it lost will run again",
}


async def sweep_forever(store: Store, settings: StoreSettings, health: Health) -> None:
    rounds, seen = 0, Vitals()
    while True:
        counted = False
        try:
            census = await store.sweep(settings.namespace)
            health.unknown_keys, health.oldest_unknown, counted = census.unknown, census.oldest / 1000, True
            if rounds % 12 == 11:  # nobody waits on these
                await store.sweep(observed(settings.namespace))
            vitals = await store.vitals(settings.namespace)
            seen = _look_for_losses(seen, vitals, health)
            trouble = vitals.refusal
        except StoreUnavailable as error:
            trouble = str(error)
        if trouble and health.store_up:
            event("store_down", f"The store is down: {trouble}", logging.ERROR)
        elif not trouble and not health.store_up:
            event("store_up", "The store is up")
        health.store_up, health.store_trouble, health.counted = not trouble, trouble, counted
        health.store_fullness = store.fullness
        rounds += 1
        await asyncio.sleep(min(settings.lease / 2, _LONGEST_PAUSE))


def _look_for_losses(before: Vitals, now: Vitals, health: Health) -> Vitals:
    lost = {
        "evicted": any(count > before.evicted.get(server, count) for server, count in now.evicted.items()),
        "forgot": any(beat <= before.beats.get(part, 0) for part, beat in now.beats.items()),
    }
    for how, message in _LOSSES.items():
        if lost[how]:
            health.store_losses[how] += 1
            health.store_lost_at = monotonic()
            event("store_lost_keys", message, logging.ERROR, how=how)
    return Vitals(beats=before.beats | now.beats, evicted=now.evicted)
