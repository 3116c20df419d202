"""What an operator gives to say which keys to change, and with what: JSON in any of its usual shapes, or bare keys."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from gateway.admin.records import Action, resolution
from gateway.admin.views import Declined
from gateway.config.values import suggest
from gateway.core.http.headers import parse_line
from gateway.core.settling import SuppliedResponse

MAX_SIZE = 256 * 1024 * 1024

_OF_A_RESPONSE = ("status", "headers", "body", "body_base64")
_OF_A_KEY = ("key", "id", "revision")
# What `keys list` and `keys show` add.
_LISTED = (
    "state", "original_status", "route", "method", "path", "caller", "request_id", "created", "since", "expires",
    "resolved_by_operator", "settled_by", "attempt", "settles", "labels", "erased", "history",
)  # fmt: skip
_SHOWN = ("response", "response_error")
_KINDS = {
    "key": (str | int, "text"), "id": (str, "text"), "revision": (str, "text"), "status": (int, "a number"),
    "original_status": (int, "a number"), "body_base64": (bytes, "base64"),
    "headers": (list[str | tuple[str, str]] | dict[str, str], 'a list such as ["Name: value"]'),
}  # fmt: skip
_PAGE = re.compile(r'\s*\{\s*"records"\s*:\s*(?=\[)')  # an answer of the admin port
# "#1042" may well be a key.
_COMMENT = re.compile(r"\s*(?:(?:#+|--)(?:[ !]|\r?$)|//|/\*|```|#.*\s*[{\[])", re.MULTILINE)
_SPACE = re.compile(r"\s*")
_TABLE = re.compile(r'STATE +STATUS |No records match|Key  +\S|.*\t|(.*[,;])?"?(?i:key)"?([,;]|\s*$)')
_skip_value = json.JSONDecoder(parse_int=str).raw_decode

Members = dict[str, msgspec.Raw]


class Entry(NamedTuple):
    line: int
    key: str
    id: str | None = None
    revision: str | None = None
    response: SuppliedResponse | None = None
    has_body: bool = False
    status: int | None = None


def entries_in(data: bytes, action: Action) -> list[Entry]:
    """A mistake anywhere refuses them all."""
    if len(data) > MAX_SIZE:
        raise Declined("invalid", f"The file may have at most {MAX_SIZE:,} bytes")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise Declined("invalid", "The file is not text in UTF-8. Save it as that, and not as UTF-16 or a spreadsheet")
    if comment := _COMMENT.match(text):
        raise Declined(
            "invalid",
            f"Line {text.count(chr(10), 0, comment.end()) + 1} looks like a comment or a code fence, which the file "
            "can't have. Remove it, or write the keys as a JSON list if that is one of them",
        )
    if text.lstrip()[:1] not in ("{", "["):
        return _bare_keys(text, action)
    entries = []
    for line, value in _values(text):
        try:
            entries.append(_entry(line, value, action))
        except (ValueError, Declined) as error:
            raise Declined("invalid", f"Line {line}: {error}") from None
    return entries


def response_in(data: bytes) -> SuppliedResponse:
    """Of a request to resolve one key."""
    try:
        return _response(_members(data, _OF_A_RESPONSE))
    except ValueError as error:
        shape = '{"status": 201, "headers": ["Name: value"], "body": "..."}'
        raise Declined("invalid", f"Send {shape}: {error}") from None


def _bare_keys(text: str, action: Action) -> list[Entry]:
    shape = '{"key": "order-1", "status": 201, "body": "..."}' if action == "resolve" else "just a key"
    if not text.strip():
        return []
    if action == "resolve" or _TABLE.match(text.lstrip().partition("\n")[0]):
        what = "is not JSON" if action == "resolve" else "looks like a table with a heading or columns"
        raise Declined("invalid", f"The file {what}. Give the output of `keys list --json`, or {shape} on each line")
    return [Entry(line, key.strip()) for line, key in enumerate(text.split("\n"), 1) if key.strip()]


def _values(text: str) -> Iterator[tuple[int, bytes]]:
    """Those at the top, or in lists there, each with its line."""
    page = _PAGE.match(text)
    at, line, counted, listed = page.end() if page else 0, 1, 0, False
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == ("]" if listed else "["):
            at, listed = at + 1, not listed
            if page and not listed:
                return
        elif text[at] == ",":
            at += 1
        else:
            try:
                _, at = _skip_value(text, at)
            except (ValueError, RecursionError) as error:
                where = getattr(error, "lineno", line)
                raise Declined(
                    "invalid", f"Line {where}: this is not valid JSON. Check its quotes and commas"
                ) from None
            yield line, text[counted:at].encode()
    if listed:
        raise Declined("invalid", "The file ends in the middle of its list, so it is not whole")


def _entry(line: int, value: bytes, action: Action) -> Entry:
    if action != "resolve" and value[:1] == b'"':
        return Entry(line, msgspec.json.decode(value))
    members = _members(value, (*_OF_A_KEY, *_OF_A_RESPONSE), (*_LISTED, *_SHOWN * (action != "resolve")))
    key, record_id, revision = (_member(members, name) for name in _OF_A_KEY)
    if key is None:
        raise ValueError('it has no "key"')
    has_body = any(bytes(members.get(name, b"null")) != b"null" for name in ("body", "body_base64"))
    if action == "release" and has_body:
        raise ValueError("it has a response, so its request ran. Did you mean `resolve`?")
    status = _member(members, "status")
    if action != "resolve":
        return Entry(line, str(key), record_id, revision, status=status)
    if "state" in members and (status == _member(members, "original_status") or (not has_body and status != 204)):
        raise ValueError('it is as `keys list` gave it. Put in the "status" and the "body" that its retries are to get')
    return Entry(line, str(key), record_id, revision, _response(members), has_body)


class _NotANumber(ValueError):
    pass


def _refuse_constant(name: str) -> None:
    raise _NotANumber(f"it has {name}, which is not JSON, and which most clients can't read. Write null, or a number")


def _members(value: bytes, known: tuple[str, ...], ignored: tuple[str, ...] = ()) -> Members:
    try:
        pairs = json.loads(value, object_pairs_hook=tuple, parse_int=str, parse_constant=_refuse_constant)
        members = msgspec.json.decode(value, type=Members)
    except _NotANumber:
        raise
    except (ValueError, RecursionError):
        raise ValueError("it is not a JSON object") from None
    for what, some in (("it", pairs), ('"headers"', dict(pairs).get("headers"))):
        if isinstance(some, tuple) and len(dict(some)) < len(some):
            [(twice, _)] = Counter(name for name, _ in some).most_common(1)
            raise ValueError(f"{what} has {json.dumps(twice[:80])} twice")
    for name in members:
        if name not in known and name not in ignored:
            hint = suggest(name, known) or f"; the fields are {', '.join(known)}"
            raise ValueError(f"there is no field {json.dumps(name[:80])}{hint}")
    return members


def _member(members: Members, name: str) -> Any:
    kind, words = _KINDS[name]
    try:
        return msgspec.json.decode(members.get(name, b"null"), type=kind | None, strict=name != "status")
    except msgspec.DecodeError:
        raise ValueError(f'"{name}" must be {words}') from None


def _response(members: Members) -> SuppliedResponse:
    status, headers, binary = (_member(members, name) for name in ("status", "headers", "body_base64"))
    if status is None:
        raise ValueError('it has no "status"')
    body = bytes(members.get("body", b"null"))
    if body[:1] not in b"{[":  # an object stays as it is written, with every digit of its numbers
        text = msgspec.json.decode(body)
        if not isinstance(text, str | None):
            raise ValueError('"body" must be text, an object or a list')
        body = (text or "").encode()
    if body and binary:
        raise ValueError('give "body" or "body_base64", not both')
    listed = headers.items() if isinstance(headers, dict) else headers or ()
    lines = [parse_line(one if isinstance(one, str) else ": ".join(one)) for one in listed]
    return resolution(status, lines, binary or body)


def caution_about(response: SuppliedResponse) -> str | None:
    """What may be a slip, though it can be stored."""
    if response.body and response.body.lstrip()[:1] in b"{[":
        try:
            msgspec.json.decode(response.body, type=msgspec.Raw)
        except (ValueError, RecursionError):
            return "a body that begins like JSON, and is not valid"
    return "no body" if not response.body and response.status not in (204, 304) else None
