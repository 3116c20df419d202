"""Long work for the CPU, such as compiling thousands of routes, beside a loop that has requests to serve."""

import asyncio
import gc
import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# The loop gives up the interpreter's lock at each system call, and by default waits 5 ms to get it back.
_SWITCH_EVERY = 0.0002
# The collector would hold everything up to look over more new objects than this.
_MANY_OBJECTS = 50_000


async def beside_the_loop(work: Callable[[], T]) -> T:
    """One at a time. If it makes very many objects, no cycle among them is ever freed."""
    usual = sys.getswitchinterval()
    gc.collect(1)
    gc.disable()
    sys.setswitchinterval(_SWITCH_EVERY)
    try:
        return await asyncio.to_thread(work)
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS:
            gc.freeze()
        sys.setswitchinterval(usual)
        gc.enable()
