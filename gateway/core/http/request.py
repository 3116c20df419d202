"""A request's head, parsed once: what the rules look at and what the upstream gets."""

import ipaddress
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal
from urllib.parse import unquote_to_bytes

from gateway.core.http.headers import HOP_BY_HOP, KEY_HEADERS, Headers, named_by_connection, tokens, without
from gateway.core.problems import Problem

_MAX_ID = 200
_NONE: frozenset[bytes] = frozenset()
_NOT_FORWARDED = HOP_BY_HOP | {b"expect"}
# With underscores too, which CGI and its heirs take for hyphens.
_OURS = (b"oncegate-", b"oncegate_")
_FORWARDING = (b"x-forwarded-", b"x_forwarded_", b"forwarded")
_UNTRUSTED = _OURS + _FORWARDING
_ABSOLUTE_FORM = re.compile(rb"https?://([^/?#@]+)([/?].*)?", re.IGNORECASE)
_HOST = re.compile(rb"(\[[0-9a-f:.]+\]|[a-z0-9._~%!$&'()*+;=-]*)(?::[0-9]*)?")


@dataclass(slots=True)
class Head:
    """A request's head, as it was sent."""

    method: str
    target: bytes
    headers: Headers
    version: str = "1.1"
    websocket: bool = False  # it asks for an upgrade, and the server can carry one


@dataclass(slots=True)
class Peer:
    """The other end of a client's connection."""

    address: bytes
    scheme: bytes
    trusted: bool  # it is in `trusted_proxies`


@dataclass(slots=True)
class Request:
    id: str
    method: str
    target: bytes
    version: str
    path: bytes  # as sent, without the query
    query: bytes
    segments: list[bytes]  # as routes see it
    host: bytes  # lower case, no port
    headers: Headers  # end-to-end only, as sent
    fields: dict[bytes, list[bytes]]  # the same by lower-case name
    length: int  # the declared size of the body; 0 for a chunked one
    chunked: bool
    websocket: bool
    peer: Peer
    lost_forwarding: bool = False  # its peer is not trusted, and had sent forwarding headers
    untrusted_addresses: bytes = b""  # an X-Forwarded-For that has been dropped
    removed: frozenset[bytes] = _NONE  # the headers that it had, and that its Connection header named

    @property
    def host_header(self) -> bytes:
        return self.fields.get(b"host", (b"",))[0].strip()


def parse_request(head: Head, peer: Peer, new_id: str) -> Request:
    """Raises `bad_request` for a head that two servers could read in two ways.

    Oncegate-* headers are dropped here, before any rule sees them. So are an untrusted peer's forwarding headers.
    """
    method, target, version, trusted = head.method, head.target, head.version, peer.trusted
    headers: Headers = []
    fields: dict[bytes, list[bytes]] = {}
    hop: dict[bytes, list[bytes]] = {}
    lost_forwarding, untrusted_addresses = False, b""
    for header in head.headers:
        name, fate = _fate_of(header[0], trusted)
        if fate == "forward":
            headers.append(header)
            fields[name] = [*fields[name], header[1]] if name in fields else [header[1]]
        elif fate == "this hop":
            hop.setdefault(name, []).append(header[1])
        elif name.startswith(_FORWARDING):
            lost_forwarding = True
            if name == b"x-forwarded-for":
                untrusted_addresses += header[1] + b","

    chunked, removed = False, _NONE
    if hop:
        if codings := hop.get(b"transfer-encoding"):
            chunked = True
            if len(codings) > 1 or tokens(codings) != {b"chunked"} or version == "1.0":
                raise Problem("bad_request", "Transfer-Encoding may only be 'chunked', on HTTP/1.1.")
        connection = hop.get(b"connection", ())
        if connection != [b"keep-alive"] and (named := named_by_connection(connection)):
            removed = frozenset(named.intersection(fields).difference(KEY_HEADERS))  # a key is meant for this hop
            headers = without(headers, removed)
            fields = {name: values for name, values in fields.items() if name not in removed}

    hosts = fields.get(b"host", ())
    if len(hosts) != 1 and (hosts or version != "1.0"):
        raise Problem("bad_request", "Send exactly one Host header.")
    if target[:1] != b"/" and not (target == b"*" and method == "OPTIONS"):
        authority, target = _split_absolute(target)
        headers = [(b"Host", authority), *without(headers, {b"host"})]
        hosts = fields[b"host"] = [authority]

    path, _, query = target.partition(b"?")
    if b"#" in path:  # routes and the upstream could disagree on where the path ends
        raise Problem("bad_request", "The path may not hold a '#'. Leave out the fragment, or write %23.")
    given_id, sizes = fields.get(b"x-request-id"), fields.get(b"content-length")
    request_id = given_id[0][:_MAX_ID].decode("latin-1") if given_id else new_id
    segments, host, length = split_path(path), host_name(hosts[0]) if hosts else b"", int(sizes[0]) if sizes else 0
    return Request(
        request_id, method, target, version, path, query, segments, host, headers, fields, length, chunked,
        head.websocket, peer, lost_forwarding, untrusted_addresses, removed,
    )  # fmt: skip


@lru_cache(maxsize=256)
def _fate_of(written: bytes, trusted: bool) -> tuple[bytes, Literal["forward", "this hop", "drop"]]:
    """A header's name in lower case, and what becomes of it."""
    name = written.lower()
    if name in _NOT_FORWARDED:
        return name, "this hop"
    return name, "drop" if name.startswith(_OURS if trusted else _UNTRUSTED) else "forward"


def _split_absolute(target: bytes) -> tuple[bytes, bytes]:
    match = _ABSOLUTE_FORM.fullmatch(target)
    if not match:
        raise Problem("bad_request", "The target must be a path, or an http(s) URL with no user name.")
    rest = match[2] or b""
    return match[1], rest if rest.startswith(b"/") else b"/" + rest


@lru_cache(maxsize=256)
def host_name(host_header: bytes) -> bytes:
    match = _HOST.fullmatch(host_header.strip().lower()) if len(host_header) <= 300 else None
    if not match:
        raise Problem("bad_request", "The Host header must be a name or address, with an optional port.")
    return match[1].rstrip(b".")


@lru_cache(maxsize=256)
def site(host: bytes) -> bytes:
    """The host as identities see it: a retry may reach another gateway by another address."""
    try:
        ipaddress.ip_address(host.strip(b"[]").decode())
    except ValueError:
        return b"" if host == b"localhost" else host
    return b""


def split_path(path: bytes) -> list[bytes]:
    """Decodes a path, resolves its dot segments and ignores repeated or trailing slashes."""
    if b"%" in path:
        path = unquote_to_bytes(path)
    if b"." not in path:
        return [*filter(None, path.split(b"/"))]
    segments: list[bytes] = []
    for segment in path.split(b"/"):
        if segment == b"..":
            del segments[-1:]
        elif segment and segment != b".":
            segments.append(segment)
    return segments


def without_parameters(segments: list[bytes]) -> list[bytes]:
    """As Java's servers read a path, which drop what follows a semicolon in each segment."""
    bare: list[bytes] = []
    for segment in segments:
        name = segment.partition(b";")[0]
        if name == b"..":
            del bare[-1:]
        elif name and name != b".":
            bare.append(name)
    return bare
