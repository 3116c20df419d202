"""Whether a request passes through, is refused or is protected. The proxy, observe mode and `explain` all ask here."""

import re
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import unquote_to_bytes

from gateway.core.advice.requests import about_no_key
from gateway.core.calls import Call
from gateway.core.errors import messages
from gateway.core.http.request import Request, split_path
from gateway.core.identity.content import Content
from gateway.core.identity.documents import Body, TooComplex
from gateway.core.identity.fingerprint import Identity, identify, unzipped
from gateway.core.problems import Problem
from gateway.core.rules import Rules


@dataclass(slots=True)
class Pass:
    reason: str
    call: Call | None = None


@dataclass(slots=True)
class Refuse:
    problem: Problem
    call: Call | None = None


@dataclass(slots=True)
class Protect:
    identity: Identity


@dataclass(slots=True)
class ReadBody:
    """The head alone doesn't decide."""

    key_parts: list[str] | None  # if they are all in the head
    keyless: bool = False  # it will get a generated key, unless it is too large: then it passes through


Admission = Pass | Refuse | Protect

# Express reads UTF-7, in which a tool's name has other spellings.
_OTHER_CHARSET = re.compile(rb'charset\s*=\s*+"?+(?!utf-?8\b)', re.IGNORECASE)
_SEPARATORS = re.compile(rb"[/\\]")

_OFF = Pass("mode is off")
KEYLESS = Pass("it has no key")
_TOO_LARGE = Pass("it has no key, and is too large to be given one")
_WEBSOCKET = Pass("it opens a WebSocket")


def admit(rules: Rules, request: Request, body: Body) -> Admission:
    """The whole decision. The proxy takes its steps one by one, so as to refuse before an upload."""
    step = admit_head(rules, request)
    if not isinstance(step, ReadBody):
        return step
    if refusal := admit_size(rules, len(body)):
        return _TOO_LARGE if step.keyless else refusal
    return admit_body(rules, request, body, key_parts=step.key_parts)


def admit_head(rules: Rules, request: Request) -> Pass | Refuse | ReadBody:
    if rules.mode == "off":
        return _OFF
    if request.method not in rules.methods:
        return Pass(f"{request.method} is not in methods")
    if request.websocket:
        return _WEBSOCKET
    key, key_rule = None, rules.identity.key
    if not key_rule.needs_body and not rules.identity.protocol:  # even a refusal needs the call's id
        try:
            key = key_rule.find(request, None)
            if key is None:
                return _to_generate(rules, request) if key_rule.generates else _without_key(rules, request)
            rules.caller.require(request)
        except Problem as problem:
            return Refuse(problem.detached())
    return admit_size(rules, request.length) or ReadBody(key)


def admit_size(rules: Rules, size: int) -> Refuse | None:
    return Refuse(messages.too_large(rules)) if size > rules.max_request_size else None


def admit_body(rules: Rules, request: Request, body: Body, *, key_parts: list[str] | None) -> Admission:
    content, call = Content(request, body), None
    try:
        if protocol := rules.identity.protocol:
            content = unzipped(rules.identity, request, content) if b"content-encoding" in request.fields else content
            try:
                call = protocol.read(request, _message_in(content), partial(_client_of, rules, request))
            except ValueError as error:
                if protocol.reads_everything or rules.identity.key.find(request, content):
                    raise Problem("bad_request", f"This route takes JSON-RPC, and {error}. Nothing was run.") from None
                return _without_key(rules, request)
            if call.problem:
                raise call.problem
            if not call.is_protected:
                return Pass("it calls no protected tool", call)
        identity = identify(rules.identity, request, content, key_parts=key_parts, call=call)
        if identity is None:
            return replace(_without_key(rules, request), call=call) if call else _without_key(rules, request)
        if key_parts is None and not identity.generated:
            rules.caller.require(request)
    except Problem as problem:
        return Refuse(problem.detached(), call)
    return Protect(identity)


def _message_in(content: Content) -> object:
    if content.has_parameters and _OTHER_CHARSET.search(content.content_type):
        raise ValueError("its charset is UTF-8")
    try:
        return content.message()
    except TooComplex as error:
        raise ValueError(f"this body {error}") from None
    except ValueError:
        raise ValueError("this body is not JSON in UTF-8") from None


def _client_of(rules: Rules, request: Request) -> object:
    return rules.caller.default_caller(request).name


def _to_generate(rules: Rules, request: Request) -> Pass | ReadBody:
    return _TOO_LARGE if request.length > rules.max_request_size else ReadBody(None, keyless=True)


def _without_key(rules: Rules, request: Request) -> Pass | Refuse:
    if not rules.require_key:
        return KEYLESS
    return Refuse(messages.key_missing(rules).because(about_no_key("key_missing", request, rules)))


def refuse_target(request: Request, rules: Rules) -> None:
    """Keeps a request under its upstream's prefix, and away from fences.

    Servers differ in what they decode, so this takes the worst reading.
    """
    path = request.path.lower()
    if rules.prefix and (b".." in path or b"%" in path):
        depth = 0
        for names in map(_names, path.split(b"/")):
            depth -= names.count(b"..")
            if depth < 0:
                raise Problem("bad_request", "The path may not climb above its root with '..'.")
            depth += b".." not in names and any(name not in (b"", b".") for name in names)
    for fence in rules.reserved:
        if b"%" in path or fence[-1] in path:
            if (*rules.prefix, *split_path(b"/".join(_names(path)).lower())) in rules.reserved:
                raise Problem("path_reserved", "This path is for the gateway alone.")
            return


def _names(path: bytes) -> list[bytes]:
    pieces = _SEPARATORS.split(unquote_to_bytes(unquote_to_bytes(path)))
    return [piece.partition(b";")[0].strip(b" \t\0") for piece in pieces]
