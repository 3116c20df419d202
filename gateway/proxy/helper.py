"""A process that examines large bodies: parsing 30 MiB of JSON holds the interpreter's lock for a second."""

import mmap
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from gateway.aio.spool import Spool


class Helper:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
            self._pipe = Connection(ours.detach())

    def ask(self, job: Callable[..., Any], body: Spool) -> Any:
        """Blocks until `job(body=...)` is done. Raises OSError or EOFError if the process ends first."""
        self._pipe.send((job, None if body.file else bytes(body.data)))
        if body.file:
            send_handle(self._pipe, body.file.fileno(), self.process.pid)
        return self._pipe.recv()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._pipe.close()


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
