"""Duplicates that wait for a running request. Those that would read the same records share one poll."""

import asyncio
from time import monotonic

from gateway.aio.tasks import Tasks, wake
from gateway.core.life import State
from gateway.core.records import DecodedRecord, Record, Ref, Search
from gateway.engine.keyed import KeyedRequest
from gateway.engine.metered_store import MeteredStore
from gateway.store.contract import StoreUnavailable

# An owner in this worker wakes its duplicates at once. One elsewhere is polled, ever more slowly.
_FIRST_POLL, _LAST_POLL = 0.01, 0.2
# Each duplicate that wakes makes its own copy of the response.
_WOKEN_AT_ONCE = 100

_News = list[Record] | StoreUnavailable | None


class _Poll:
    def __init__(self, running: Ref, searches: tuple[Search, ...], retry_unknown: bool) -> None:
        self.running, self.searches = running, searches
        self.free_states = (State.RELEASED, State.UNKNOWN) if retry_unknown else (State.RELEASED,)
        self.waiting: dict[asyncio.Future[_News], None] = {}  # in order of arrival
        self.woken: asyncio.Future[None] | None = None


class WaitingDuplicates:
    def __init__(self, storage: MeteredStore) -> None:
        self._storage = storage
        self._polls: dict[Ref, dict[tuple[Search, ...], _Poll]] = {}
        self._tasks = Tasks()
        self.count = 0

    def wake(self, finished: Ref) -> None:
        for poll in self._polls.get(finished, {}).values():
            wake(poll.woken)

    async def wait(self, keyed: KeyedRequest, running: DecodedRecord) -> list[Record] | None:
        """The key's records once `running` has ended. None if the time is up, or the client has left."""
        started, client, loop = monotonic(), keyed.sink.client, asyncio.get_running_loop()
        ref, searches = running.record.ref, keyed.facts.searches
        polls = self._polls.setdefault(ref, {})
        if (poll := polls.get(searches)) is None:
            poll = polls[searches] = _Poll(ref, searches, keyed.facts.rules.retry_unknown)
            self._tasks.spawn(self._keep_polling(poll)).add_done_callback(lambda _: self._end(poll))
        told: asyncio.Future[_News] = loop.create_future()
        poll.waiting[told] = None
        timer = loop.call_later(keyed.wait_until - started, _tell, told, None)
        client.on_leave = lambda: _tell(told, None)
        call, keyed.progress.has_waited = keyed.facts.identity.call, True
        keeping_alive = self._tasks.spawn(keyed.sink.keep_alive()) if call and call.takes_a_stream else None
        self.count += 1
        try:
            news = await told
        finally:
            self.count -= 1
            client.on_leave = None
            timer.cancel()
            if keeping_alive:
                keeping_alive.cancel()
            poll.waiting.pop(told, None)
            keyed.trace.waited += monotonic() - started
        if isinstance(news, StoreUnavailable):
            raise StoreUnavailable(str(news))
        return news

    async def _keep_polling(self, poll: _Poll) -> None:
        loop = asyncio.get_running_loop()
        pause = _FIRST_POLL
        poll.woken = loop.create_future()
        while poll.waiting:
            await asyncio.wait([poll.woken], timeout=pause)
            pause = min(pause * 1.5, _LAST_POLL)
            poll.woken = loop.create_future()  # before the read, so that being woken during it counts
            await self._read(poll)

    def _end(self, poll: _Poll) -> None:
        del self._polls[poll.running][poll.searches]
        if not self._polls[poll.running]:
            del self._polls[poll.running]
        for told in poll.waiting:  # they came just now, or the poll has failed; each waits anew
            _tell(told, None)

    async def _read(self, poll: _Poll) -> None:
        waiting = list(poll.waiting)  # one who comes during the read has seen a later state than it may show
        news: _News
        try:
            news = await self._storage.run("peek", self._storage.store.read(poll.running, poll.searches))
        except StoreUnavailable as error:
            news = error
        else:
            if any(record.ref == poll.running and record.state is State.IN_FLIGHT for record in news):
                return
            if all(record.state in poll.free_states for record in news):  # only one can win the key
                waiting = [told for told in waiting if not told.done()][:1]
        for count, told in enumerate(waiting, 1):
            poll.waiting.pop(told, None)
            _tell(told, news)
            if count % _WOKEN_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def close(self) -> None:
        await self._tasks.cancel()


def _tell(told: asyncio.Future[_News], news: _News) -> None:
    if not told.done():
        told.set_result(news)
