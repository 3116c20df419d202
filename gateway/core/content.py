"""A request body as key sources and fingerprints read it."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any
from urllib.parse import unquote_to_bytes

from python_multipart.multipart import parse_options_header

from gateway.core import documents
from gateway.core.documents import Body, Pointer
from gateway.core.request import Request

_MAX_PART_HEAD = 8192


class Content:
    __slots__ = ("_body", "_content_type", "_parsed", "media_type")

    def __init__(self, request: Request, body: Body) -> None:
        self._body = body
        self._content_type = b",".join(request.fields.get(b"content-type", ()))
        self._parsed: tuple[Any, bool] | None = None
        self.media_type = self._content_type.partition(b";")[0].strip().lower()

    @property
    def claims_json(self) -> bool:
        return self.media_type.endswith((b"/json", b"+json"))

    def json(self) -> tuple[Any, bool]:
        if self._parsed is None:
            self._parsed = documents.parse(self._body)
        return self._parsed

    def form_values(self, name: bytes) -> list[bytes]:
        if self.media_type == b"application/x-www-form-urlencoded":
            return urlencoded_values(self._body, name)
        if self.media_type == b"multipart/form-data":
            return list(self._multipart_values(name))
        return []

    def digest(self, ignore: tuple[Pointer, ...]) -> tuple[str, bytes]:
        """Says how the body was compared, and hashes it. Read keys first: this drops ignored members."""
        if ignore or self.claims_json:
            if not ignore and self._parsed is None and (encoded := documents.quick_canonical(self._body)):
                return "json", sha256(encoded).digest()
            try:
                value, repeats = self.json()
                if not repeats:
                    return "json", sha256(documents.canonical(value, ignore)).digest()
            except ValueError:
                pass
        if self.media_type.startswith(b"multipart/"):
            whole = sha256()
            with memoryview(self._body) as view:
                for start, end in self._between_boundaries():
                    whole.update(sha256(view[start:end]).digest())
            return "multipart", whole.digest()
        return "bytes", sha256(self._body).digest()

    def _between_boundaries(self) -> Iterator[tuple[int, int]]:
        """The spans of the preamble, each part and the epilogue."""
        body = self._body
        start = 0
        if boundary := parse_options_header(self._content_type)[1].get(b"boundary"):
            delimiter = b"\r\n--" + boundary
            if body[: len(delimiter) - 2] == delimiter[2:]:
                yield 0, 0
                start = len(delimiter) - 2
            while (end := body.find(delimiter, start)) >= 0:
                yield start, end
                start = end + len(delimiter)
        yield start, len(body)

    def _multipart_values(self, name: bytes) -> Iterator[bytes]:
        body = self._body
        for start, end in self._between_boundaries():
            head_end = body.find(b"\r\n\r\n", start, min(end, start + _MAX_PART_HEAD))
            for line in body[start : max(head_end, start)].split(b"\r\n"):
                header, _, value = line.partition(b":")
                if header.lower() == b"content-disposition" and parse_options_header(value)[1].get(b"name") == name:
                    yield body[head_end + 4 : end]


def urlencoded_values(data: Body, name: bytes) -> list[bytes]:
    """The values of one field. Unlike `parse_qsl`, this never holds all fields of a large form."""
    values = []
    start = 0
    while start < len(data):
        end = data.find(b"&", start)
        if end < 0:
            end = len(data)
        field, _, value = data[start:end].replace(b"+", b" ").partition(b"=")
        if unquote_to_bytes(field) == name:
            values.append(unquote_to_bytes(value))
        start = end + 1
    return values
