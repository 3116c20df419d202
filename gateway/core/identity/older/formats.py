"""The id, the fingerprint and the caller's fields that each older format gave a request."""

import re
from dataclasses import replace
from zlib import crc32

import msgspec

from gateway.core.callers.matching import INCOMPARABLE, CallerMatch, field_digests, match_fields
from gateway.core.callers.rule import DEFAULT_RULE, Caller, CallerRule
from gateway.core.digest import digest, key_digest
from gateway.core.http.request import Request, host_name, site
from gateway.core.identity.content import Content
from gateway.core.identity.documents import EACH, Body
from gateway.core.identity.fingerprint import Comparison, Identity, as_written, comparable, query_digest
from gateway.core.identity.keys import KeyRule, first_value, parse_source
from gateway.core.identity.older.callers import caller_in, default_caller_in, rule_digest
from gateway.core.identity.older.routes import PRESETS, OlderRoute
from gateway.core.problems import Problem
from gateway.core.records import NO_ID_SCHEME, Meta, Record, Search

_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_ORIGINAL_PATHS = (
    b"x-original-url", b"x-original-uri", b"x-forwarded-uri", b"x-forwarded-path", b"x-rewrite-url", b"x-replaced-path",
    b"x-envoy-original-path", b"x-waws-unencoded-url", b"x-forwarded-prefix",
)  # fmt: skip
_PARAMETER = re.compile(rb'(?:^|[;,])\s*([^=;,\s"]+)\s*=\s*("(?:\\.|[^"\\])*"?|[^;,\s]*)')


class _InFormat(msgspec.Struct, frozen=True):
    search: Search
    ids: tuple[bytes, ...]  # those that its record may have: under each `key_scope`, and after a 307
    fields: dict[bytes, bytes]
    default_fields: dict[bytes, bytes]  # for a record from before `caller` was stated


class OlderFacts(msgspec.Struct, frozen=True):
    rule: CallerRule
    by_version: dict[int, _InFormat]
    other_addresses: frozenset[str]

    @property
    def searches(self) -> tuple[Search, ...]:
        return tuple(one.search for one in self.by_version.values())

    def compare(self, record: Record, meta: Meta) -> Comparison:
        ours = self.by_version[record.version]
        return Comparison(
            same_id=record.ref.id == ours.search.record_id,
            same_endpoint=record.fingerprint[:8] == ours.search.fingerprint[:8],
            same_address=False,
            same_qualifiers=True,  # they were part of the endpoint
            same_request=record.fingerprint == ours.search.fingerprint and meta.route not in self.other_addresses,
            caller=self._match_caller(record, meta, ours),
        )

    def _match_caller(self, record: Record, meta: Meta, ours: _InFormat) -> CallerMatch:
        """In these formats a record's id scheme is the digest of its caller rule."""
        rule, own = self.rule, record.ref.id in ours.ids
        if record.id_scheme == ours.search.id_scheme and not own:
            return CallerMatch(comparable=False, independent=True)
        if record.version == 1:
            return CallerMatch(comparable=own)
        if record.id_scheme in _under_each_scope(rule):
            named_by_its_id = rule.kind not in ("credentials", "fields")
            return INCOMPARABLE if named_by_its_id and not own else match_fields(meta.fields, ours.fields, rule)
        if record.id_scheme in _under_each_scope(DEFAULT_RULE) and rule.kind == "fields":
            return match_fields(meta.fields, ours.default_fields, rule, stored_by_default_rule=True)
        return INCOMPARABLE


def older_facts(
    route: OlderRoute, request: Request, body: Body, *, identity: Identity, caller: Caller, joined: str | None = None
) -> OlderFacts:
    """`joined` is what `format_1_key` gave, if the records are those filed under that."""
    by_version = {}
    for version in (1, 2, 3):
        named = replace(identity, key=joined, parts=[joined]) if joined and version < 3 else identity
        by_version[version] = _in_format(version, route, request, Content(request, body), named, caller)
    return OlderFacts(route.caller, by_version, route.other_addresses)


def format_1_key(rule: KeyRule, request: Request, key: str) -> str | None:
    """Format 1 took "K, K", as a proxy joins a repeated header, for a key of its own."""
    source = rule.sources[0]
    values = request.fields.get(source.field)
    if not values or len(values[0]) <= 2 * len(key) or source.kind != "header":
        return None
    whole = values[0].strip(b" \t").decode("latin-1")
    return whole if whole.startswith(key) and "," in whole else None


def _in_format(
    version: int, route: OlderRoute, request: Request, content: Content, identity: Identity, today: Caller
) -> _InFormat:
    rule, salt = route.caller, key_digest(identity.key)
    caller, scope = caller_in(version, request, rule, today), _scope(version, route, request, content, identity)
    fingerprint = _fingerprint(version, route, request, content, identity, scope)
    id_scheme, id_scheme_per_endpoint = _under_each_scope(rule)
    if version == 1:
        own_id = digest(scope, id_scheme, caller.name)
    elif scope == [identity.key]:
        own_id = (int.from_bytes(salt) ^ int.from_bytes(digest(id_scheme, caller.name))).to_bytes(16)
    else:
        own_id = digest(scope, digest(id_scheme, caller.name))
    ids = own_id, digest(own_id, _endpoint(request)), digest(own_id, fingerprint[:8])
    if version == 3 and route.identity.per_endpoint and not _is_scoped(route):
        own_id, id_scheme = ids[1], id_scheme_per_endpoint
    return _InFormat(
        Search(version, own_id, fingerprint, id_scheme if rule.stable else NO_ID_SCHEME),
        ids,
        field_digests(caller.fields, salt, identities_first=version == 3),
        field_digests(default_caller_in(version, request, rule).fields, salt, identities_first=version == 3),
    )


def _under_each_scope(rule: CallerRule) -> tuple[bytes, bytes]:
    return rule_digest(rule), digest(rule_digest(rule), "endpoint")[:8]


def _is_scoped(route: OlderRoute) -> bool:
    return route.preset is not None or route.identity.key.kinds != {"header"}


def _endpoint(request: Request) -> tuple[str, bytes, list[bytes]]:
    return request.method, site(request.host), request.segments


def _scope(version: int, route: OlderRoute, request: Request, content: Content, identity: Identity) -> object:
    """With the caller, this named a record."""
    if not _is_scoped(route):
        return identity.parts
    sources = route.identity.key.sources
    subscription: object = ()
    if route.has_presets_key and route.preset in PRESETS:
        sources, within = ([*map(parse_source, text.split())] for text in PRESETS[route.preset])
        subscription = first_value(tuple(within), request, content) if within else ()
    signature = [(source.kind, b"" if source.kind == "path" else source.field) for source in sources]
    if version == 1:
        return identity.parts, signature, *_endpoint(request)
    scope = identity.parts, signature, _endpoint(request), subscription
    if version == 3 and route.preset and (request.query or _selectors(request)):
        return scope, query_digest(request, route.identity.ignore), _selectors(request)
    return scope


def _fingerprint(
    version: int, route: OlderRoute, request: Request, content: Content, identity: Identity, scope: object
) -> bytes:
    rule = replace(route.identity, ignore=replace(route.identity.ignore, frozen_limit=True))
    if version == 3:
        if not rule.compares_content:
            return _checksum(scope) + digest(scope, _selectors(request))[8:]
        included = [(field, field.values(request)) for field in rule.include]
        found = ((name.lower(), value.strip(b'"')) for name, value in _PARAMETER.findall(content.content_type))
        parameters = sorted(one for one in found if one[0] not in (b"charset", b"boundary") and content.has_parameters)
        whole = digest(scope, _selectors(request), included, comparable(rule, request, content), parameters)
        return _checksum(scope, _endpoint(request)) + whole[8:]
    if not rule.compares_content:
        return digest(scope, None)
    # Before format 3, a `*` in a pointer was a name like any other, and numbers counted as they were written.
    pointers = tuple(tuple("*" if step == EACH else step for step in pointer) for pointer in rule.ignore.json)
    rule = replace(rule, ignore=replace(rule.ignore, json=pointers, spelling=False))
    if version == 1:
        return digest(scope, as_written(request, content, rule.ignore))
    whole = digest(scope, comparable(rule, request, content))
    return _checksum(scope, _endpoint(request)) + whole[8:] if identity.random else whole


def _checksum(*parts: object) -> bytes:
    return crc32(msgspec.msgpack.encode(parts)).to_bytes(8)


def _selectors(request: Request) -> object:
    fields = request.fields
    methods = [(name, value.strip().upper()) for name in _METHOD_OVERRIDES for value in fields.get(name, ())]
    paths = [
        (name, path)
        for name in _ORIGINAL_PATHS
        for value in fields.get(name, ())
        if (path := value.partition(b"?")[0].strip()) != request.path or name == b"x-forwarded-prefix"
    ]
    lines = [*fields.get(b"x-forwarded-host", ()), *fields.get(b"x-original-host", ())]
    named = [host for line in lines for host in line.split(b",")]
    for value in fields.get(b"forwarded", ()):
        named += [host.strip(b'"') for name, host in _PARAMETER.findall(value) if name.lower() == b"host"]
    hosts = list(dict.fromkeys(map(_site, named)))
    if hosts == [site(request.host)]:
        hosts = []
    return (methods, paths, hosts) if methods or paths or hosts else None


def _site(host: bytes) -> bytes:
    try:
        return site(host_name(host))
    except Problem:
        return host
