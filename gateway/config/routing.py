"""A route's effective rules: the defaults, then its preset, then its own settings."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from gateway.config.caller_schema import Auth, CallerSettings, Jwt
from gateway.config.compiling import (
    PRESET_SETTINGS,
    Placement,
    caller_rule,
    compile_rules,
    has_presets_key,
    hosts_of,
    instances_of,
    key_rule,
    path_of,
)
from gateway.config.document import Place
from gateway.config.error_schema import mistakes_in
from gateway.config.rule_schema import FingerprintSettings, RuleSettings
from gateway.config.schema import RouteSettings, Settings
from gateway.config.settle_schema import SettleSettings
from gateway.config.upstream_schema import UpstreamSettings
from gateway.config.values import show_duration
from gateway.core.callers.rule import FieldName, is_stable
from gateway.core.identity.labels import parse_label, placeholders
from gateway.core.identity.older.routes import OlderRoute
from gateway.core.routing.patterns import Pattern, Router, parse_pattern
from gateway.core.rules import Rules

DEFAULT_ROUTE = "default"


class Plan(NamedTuple):
    pattern: Pattern
    settings: RuleSettings
    rules: Rules
    upstream: UpstreamSettings

    @property
    def older_route(self) -> OlderRoute:
        rules, presets_key = self.rules, has_presets_key(self.settings, self.rules.webhook)
        return OlderRoute(
            rules.route, rules.path, rules.host, rules.methods, rules.webhook, presets_key, rules.identity, rules.caller
        )

    @property
    def jwt(self) -> Jwt | None:
        return self.settings.caller.jwt if isinstance(self.settings.caller, CallerSettings) else None

    @property
    def auth(self) -> Auth | None:
        return self.settings.caller.auth if isinstance(self.settings.caller, CallerSettings) else None


def plans(settings: Settings) -> list[Plan]:
    """One for each route, and last the one for requests that match none."""
    routes = [*settings.routes, RouteSettings.model_validate({"name": DEFAULT_ROUTE, "path": "/**"})]
    effective = [(_effective(settings.defaults, route), route.upstream or settings.upstream) for route in routes]
    reserved = _fence_paths(effective)
    found = []
    for route, name, (rules, upstream) in zip(routes, _names(routes, settings.defaults), effective, strict=True):
        pattern = parse_pattern(route.path, route.host_name)
        place = Placement(
            name,
            route.path,
            pattern,
            route.webhook,
            tuple(route.tools or ()),
            secure=upstream.secure,
            prefix=upstream.urls[0].prefix,
            hosts=hosts_of(upstream),
            instances=instances_of(upstream),
            reserved=reserved,
            trusts_proxies=bool(settings.trusted_proxies),
        )
        found.append(Plan(pattern, rules, compile_rules(rules, place), upstream))
    return found


def _fence_paths(routes: list[tuple[RuleSettings, UpstreamSettings]]) -> frozenset[tuple[bytes, ...]]:
    """Of the fences that a request through the gateway could reach."""
    servers = {url.authority.decode().lower() for _, upstream in routes for url in upstream.urls}
    paths = set()
    for rules, upstream in routes:
        if isinstance(rules.settle, SettleSettings) and rules.settle.fence:
            url = urlsplit(rules.settle.fence)
            if not url.netloc:
                paths.add(path_of(upstream.urls[0].prefix + url.path))
            elif url.netloc.lower() in servers:
                paths.add(path_of(url.path))
    return frozenset(paths - {()})


def _names(routes: Iterable[RouteSettings], defaults: RuleSettings) -> Iterator[str]:
    """A second route with the same path and no name is known by its methods too."""
    labels = set()
    for route in routes:
        twin = route.label in labels and not route.name
        yield f"{','.join(_effective(defaults, route).methods)} {route.label}" if twin else route.label
        labels.add(route.label)


def _effective(defaults: RuleSettings, route: RouteSettings) -> RuleSettings:
    for layer in (PRESET_SETTINGS[route.preset], route) if route.preset else (route,):
        names = layer.model_fields_set & RuleSettings.model_fields.keys()
        changes = {name: getattr(layer, name) for name in names}
        if layer.errors:  # code by code, so that a route keeps the API's format
            changes["errors"] = defaults.errors | layer.errors
        defaults = defaults.model_copy(update=changes)
    return defaults


def mistakes(defaults: RuleSettings | None, routes: dict[int, RouteSettings]) -> Iterator[tuple[Place, str]]:
    """What no single setting shows."""
    inherited = dict(_conflicts(defaults)) if defaults else {}
    if defaults:
        if defaults.protocol == "mcp":
            inherited["protocol"] = "`mcp` is set by a route's `preset: mcp`"
        if "path" in key_rule(defaults).kinds:
            inherited["key"] = "`path:` names a placeholder in a route's path, so it goes in that route"
        inherited |= {} if routes else dict(_without_effect(defaults, defaults, None))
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
        for name, message in _of_its_preset(route, effective):
            yield ("routes", index, name), message
        pattern = parse_pattern(route.path, route.host_name)
        for name, message in (*_unknown_placeholders(route, pattern), *_without_effect(route, effective, route)):
            yield ("routes", index, name), message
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
    key = key_rule(settings)
    caller = caller_rule(settings, key)
    stated = isinstance(settings.caller, CallerSettings) and settings.caller.stable is not None
    if settings.mode != "off" and caller.kind == "fields" and not stated and is_stable(caller.fields) is None:
        yield "caller", _stable_or_not(caller.fields)
    if settings.mode != "off" and caller.kind == "credentials" and settings.fingerprint == "none":
        stated_callers = "header:Name, cookie:name, jwt, auth or none"
        yield "fingerprint", f"`none` needs a stated `caller` ({stated_callers}), or users would block each other"
    if settings.retry_count and settings.keep_delivered is None:
        yield "retry_count", "needs `keep_delivered`, by which a retry is told from a request that was meant"
    if settings.protocol != "http" and (settings.generates_keys or settings.replay == "status"):
        yield "protocol", "needs each call's whole answer, so it can't go with `generated` keys or `replay: status`"
    for message in mistakes_in(settings.errors):
        yield "errors", message
    if settings.generates_keys and settings.mode != "off":
        if not (isinstance(settings.settle, SettleSettings) and settings.settle.fence):
            yield "key", "`generated` needs a fence (`settle.fence`): nothing else can make it safe to send again"
        elif settings.require_key:
            yield "require_key", "has no effect where keys are `generated`: take one of the two out"
    if settings.fingerprint == "none" and "HEAD" in settings.methods:
        yield "methods", "HEAD needs a fingerprint, since its answer has no body for another method's replay"
    if "timeout" in settings.model_fields_set and settings.timeout > settings.give_up_after:
        yield "timeout", f"is longer than give_up_after ({show_duration(settings.give_up_after)}): raise that too"


def _of_its_preset(route: RouteSettings, effective: RuleSettings) -> Iterator[tuple[str, str]]:
    if route.preset == "webhook" and "key" not in route.model_fields_set:
        yield "preset", "`webhook` needs the route's own `key`, as in `key: header:X-Event-Id`"
    if route.preset == "mcp" and not route.tools:
        yield "preset", "`mcp` needs `tools`, those that must not run twice, as in `tools: [create_order, send_*]`"
    if route.preset != "mcp" and route.tools:
        yield "tools", "goes only with `preset: mcp`"
    if (route.preset == "mcp") != (effective.protocol == "mcp") and "protocol" in route.model_fields_set:
        yield "protocol", "`mcp` is set by `preset: mcp`, and goes with nothing else"


def _stable_or_not(fields: tuple[FieldName, ...]) -> str:
    unclear = " and ".join(str(field) for field in fields if is_stable((field,)) is None)
    return (
        f"the name of {unclear} doesn't tell whether one person always sends the same value, so state `stable`. "
        f"Write `{{fields: [{', '.join(map(str, fields))}], stable: false}}` if it can ever change between a request "
        "and its retry, as a token does. Make that `true` only if it can't, "
        "since a retry with a new value then runs again"
    )


def _without_effect(
    own: RuleSettings, effective: RuleSettings, route: RouteSettings | None
) -> Iterator[tuple[str, str]]:
    """Only of what `own` states: what it inherits may be meant for other routes."""
    key, preset, fingerprint, settle = key_rule(effective), route and route.webhook, own.fingerprint, own.settle
    if own.key_scope == "endpoint" and (preset or key.kinds != {"header"}):
        yield "key_scope", "has no effect: this route's keys belong to their endpoint already"
    if "max_key_length" in own.model_fields_set and (preset or key.kinds == {"content"}):
        yield "max_key_length", "has no effect: a preset takes any id, and `content` makes its own keys"
    if isinstance(fingerprint, FingerprintSettings) and fingerprint.numbers == "value" and key.kinds == {"content"}:
        yield "fingerprint", "`numbers` has no effect: a key from the `content` takes numbers as they are written"
    for name in ("content_ttl", "keep_delivered", "retry_count"):
        if name in own.model_fields_set and "content" not in key.kinds:
            yield name, "has no effect: it is only for keys that are made from `content`"
    stated = isinstance(settle, SettleSettings) and "attempts" in settle.model_fields_set
    if stated and isinstance(settle, SettleSettings) and not settle.fence and settle.release_after is None:
        yield "settle", "`attempts` has no effect: without `release_after`, a look-up never shows that nothing happened"
    caller = caller_rule(effective, key).kind
    for code, occurs, why in (
        ("key_missing", effective.require_key, "it needs `require_key`"),
        ("outcome_pending", effective.settle != "off", "it needs `settle`"),
        ("caller_unverified", caller not in ("credentials", "none"), "it needs a stated `caller`"),
        ("auth_unavailable", caller in ("auth", "jwt"), "it needs `caller.auth` or `caller.jwt`"),
        ("headers_too_large", not route, "such a request matches no route, so put it in `defaults`"),
    ):
        if code in own.errors and not occurs:
            yield "errors", f"{code} never occurs here: {why}"


def _unknown_placeholders(route: RouteSettings, pattern: Pattern) -> Iterator[tuple[str, str]]:
    settle = route.settle if isinstance(route.settle, SettleSettings) else None
    matched = settle.match.values() if settle and isinstance(settle.match, dict) else ()
    for setting, sources in (
        ("key", key_rule(route).sources),
        ("labels", [*map(parse_label, route.labels.values())]),
        ("settle", [*placeholders((settle and settle.lookup) or ""), *map(parse_label, matched)]),
    ):
        for source in sources:
            if source.kind == "path" and source.name not in pattern.names:
                yield setting, f"the route's path has no {{{source.name}}}"
