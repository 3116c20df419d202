"""What the gateway adds to a request on its way to the upstream, and how far it has got."""

import base64
import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from urllib.parse import unquote_to_bytes

from gateway.core.http.headers import KEY_HEADERS, Headers, to_lines, without
from gateway.core.http.request import Request


class Delivery(Enum):
    """Only the HTTP client sets it, and everything else rests on it."""

    NOT_SENT = auto()  # no byte of it has left this process
    MAYBE_SENT = auto()  # it may have reached the upstream
    ANSWERED = auto()  # the head of a response has come


_MAY_LIST_HEADERS = re.compile(rb"sign|jws|authorization")
_JWS_HEADER = re.compile(rb"(?<![\w.-])e[wy][\w-]+(?=\.)")  # an opening brace and so on, in base64url
_FORWARDING_LINE = re.compile(rb"(?i)\r\n(?:x[-_]forwarded[-_]|(?:forwarded|via|x-real-ip):)[^\r]*")
_NAME = re.compile(rb"[\w-]+")


def forwarded_head(request: Request, *, target: bytes, host: bytes | None, extra: bytes) -> bytes:
    """Any X-Forwarded-* header still in `request` came from a trusted proxy, and stands.

    `host` replaces the client's, and `extra` is further lines, each with its line break.
    """
    fields, headers, peer = request.fields, request.headers, request.peer
    addresses, hosts = peer.address, fields.get(b"host")
    if earlier := fields.get(b"x-forwarded-for"):
        headers = without(headers, {b"x-forwarded-for"})
        addresses = b", ".join((*earlier, addresses))
    if host:
        headers = [(b"Host", host), *without(headers, {b"host"})]
    return b"%b %b HTTP/1.1\r\n%bX-Forwarded-For: %b\r\n%b%bVia: %b oncegate\r\n%b%b\r\n" % (
        request.method.encode(),
        target,
        to_lines(headers),
        addresses,
        b"" if b"x-forwarded-proto" in fields else b"X-Forwarded-Proto: %b\r\n" % peer.scheme,
        b"" if b"x-forwarded-host" in fields or not hosts else b"X-Forwarded-Host: %b\r\n" % hosts[0],
        request.version.encode(),
        b"" if b"x-request-id" in fields else b"X-Request-Id: %b\r\n" % request.id.encode(),
        extra,
    )


def without_forwarding(head: bytes) -> bytes:
    """With nothing that tells of the network that it comes from."""
    return _FORWARDING_LINE.sub(b"", head)


def without_body(request: Request, empty_body: str, resenders: set[str]) -> tuple[Request, bytes, bytes]:
    """How a keyed request with no body is sent, so that no proxy resends it: with what further lines and bytes.

    `resenders` are the proxies that the upstream has shown, for which `empty_body` may be too little.
    """
    # Go's HTTP client, and so Caddy, takes a key's header as leave to resend a request that has no body.
    keys, hidden = [name for name in KEY_HEADERS if name in request.fields], []
    if empty_body == "hide_key":
        signed = {name for text in _signatures(request) for name in _NAME.findall(text.lower())}
        hidden = [name for name in keys if name not in signed]
    if empty_body == "chunked" or "Varnish" in resenders or ("Caddy" in resenders and hidden != keys):
        unsized = replace(request, headers=without(request.headers, {b"content-length"}))
        return unsized, b"Transfer-Encoding: chunked\r\n", b"0\r\n\r\n"
    lines = b"Content-Length: 0\r\n" if request.chunked else b""
    if hidden:
        lines += b"Connection: %b\r\n" % b", ".join(hidden)  # a proxy drops what this names, and an API doesn't
    return request, lines, b""


def _signatures(request: Request) -> Iterator[bytes]:
    """The texts in which a signature may list the headers that it covers. Too many only keep a key in sight."""
    for name, values in request.fields.items():
        if _MAY_LIST_HEADERS.search(name):
            for value in values:
                yield value
                for protected in _JWS_HEADER.findall(value):
                    with contextlib.suppress(ValueError):
                        yield base64.urlsafe_b64decode(protected + b"==")
    for parameter in request.query.split(b"&"):
        name, _, value = parameter.partition(b"=")
        if _MAY_LIST_HEADERS.search(name.lower()):
            yield unquote_to_bytes(value)


def forwards_left(request: Request) -> int | None:
    """The Max-Forwards of an OPTIONS or TRACE request."""
    values = request.fields.get(b"max-forwards", ())
    text = values[0].strip() if len(values) == 1 else b""
    return int(text) if text.isdigit() and len(text) < 10 else None


def with_one_forward_less(headers: Headers, left: int) -> Headers:
    return [(name, b"%d" % (left - 1) if name.lower() == b"max-forwards" else value) for name, value in headers]
