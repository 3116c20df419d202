"""From one route's effective settings to the rules that the request path reads."""

from functools import lru_cache
from typing import NamedTuple

from gateway.config.caller_schema import CallerSettings
from gateway.config.error_schema import templates
from gateway.config.presets import PRESETS, SUBSCRIPTIONS
from gateway.config.rule_schema import FingerprintSettings, FirstOf, ResponseRule, RuleSettings
from gateway.config.settle_schema import SettleSettings
from gateway.config.showing import show
from gateway.config.upstream_schema import UpstreamSettings
from gateway.core.callers.rule import API_CALLER, CallerRule, FieldName, is_stable, parse_field
from gateway.core.digest import digest
from gateway.core.http.headers import KEY_HEADERS
from gateway.core.http.request import split_path
from gateway.core.identity.content import Ignored, parse_ignored
from gateway.core.identity.documents import parse_pointer
from gateway.core.identity.fingerprint import IdentityRule
from gateway.core.identity.keys import MAX_LENGTH, KeyRule, parse_source
from gateway.core.identity.labels import Labels, parse_label, placeholders, query_parameters
from gateway.core.outcomes import Entry, OutcomeRules, bare_host, parse_entry, parse_statuses
from gateway.core.protocols.json_rpc import JsonRpc
from gateway.core.protocols.mcp import Mcp
from gateway.core.routing.patterns import Pattern, parse_pattern
from gateway.core.rules import Rules
from gateway.core.settling import FenceRule, LookupRule, Match

PRESET_SETTINGS = {name: RuleSettings.model_validate(values) for name, values in PRESETS.items()}
_WHOLE_REQUEST = FingerprintSettings()


class Placement(NamedTuple):
    """What a route's rules need to know beyond its settings."""

    name: str
    path: str
    pattern: Pattern
    webhook: str | None  # its preset, if that is for one
    tools: tuple[str, ...]
    secure: bool
    prefix: str
    hosts: frozenset[bytes]
    instances: tuple[bytes, ...]
    reserved: frozenset[tuple[bytes, ...]]
    trusts_proxies: bool


def path_of(text: str) -> tuple[bytes, ...]:
    return tuple(split_path(text.lower().encode()))


def hosts_of(upstream: UpstreamSettings) -> frozenset[bytes]:
    names = [url.authority for url in upstream.urls]
    return frozenset(map(bare_host, [*names, upstream.fixed_host] if upstream.fixed_host else names))


def instances_of(upstream: UpstreamSettings) -> tuple[bytes, ...]:
    return tuple(sorted(digest(url.host, url.port, url.prefix, upstream.fixed_host)[:4] for url in upstream.urls))


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def has_presets_key(settings: RuleSettings, preset: str | None) -> bool:
    return preset is not None and "key" in PRESETS[preset] and settings.key == PRESET_SETTINGS[preset].key


def key_rule(settings: RuleSettings, preset: str | None = None, pattern: Pattern | None = None) -> KeyRule:
    choices = settings.key.own if isinstance(settings.key, FirstOf) else [settings.key]
    # A call that lacks the argument which `key` names must not pass unprotected.
    if settings.protocol == "mcp" and not settings.require_key and choices[-1] != "content":
        choices = [*choices, "content"]
    return KeyRule(
        tuple(tuple(map(parse_source, _as_list(choice))) for choice in choices),
        lenient=preset is not None,
        max_length=MAX_LENGTH if preset else settings.max_key_length,
        pattern=pattern,
        generates=settings.generates_keys and settings.mode == "enforce",
    )


def caller_rule(settings: RuleSettings, key: KeyRule) -> CallerRule:
    caller = settings.caller
    harmless = frozenset(FieldName("header", name) for name in key.headers)
    if caller in ("credentials", "none"):
        return CallerRule(kind=str(caller), stable=caller == "none", harmless=harmless)
    if not isinstance(caller, CallerSettings):
        caller = CallerSettings(fields=_as_list(caller))
    if caller.ignore:
        ignored = tuple(map(parse_field, caller.ignore))
        return CallerRule(kind="credentials", stable=False, harmless=harmless.union(ignored), ignored=ignored)

    stable = caller.stable is not False
    if jwt := caller.jwt:
        claims = tuple(FieldName("claim", claim.encode()) for claim in sorted(set(jwt.claim)))
        return CallerRule(kind="jwt", stable=stable, fields=claims, harmless=harmless, token=parse_field(jwt.from_))
    if auth := caller.auth:
        return CallerRule(kind="auth", stable=stable, fields=(API_CALLER,), harmless=harmless, asks=(auth.url, auth.id))
    fields = tuple(map(parse_field, caller.fields or ()))
    stable = bool(is_stable(fields)) if caller.stable is None else caller.stable
    return CallerRule(kind="fields", stable=stable, fields=fields, harmless=harmless)


def _ignored(fingerprint: FingerprintSettings) -> Ignored:
    entries = [*map(parse_ignored, fingerprint.ignore)]
    return Ignored(
        json=tuple(value for place, value in entries if place == "json"),
        query=frozenset(value for place, value in entries if place == "query"),
        form=frozenset(value for place, value in entries if place == "form"),
        spelling=fingerprint.numbers == "value",
    )


def _entry(entry: str | ResponseRule) -> Entry:
    if isinstance(entry, str):
        return _status_entry(entry)
    return Entry(
        parse_statuses(entry.status.lower()),
        redirect_to=parse_pattern(entry.redirect_to) if entry.redirect_to else None,
        content_type=entry.content_type.lower().encode() if entry.content_type else None,
        pointer=parse_pointer(entry.pointer) if entry.pointer else None,
        values=frozenset(entry.in_),
    )


_status_entry = lru_cache(maxsize=256)(parse_entry)


@lru_cache(maxsize=64)  # thousands of routes mostly share one
def _outcome_rules(
    release_on: tuple[Entry, ...], unknown_on: tuple[Entry, ...], *, prefix: str, hosts: frozenset[bytes], fenced: bool
) -> OutcomeRules:
    return OutcomeRules(
        release_on=release_on, unknown_on=unknown_on, prefix=split_path(prefix.encode()), hosts=hosts, fenced=fenced
    )


def _settle_rule(settings: RuleSettings, place: Placement) -> FenceRule | LookupRule | None:
    settle = settings.settle
    if not isinstance(settle, SettleSettings) or settings.mode != "enforce":
        return None
    if settle.fence:
        return FenceRule(
            id=digest(settle.fence, settle.name or place.name)[:8],
            url=settle.fence,
            token=settle.token or "",
            named=bool(settle.name),
            upstream=place.instances if settle.fence.startswith("/") else (),
        )
    assert settle.lookup
    sources = placeholders(settle.lookup)
    if isinstance(settle.match, dict):
        match = [Match(parse_pointer(pointer), (parse_label(text),)) for pointer, text in settle.match.items()]
        sources += [source for source in map(parse_label, settle.match.values()) if source not in sources]
    else:
        match = [Match((name,), text) for name, text in query_parameters(settle.lookup).items() if not settle.match]
    return LookupRule(
        url=settle.lookup,
        sources=tuple(sources),
        match=tuple(match),
        result=parse_pointer(settle.result) if settle.result else (),
        status=settle.status,
        release_after=settle.release_after,
        covered=settings.fingerprint == "request" and all(one.kind != "header" for one in sources),
    )


def _empty_body(settings: RuleSettings, settle: FenceRule | LookupRule | None) -> str:
    """An API that is asked about a key, or may get it twice, has to see it."""
    looked_up_by = settle.sources if isinstance(settle, LookupRule) else ()
    needs_key = (
        isinstance(settle, FenceRule)
        or settings.on_unknown == "retry"
        or any(one.kind == "key" or (one.kind == "header" and one.field in KEY_HEADERS) for one in looked_up_by)
    )
    return "as_sent" if needs_key and settings.empty_body == "hide_key" else settings.empty_body


def compile_rules(settings: RuleSettings, place: Placement) -> Rules:
    preset = place.webhook
    key, settle = key_rule(settings, preset, place.pattern), _settle_rule(settings, place)
    lookup, looked_up_by = (settle.url, settle.sources) if isinstance(settle, LookupRule) else (None, ())
    labels = {name: parse_label(text) for name, text in settings.labels.items()}
    fingerprint = settings.fingerprint if isinstance(settings.fingerprint, FingerprintSettings) else _WHOLE_REQUEST
    # A route with a key of its own has said what is the same.
    subscription = SUBSCRIPTIONS.get(preset or "", []) if has_presets_key(settings, preset) else []
    caller, from_content = caller_rule(settings, key), "content" in key.kinds
    return Rules(
        route=place.name,
        path=place.path,
        host=place.pattern.host,
        version=digest(place.path, show("", settings), place.tools, place.trusts_proxies)[:4].hex(),
        mode=settings.mode,
        webhook=preset,
        methods=frozenset(settings.methods),
        identity=IdentityRule(
            key=key,
            per_endpoint=settings.key_scope == "endpoint" or preset is not None or key.kinds != {"header"},
            subscription=tuple(map(parse_source, subscription)),
            per_event_data=preset == "cloudevents" and has_presets_key(settings, preset),
            compares_content=settings.fingerprint != "none",
            ignore=_ignored(fingerprint),
            include=tuple(sorted(set(map(parse_field, fingerprint.include)))),
            per_url=preset is not None,
            protocol={"json-rpc": JsonRpc(), "mcp": Mcp(place.tools)}.get(settings.protocol),
            default_caller=caller if caller.kind == "credentials" else None,
            retry_count=parse_field(settings.retry_count).name if settings.retry_count else b"",
            max_unzipped=settings.max_request_size,
            labels=Labels(place.pattern, labels, looked_up_by) if labels or lookup else None,
            lookup=lookup,
            looks_up_changes=isinstance(settings.settle, SettleSettings) and settings.settle.match is not None,
        ),
        require_key=settings.require_key,
        caller=caller,
        ttl=settings.ttl,
        unknown_ttl=settings.unknown_ttl,
        content_ttl=settings.content_ttl,
        keep_delivered=settings.keep_delivered if from_content else None,
        status_only=settings.replay == "status",
        wait=settings.wait,
        timeout=min(settings.timeout, settings.give_up_after),
        give_up_after=settings.give_up_after,
        reconnect_for=settings.reconnect_for,
        attempts=settings.settle.attempts if isinstance(settings.settle, SettleSettings) else 1,
        resend_reads=settings.resend_reads,
        outcomes=_outcome_rules(
            tuple(map(_entry, settings.release_on)),
            tuple(map(_entry, settings.unknown_on)),
            prefix=place.prefix,
            hosts=place.hosts,
            fenced=isinstance(settle, FenceRule),
        ),
        release_on=tuple(
            entry if isinstance(entry, str) else entry.model_dump_json(by_alias=True, exclude_defaults=True)
            for entry in settings.release_on
        ),
        fingerprint=fingerprint.model_dump(exclude_unset=True),
        empty_body=_empty_body(settings, settle),
        empty_body_stated="empty_body" in settings.model_fields_set,
        retry_unknown=settings.on_unknown == "retry" and settle is None,
        forward_on_store_error=settings.on_store_error == "forward",
        max_request_size=settings.max_request_size,
        max_response_size=settings.max_response_size,
        settle=settle,
        errors=templates(settings.errors) if settings.errors else {},
        secure=place.secure,
        prefix=path_of(place.prefix),
        reserved=place.reserved,
    )
