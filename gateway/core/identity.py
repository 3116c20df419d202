"""Which requests are the same: from a request to its key, fingerprint and record."""

from dataclasses import dataclass

import msgspec

from gateway.core.content import Content
from gateway.core.digest import digest
from gateway.core.documents import Body, Pointer
from gateway.core.keys import KeyRule
from gateway.core.request import Request, site


@dataclass(frozen=True, slots=True)
class Sameness:
    key: KeyRule
    # For a key that was not made for the purpose: order 7 may be both paid and shipped.
    scoped: bool
    compare: bool  # False under `fingerprint: none`
    ignore: tuple[Pointer, ...]


class Identity(msgspec.Struct, gc=False):
    key: str  # as operators see it
    scope: object  # with the caller, this names the record
    fingerprint: bytes  # covers the scope too, since the caller guard goes by it


def identify(rule: Sameness, request: Request, body: Body, *, key: list[str] | None = None) -> Identity | None:
    """None if the request has no key. `key` is its parts, where the head alone gave them."""
    content = Content(request, body)
    parts = key or rule.key.find(request, content)
    if parts is None:
        return None
    host = site(request.host)
    compared = None
    if rule.compare or "" in parts:
        compared = (request.method, host, request.target, content.media_type, content.digest(rule.ignore))
        if "" in parts:
            parts = [part or digest(compared).hex() for part in parts]
    scope = (parts, rule.key.signature, request.method, host, request.segments) if rule.scoped else parts
    return Identity(":".join(parts), scope, digest(scope, compared if rule.compare else None))


def record_id(identity: Identity, caller_rule: bytes, caller: object) -> bytes:
    return digest(identity.scope, caller_rule, caller)
