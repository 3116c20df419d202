"""Server-sent events: splitting a stream into them, and writing one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

MEDIA_TYPE = b"text/event-stream"

_IS_A_STREAM = re.compile(rb"^content-type: *text/event-stream", re.IGNORECASE | re.MULTILINE)
_BLANK_LINE = re.compile(rb"(?>\r\n|\n|\r){2}")


class Event(NamedTuple):
    end: int  # where in the stream
    data: bytes
    has_id: bool  # so a client can resume from it


def is_a_stream(lines: bytes) -> bool:
    """Of a response's headers."""
    return bool(_IS_A_STREAM.search(lines))


def event(data: bytes) -> bytes:
    return b"event: message\n%b\n" % b"".join(b"data: %b\n" % line for line in data.splitlines())


class Splitter:
    def __init__(self) -> None:
        self._rest = bytearray()
        self._before = 0  # the bytes of the events that it has given

    def feed(self, chunk: bytes) -> Iterator[Event]:
        """Those that this chunk ends. A comment is an event with no data."""
        rest, searched = self._rest, max(len(self._rest) - 3, 0)
        rest += chunk
        start = 0
        for end in [blank.end() for blank in _BLANK_LINE.finditer(rest, searched)]:
            fields = [
                line.partition(b":") for line in bytes(rest[start:end]).removeprefix(b"\xef\xbb\xbf").splitlines()
            ]
            data = b"\n".join(value.removeprefix(b" ") for name, _, value in fields if name == b"data")
            yield Event(self._before + end, data, any(name == b"id" and value.strip() for name, _, value in fields))
            start = end
        del rest[:start]
        self._before += start
