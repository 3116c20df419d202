"""A thread that makes calls in turn. An executor's futures and locks would cost an eighth of a new key."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class CallThread:
    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: queue.SimpleQueue[tuple[asyncio.Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        future = self._loop.create_future()
        self._calls.put((future, function))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            while self._make_a_call():
                pass

    def _make_a_call(self) -> bool:
        """A function of its own, so that an idle thread holds no response."""
        if call := self._calls.get():
            result: tuple[object, Exception | None]
            try:
                result = call[1](), None
            except Exception as error:
                result = None, error
            self._loop.call_soon_threadsafe(_answer, call[0], *result)
        return call is not None


def _answer(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if not future.done():
        future.set_exception(error) if error else future.set_result(result)
