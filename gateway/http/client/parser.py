"""Turns the bytes of a connection into responses, with no I/O.

An upstream that has acted should be heard, so sloppy responses are read too, unless they have two readings.
"""

import re
from typing import Literal

from gateway.core.http.forwarding import Delivery
from gateway.core.http.headers import (
    BODILESS,
    HOP_BY_HOP,
    TOKEN,
    from_lines,
    named_by_connection,
    to_lines,
    tokens,
    values_of,
    without,
)
from gateway.http.client.exchange import Exchange

# Bytes in a row that are not body: the head with its interim responses, a chunk's size line, or the trailers.
MAX_HEAD = 256 * 1024
_MAX_LENGTH_DIGITS = 19
_MAX_NOTABLE = 500  # of the lines that _NOTABLE_LINE finds, since taking one out copies the head
_FOR_US = b"oncegate-"

_NAME = TOKEN.pattern.encode()
_TEXT = rb"[\t -~\x80-\xff]*+"
_FIRST_LINE = rb"HTTP/(1\.[01]) ([0-9]{3})(?: %b)?" % _TEXT
# Nearly every head is like this, and its lines can be passed on as they are.
_TIDY_HEAD = re.compile(rb"%b\r\n((?:%b+: (?![ \t])%b\r\n)*)\r\n" % (_FIRST_LINE, _NAME, _TEXT))
# This differs from a tidy one only in its spaces and line ends. After any other, the connection is not used again.
_SOUND_HEAD = re.compile(rb"%b\r?(?:\n%b+:%b\r?)*" % (_FIRST_LINE, _NAME, _TEXT))
# The lines that the parser acts on. One search for them is quicker than a look at every line.
_NOTABLE_NAME = b"|".join([b"content-length", *sorted(HOP_BY_HOP), _FOR_US + b"[^:]*+"])
_NOTABLE_LINE = re.compile(rb"(\n(%b): ([^\r]*+)\r)" % _NOTABLE_NAME, re.IGNORECASE)
_STATUS_LINE = re.compile(rb"HTTP/([0-9]\.[0-9]) +([0-9]{3})(?![0-9])")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_FOLD = re.compile(rb"\r?\n[ \t]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;[^\r]*)?\r?")
_KEEP_ALIVE_TIMEOUT = re.compile(rb"timeout=([0-9]{1,6})", re.IGNORECASE)


class Malformed(Exception):
    """The bytes are not a response, or could be read as two different ones."""


# What the next bytes are.
_Next = Literal["head", "sized_body", "body_until_close", "chunk_size", "chunk_data", "chunk_end", "trailers"]


class ResponseParser:
    """One for each connection. It fills in the response of one exchange after another."""

    def __init__(self, keep_alive: float) -> None:
        self.keep_alive = keep_alive  # how long the connection may be idle, which a response can shorten
        self.reusable = True  # whether another request may follow
        self._next: _Next = "head"
        self._partial = bytearray()  # the start of a head, or of a line of a chunked body
        self._left = 0  # of a sized body, or of a chunk
        self._overhead = 0  # counts towards MAX_HEAD

    def feed(self, data: bytes, exchange: Exchange) -> None:
        """Raises Malformed. The exchange then has all that came before the fault."""
        at, size = 0, len(data)
        while at < size:
            following = self._next
            if exchange.done:
                if data[at:].strip(b"\r\n"):
                    self.reusable = False  # these bytes must not reach the next caller
                return
            if following == "head":
                at = self._read_head(data, at, exchange)
            elif following == "sized_body" or following == "chunk_data" or following == "body_until_close":
                piece = data[at:] if following == "body_until_close" else data[at : at + self._left]
                count = len(piece)
                exchange.chunks.append(piece)
                exchange.buffered += count
                exchange.received += count
                at += count
                self._left -= count
                if not self._left:
                    if following == "sized_body":
                        self._next, exchange.done = "head", True
                    elif following == "chunk_data":
                        self._next, self._overhead = "chunk_end", 0
            else:
                at = self._read_chunk_line(data, at, exchange)

    def feed_eof(self, exchange: Exchange) -> None:
        if self._next == "body_until_close":
            exchange.done = True

    # Heads

    def _read_head(self, data: bytes, at: int, exchange: Exchange) -> int:
        """Returns how far it has read."""
        if not self._partial and (tidy := _TIDY_HEAD.match(data, at)):
            end, head = tidy.end(), tidy.groups()
        else:
            end, head = self._gather_head(data, at)
        self._overhead += end - at
        if self._overhead > MAX_HEAD:
            raise Malformed("its head is too large")
        if head:
            version, digits, lines = head
            status = int(digits)
            if status >= 200:
                self._overhead = 0
                self._begin_response(version, status, lines, exchange)
            else:
                self._on_informational(status, lines, exchange)
        return end

    def _gather_head(self, data: bytes, at: int) -> tuple[int, tuple[bytes, ...]]:
        """For a head that is untidy or comes in pieces. Once it is whole, gives its version, status and tidy lines."""
        partial, known = self._partial, len(self._partial)
        if not known and data[at] in b"\r\n":
            return len(data) - len(data[at:].lstrip(b"\r\n")), ()
        partial += data[at:]
        if not b"HTTP/".startswith(partial[:5]):
            raise Malformed("it is not HTTP")
        if not (blank_line := _END_OF_HEAD.search(partial, max(known - 2, 0))):
            return len(data), ()
        head, end = bytes(partial[: blank_line.start()]), at + blank_line.end() - known
        partial.clear()
        if not (status_line := _STATUS_LINE.match(head)):
            raise Malformed("it has no status line")
        if not _SOUND_HEAD.fullmatch(head):
            self.reusable = False
        return end, (*status_line.groups(), _tidy_lines(head))

    def _on_informational(self, status: int, lines: bytes, exchange: Exchange) -> None:
        headers = from_lines(lines)
        connection = values_of(headers, b"connection")
        upgrades = b"upgrade" in tokens(connection) and any(values_of(headers, b"upgrade"))
        if status == 101 and exchange.framing == "tunnel" and upgrades:
            self._begin_response(b"1.1", status, lines, exchange)
        elif status == 101 or status < 100:
            raise Malformed(f"an unexpected status {status}")
        elif status != 100 and exchange.on_interim:
            dropped = HOP_BY_HOP | named_by_connection(connection) | {b"content-length"}
            passed = [header for header in without(headers, dropped) if not header[0].lower().startswith(_FOR_US)]
            exchange.on_interim(status, passed)

    def _begin_response(self, version: bytes, status: int, lines: bytes, exchange: Exchange) -> None:
        """Sorts the headers, and finds out how the body ends."""
        lengths: tuple[bytes, ...] = ()
        codings: tuple[bytes, ...] = ()
        options: tuple[bytes, ...] = ()
        lines = b"\n" + lines  # so that the first is like any other
        notable = _NOTABLE_LINE.findall(lines)
        if len(notable) > _MAX_NOTABLE:
            raise Malformed("its head is too large")
        for line, name, value in notable:
            name, value = name.lower(), value.strip()
            if name == b"content-length":
                lengths += (value,)
                continue
            lines = lines.replace(line + b"\n", b"\n", 1)
            if name == b"connection":
                options += (value,)
            elif name == b"transfer-encoding":
                codings += (value.lower(),)
            elif name == b"proxy-connection":
                self.reusable = self.reusable and b"close" not in tokens([value])
            elif name == b"keep-alive":
                if hint := _KEEP_ALIVE_TIMEOUT.search(value):
                    self.keep_alive = min(self.keep_alive, int(hint[1]) / 2)
            elif name not in HOP_BY_HOP and exchange.gateway_headers.setdefault(name, value) != value:
                exchange.gateway_headers[name] += b", " + value
        lines = lines[1:]

        if options != (b"keep-alive",) and (options or version != b"1.1"):
            lines = self._obey_connection(version, options, lines)
        length: int | None
        if not codings and len(lengths) == 1 and lengths[0].isdigit() and len(lengths[0]) <= _MAX_LENGTH_DIGITS:
            chunked, length = False, int(lengths[0])
        elif not lengths and codings in ((), (b"chunked",)):
            chunked, length = bool(codings), None
        else:
            chunked, length = _one_framing(codings, lengths)
            lines = to_lines(without(from_lines(lines), {b"content-length"}))
            lines += b"" if length is None else b"Content-Length: %d\r\n" % length
            self.reusable = False

        head_only = exchange.head[:5] == b"HEAD "
        if status == 101:
            self._next, self.reusable, length = "body_until_close", False, None
        elif head_only or status in BODILESS:
            # Some upstreams send a body all the same. But a challenge must be answered on its own connection.
            if not (status == 401 and exchange.signs_in) and (head_only or chunked or length):
                self.reusable = False
            exchange.done, length = True, 0
        elif length:
            self._next, self._left = "sized_body", length
        elif chunked:
            self._next = "chunk_size"
        elif length is None:
            self._next, self.reusable = "body_until_close", False
        else:
            exchange.done = True
        exchange.lines, exchange.length = lines, length
        exchange.status, exchange.delivery = status, Delivery.ANSWERED

    def _obey_connection(self, version: bytes, options: tuple[bytes, ...], lines: bytes) -> bytes:
        """Returns the lines without those that the Connection header names."""
        said = tokens(options)
        if b"close" in said or (version != b"1.1" and b"keep-alive" not in said):
            self.reusable = False
        named = named_by_connection(options)
        return to_lines(without(from_lines(lines), named)) if named else lines

    # Chunked bodies

    def _read_chunk_line(self, data: bytes, at: int, exchange: Exchange) -> int:
        """Returns how far it has read. A line may end in a bare LF, as it may for nginx."""
        line_feed = data.find(b"\n", at)
        end = line_feed + 1 or len(data)
        self._overhead += end - at
        if self._overhead > MAX_HEAD:
            raise Malformed("a chunk's size line or its trailers are too long")
        if line_feed < 0:
            self._partial += data[at:]
            return end
        line = data[at:line_feed]
        if self._partial:
            line = bytes(self._partial) + line
            self._partial.clear()
        if self._next == "chunk_size":
            if not (size := _CHUNK_SIZE.fullmatch(line)):
                raise Malformed("a chunk has no size")
            self._left = int(size[1], 16)
            self._next = "chunk_data" if self._left else "trailers"
        elif line and line != b"\r":
            if self._next == "chunk_end":
                raise Malformed("a chunk is longer than its size")
        elif self._next == "chunk_end":
            self._next = "chunk_size"
        else:
            self._next, self._overhead, exchange.done = "head", 0, True
        return end


def _tidy_lines(head: bytes) -> bytes:
    headers = []
    for line in _FOLD.sub(b" ", head).split(b"\n")[1:]:
        name, _, value = line.removesuffix(b"\r").partition(b":")
        if TOKEN.fullmatch(name.strip().decode("latin-1")):  # clients would refuse any other name
            headers.append((name.strip(), _CONTROL.sub(b" ", value).lstrip()))
    return to_lines(headers)


def _one_framing(codings: tuple[bytes, ...], lengths: tuple[bytes, ...]) -> tuple[bool, int | None]:
    """Whether the body is chunked, and its length, from headers that repeat or contradict each other."""
    if named := tokens(codings) - {b"identity"}:
        if named != {b"chunked"}:
            raise Malformed("a transfer coding other than chunked")
        return True, None
    numbers = {int(text) if text.isdigit() and len(text) <= _MAX_LENGTH_DIGITS else -1 for text in tokens(lengths)}
    if len(numbers) > 1 or -1 in numbers:
        raise Malformed("a Content-Length that is not one number")
    return False, numbers.pop() if numbers else None
