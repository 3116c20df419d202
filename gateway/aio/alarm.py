"""A deadline that is cheap to move."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic


class Alarm:
    """Calls back once `due` has passed.

    Connections move their deadline on every request. The loop's timer is left alone unless the
    deadline comes closer, and is set again when it fires early.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback: Callable[[], None] | None = callback
        self._timer: asyncio.TimerHandle | None = None
        self._armed_for = inf
        self.due = inf  # assign inf to disarm

    def set(self, due: float) -> None:
        self.due = due
        if due < self._armed_for and self._callback:
            if self._timer:
                self._timer.cancel()
            self._armed_for = due
            # The extra millisecond is the loop's resolution: without it the timer fires early, and spins.
            self._timer = asyncio.get_running_loop().call_later(due - monotonic() + 0.001, self._fire)

    def close(self) -> None:
        self._callback = None
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _fire(self) -> None:
        self._timer, self._armed_for = None, inf
        if monotonic() < self.due:
            self.set(self.due)
        elif self._callback:
            self.due = inf
            self._callback()
