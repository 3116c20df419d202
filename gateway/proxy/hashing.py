"""Examines large bodies in a helper process: parsing 30 MiB of JSON holds the GIL for a second."""

import asyncio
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
from typing import Any, TypeVar

from gateway.aio.spool import IN_MEMORY, Spool
from gateway.core import answers
from gateway.core.content import is_zipped, unzip
from gateway.core.request import Request

T = TypeVar("T")


class Hasher:
    """One body at a time, which bounds the memory. The helper starts when it is first needed."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "hasher")
        self._helper: tuple[subprocess.Popen[bytes], Connection] | None = None

    async def run(self, function: Callable[..., T], request: Request, body: Spool, **options: Any) -> T:
        """`function(request=request, body=body, **options)`: here and now if that is cheap, or else in the helper."""
        if not body.file:
            data = bytes(body.data)
            if not is_zipped(request) or unzip(data, IN_MEMORY) is not None:
                return function(request=request, body=data, **options)
        job = partial(function, request=request, **options)
        result: T = await asyncio.wrap_future(self._thread.submit(self._ask, job, body))
        return result

    def _ask(self, job: Callable[..., Any], body: Spool) -> Any:
        try:
            if self._helper is None or self._helper[0].poll() is not None:
                self._stop()
                self._helper = _start()
            process, pipe = self._helper
            pipe.send((job, None if body.file else bytes(body.data)))
            if body.file:
                send_handle(pipe, body.file.fileno(), process.pid)
            return pipe.recv()
        except (OSError, EOFError):
            self._stop()
            raise answers.overloaded("could not examine this large body") from None

    def _stop(self) -> None:
        if self._helper:
            (process, pipe), self._helper = self._helper, None
            process.kill()
            process.wait()
            pipe.close()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._stop()


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        return subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL), Connection(
            ours.detach()
        )


def _serve(pipe: Connection) -> None:
    # A signal to the whole group starts a drain, which still needs us. We end when the pipe does.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    try:
        while True:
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
