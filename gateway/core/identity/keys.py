"""Where a request's idempotency key comes from, what makes one valid, and whether it is random."""

import contextlib
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import http_sf
import msgspec
from mypy_extensions import mypyc_attr

from gateway.core.cached import cached
from gateway.core.digest import digest
from gateway.core.http.headers import TOKEN
from gateway.core.http.request import Request
from gateway.core.identity import documents
from gateway.core.identity.content import Content
from gateway.core.identity.forms import urlencoded_values
from gateway.core.problems import Problem
from gateway.core.routing.patterns import Pattern

MAX_LENGTH = 255
# What a preset keeps of a longer id, before a digest of it.
SHORTENED_TO = 200
GENERATED = "generated"

# Other names under which the same header arrives. The first that a request has is used.
SPELLINGS = {
    b"idempotency-key": (b"x-idempotency-key",),
    b"webhook-id": (b"svix-id",),
    b"x-shopify-webhook-id": (b"shopify-webhook-id",),
}

_INTEGER = re.compile(rb"-?[0-9]+")


@mypyc_attr(native_class=False)
@dataclass(frozen=True)
class Source:
    kind: str  # header, json, form, query, path or content
    name: str = ""

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}" if self.name else self.kind

    @cached
    def field(self) -> bytes:
        return (self.name.lower() if self.kind == "header" else self.name).encode()

    @cached
    def spellings(self) -> tuple[bytes, ...]:
        return self.field, *SPELLINGS.get(self.field, ())

    @cached
    def pointer(self) -> documents.Pointer:
        return documents.parse_pointer(self.name)


def parse_source(text: str) -> Source:
    kind, _, name = (part.strip() for part in text.partition(":"))
    kind = kind.lower()
    if kind == GENERATED:
        raise ValueError(
            "`generated` goes last, after the clients' own: {first_of: [header:Idempotency-Key, generated]}"
        )
    if kind not in ("header", "json", "form", "query", "path", "content") or bool(name) == (kind == "content"):
        raise ValueError(
            f"{text!r} is not a key source: use header:Name, json:/pointer, form:name, query:name, path:name or content"
        )
    if kind == "header" and not TOKEN.fullmatch(name):
        raise ValueError(f"{name!r} is not a header name")
    if kind == "json":
        documents.parse_pointer(name)
    return Source(kind, name)


@mypyc_attr(native_class=False)
@dataclass(frozen=True)
class KeyRule:
    """The key is the first of `choices` that has all its sources in the request, joined."""

    choices: tuple[tuple[Source, ...], ...]
    # A webhook's id is not ours to refuse, since its sender would drop the event: any length or spelling will do.
    lenient: bool = False
    # A request with none of them gets a key of the gateway's.
    generates: bool = False
    max_length: int = MAX_LENGTH
    pattern: Pattern | None = None  # its route's
    keeps_parameters: bool = False  # in a key from the path, where Java puts ;jsessionid

    def __str__(self) -> str:
        return " or ".join(" + ".join(map(str, choice)) for choice in self.choices)

    @cached
    def sources(self) -> list[Source]:
        return [source for choice in self.choices for source in choice]

    @cached
    def kinds(self) -> frozenset[str]:
        return frozenset(source.kind for source in self.sources)

    @cached
    def needs_body(self) -> bool:
        return not self.kinds <= {"header", "query", "path"}

    @cached
    def headers(self) -> frozenset[bytes]:
        return frozenset(name for source in self.sources if source.kind == "header" for name in source.spellings)

    @cached
    def joins_parts(self) -> bool:
        return any(len(choice) > 1 for choice in self.choices)

    def find(self, request: Request, content: Content | None) -> list[str] | None:
        """The key's parts, with "" where the fingerprint goes. `content` may be None unless `needs_body`."""
        for choice in self.choices:
            parts = []
            for source in choice:
                part = read_source(source, request, content, self.lenient, self.max_length, self.pattern)
                if part is None:
                    break
                if source.kind == "path" and not self.keeps_parameters:
                    part = part.partition(";")[0] or part
                parts.append(part)
            else:
                return parts
        return None


def first_value(sources: tuple[Source, ...], request: Request, content: Content) -> str | None:
    """Of the first source that has a readable one."""
    for source in sources:
        with contextlib.suppress(Problem):
            if found := read_source(source, request, content, lenient=True):
                return found
    return None


def read_source(
    source: Source,
    request: Request,
    content: Content | None,
    lenient: bool = False,
    most: int = MAX_LENGTH,
    pattern: Pattern | None = None,
) -> str | None:
    if source.kind == "header":
        for name in source.spellings:
            if values := request.fields.get(name):
                break
        else:
            if request.removed and not request.removed.isdisjoint(source.spellings):
                raise _invalid(source, "is named in the Connection header, which removes it")
            return None
        key = _from_header(source, values[0], lenient)
        if len(values) > 1:
            _only(source, {_from_header(source, value, lenient) for value in values})
    elif source.kind == "content":
        return ""
    else:
        try:
            found = _from_field(source, request, content, pattern)
        except documents.TooComplex as error:
            raise _invalid(
                source, f"can't be read, because the {'query' if source.kind == 'query' else 'body'} {error}"
            ) from None
        if found is None:
            return None
        try:
            key = found.decode()
        except UnicodeError:
            raise _invalid(source, "is not UTF-8 text") from None
    if 0 < len(key) <= most:
        return key
    if lenient:
        return f"{key[:SHORTENED_TO]}~{digest(key).hex()}" if key else None
    raise _invalid(source, f"must have 1 to {most} characters, and has {len(key)}")


def header_key(value: bytes) -> str:
    """The key that this value of a header stands for."""
    return _from_header(Source("header"), value, lenient=True)


def _from_header(source: Source, value: bytes, lenient: bool) -> str:
    value = value.strip(b" \t")
    if b"," in value:
        value = _unjoined(value)
    text = value.decode("latin-1")
    try:
        if not text.isascii() or not text.isprintable():
            raise _invalid(source, "may hold only visible ASCII characters and spaces")
        return _unquoted(source, value) if text[:1] == '"' else text
    except Problem:
        if lenient:
            return text
        raise


def _unquoted(source: Source, value: bytes) -> str:
    try:
        item: Any = http_sf.parse(value, tltype="item")
    except ValueError:
        raise _invalid(source, "starts with a quote but is not one quoted string") from None
    return str(item[0])


def _unjoined(value: bytes) -> bytes:
    """A proxy may join a repeated header into "K, K". A key such as "7,7" is more likely two numbers."""
    pieces = value.split(b",")
    bare = [piece.strip(b' \t"') for piece in pieces]
    if value.replace(b",", b"").isdigit() and len(bare[0]) < 8:
        return value
    for size in range(1, min(len(pieces) // 2, 8) + 1):
        if bare[0] and bare == bare[:size] * (len(bare) // size):
            once = b",".join(pieces[:size]).strip(b" \t")
            return value if once.count(b'"') == 1 else once  # "a,a" in quotes is one key
    return value


def _from_field(source: Source, request: Request, content: Content | None, pattern: Pattern | None) -> bytes | None:
    if source.kind == "path":
        return pattern.value(source.name, request.segments) if pattern else None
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
    except documents.TooComplex:
        raise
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
    if type(value) is int:
        return b"%d" % value
    if isinstance(value, msgspec.Raw) and _INTEGER.fullmatch(bytes(value)):
        return bytes(value)
    raise _invalid(source, "must be a string or an integer")


def _only(source: Source, values: set[str] | set[bytes]) -> None:
    if len(values) > 1:
        raise _invalid(source, "has two different values")


def _invalid(source: Source, reason: str) -> Problem:
    return Problem("key_invalid", f"The idempotency key ({source}) {reason}. This attempt was not run.")


# Without IGNORECASE, which would lower the case of each character.
_UUID = re.compile(r"(?<!H)H{8}(-?)H{4}\1[47]H{3}\1[89abAB]H{3}\1H{12}(?!H)".replace("H", "[0-9a-fA-F]"))
# Both start with the time, and these first characters last past the year 2050.
_ULID = re.compile(r"(?<![0-9A-Za-z])(?:0[12][0-9A-HJKMNP-TV-Z]{24}|0[12][0-9a-hjkmnp-tv-z]{24})(?![0-9A-Za-z])")
_KSUID = re.compile(r"(?<![0-9A-Za-z])[0-9][0-9A-Za-z]{26}(?![0-9A-Za-z=+/])")
_NANOID = re.compile(r"(?:^|[^0-9A-Za-z])([0-9A-Za-z_-]{21})$")
_NOT_HEX = re.compile(r"[G-Zg-z]")
# Words, numbers and dates, which people join into keys of any length.
_WORDY = re.compile(r"[A-Z]?[a-z]{4,}|[A-Z]{4,}|[0-9]{4,}")


def is_random(key: str) -> bool:
    if len(key) < 21:
        return False
    if _UUID.search(key):
        return True
    if (ulid := _ULID.search(key)) and _NOT_HEX.search(ulid[0]) and len(set(ulid[0][10:])) >= 8:
        return True
    if (ksuid := _KSUID.search(key)) and _is_jumbled(ksuid[0]):
        return True
    nanoid = _NANOID.search(key)
    return bool(nanoid and _is_jumbled(nanoid[1]))


def is_only_random(key: str) -> bool:
    """Unlike `add-to-cart-<a product's UUID>`, or a phrase that happens to look like a nanoid."""
    return bool(_UUID.fullmatch(key) or _ULID.fullmatch(key))


def _is_jumbled(text: str) -> bool:
    """A nanoid has no mark but its length, so it is known by how its letters are mixed."""
    if text.islower() or text.isupper() or len(set(text)) < 12 or text.count("-") + text.count("_") > 4:
        return False
    kinds = ["a" if char.islower() else "A" if char.isupper() else "0" for char in text]
    switches = sum(one != other for one, other in pairwise(kinds))
    return switches >= 7 and sum(map(len, _WORDY.findall(text))) <= len(text) * 2 // 3
