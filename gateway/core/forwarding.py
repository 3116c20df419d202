"""The headers that the gateway adds on the way to the upstream."""

from gateway.core.headers import Headers, without
from gateway.core.request import Request


def forwarded_headers(request: Request) -> Headers:
    """Any X-Forwarded-* header still in `request` came from a trusted proxy, and stands."""
    fields = request.fields
    headers = request.headers
    peer = request.peer.address
    if earlier := fields.get(b"x-forwarded-for"):
        headers = without(headers, {b"x-forwarded-for"})
        peer = b", ".join((*earlier, peer))
    headers = [*headers, (b"X-Forwarded-For", peer)]
    if b"x-forwarded-proto" not in fields:
        headers.append((b"X-Forwarded-Proto", request.peer.scheme))
    if b"x-forwarded-host" not in fields and b"host" in fields:
        headers.append((b"X-Forwarded-Host", fields[b"host"][0]))
    headers.append((b"Via", request.version.encode() + b" oncegate"))
    if b"x-request-id" not in fields:
        headers.append((b"X-Request-Id", request.id.encode()))
    return headers


def with_host(headers: Headers, host: bytes) -> Headers:
    return [(b"Host", host), *without(headers, {b"host"})]


def forwards_left(request: Request) -> int | None:
    """The Max-Forwards of an OPTIONS or TRACE request."""
    values = request.fields.get(b"max-forwards", ())
    text = values[0].strip() if len(values) == 1 else b""
    return int(text) if text.isdigit() and len(text) < 10 else None


def with_one_forward_less(headers: Headers, left: int) -> Headers:
    return [(name, b"%d" % (left - 1) if name.lower() == b"max-forwards" else value) for name, value in headers]
