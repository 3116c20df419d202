"""Decides where and when a body is examined: a small one at once, and large ones in turn, in a process of their own.

Parsing 30 MiB of JSON holds the interpreter's lock for a second.
"""

import asyncio
import gc
import heapq
import itertools
import mmap
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from time import monotonic
from typing import Any, TypeVar

from gateway.aio.spool import IN_MEMORY, Spool
from gateway.core.errors import messages
from gateway.core.http.request import Request
from gateway.core.identity.content import is_zipped, unzip
from gateway.core.identity.documents import MAX_VALUES
from gateway.proxy.upload import Upload

T = TypeVar("T")

# Rough seconds of work. Only their order matters for a body's turn.
_PER_BYTE, _PER_ITEM = 5e-9, 1e-6
# A body's turn is this many times its cost after it came. So cheap ones overtake, and no costly one starves.
_PENALTY = 30
# In seconds, and one more for each 10 MB. The costliest body within the default limits takes about two.
_DEADLINE = 10.0


class BodyWorker:
    """One body at a time, which bounds the memory. The worker starts when it is first needed."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "examiner")
        self._process: _BodyProcess | None = None
        self._busy = False
        self._queue: list[tuple[float, int, asyncio.Future[bool]]] = []
        self._numbers = itertools.count()

    @property
    def count(self) -> int:
        """Bodies that are being examined, or wait for it."""
        return self._busy + sum(not turn.done() for _, _, turn in self._queue)

    async def run(
        self, function: Callable[..., T], rules: object, request: Request, upload: Upload, **options: Any
    ) -> T:
        """Gives `function(rules, request, body, **options)`."""
        body, zipped = upload.spool, is_zipped(request)
        if not body.file and (not zipped or unzip(bytes(body.data), IN_MEMORY) is not None):
            return function(rules, request, bytes(body.data), **options)
        items = MAX_VALUES if zipped else min(upload.items, MAX_VALUES)
        await self._take_turn(upload, body.size * _PER_BYTE + items * _PER_ITEM)
        try:
            result: T = await self._ask(partial(function, rules, request, **options), body)
            return result
        finally:
            self._pass_turn()

    async def _take_turn(self, upload: Upload, cost: float) -> None:
        if not self._busy:
            self._busy = True
            return
        turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._queue, (monotonic() + cost * _PENALTY, next(self._numbers), turn))
        try:
            await upload.wait_for(turn)
        except asyncio.CancelledError:
            if not turn.cancelled() and turn.result():
                self._pass_turn()
            raise

    def _pass_turn(self) -> None:
        while self._queue:
            if not (turn := heapq.heappop(self._queue)[2]).done():
                turn.set_result(True)
                return
        self._busy = False

    async def _ask(self, job: Callable[..., Any], body: Spool) -> Any:
        try:
            if self._process is None or self._process.popen.poll() is not None:
                self._stop_process()
                self._process = _BodyProcess()
            async with asyncio.timeout(_DEADLINE + body.size / 10e6):
                return await asyncio.wrap_future(self._thread.submit(self._process.ask, job, body))
        except BaseException as error:
            self._stop_process()
            if isinstance(error, OSError | EOFError):
                raise messages.overloaded("could not examine this large body") from None
            raise

    def _stop_process(self) -> None:
        if worker := self._process:
            self._process = None
            worker.popen.kill()  # which ends the thread's wait for it
            self._thread.submit(worker.close)

    def close(self) -> None:
        self._stop_process()
        self._thread.shutdown()


class _BodyProcess:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            self.popen = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
            self._pipe = Connection(ours.detach())

    def ask(self, job: Callable[..., Any], body: Spool) -> Any:
        """Blocks until `job(body=...)` is done. Raises OSError or EOFError if the process ends first."""
        body.flush()
        self._pipe.send((job, None if body.file else bytes(body.data)))
        if body.file:
            send_handle(self._pipe, body.file.fileno(), self.popen.pid)
        return self._pipe.recv()

    def close(self) -> None:
        self.popen.kill()
        self.popen.wait()
        self._pipe.close()


def _serve(pipe: Connection) -> None:
    # A signal to the whole group starts a drain, which still needs us. We end when the pipe does.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    gc.disable()  # a parsed body has no cycles, and looking for some would take as long as parsing it
    try:
        while True:
            gc.collect(0)
            job, small = pipe.recv()
            if small is not None:
                pipe.send(job(body=small))
                continue
            descriptor = recv_handle(pipe)
            with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as body:
                os.close(descriptor)
                pipe.send(job(body=body))
    except (EOFError, ConnectionError):
        pass


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
