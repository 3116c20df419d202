"""Where a request's idempotency key comes from, and what makes one valid."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import http_sf
import msgspec

from gateway.core import documents
from gateway.core.content import Content, urlencoded_values
from gateway.core.headers import TOKEN
from gateway.core.problems import Problem
from gateway.core.request import Request

MAX_LENGTH = 255

_VISIBLE = re.compile(rb"[ -~]*")
_INTEGER = re.compile(rb"-?[0-9]+")


@dataclass(frozen=True)
class Source:
    kind: str  # header, json, form, query or content
    name: str = ""

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}" if self.name else self.kind

    @cached_property
    def field(self) -> bytes:
        return (self.name.lower() if self.kind == "header" else self.name).encode()

    @cached_property
    def pointer(self) -> documents.Pointer:
        return documents.parse_pointer(self.name)


def parse_source(text: str) -> Source:
    kind, _, name = (part.strip() for part in text.partition(":"))
    kind = kind.lower()
    if kind not in ("header", "json", "form", "query", "content") or bool(name) == (kind == "content"):
        raise ValueError(
            f"{text!r} is not a key source: use header:Name, json:/pointer, form:name, query:name or content"
        )
    if kind == "header" and not TOKEN.fullmatch(name):
        raise ValueError(f"{name!r} is not a header name")
    if kind == "json":
        documents.parse_pointer(name)
    return Source(kind, name)


@dataclass(frozen=True)
class KeyRule:
    """The key is the first of `choices` that has all its sources in the request, joined."""

    choices: tuple[tuple[Source, ...], ...]

    def __str__(self) -> str:
        return " or ".join(" + ".join(map(str, choice)) for choice in self.choices)

    @cached_property
    def sources(self) -> list[Source]:
        return [source for choice in self.choices for source in choice]

    @cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset(source.kind for source in self.sources)

    @cached_property
    def needs_body(self) -> bool:
        return not self.kinds <= {"header", "query"}

    @cached_property
    def headers(self) -> frozenset[bytes]:
        return frozenset(source.field for source in self.sources if source.kind == "header")

    @cached_property
    def signature(self) -> list[tuple[str, bytes]]:
        return [(source.kind, source.field) for source in self.sources]

    def find(self, request: Request, content: Content | None) -> list[str] | None:
        """The key's parts, with "" where the fingerprint goes. `content` may be None unless `needs_body`."""
        for choice in self.choices:
            parts = []
            for source in choice:
                part = _read(source, request, content)
                if part is None:
                    break
                parts.append(part)
            else:
                return parts
        return None


def _read(source: Source, request: Request, content: Content | None) -> str | None:
    if source.kind == "header":
        values = request.fields.get(source.field)
        if not values:
            return None
        key = _from_header(source, values[0])
        if len(values) > 1:
            _only(source, {_from_header(source, value) for value in values})
    elif source.kind == "content":
        return ""
    else:
        found = _from_field(source, request, content)
        if found is None:
            return None
        try:
            key = found.decode()
        except UnicodeError:
            raise _invalid(source, "is not UTF-8 text") from None
    if not 0 < len(key) <= MAX_LENGTH:
        raise _invalid(source, f"must have 1 to {MAX_LENGTH} characters, and has {len(key)}")
    return key


def _from_header(source: Source, value: bytes) -> str:
    value = value.strip(b" \t")
    if not _VISIBLE.fullmatch(value):
        raise _invalid(source, "may hold only visible ASCII characters and spaces")
    if value[:1] != b'"':
        return value.decode()
    try:
        item: Any = http_sf.parse(value, tltype="item")
    except ValueError:
        raise _invalid(source, "starts with a quote but is not one quoted string") from None
    return str(item[0])


def _from_field(source: Source, request: Request, content: Content | None) -> bytes | None:
    if source.kind == "query":
        values = urlencoded_values(request.query, source.field)
    else:
        assert content is not None
        # Passing these on unprotected would hide a key that the upstream can read.
        if any(coding.strip().lower() != b"identity" for coding in request.fields.get(b"content-encoding", ())):
            raise _invalid(source, "can't be read from a compressed body")
        if source.kind == "json":
            return _from_json(source, content)
        values = content.form_values(source.field)
    if not values:
        return None
    _only(source, set(values))
    return values[0]


def _from_json(source: Source, content: Content) -> bytes | None:
    try:
        value = documents.lookup(content.json()[0], source.pointer)
    except documents.TooComplex as error:
        raise _invalid(source, f"can't be read, because the body {error}") from None
    except ValueError as error:
        if isinstance(error, UnicodeError) and content.claims_json:
            raise _invalid(source, "can't be read, because the body is not UTF-8") from None
        return None
    if value is None:
        return None
    if value is documents.AMBIGUOUS:
        raise _invalid(source, "has two different values")
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, msgspec.Raw) and _INTEGER.fullmatch(bytes(value)):
        return bytes(value)
    raise _invalid(source, "must be a string or an integer")


def _only(source: Source, values: set[str] | set[bytes]) -> None:
    if len(values) > 1:
        raise _invalid(source, "has two different values")


def _invalid(source: Source, reason: str) -> Problem:
    return Problem("key_invalid", f"The idempotency key ({source}) {reason}. Nothing was run; correct it and resend.")
