"""Looks over the store: for a crashed gateway's keys, which nobody may retry, and for signs that it has lost some."""

import asyncio
import itertools
import logging
from functools import partial

from gateway.aio.tasks import Tasks
from gateway.config.schema import StoreSettings
from gateway.store.contract import Store, StoreUnavailable, Vitals, notes_of, observed
from gateway.store.namespaces import NamespaceGuard
from gateway.telemetry.exposition import Health
from gateway.telemetry.log import event

_SWEEP_EVERY, _BEAT_EVERY = 5.0, 3.0
_LOSSES = {
    "evicted": "The store has evicted keys, whose retries will run again",
    "forgot": "The store has come back empty or older, so retries of the keys that it lost will run again",
}


def watch_store(store: Store, guard: NamespaceGuard, settings: StoreSettings, health: Health, tasks: Tasks) -> None:
    """In two loops, so that a slow sweep doesn't delay the news of an outage."""
    tasks.keep(partial(_keep_sweeping, store, settings, health))
    tasks.keep(partial(_keep_beating, store, guard, settings, health))


async def _keep_sweeping(store: Store, settings: StoreSettings, health: Health) -> None:
    for rounds in itertools.count():
        try:
            census = await store.sweep(settings.namespace)
            health.unknown_keys, health.oldest_unknown = census.unknown, census.oldest / 1000
            health.counted, health.count_trouble = True, None
            health.recounted.set()
            if rounds % 12 == 11:  # nobody waits on these
                rehearsals = observed(settings.namespace)
                for namespace in (rehearsals, notes_of(settings.namespace), notes_of(rehearsals)):
                    await store.sweep(namespace)
        except StoreUnavailable as error:
            # One failure is most often the start of an outage, which has its own line.
            health.counted, health.count_trouble = False, str(error) if health.store_up and not health.counted else None
        await asyncio.sleep(min(settings.lease / 2, _SWEEP_EVERY if health.counted else 1))


async def _keep_beating(store: Store, guard: NamespaceGuard, settings: StoreSettings, health: Health) -> None:
    seen = Vitals()
    while True:
        try:
            await guard.check()
            vitals = await store.vitals(settings.namespace)
            seen, trouble, health.store_reached = _look_for_losses(seen, vitals, health), vitals.refusal, True
        except StoreUnavailable as error:
            trouble, health.counted = str(error), False
        if trouble and health.store_up:
            event("store_down", f"The store is down: {trouble}", logging.ERROR)
        elif not trouble and not health.store_up:
            event("store_up", "The store is up")
        health.store_up, health.store_trouble, health.store_fullness = not trouble, trouble, store.fullness
        health.missing_replicas = store.missing_replicas
        await asyncio.sleep(min(settings.lease / 2, _BEAT_EVERY))


def _look_for_losses(before: Vitals, now: Vitals, health: Health) -> Vitals:
    lost = {
        "evicted": any(count > before.evicted.get(server, count) for server, count in now.evicted.items()),
        "forgot": any(beat <= before.beats.get(part, 0) for part, beat in now.beats.items()),
    }
    for how, message in _LOSSES.items():
        if lost[how]:
            health.store_losses[how] += 1
            event("store_lost_keys", message, logging.ERROR, how=how)
    return Vitals(beats=before.beats | now.beats, evicted=now.evicted)
