"""Examines large bodies in a helper process: parsing 30 MiB of JSON holds the GIL for a second."""

import asyncio
import mmap
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

from gateway.aio.spool import Spool
from gateway.core.admission import Admission, Refuse, admit_body
from gateway.core.problems import Problem
from gateway.core.request import Request
from gateway.core.rules import Rules


class Hasher:
    """One body at a time, which bounds the memory. The helper starts when it is first needed."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "hasher")
        self._helper: tuple[subprocess.Popen[bytes], Connection] | None = None

    async def admit(self, rules: Rules, request: Request, body: Spool, *, key: list[str] | None) -> Admission:
        return await asyncio.wrap_future(self._thread.submit(self._ask, body, (rules, request, key)))

    def _ask(self, body: Spool, question: object) -> Admission:
        assert body.file
        try:
            if self._helper is None or self._helper[0].poll() is not None:
                self._stop()
                self._helper = _start()
            process, pipe = self._helper
            pipe.send(question)
            send_handle(pipe, body.file.fileno(), process.pid)
            admission: Admission = pipe.recv()
        except (OSError, EOFError):
            self._stop()
            return Refuse(
                Problem("overloaded", "The gateway could not examine this large body. Nothing was run; retry.")
            )
        return admission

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
            rules, request, key = pipe.recv()
            descriptor = recv_handle(pipe)
            with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as body:
                os.close(descriptor)
                pipe.send(admit_body(rules, request, body, key=key))
    except (EOFError, ConnectionError):
        pass


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
