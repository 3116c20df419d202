"""Requests that wait for an unknown attempt to be settled, and ask about it meanwhile."""

import asyncio
import contextlib
from time import monotonic
from typing import Any

from gateway.aio.tasks import Tasks, wake
from gateway.core.decide import LastAttempt
from gateway.core.life import State
from gateway.core.records import DecodedRecord, Ref
from gateway.engine.attempt import Attempt
from gateway.engine.keyed import KeyedRequest
from gateway.engine.metered_store import MeteredStore
from gateway.engine.settling.settler import Answer, Settlement, Settler, UnknownAttempt
from gateway.store.contract import StoreUnavailable

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class ForegroundSettler:
    def __init__(self, storage: MeteredStore, settler: Settler) -> None:
        self._storage = storage
        self._settler = settler
        self._tasks = Tasks()
        self._asking: dict[tuple[Ref, bytes], asyncio.Task[Answer]] = {}

    async def ask(self, keyed: KeyedRequest, unknown: DecodedRecord | None, own_attempt: Attempt | None) -> None:
        """One question about `unknown`, or else about `own_attempt`.

        What it learns goes into the request's progress. If that is nothing, it pauses.
        """
        started, progress, rules = monotonic(), keyed.progress, keyed.facts.rules
        if unknown:
            ref, token, if_gone = unknown.record.ref, unknown.record.token, None
        else:
            assert own_attempt
            ref, token = own_attempt.claim.ref, own_attempt.claim.token
            if_gone = UnknownAttempt(token, keyed.facts.meta, started - (keyed.wait_until - rules.wait), None)
        if (ref, token) not in self._asking:  # requests share a question, which goes on if they leave
            self._asking[ref, token] = self._tasks.spawn(self._settle(keyed, ref, token, if_gone))
            self._asking[ref, token].add_done_callback(lambda _: self._asking.pop((ref, token)))
        asking, progress.asked_about = self._asking[ref, token], token
        await _until(asking, keyed.wait_until, keyed)
        answered = asking.done() and not asking.cancelled() and not asking.exception()
        settlement, not_acted = asking.result() if answered else Answer(Settlement.LATER)

        if own_attempt and not unknown and not_acted == token:
            progress.last_attempt = (
                LastAttempt.NOT_ACTED_WITH_ERROR if own_attempt.has_own_error else LastAttempt.NOT_ACTED
            )
            keyed.held_since = keyed.pause = 0.0
            if (
                not own_attempt.has_own_error and 1 < progress.attempts < rules.attempts
            ):  # or one bad moment could take them all
                await _until(None, monotonic() + min(_FIRST_PAUSE * 2**progress.attempts, _LONGEST_PAUSE), keyed)
        elif settlement is Settlement.NEEDS_A_PERSON:
            progress.needs_a_person = token
        elif settlement is not Settlement.DONE:
            keyed.pause = min(keyed.pause * 2 or _FIRST_PAUSE, _LONGEST_PAUSE)
            await _until(None, min(monotonic() + keyed.pause, keyed.wait_until), keyed)
        keyed.trace.waited += monotonic() - started

    async def _settle(self, keyed: KeyedRequest, ref: Ref, token: bytes, if_gone: UnknownAttempt | None) -> Answer:
        """A request asks about its own attempt even if the record has gone, since that proves nothing."""
        with contextlib.suppress(StoreUnavailable):
            record = await self._storage.run("load", self._storage.store.load(ref))
            state = record.state if record and record.token == token else None
            if state is State.IN_FLIGHT:
                return Answer(Settlement.LATER)
            attempt = UnknownAttempt.of(record) if record and state is State.UNKNOWN else if_gone
            if attempt is None:
                return Answer(Settlement.DONE)
            if fence := keyed.fences.find(attempt.meta):
                return await self._settler.by_fence(attempt, fence)
            assert keyed.lookup_server
            return await self._settler.by_lookup(attempt, keyed.facts, keyed.lookup_server)
        return Answer(Settlement.LATER)

    async def close(self) -> None:
        await self._tasks.cancel()


async def _until(task: asyncio.Task[Answer] | None, deadline: float, keyed: KeyedRequest) -> None:
    """Until the task is done, the deadline has passed or the client has left."""
    client = keyed.sink.client
    if client.gone:
        return
    left: asyncio.Future[None] = asyncio.Future()
    client.on_leave = lambda: wake(left)
    try:
        awaited: list[asyncio.Future[Any]] = [left, task] if task else [left]
        await asyncio.wait(awaited, timeout=max(deadline - monotonic(), 0), return_when=asyncio.FIRST_COMPLETED)
    finally:
        client.on_leave = None
