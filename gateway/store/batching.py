"""Store calls queue up and go out together, so that many share a system call, an fsync or a WAIT."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from math import inf
from time import monotonic
from typing import Any, Generic, TypeVar

from mypy_extensions import mypyc_attr

from gateway.aio.alarm import Alarm
from gateway.store.contract import StoreUnavailable

T = TypeVar("T")

log = logging.getLogger(__name__)

# Seconds that closing waits for a store that may be frozen.
CLOSING = 0.5


class StoreCall(Generic[T]):
    def __init__(self, op: T, future: asyncio.Future[Any], deadline: float) -> None:
        self.op, self.future, self.deadline = op, future, deadline
        self.sent_at: float | None = None  # None while the store can't have it

    def answer(self, result: Any) -> None:
        if self.future.done():
            return
        if isinstance(result, Exception):
            self.future.set_exception(result)
        else:
            self.future.set_result(result)


def fail(calls: Iterable[StoreCall[T]], reason: str) -> None:
    for call in calls:
        call.answer(StoreUnavailable(reason, maybe_applied=call.sent_at is not None))


def fail_unexpectedly(calls: Iterable[StoreCall[T]], error: Exception) -> None:
    """For an exception that is no known failure of the store. It costs these calls, and no later ones."""
    log.error("A batch of store calls failed unexpectedly", exc_info=error)
    fail(calls, f"an unexpected error: {error!r}")


@mypyc_attr(allow_interpreted_subclasses=True)
class Batcher(ABC, Generic[T]):
    """Every call has `timeout` seconds from its own start, whatever becomes of the calls around it."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._queue: list[StoreCall[T]] = []  # not sent yet
        self._unanswered: deque[StoreCall[T]] = deque()  # in the order of their deadlines
        self._alarm = Alarm(self._expire)

    @abstractmethod
    def _dispatch(self) -> None:
        """Runs soon after the queue gets its first call. It must see to it that the queue is taken."""

    def submit(self, op: T) -> asyncio.Future[Any]:
        call = StoreCall(op, self._loop.create_future(), monotonic() + self.timeout)
        if not self._queue:
            self._loop.call_soon(self._dispatch)
        self._queue.append(call)
        self._unanswered.append(call)
        if self._alarm.due == inf:
            self._alarm.set(call.deadline)
        return call.future

    def _take(self) -> list[StoreCall[T]]:
        batch, self._queue = [call for call in self._queue if not call.future.done()], []
        return batch

    def _forget_answered(self) -> None:
        unanswered = self._unanswered
        while unanswered and unanswered[0].future.done():
            unanswered.popleft()

    def _why_late(self) -> str:
        return f"no answer within {self.timeout:g}s"

    def _expire(self) -> None:
        unanswered, now = self._unanswered, monotonic()
        while unanswered and (unanswered[0].deadline <= now or unanswered[0].future.done()):
            fail([unanswered.popleft()], self._why_late())
        if unanswered:
            self._alarm.set(unanswered[0].deadline)

    async def _stop(self) -> None:
        if waiting := [call.future for call in self._unanswered if not call.future.done()]:
            await asyncio.wait(waiting, timeout=CLOSING)
        self._alarm.close()
        fail(self._unanswered, "the store was closed")
