"""How a route settles its unknown keys, and what the API's answers to that mean."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

from gateway.core.http.headers import BODILESS, HOP_BY_HOP, Headers, parse_line, values_of, without
from gateway.core.identity import documents
from gateway.core.identity.documents import Pointer
from gateway.core.identity.keys import Source


@dataclass(frozen=True, kw_only=True)
class FenceRule:
    id: bytes  # a digest of its URL as written, and its name
    url: str
    token: str = field(repr=False)
    named: bool  # the operator has said, in `settle.name`, which database it is
    upstream: tuple[bytes, ...]  # short digests of the instances that it is asked through; none if it has its own URL


class Match(NamedTuple):
    """What a look-up's result must have, if it is to be this request's operation."""

    pointer: Pointer
    text: tuple[str | Source, ...]


@dataclass(frozen=True, kw_only=True)
class LookupRule:
    url: str  # with placeholders
    sources: tuple[Source, ...]  # of its values: those of the URL, and then any more that `match` needs
    match: tuple[Match, ...]
    result: Pointer
    status: int
    release_after: float | None
    # Whether the fingerprint covers all its values, so that a record from before the rule can be looked up too.
    covered: bool


class SuppliedResponse(NamedTuple):
    """A response that comes from a person, a fence or a look-up, and not from the request itself."""

    status: int  # 0 if nobody knows
    headers: Headers
    body: bytes | None  # None if nobody has kept it


class NotActed(Enum):
    SURELY = auto()  # and a fence sees to it that it never will
    SO_FAR = auto()  # a look-up has found nothing


def given(status: int, headers: Headers, body: bytes) -> SuppliedResponse:
    """Adds the framing that a replay needs. Raises ValueError."""
    if not 200 <= status <= 599:
        raise ValueError("The status must be from 200 to 599")
    headers = without(headers, HOP_BY_HOP | {b"content-length"})
    headers = [header for header in headers if not header[0].lower().startswith(b"oncegate-")]
    if status in BODILESS:
        if body:
            raise ValueError(f"A {status} response has no body")
        return SuppliedResponse(status, headers, b"")
    if body and not values_of(headers, b"content-type") and body.lstrip()[:1] in (b"{", b"["):
        headers.append((b"Content-Type", b"application/json"))
    return SuppliedResponse(status, [*headers, (b"Content-Length", b"%d" % len(body))], body)


class Described(msgspec.Struct):
    """A response as JSON, as the admin port and a fence both give it."""

    status: int | None = None
    headers: list[str] | None = None
    body: str | None = None
    body_base64: bytes | None = None

    def response(self) -> SuppliedResponse:
        if self.body and self.body_base64:
            raise ValueError("Send body or body_base64, not both")
        headers = [parse_line(line) for line in self.headers or ()]
        return given(self.status or 0, headers, self.body_base64 or (self.body or "").encode())


class _FenceAnswer(Described, kw_only=True):
    attempt: str
    acted: bool


def read_fence_answer(body: bytes, attempt: str) -> SuppliedResponse | NotActed:
    """Raises ValueError for an answer that says nothing sure about this attempt."""
    answer = msgspec.json.decode(body, type=_FenceAnswer)
    if answer.attempt != attempt:
        raise ValueError("its answer is about another attempt")
    if not answer.acted:
        return NotActed.SURELY
    return SuppliedResponse(0, [], None) if answer.status is None else answer.response()


def read_ends_of_fence_answer(ends: bytes, attempt: str) -> SuppliedResponse:
    """For one that is too large to keep. Inside a JSON string these quotes would be escaped."""
    if all(re.search(member, ends) for member in (rb'"attempt"\s*:\s*"%b"' % attempt.encode(), rb'"acted"\s*:\s*true')):
        status = re.search(rb'"status"\s*:\s*([2-5][0-9][0-9])\b', ends)
        return SuppliedResponse(int(status[1]) if status else 0, [], None)
    raise ValueError("its answer is too large, and does not say that this attempt acted")


def read_lookup_answer(
    status: int, body: bytes, rule: LookupRule, values: list[str | None]
) -> SuppliedResponse | NotActed:
    """Raises ValueError for an answer that is neither this request's operation nor its absence."""
    if status not in (200, 404):
        raise ValueError(f"status {status}")
    try:
        document, repeats = documents.parse(body) if body.strip() or status == 200 else (None, False)
    except ValueError:
        raise ValueError(f"its {status} is not JSON") from None
    if status == 404:
        if any(step.isdigit() for step in rule.result):
            raise ValueError("it answered 404, where an empty list would be expected")
        return NotActed.SO_FAR
    if repeats:
        raise ValueError("its JSON repeats a member")
    if (value := _result(document, rule.result)) is None:
        return NotActed.SO_FAR
    known = dict(zip(rule.sources, values, strict=True))
    for match in rule.match:
        for item in value if isinstance(value, list) and not match.pointer[0].isdigit() else [value]:
            _check(item, match, "".join(part if isinstance(part, str) else known[part] or "" for part in match.text))
    content = b"" if rule.status in BODILESS else documents.encode(value) if rule.result else body
    return given(rule.status, [(b"Content-Type", b"application/json")] if content else [], content)


def _result(value: Any, pointer: Pointer) -> Any:
    """None only if the answer has the expected shape as far as it goes, and is empty there."""
    for depth, step in enumerate(pointer):
        if (value is None and depth) or (value == [] and step == "0"):
            return None
        inner = documents.lookup(value, (step,))
        if inner is None and not (isinstance(value, dict) and step in value):
            raise ValueError(f"its answer has nothing at {_shown(pointer[: depth + 1])}, so check `settle.result`")
        value = inner
    return None if value in (None, [], {}) else value


def _check(result: Any, match: Match, wanted: str) -> None:
    found = _as_text(documents.lookup(result, match.pointer))
    if found == wanted:
        return
    where = _shown(match.pointer)
    if found is not None:
        raise ValueError(f"its result has another {where} than was asked for, as if the API ignored the filter")
    members = result.items() if isinstance(result, dict) else ()
    place = next((_shown((name,)) for name, value in members if _as_text(value) == wanted), "/where")
    source = next(part for part in match.text if not isinstance(part, str))
    raise ValueError(
        f'its result has no {where} to check. Say where that value is, as in `settle.match: {{{place}: "{source}"}}`, '
        "or turn the check off with `settle.match: none`"
    )


def _as_text(value: Any) -> str | None:
    return bytes(value).decode() if isinstance(value, msgspec.Raw) else value if isinstance(value, str) else None


def _shown(pointer: Pointer) -> str:
    return "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in pointer)
