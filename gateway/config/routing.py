"""A route's effective rules: the defaults, then its preset, then its own settings."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from gateway.config.caller_schema import Auth, CallerSettings, Jwt
from gateway.config.document import Place
from gateway.config.presets import PRESETS, SUBSCRIPTIONS
from gateway.config.rule_schema import BodyRule, FirstOf, Ignore, RuleSettings
from gateway.config.schema import RouteSettings, Settings
from gateway.config.upstream_schema import UpstreamSettings
from gateway.config.values import show_duration
from gateway.core.callers.rule import CallerRule, FieldName, is_stable, parse_field
from gateway.core.content import Ignored, parse_ignored
from gateway.core.documents import parse_pointer
from gateway.core.identity import Sameness
from gateway.core.keys import KeyRule, parse_source
from gateway.core.outcomes import Entry, OutcomeRules, parse_entry, parse_statuses
from gateway.core.request import split_path
from gateway.core.routes import Pattern, Router, parse_pattern
from gateway.core.rules import Rules

DEFAULT_ROUTE = "default"

_PRESETS = {name: RuleSettings.model_validate(values) for name, values in PRESETS.items()}


class Plan(NamedTuple):
    pattern: Pattern
    settings: RuleSettings
    rules: Rules
    upstream: UpstreamSettings

    @property
    def jwt(self) -> Jwt | None:
        return self.settings.caller.jwt if isinstance(self.settings.caller, CallerSettings) else None

    @property
    def auth(self) -> Auth | None:
        return self.settings.caller.auth if isinstance(self.settings.caller, CallerSettings) else None


def plans(settings: Settings) -> list[Plan]:
    """One for each route, and last the one for requests that match none."""
    found = []
    routes = [*settings.routes, RouteSettings.model_validate({"name": DEFAULT_ROUTE, "path": "/**"})]
    for route, name in zip(routes, _names(routes, settings.defaults), strict=True):
        effective, upstream = _effective(settings.defaults, route), route.upstream or settings.upstream
        rules = _compile(name, effective, preset=route.preset, prefix=upstream.urls[0].prefix)
        found.append(Plan(parse_pattern(route.path, route.host_name), effective, rules, upstream))
    return found


def _names(routes: Iterable[RouteSettings], defaults: RuleSettings) -> Iterator[str]:
    """A second route with the same path and no name is known by its methods too."""
    labels = set()
    for route in routes:
        twin = route.label in labels and not route.name
        yield f"{','.join(_effective(defaults, route).methods)} {route.label}" if twin else route.label
        labels.add(route.label)


def _effective(defaults: RuleSettings, route: RouteSettings) -> RuleSettings:
    for layer in (_PRESETS[route.preset], route) if route.preset else (route,):
        names = layer.model_fields_set & RuleSettings.model_fields.keys()
        defaults = defaults.model_copy(update={name: getattr(layer, name) for name in names})
    return defaults


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _key_rule(settings: RuleSettings, preset: str | None = None) -> KeyRule:
    choices = settings.key.first_of if isinstance(settings.key, FirstOf) else [settings.key]
    # A route with a key of its own has said what is the same.
    within = SUBSCRIPTIONS.get(preset, ()) if preset and settings.key == _PRESETS[preset].key else ()
    return KeyRule(
        tuple(tuple(map(parse_source, _as_list(choice))) for choice in choices),
        lenient=preset is not None,
        within=tuple(map(parse_source, within)),
    )


def _caller_rule(settings: RuleSettings, key: KeyRule) -> CallerRule:
    caller = settings.caller
    harmless = frozenset(FieldName("header", name) for name in key.headers)
    if caller in ("credentials", "none"):
        return CallerRule(kind=str(caller), stable=caller == "none", harmless=harmless)
    if not isinstance(caller, CallerSettings):
        caller = CallerSettings(fields=_as_list(caller))
    if caller.ignore:
        return CallerRule(kind="credentials", stable=False, harmless=harmless.union(map(parse_field, caller.ignore)))

    stable = caller.stable is not False
    if jwt := caller.jwt:
        claim = FieldName("claim", jwt.claim.encode())
        return CallerRule(kind="jwt", stable=stable, fields=(claim,), harmless=harmless, token=parse_field(jwt.from_))
    if auth := caller.auth:
        return CallerRule(
            kind="auth", stable=stable, fields=(FieldName(auth.id, auth.url.encode()),), harmless=harmless
        )
    fields = tuple(map(parse_field, caller.fields or ()))
    if caller.stable is None:
        # Where equal requests of different people are the rule, a guard would have them block each other.
        stable = is_stable(fields) or "content" in key.kinds or settings.fingerprint == "none"
    return CallerRule(kind="fields", stable=stable, fields=fields, harmless=harmless)


def _ignored(settings: RuleSettings) -> Ignored:
    entries = [*map(parse_ignored, settings.fingerprint.ignore)] if isinstance(settings.fingerprint, Ignore) else []
    return Ignored(
        json=tuple(value for place, value in entries if place == "json"),
        query=frozenset(value for place, value in entries if place == "query"),
        form=frozenset(value for place, value in entries if place == "form"),
    )


def _entry(entry: str | BodyRule) -> Entry:
    if isinstance(entry, str):
        return _status_entry(entry)
    return Entry(
        parse_statuses(entry.status.lower()), pointer=parse_pointer(entry.pointer), values=frozenset(entry.in_)
    )


_status_entry = lru_cache(maxsize=256)(parse_entry)


@lru_cache(maxsize=64)  # thousands of routes mostly share one
def _outcome_rules(release_on: tuple[Entry, ...], unknown_on: tuple[Entry, ...], prefix: str) -> OutcomeRules:
    return OutcomeRules(release_on=release_on, unknown_on=unknown_on, prefix=split_path(prefix.encode()))


def _compile(name: str, settings: RuleSettings, *, preset: str | None, prefix: str) -> Rules:
    key = _key_rule(settings, preset)
    return Rules(
        route=name,
        mode=settings.mode,
        webhook=preset is not None,
        methods=frozenset(settings.methods),
        sameness=Sameness(
            key=key,
            scoped=preset is not None or key.kinds != {"header"},
            compare=settings.fingerprint != "none",
            ignore=_ignored(settings),
            max_unzipped=settings.max_request_size,
        ),
        require_key=settings.require_key,
        caller=_caller_rule(settings, key),
        ttl=settings.ttl,
        unknown_ttl=settings.unknown_ttl,
        status_only=settings.replay == "status",
        wait=settings.wait,
        timeout=min(settings.timeout, settings.give_up_after),
        give_up_after=settings.give_up_after,
        outcomes=_outcome_rules(
            tuple(map(_entry, settings.release_on)), tuple(map(_entry, settings.unknown_on)), prefix
        ),
        retry_unknown=settings.on_unknown == "retry",
        forward_on_store_error=settings.on_store_error == "forward",
        max_request_size=settings.max_request_size,
        max_response_size=settings.max_response_size,
    )


def mistakes(defaults: RuleSettings | None, routes: dict[int, RouteSettings]) -> Iterator[tuple[Place, str]]:
    """What no single setting shows."""
    inherited = dict(_conflicts(defaults)) if defaults else {}
    for name, message in inherited.items():
        yield ("defaults", name), message
    names = {DEFAULT_ROUTE: "requests that match no route"}
    earlier: Router[tuple[Pattern, str] | None] = Router([], None)
    methods: dict[Pattern, set[str]] = {}
    base = defaults or RuleSettings()
    for (index, route), label in zip(routes.items(), _names(routes.values(), base), strict=True):
        effective = _effective(base, route)
        for name, message in _conflicts(effective) if defaults else ():
            if name not in inherited:
                yield ("routes", index, name), message
        pattern = parse_pattern(route.path, route.host_name)
        hiding = earlier.covering(pattern)
        if hiding and (hiding[0] != pattern or methods[pattern].issuperset(effective.methods)):
            yield (
                ("routes", index, "path"),
                f"never matches, because the earlier route {hiding[1]!r} takes all its requests. "
                "Move this one up, or merge the two. Routes with the very same path may differ in `methods`",
            )
        elif label in names:
            yield ("routes", index, "name"), f"{label!r} is already the name of {names[label]}"
        names.setdefault(label, f"routes[{index}]")
        earlier.add(pattern, (pattern, label))
        methods.setdefault(pattern, set()).update(effective.methods)


def _conflicts(settings: RuleSettings) -> Iterator[tuple[str, str]]:
    key = _key_rule(settings)
    if settings.mode != "off" and _caller_rule(settings, key).kind == "credentials":
        advice = (
            "needs a stated `caller` (header:Name, cookie:name, jwt, auth or none), or users would block each other"
        )
        if "content" in key.kinds:
            yield "key", f"`content` {advice}"
        if settings.fingerprint == "none":
            yield "fingerprint", f"`none` {advice}"
    if settings.fingerprint == "none" and "HEAD" in settings.methods:
        yield "methods", "HEAD needs a fingerprint, since its answer has no body for another method's replay"
    if "timeout" in settings.model_fields_set and settings.timeout > settings.give_up_after:
        yield "timeout", f"is longer than give_up_after ({show_duration(settings.give_up_after)}): raise that too"
