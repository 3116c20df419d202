"""A request that has been admitted for protection, and the claim that it makes."""

import os

import msgspec

from gateway.aio.spool import Spool
from gateway.core.digest import key_digest
from gateway.core.identity import Identity, record_id
from gateway.core.life import Claim, Ref
from gateway.core.request import Request
from gateway.core.rules import Rules
from gateway.http.client.upstream import Upstream
from gateway.store.contract import Found
from gateway.store.encoding import Meta, decode_meta, encode

_MAX_STORED_PATH = 512


class KeyedRequest(msgspec.Struct, frozen=True, gc=False, kw_only=True):
    request: Request
    body: Spool
    rules: Rules
    upstream: Upstream
    identity: Identity
    caller: object


def new_token() -> bytes:
    return os.urandom(12)  # not `random`, which a host program may seed, and a fork copies


def claim_for(keyed: KeyedRequest, namespace: str, lease: int) -> Claim:
    request, rules, identity = keyed.request, keyed.rules, keyed.identity
    meta = Meta(
        key=identity.key,
        route=rules.route,
        method=request.method,
        path=request.path[:_MAX_STORED_PATH].decode("latin-1"),
        request_id=request.id,
        ttl=int(rules.ttl * 1000),
    )
    return Claim(
        ref=Ref(namespace, key_digest(identity.key), record_id(identity, rules.caller.digest, keyed.caller)),
        fingerprint=identity.fingerprint,
        rule=rules.caller.digest,
        stated=rules.caller.stated,
        token=new_token(),
        lease=lease,
        unknown_ttl=int(rules.unknown_ttl * 1000),
        meta=encode(meta),
    )


def taking_over(claim: Claim, unknown: Found) -> Claim:
    """The record keeps the first request's id: that is the one that may have acted."""
    meta = msgspec.structs.replace(decode_meta(claim.meta), request_id=decode_meta(unknown.meta).request_id)
    return msgspec.structs.replace(claim, takes_over=unknown.token, meta=encode(meta))
