"""Duplicates that wait for a running request. Those of one key share one watch."""

import asyncio

from gateway.aio.tasks import Tasks, wake
from gateway.core.states import Verdict
from gateway.engine.call import Call
from gateway.engine.ledger import Ledger
from gateway.store.contract import Claim, Found, StoreUnavailable

# An owner in this worker wakes its waiters at once. One elsewhere is polled, ever more slowly.
_FIRST_POLL, _LAST_POLL = 0.01, 0.2
# Each waiter that wakes makes its own copy of the response.
_AT_ONCE = 100

Waiter = asyncio.Future[Found | StoreUnavailable | None]


class _Watch:
    def __init__(self) -> None:
        self.waiters: dict[Waiter, None] = {}  # in order of arrival
        self.nap: asyncio.Future[None] | None = None


class Waiters:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._watches: dict[tuple[str, bytes, bytes], _Watch] = {}
        self._tasks = Tasks()

    def poke(self, claim: Claim) -> None:
        if self._watches and (watch := self._watches.get(_name(claim))):
            wake(watch.nap)

    async def wait(self, call: Call, claim: Claim, seconds: float) -> Found | None:
        """What the record has become, or None if the time is up or the client has left."""
        watch = self._watches.get(_name(claim))
        if watch is None:
            watch = self._watches[_name(claim)] = _Watch()
            self._tasks.spawn(self._poll(watch, claim))
        loop = asyncio.get_running_loop()
        waiter: Waiter = loop.create_future()
        watch.waiters[waiter] = None
        timer = loop.call_later(seconds, _tell, waiter, None)
        call.client.on_leave = lambda: _tell(waiter, None)
        self._ledger.metrics.waiting += 1
        try:
            result = await waiter
        finally:
            self._ledger.metrics.waiting -= 1
            call.client.on_leave = None
            timer.cancel()
            watch.waiters.pop(waiter, None)
        if isinstance(result, StoreUnavailable):
            raise StoreUnavailable(str(result))
        return result

    async def _poll(self, watch: _Watch, claim: Claim) -> None:
        loop = asyncio.get_running_loop()
        pause = _FIRST_POLL
        watch.nap = loop.create_future()
        try:
            while watch.waiters:
                await asyncio.wait([watch.nap], timeout=pause)
                pause = min(pause * 1.5, _LAST_POLL)
                watch.nap = loop.create_future()  # before the peek, so that a poke during it counts
                await self._peek(watch, claim)
        finally:
            del self._watches[_name(claim)]

    async def _peek(self, watch: _Watch, claim: Claim) -> None:
        told = list(watch.waiters)  # one who comes during the peek has seen a later state than it may show
        result: Found | StoreUnavailable
        try:
            result = await self._ledger.run("peek", self._ledger.store.peek(claim))
        except StoreUnavailable as error:
            result = error
        else:
            if result.verdict is Verdict.BUSY:
                return
            if result.verdict is Verdict.CLAIMED:
                told = [waiter for waiter in told if not waiter.done()][:1]  # only one can win it
        for count, waiter in enumerate(told, 1):
            watch.waiters.pop(waiter, None)
            _tell(waiter, result)
            if count % _AT_ONCE == 0:
                await asyncio.sleep(0)

    async def close(self) -> None:
        await self._tasks.cancel()


def _name(claim: Claim) -> tuple[str, bytes, bytes]:
    return claim.ref.namespace, claim.ref.id, claim.fingerprint


def _tell(waiter: Waiter, result: Found | StoreUnavailable | None) -> None:
    if not waiter.done():
        waiter.set_result(result)
