"""Queries and forms: finding a field, and putting the fields in one order."""

import re
from collections.abc import Iterator
from hashlib import sha256
from itertools import islice
from typing import TypeVar
from urllib.parse import unquote_to_bytes

from python_multipart.multipart import parse_options_header

from gateway.core.identity.documents import Body, TooComplex

# Far more than frameworks accept. Past it, the functions here raise TooComplex.
MAX_FIELDS = 10_000
_MAX_PART_HEAD = 8192
# Nothing longer is decoded: it is no name or key, and decoding it would take many times its size.
_MAX_TEXT = 4096
_DISPOSITION = re.compile(rb"\r\ncontent-disposition:([^\r]{0,1024})", re.IGNORECASE)

T = TypeVar("T")
Span = tuple[int, int]


def _fields(data: Body) -> list[bytes]:
    fields = bytes(data).removesuffix(b"&").split(b"&", MAX_FIELDS + 2) if len(data) else []
    return _all(iter(fields))


def _all(fields: Iterator[T]) -> list[T]:
    found = list(islice(fields, MAX_FIELDS + 3))  # a multipart body has a preamble and an epilogue too
    if len(found) > MAX_FIELDS + 2:
        raise TooComplex(f"has more than {MAX_FIELDS:,} fields")
    return found


def _decoded(text: bytes) -> bytes:
    if len(text) > _MAX_TEXT:
        return text
    # Most names have no other escapes than brackets, and the general way costs five times as much.
    text = text.replace(b"+", b" ").replace(b"%5B", b"[").replace(b"%5D", b"]")
    return unquote_to_bytes(text) if b"%" in text else text


def urlencoded_values(data: Body, name: bytes) -> list[bytes]:
    pairs = (field.partition(b"=") for field in _fields(data))
    return [_decoded(value) for field, _, value in pairs if _decoded(field) == name]


def urlencoded_digest(data: Body, ignore: frozenset[bytes]) -> bytes:
    named = [(_decoded(field.partition(b"=")[0]), field) for field in _fields(data)]
    return sha256(b"&".join(_in_order(named, ignore))).digest()


def multipart_spans(body: Body, content_type: bytes) -> Iterator[Span]:
    """The preamble, each part and the epilogue."""
    start = 0
    if boundary := parse_options_header(content_type)[1].get(b"boundary"):
        delimiter = b"\r\n--" + boundary
        if body[: len(delimiter) - 2] == delimiter[2:]:
            yield 0, 0
            start = len(delimiter) - 2
        while (end := body.find(delimiter, start)) >= 0:
            yield start, end
            start = end + len(delimiter)
    yield start, len(body)


def has_too_many_parts(body: Body, content_type: bytes) -> bool:
    return next(islice(multipart_spans(body, content_type), MAX_FIELDS + 2, None), None) is not None


def _part(body: Body, start: int, end: int) -> tuple[bytes | None, int]:
    """A part's field name, and where its value starts."""
    head_end = body.find(b"\r\n\r\n", start, min(end, start + _MAX_PART_HEAD))
    if head_end < 0 or not (line := _DISPOSITION.search(body, start, head_end)):
        return None, end
    return parse_options_header(line[1])[1].get(b"name"), head_end + 4


def multipart_values(body: Body, content_type: bytes, name: bytes) -> Iterator[bytes]:
    for start, end in _all(multipart_spans(body, content_type)):
        field, value_start = _part(body, start, end)
        if field == name:
            yield body[value_start:end]


def multipart_digest(body: Body, content_type: bytes, *, form: bool, ignore: frozenset[bytes]) -> bytes:
    """Only a `form` has parts whose order doesn't count."""
    spans = _all(multipart_spans(body, content_type))
    with memoryview(body) as view:
        named = [((form and _part(body, *span)[0]) or b"", sha256(view[slice(*span)]).digest()) for span in spans]
    return sha256(b"".join(_in_order(named, ignore))).digest()


def _in_order(named: list[tuple[bytes, bytes]], ignore: frozenset[bytes]) -> list[bytes]:
    """Repeats of a name keep their order. So do a[][x] and a[][y], which Rails and PHP group by it."""
    named.sort(key=lambda pair: pair[0].partition(b"[]")[0])
    return [field for name, field in named if name not in ignore]
