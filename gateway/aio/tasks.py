"""Background tasks that are neither lost nor silent, and calls that wait for the loop's next turn."""

import asyncio
import logging
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)

_RESTART_AFTER = 0.5


class Tasks:
    def __init__(self) -> None:
        self.running: dict[asyncio.Task[Any], None] = {}  # in their order, so that a simulation repeats

    def __len__(self) -> int:
        return len(self.running)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self.running[task] = None
        task.add_done_callback(self._finished)
        return task

    def keep(self, loop: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """For a loop that something relies on. If it fails, that is logged, and it starts again."""

        async def keep_going() -> None:
            task, failed = asyncio.current_task(), False
            while task and not task.cancelling():
                try:
                    if failed:
                        await asyncio.sleep(_RESTART_AFTER)
                    await loop()
                    break
                except Exception:
                    log.exception("A background task failed")
                    failed = True

        return self.spawn(keep_going())

    def _finished(self, task: asyncio.Task[Any]) -> None:
        del self.running[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed", exc_info=error)

    async def wait(self, seconds: float) -> None:
        if self.running:
            await asyncio.wait(self.running, timeout=max(seconds, 0))

    async def cancel(self) -> None:
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)


def wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


async def gather_all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like asyncio.gather, but leaves no call running when one fails."""
    futures = [asyncio.ensure_future(call) for call in calls]
    await asyncio.gather(*futures, return_exceptions=True)
    return [future.result() for future in futures]


@types.coroutine
def next_turn() -> Generator[None, None, None]:
    """Lets the other requests that came in this turn of the event loop catch up."""
    yield


class Together:
    """For writes to sockets: system calls in a row cost a tenth less CPU in all. It is cheaper than `call_soon`."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[[Any], None], object]] = []

    def soon(self, function: Callable[[Any], None], argument: object) -> None:
        if not self._calls:
            asyncio.get_running_loop().call_soon(self._run)
        self._calls.append((function, argument))

    def _run(self) -> None:
        calls, self._calls = self._calls, []
        for function, argument in calls:
            try:
                function(argument)
            except Exception as error:  # one connection's trouble must not cost the others their writes
                asyncio.get_running_loop().call_exception_handler({"message": "A write failed", "exception": error})
