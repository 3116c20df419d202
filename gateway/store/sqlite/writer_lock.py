"""One writer at a time, checkpoint included.

SQLite checkpoints after it has let go of its own write lock. Before 3.51.3, another connection's write at that moment
can corrupt the file.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path


class WriterLock:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._file: int | None = None

    def open(self) -> None:
        # A file of its own: closing another handle of the database would drop SQLite's locks on it.
        path, owner = f"{self._database.resolve()}-lock", self._database.stat()
        self._file = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, owner.st_mode & 0o666)
        with contextlib.suppress(PermissionError):  # a key command run by root must not shut the gateway out
            os.fchown(self._file, owner.st_uid, owner.st_gid)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)

    @contextlib.contextmanager
    def turn(self, seconds: float) -> Iterator[bool]:
        """Says whether the turn came in time."""
        assert self._file is not None
        give_up = time.monotonic() + seconds
        while not (ours := _try_lock(self._file)) and time.monotonic() < give_up:
            time.sleep(0.0005)
        try:
            yield ours
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
