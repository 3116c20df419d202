"""A search of the whole store. It has a process of its own, at the lowest priority, so that no request waits for it."""

import asyncio
import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import AsyncIterator

import msgspec

from gateway.admin.filters import Filter
from gateway.admin.records import KeyAdmin, Progress
from gateway.admin.views import View, view
from gateway.config.schema import StoreSettings
from gateway.store.contract import StoreUnavailable
from gateway.store.opening import open_to_look

_REPORT_EVERY = 0.25
# Each costs the store about as much as a busy worker does.
_AT_ONCE = 2
_LONGEST_LINE = 2**26


class Searches:
    def __init__(self, settings: StoreSettings) -> None:
        self._settings = settings
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def run(self, wanted: Filter, limit: int) -> AsyncIterator[bytes]:
        """JSON lines, each with the new `records` and the count of those `examined`. It stops when it is closed."""
        async with self._turns:
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", __name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE, limit=_LONGEST_LINE
            )
            assert process.stdin and process.stdout
            try:
                process.stdin.write(pickle.dumps((self._settings, wanted, limit)))
                async for line in process.stdout:
                    yield line
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()


async def _search(settings: StoreSettings, wanted: Filter, limit: int) -> None:
    progress, records, count = Progress(), list[View](), 0

    def report(**ending: object) -> None:
        os.write(1, msgspec.json.encode({"examined": progress.examined, "records": records, **ending}) + b"\n")
        records.clear()

    async def keep_reporting() -> None:
        while True:
            report()
            await asyncio.sleep(_REPORT_EVERY)

    async with asyncio.TaskGroup() as group:  # so the search ends if nobody is left to read of it
        reporting = group.create_task(keep_reporting())
        try:
            async with open_to_look(settings) as store:
                async with contextlib.aclosing(KeyAdmin(store, settings).search(wanted, progress)) as found:
                    async for record in found:
                        if (count := count + 1) > limit:
                            break
                        records.append(view(record))
                report(done=True, more=count > limit)
        except StoreUnavailable as error:
            report(error="store_unavailable", detail=str(error))
        reporting.cancel()


if __name__ == "__main__":
    os.nice(19)
    with contextlib.suppress(ExceptionGroup, KeyboardInterrupt):
        asyncio.run(_search(*pickle.load(sys.stdin.buffer)))
