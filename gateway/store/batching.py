"""Store calls queue up and go out together, so that many share a round trip, an fsync or a WAIT."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic
from typing import Any, Generic, TypeVar

import msgspec

from gateway.store.contract import StoreUnavailable

Op = TypeVar("Op")

# Seconds that closing waits for a store that may be frozen.
CLOSING = 0.5


class Call(msgspec.Struct, Generic[Op]):
    op: Op
    future: asyncio.Future[Any]
    deadline: float
    sent: bool = False

    def answer(self, result: Any) -> None:
        if self.future.done():
            return
        if isinstance(result, Exception):
            self.future.set_exception(result)
        else:
            self.future.set_result(result)


class Batcher(ABC, Generic[Op]):
    """One batch is in flight at a time. Every call is answered within `timeout` of its start."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._queue: list[Call[Op]] = []
        self._pump: asyncio.Task[None] | None = None
        self._create_future: Callable[[], asyncio.Future[Any]] = asyncio.get_running_loop().create_future

    @abstractmethod
    async def _execute(self, batch: list[Call[Op]]) -> None:
        """Sets `sent` on calls that leave, and answers them. Unanswered calls go out with the next batch."""

    def submit(self, op: Op) -> asyncio.Future[Any]:
        future = self._create_future()
        self._queue.append(Call(op, future, monotonic() + self.timeout))
        if self._pump is None:
            self._pump = asyncio.create_task(self._run())
        return future

    async def _run(self) -> None:
        try:
            while self._queue:
                batch, self._queue = self._queue, []
                await self._attempt(batch)
                self._queue[:0] = [call for call in batch if not call.future.done()]
                # Those just answered may have a next call, which can then share this batch.
                await asyncio.sleep(0)
        finally:
            self._pump = None

    async def _attempt(self, batch: list[Call[Op]]) -> None:
        now = monotonic()
        if batch[0].deadline <= now:
            self._fail([call for call in batch if call.deadline <= now], self._late())
            batch = [call for call in batch if call.deadline > now]
            if not batch:
                return
        try:
            async with asyncio.timeout(batch[0].deadline - now):
                await self._execute(batch)
        except TimeoutError:
            self._fail(batch, self._late())
        except Exception as error:
            self._fail(batch, str(error))

    def _late(self) -> str:
        return f"no answer within {self.timeout:g}s"

    @staticmethod
    def _fail(calls: list[Call[Op]], reason: str) -> None:
        for call in calls:
            call.answer(StoreUnavailable(reason, maybe_applied=call.sent))

    async def _stop(self) -> None:
        if pump := self._pump:
            await asyncio.wait([pump], timeout=CLOSING)
            pump.cancel()
            await asyncio.wait([pump])
