"""A route's effective rules: the defaults, then its preset, then its own settings."""

from collections.abc import Iterator
from typing import NamedTuple

from gateway.config.document import Place
from gateway.config.presets import PRESETS
from gateway.config.rule_schema import FirstOf, Ignore, Jwt, JwtCaller, RuleSettings
from gateway.config.schema import RouteSettings, Settings, UpstreamSettings
from gateway.config.values import show_duration
from gateway.core.callers import CallerRule, parse_field
from gateway.core.documents import parse_pointer
from gateway.core.identity import Sameness
from gateway.core.keys import KeyRule, parse_source
from gateway.core.releases import ReleaseRule
from gateway.core.routes import Pattern, parse_pattern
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
        return self.settings.caller.jwt if isinstance(self.settings.caller, JwtCaller) else None


def plans(settings: Settings) -> list[Plan]:
    """One for each route, and last the one for requests that match none."""
    found = []
    for route in [*settings.routes, RouteSettings.model_validate({"name": DEFAULT_ROUTE, "path": "/**"})]:
        effective = _effective(settings.defaults, route)
        rules = _compile(route.label, effective, webhook=route.preset is not None)
        found.append(
            Plan(parse_pattern(route.path, route.host_name), effective, rules, route.upstream or settings.upstream)
        )
    return found


def _effective(defaults: RuleSettings, route: RouteSettings) -> RuleSettings:
    for layer in (_PRESETS[route.preset], route) if route.preset else (route,):
        names = layer.model_fields_set & RuleSettings.model_fields.keys()
        defaults = defaults.model_copy(update={name: getattr(layer, name) for name in names})
    return defaults


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _key_rule(settings: RuleSettings) -> KeyRule:
    choices = settings.key.first_of if isinstance(settings.key, FirstOf) else [settings.key]
    return KeyRule(tuple(tuple(map(parse_source, _as_list(choice))) for choice in choices))


def _caller_rule(settings: RuleSettings) -> CallerRule:
    caller = settings.caller
    if isinstance(caller, JwtCaller):
        return CallerRule("jwt", (("claim", caller.jwt.claim),))
    if caller in ("credentials", "none"):
        return CallerRule(str(caller))
    return CallerRule("fields", tuple(map(parse_field, _as_list(caller))))


def _compile(name: str, settings: RuleSettings, webhook: bool) -> Rules:
    key = _key_rule(settings)
    ignore = settings.fingerprint.ignore if isinstance(settings.fingerprint, Ignore) else []
    return Rules(
        route=name,
        mode=settings.mode,
        methods=frozenset(settings.methods),
        sameness=Sameness(
            key, webhook or key.kinds != {"header"}, settings.fingerprint != "none", tuple(map(parse_pointer, ignore))
        ),
        require_key=settings.require_key,
        caller=_caller_rule(settings),
        ttl=settings.ttl,
        unknown_ttl=settings.unknown_ttl,
        status_only=settings.replay == "status",
        wait=settings.wait,
        timeout=min(settings.timeout, settings.give_up_after),
        give_up_after=settings.give_up_after,
        release_on=ReleaseRule(settings.release_on),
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
    earlier: list[tuple[Pattern, str]] = []
    for index, route in routes.items():
        for name, message in _conflicts(_effective(defaults, route)) if defaults else ():
            if name not in inherited:
                yield ("routes", index, name), message
        pattern = parse_pattern(route.path, route.host_name)
        if hiding := next((label for other, label in earlier if other.covers(pattern)), None):
            yield (
                ("routes", index, "path"),
                f"never matches, because the earlier route {hiding!r} takes all its requests. "
                "Routes match by host and path alone: move this one up, or merge the two",
            )
        elif route.label in names:
            yield ("routes", index, "name"), f"{route.label!r} is already the name of {names[route.label]}"
        names.setdefault(route.label, f"routes[{index}]")
        earlier.append((pattern, route.label))


def _conflicts(settings: RuleSettings) -> Iterator[tuple[str, str]]:
    if settings.mode != "off" and settings.caller == "credentials":
        advice = "needs a stated `caller` (header:Name, cookie:name, jwt or none), or users would block each other"
        if "content" in _key_rule(settings).kinds:
            yield "key", f"`content` {advice}"
        if settings.fingerprint == "none":
            yield "fingerprint", f"`none` {advice}"
    if settings.fingerprint == "none" and "HEAD" in settings.methods:
        yield "methods", "HEAD needs a fingerprint, since its answer has no body for another method's replay"
    if "timeout" in settings.model_fields_set and settings.timeout > settings.give_up_after:
        yield "timeout", f"is longer than give_up_after ({show_duration(settings.give_up_after)}): raise that too"
