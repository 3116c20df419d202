"""A body that stays in memory while it is small, and moves to disk when it is not."""

import asyncio
import mmap
import os
import tempfile
from typing import IO

# Nearly all API bodies fit, and ten thousand of them still fit in memory.
IN_MEMORY = 128 * 1024
# Small chunks, such as a stream's events, go to the disk together once they are this many bytes.
_TAIL = 32 * 1024


class Spool:
    """One writer and any number of readers. The file has no name, and goes with the last reference."""

    def __init__(self, data: bytes = b"") -> None:
        self.data: bytes | bytearray = data  # the whole body, unless there is a file
        self.file: IO[bytes] | None = None
        self.size = len(data)
        self._tail = b""  # what follows the file

    def __del__(self) -> None:
        if self.file:
            self.file.close()

    async def append(self, chunk: bytes) -> None:
        """Raises OSError if the disk is full, and then holds what it held before."""
        if self.file and len(self._tail) + len(chunk) <= _TAIL:
            self._tail += chunk
        elif self.size + len(chunk) > IN_MEMORY:
            self.file = await asyncio.to_thread(self._write, self._tail + chunk)
            self.data = self._tail = b""
        elif not self.size:
            self.data = chunk  # most bodies are one chunk, which then needs no copy
        else:
            if isinstance(self.data, bytes):
                self.data = bytearray(self.data)
            self.data += chunk
        self.size += len(chunk)

    def _write(self, chunk: bytes) -> IO[bytes]:
        file = self.file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        rest = memoryview(chunk if self.file else bytes(self.data) + chunk)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            if not self.file:
                file.close()
            raise
        return file

    def flush(self) -> None:
        """Puts all of a finished body in its file. It may wait for the disk."""
        if self._tail:
            self._write(self._tail)
            self._tail = b""

    async def read(self, offset: int = 0, limit: int | None = None) -> bytes:
        count = self.size - offset if limit is None else min(limit, self.size - offset)
        if self.file is None:
            return bytes(self.data[offset : offset + count])
        tail = self._tail
        in_file = self.size - len(tail) - offset
        start = await asyncio.to_thread(self._pread, self.file, min(count, in_file), offset) if in_file > 0 else b""
        return start + tail[max(-in_file, 0) : max(count - in_file, 0)]

    def _pread(self, file: IO[bytes], count: int, offset: int) -> bytes:
        # A method, so that the thread keeps the spool, and with it the descriptor, alive.
        return os.pread(file.fileno(), count, offset)

    def view(self) -> memoryview:
        """The finished body, for many readers at once: none of them holds a copy."""
        self.flush()
        return memoryview(mmap.mmap(self.file.fileno(), self.size, access=mmap.ACCESS_READ) if self.file else self.data)
