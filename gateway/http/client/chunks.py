"""Decodes a chunked response. Unlike httptools' parser it takes lines that end in a bare LF, as nginx does."""

import re

_SIZE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;[^\r]*)?\r?")
_MAX_LINE = 64 * 1024


class Dechunker:
    __slots__ = ("_after_data", "_in_trailers", "_left", "_line", "done", "surplus")

    def __init__(self) -> None:
        self._line = b""  # the start of one
        self._left = 0  # of the current chunk
        self._after_data = False
        self._in_trailers = False
        self.done = False
        self.surplus = False  # bytes came after the end

    def feed(self, data: bytes) -> bytes:
        """The body's bytes in `data`. Raises ValueError."""
        pieces, at = [], 0
        while at < len(data) and not self.done:
            if self._left:
                pieces.append(data[at : at + self._left])
                at += len(pieces[-1])
                self._left -= len(pieces[-1])
            elif (end := data.find(b"\n", at)) >= 0:
                line, self._line, at = self._line + data[at:end], b"", end + 1
                self._on_line(line)
            else:
                self._line, at = self._line + data[at:], len(data)
                if len(self._line) > _MAX_LINE:
                    raise ValueError("a chunk's line is too long")
        self.surplus = at < len(data)
        return b"".join(pieces)

    def _on_line(self, line: bytes) -> None:
        empty = line in (b"", b"\r")
        if self._in_trailers:
            self.done = empty
        elif self._after_data:
            if not empty:
                raise ValueError("a chunk is longer than its size")
            self._after_data = False
        elif size := _SIZE.fullmatch(line):
            self._left = int(size[1], 16)
            self._after_data, self._in_trailers = self._left > 0, self._left == 0
        else:
            raise ValueError("a chunk has no size")
