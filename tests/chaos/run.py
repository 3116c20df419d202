"""One run on one store: load, faults, calm, a last retry of every key, and a look into the store."""

import asyncio
import contextlib
import json
import random
import time

import uvloop
from redis import RedisError

from tests.chaos.agents import Agents
from tests.chaos.clients import Clients
from tests.chaos.faults import Faults
from tests.chaos.fenced_world import FencedWorld
from tests.chaos.history import History
from tests.chaos.world import LEASE, World
from tests.harness.processes import wait_for

CLIENTS, AGENTS = 32, 8


def run(folder, kind, seed, requests, faults, rules=None, only=None, fence=None, pause=0.0):
    """Goes on until there have been `requests` and `faults`. `only` replaces the list of faults.

    `fence` is None, "inserts" or, to show that the checks can fail, "only-looks".
    `pause` is each client's between payments.
    """
    world, history = (
        (FencedWorld(folder, kind, fence) if fence else World(folder, kind, rules)),
        History(fenced=bool(fence)),
    )
    try:
        world.start()
        clients, agents = Clients(world.ports, history, seed, pause), Agents(world.ports, history, seed)

        def nemesis():
            rng, deck = random.Random(seed), []
            harm = Faults(world, rng, history)
            try:
                while len(history.faults) < faults or len(history.attempts) < requests:
                    time.sleep(rng.uniform(0.3, 1.5))
                    names = only or harm.names()
                    deck = deck or rng.sample(names, len(names))  # so that a short run has every kind
                    history.faults.append(deck.pop())
                    started = time.time()
                    try:
                        getattr(harm, history.faults[-1])()
                    except (AssertionError, RedisError) as error:  # what has been recorded is still judged
                        history.mishaps.append(f"{history.faults.pop()}: {error}")
                        if len(history.mishaps) > 3:
                            return
                    else:
                        history.fault_times.append((started, time.time()))
            finally:
                clients.going = agents.going = False

        async def main():
            await asyncio.gather(clients.run(CLIENTS), agents.run(0 if fence else AGENTS), asyncio.to_thread(nemesis))
            await asyncio.to_thread(_calm_down, world)
            if fence:  # before any client comes back
                history.unsettled = await asyncio.to_thread(_left_by_the_fence, world)
            await asyncio.gather(clients.retry_everything(CLIENTS), agents.repeat_in_the_calm())

        uvloop.run(main())
        for gateway in world.gateways:
            history.tracebacks += gateway.faults()
        history.tracebacks += world.tracebacks
        history.unsettled += _records(world, "in_flight") + _records(world, "unknown")
        history.executions, history.tool_runs = world.executions(), world.tool_runs()
        history.settled = world.settled()
        history.audits = world.audits()
        history.marks = [
            line for gateway in world.gateways for line in gateway.log.read_text().splitlines() if '"unfenced"' in line
        ]
    finally:
        world.kill()
    return history


def _records(world, state):
    def listed():
        result = world.gateways[0].keys("list", "--state", state, "--json")
        return not result.returncode and result

    return json.loads(wait_for(listed).stdout)


def _calm_down(world):
    """A key that is still in flight after this has no excuse, and the checks will name it."""
    for gateway in world.gateways:
        gateway.idle()
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not _records(world, "in_flight"), 5 * LEASE)


def _left_by_the_fence(world):
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not _records(world, "unknown"), 30)
    return _records(world, "unknown")
