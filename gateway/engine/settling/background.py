"""Settles fenced keys that no client comes back for, and counts those that need a person.

It keeps nothing that matters: the store says what is unknown. Many gateways may run it at once, since a fence
gives each the same answer and only one compare-and-set wins.
"""

import asyncio
import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from functools import partial
from time import monotonic
from typing import NamedTuple

from gateway.aio.tasks import Tasks
from gateway.core.life import State
from gateway.core.records import Record
from gateway.engine.settling.asking import MAX_AT_ONCE, SLOW, Fence, Fences, Pacer
from gateway.engine.settling.settler import Settlement, Settler, UnknownAttempt
from gateway.store.contract import Store, StoreUnavailable, Unreadable
from gateway.store.encoding import decode_meta

# The longest pause before a key is tried again, in seconds.
_LONGEST = {Settlement.LATER: 10.0, Settlement.FENCE_REJECTED: 300.0, Settlement.NEEDS_A_PERSON: 10.0}
# About 250 bytes each. A key that is forgotten is only tried sooner.
_MAX_REMEMBERED = 50_000


class _Pause(NamedTuple):
    settlement: Settlement
    pause: float
    again_at: float


class Round(NamedTuple):
    settled: int
    stuck: int  # need a person
    unanswered: int  # those of them that their fence would settle, if it answered


class BackgroundSettler:
    def __init__(self, store: Store, settler: Settler, namespace: str) -> None:
        self._store = store
        self._settler = settler
        self._namespace = namespace
        self._tried: OrderedDict[bytes, _Pause] = OrderedDict()  # by attempt
        self._asking: dict[bytes, asyncio.Task[None]] = {}  # likewise; a slow question outlasts its round
        self._tasks = Tasks()
        self._settled = 0
        self.reloaded_at = 0.0

    async def go_round(self, fences: Fences, lookups: Mapping[str, float]) -> Round:
        """Tries each unknown key that is due. `lookups` has the patience of each route with a look-up."""
        recent: defaultdict[Pacer, list[asyncio.Task[None]]] = defaultdict(list)
        stuck = unanswered = 0
        async for record in self._store.scan(self._namespace, State.UNKNOWN):
            if record.state is not State.UNKNOWN:
                continue
            fence, patience = None, 0.0
            with contextlib.suppress(Unreadable):
                meta = decode_meta(record.meta)
                fence = fences.find(meta)
                patience = fence.rules.patience if fence else 0 if meta.fenced else lookups.get(meta.route, 0)
            tried = self._tried.get(record.token)
            if fence and tried and tried.again_at - tried.pause < max(fence.pacer.back_at, self.reloaded_at):
                tried = None  # what kept it may be over
            if record.age / 1000 >= patience or (tried and tried.settlement is not Settlement.LATER):
                stuck += 1
                unanswered += bool(fence) and not (tried and tried.settlement is Settlement.NEEDS_A_PERSON)
            due = record.token not in self._asking and (not tried or tried.again_at <= monotonic())
            if fence and due and not fence.pacer.paused:
                asking = self._asking[record.token] = self._tasks.spawn(self._try(record, fence))
                asking.add_done_callback(partial(self._asking.pop, record.token))
                recent[fence.pacer] = await _keep_pace([*recent[fence.pacer], asking])
        await self._tasks.wait(SLOW)
        settled, self._settled = self._settled, 0
        return Round(settled, stuck, unanswered)

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _try(self, record: Record, fence: Fence) -> None:
        try:
            # Its page of the scan may be old by now, and another gateway may have settled it.
            now = await self._store.load(record.ref)
            if now is None or (now.token, now.state) != (record.token, State.UNKNOWN):
                return
            settlement, _ = await self._settler.by_fence(UnknownAttempt.of(now), fence)
        except StoreUnavailable:
            return
        before = self._tried.pop(record.token, None)
        if settlement is Settlement.DONE:
            self._settled += 1
            return
        pause = min(before.pause * 2 if before else 0.5, _LONGEST[settlement])
        self._tried[record.token] = _Pause(settlement, pause, monotonic() + pause)
        if len(self._tried) > _MAX_REMEMBERED:
            self._tried.popitem(last=False)


async def _keep_pace(asking: list[asyncio.Task[None]]) -> list[asyncio.Task[None]]:
    """Holds the scan up while a fence has enough to do, but not for its slow questions."""
    if len(asking) < 2 * MAX_AT_ONCE:
        return asking
    done, _ = await asyncio.wait(asking, timeout=2 * SLOW, return_when=asyncio.FIRST_COMPLETED)
    return [task for task in asking if done and task not in done]
