"""A request body as key sources and fingerprints read it."""

import contextlib
import zlib
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from gateway.core.http.request import Request
from gateway.core.identity import documents, forms
from gateway.core.identity.documents import Body, Pointer

_URLENCODED = b"application/x-www-form-urlencoded"
_FORM_DATA = b"multipart/form-data"


@dataclass(frozen=True)
class Ignored:
    """What may differ between two attempts."""

    json: tuple[Pointer, ...] = ()
    query: frozenset[bytes] = frozenset()
    form: frozenset[bytes] = frozenset()
    spelling: bool = False  # of a JSON body's numbers
    frozen_limit: bool = False  # JSON is compared by value only within the limit that it had in format 3


def parse_ignored(entry: str) -> tuple[str, Any]:
    """Which member of Ignored an entry belongs to, and its value there."""
    place, colon, name = (part.strip() for part in entry.partition(":"))
    if entry.startswith("/") or (colon and place.lower() == "json"):
        steps = documents.parse_pointer(entry if entry.startswith("/") else name)
        return "json", tuple(documents.EACH if step == "*" else step for step in steps)
    if place.lower() not in ("query", "form") or not name:
        raise ValueError(f"{entry!r} is not a JSON pointer or a field: write /sent_at, query:name or form:name")
    return place.lower(), name.encode()


class Content:
    def __init__(self, request: Request, body: Body) -> None:
        self.body = body
        self.content_type = b",".join(request.fields.get(b"content-type", ()))
        self.media_type = self.content_type.partition(b";")[0].strip().lower()
        self._parsed: tuple[Any, bool] | None = None

    @property
    def has_parameters(self) -> bool:
        return len(self.content_type) > len(self.media_type)

    @property
    def claims_json(self) -> bool:
        return self.media_type.endswith((b"/json", b"+json"))

    def json(self) -> tuple[Any, bool]:
        if self._parsed is None:
            self._parsed = documents.parse(self.body)
        return self._parsed

    def message(self) -> Any:
        """The value of `json`, sooner. A number in it may be of any type that is encoded as it was written."""
        if self._parsed is None and (value := documents.parse_quickly(self.body)) is not None:
            self._parsed = value, False
        return self.json()[0]

    def form_values(self, name: bytes) -> list[bytes]:
        if self.media_type == _URLENCODED:
            return forms.urlencoded_values(self.body, name)
        if self.media_type == _FORM_DATA:
            return list(forms.multipart_values(self.body, self.content_type, name))
        return []

    def canonical_json(self, ignored: Ignored) -> bytes | None:
        """None unless the body can be compared by value. Read keys first: this drops ignored members."""
        ignore, by_value = ignored.json, ignored.spelling
        if ignored.frozen_limit and documents.was_too_complex(self.body):
            return None
        if not ignore:
            if self.media_type != b"application/json" and not self.claims_json:
                return None
            if self._parsed is None and not by_value and (encoded := documents.quick_canonical(self.body)):
                return encoded
        try:
            value, repeats = self.json()
            return None if repeats else documents.canonical(value, ignore, by_value=by_value)
        except ValueError:
            return None

    def compared(self, ignore: Ignored) -> tuple[str, bytes]:
        """How the body is compared, and by which bytes."""
        if found := self.canonical_json(ignore):
            return "json", found
        with contextlib.suppress(documents.TooComplex):
            if self.media_type == _URLENCODED:
                return "fields", forms.urlencoded_digest(self.body, ignore.form)
            if self.media_type.startswith(b"multipart/"):
                form = self.media_type == _FORM_DATA
                return "fields", forms.multipart_digest(self.body, self.content_type, form=form, ignore=ignore.form)
        return "bytes", sha256(self.body).digest()


def is_zipped(request: Request) -> bool:
    codings = request.fields.get(b"content-encoding")
    return bool(codings and len(codings) == 1 and codings[0].strip().lower() in (b"gzip", b"x-gzip", b"deflate"))


def unzip(body: Body, limit: int) -> bytes | None:
    """None unless the body is exactly one gzip or zlib stream, of at most `limit` bytes."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error:
        return None
    return plain if stream.eof and not stream.unused_data and len(plain) <= limit else None
