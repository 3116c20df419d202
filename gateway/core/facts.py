"""The facts of a keyed request: what its record would hold, and how they compare with a record that is there."""

import os
from dataclasses import dataclass

from gateway.core.callers.matching import (
    INCOMPARABLE,
    SAME_CALLER,
    CallerMatch,
    field_digests,
    match_fields,
)
from gateway.core.callers.rule import DEFAULT_RULE, Caller
from gateway.core.digest import digest, key_digest
from gateway.core.http.request import Request, site
from gateway.core.http.selectors import ONLY_VALIDATING
from gateway.core.identity.fingerprint import Comparison, Identity
from gateway.core.identity.older.formats import OlderFacts
from gateway.core.records import ENDPOINT_SIZE, FORMAT, NO_ID_SCHEME, DecodedRecord, FenceContext, Meta, Search
from gateway.core.rules import Rules
from gateway.core.settling import FenceRule

_MAX_STORED_PATH, _MAX_STORED_INSTANCES = 512, 8
# A generated key's response is stored only if a fence gave it, and only for the client that waits.
_KEPT_AFTER_WAIT = 30


@dataclass(slots=True)
class Facts:
    request: Request
    rules: Rules
    identity: Identity
    caller: Caller
    key_digest: bytes  # which its records are filed under
    search: Search  # with the id, the fingerprint and the id scheme that its own record has
    meta: Meta
    older: OlderFacts | None = None  # worked out only if the key has a record of an older format

    @property
    def ttl(self) -> float:
        return (self.identity.from_content and self.rules.content_ttl) or self.rules.ttl

    @property
    def unknown_ttl(self) -> float:
        return (self.identity.from_content and self.rules.content_ttl) or self.rules.unknown_ttl

    @property
    def searches(self) -> tuple[Search, ...]:
        return (self.search, *self.older.searches) if self.older else (self.search,)


def facts_of(request: Request, rules: Rules, identity: Identity, caller: Caller) -> Facts:
    key, name = key_digest(identity.key), digest(caller.name)
    meta = Meta(
        key=identity.key,
        route=rules.route,
        method=request.method,
        path=request.path[:_MAX_STORED_PATH].decode("latin-1"),
        request_id=request.id,
        ttl=int((rules.wait + _KEPT_AFTER_WAIT if identity.generated else rules.ttl) * 1000),
        caller=name[:6],
        fields=field_digests(caller.fields, key),
        labels=identity.labels,
        caller_rule=rules.caller.digest,
        qualifiers=identity.qualifiers,
        leeway=rules.identity.leeway,
        as_sent=identity.as_sent,
    )
    if rules.host and not site(rules.host):
        meta.address = rules.host
    if not ONLY_VALIDATING.isdisjoint(request.fields):
        meta.only_validates = True
    if call := identity.call:
        meta.call_ids = call.ids if len(call.ids) > 1 else ()
    if identity.from_content:
        meta.ttl = int((rules.content_ttl or rules.ttl) * 1000)
        if rules.keep_delivered is not None:
            meta.listener = (call and call.listener) or os.urandom(16)
    if identity.lookup_values:
        meta.lookup_digest = digest(identity.lookup_values)
    if isinstance(rules.settle, FenceRule):
        meta.fenced = fenced_by(rules.settle, request)

    endpoint = (identity.fingerprint[:ENDPOINT_SIZE], meta.address) if rules.identity.per_endpoint else None
    scope = digest(name, endpoint, identity.qualifiers, meta.leeway) if endpoint or identity.qualifiers else name
    own_id = scope[:10] + key[:6]  # with some of the key, so that operators can tell all records apart by their ids
    # The id scheme stands for all the settings that went into the id. So the very same request either gets the same id
    # again, or has another scheme, and then it finds its earlier record by the endpoint.
    id_scheme = NO_ID_SCHEME
    if rules.caller.stable:
        how_scoped = endpoint is None, bool(meta.address), list(identity.qualifiers), meta.leeway
        id_scheme = digest(rules.caller.digest, how_scoped)[:8]
    return Facts(request, rules, identity, caller, key, Search(FORMAT, own_id, identity.fingerprint, id_scheme), meta)


def fenced_by(rule: FenceRule, request: Request) -> FenceContext:
    forwarded_host, scheme = request.fields.get(b"x-forwarded-host"), request.fields.get(b"x-forwarded-proto")
    return FenceContext(
        id=rule.id,
        host=request.host_header,
        forwarded_host=forwarded_host[0].strip()[:_MAX_STORED_PATH] if forwarded_host else b"",
        scheme=scheme[0].strip()[:16] if scheme else request.peer.scheme,
        upstream=rule.upstream[:_MAX_STORED_INSTANCES],
    )


def compare(facts: Facts, stored: DecodedRecord) -> Comparison:
    record, theirs, ours = stored.record, stored.meta, facts.meta
    if record.version < FORMAT:
        assert facts.older
        return facts.older.compare(record, theirs)
    # A retry may reach another gateway by another address. So addresses count only if each request's route names one.
    same_host = ours.address == theirs.address or not ours.address or not theirs.address
    # Two rules that each leave out something else can give two different requests one fingerprint.
    alike = ours.as_sent == theirs.as_sent or _one_holds_the_other(ours.leeway, theirs.leeway)
    same_qualifiers = ours.qualifiers == theirs.qualifiers or _agree(ours.qualifiers, theirs.qualifiers)
    same_fields = theirs.caller_rule == ours.caller_rule and theirs.fields == ours.fields
    return Comparison(
        same_id=record.ref.id == facts.search.record_id,
        same_endpoint=same_host and record.fingerprint[:ENDPOINT_SIZE] == facts.search.fingerprint[:ENDPOINT_SIZE],
        same_address=theirs.address == facts.request.host,
        # Under a preset, that is another event whose id, from another source, happens to be the same. It must arrive.
        same_qualifiers=same_qualifiers and (alike or not facts.rules.webhook),
        same_request=same_host and alike and record.fingerprint == facts.search.fingerprint,
        caller=SAME_CALLER if same_fields else _match_caller(facts, theirs),
    )


def _one_holds_the_other(ours: tuple[bytes, ...], theirs: tuple[bytes, ...]) -> bool:
    return set(ours) <= set(theirs) or set(theirs) <= set(ours)


def _agree(ours: dict[bytes, bytes], theirs: dict[bytes, bytes]) -> bool:
    """A record that lacks a qualifier stands for all its values."""
    return all(theirs.get(how, value) == value for how, value in ours.items())


def _match_caller(facts: Facts, theirs: Meta) -> CallerMatch:
    rule, fields = facts.rules.caller, facts.meta.fields
    if theirs.caller_rule == rule.digest:
        return match_fields(theirs.fields, fields, rule)
    if theirs.caller_rule == DEFAULT_RULE.digest and rule.kind == "fields":
        fields = field_digests(rule.default_caller(facts.request).fields, key_digest(facts.identity.key))
        return match_fields(theirs.fields, fields, rule, stored_by_default_rule=True)
    return INCOMPARABLE
