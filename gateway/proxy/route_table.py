"""All that a reload replaces. A request keeps the route that it began with."""

import asyncio
import contextlib
from functools import lru_cache, partial
from ipaddress import IPv4Network, IPv6Network, ip_address
from math import inf
from time import monotonic

import msgspec

from gateway.aio.tasks import Tasks
from gateway.config.routing import Plan, plans
from gateway.config.schema import Settings
from gateway.config.upstream_schema import UpstreamSettings
from gateway.core.http.request import Peer
from gateway.core.identity.older.routes import OlderRoute
from gateway.core.routing.matching import Matcher
from gateway.core.rules import Rules
from gateway.core.settling import FenceRule, LookupRule
from gateway.engine.settling.asking import Fences
from gateway.http.client.instances import InstanceGroup
from gateway.http.client.upstream import Upstream
from gateway.proxy.callers.asking import AuthCallers
from gateway.proxy.callers.jwks import KeySet
from gateway.proxy.callers.tokens import JwtCallers

# The `caller` rules that need more than the request's own headers and cookies.
Callers = AuthCallers | JwtCallers

_CHECK_EVERY, _CHECK_AWAITED = 1.9, 0.25


class Route(msgspec.Struct, frozen=True):
    rules: Rules
    upstream: Upstream
    callers: Callers | None  # None if `rules.caller` can tell by itself
    fences: Fences
    lookup_server: Upstream | None
    older_routes: list[OlderRoute]  # all of them, since 0.3.0 may have chosen another
    respelt: bool = False  # the request's path matches it only without its letter case or its ;parameters


class RouteTable:
    def __init__(
        self, settings: Settings, before: "RouteTable | None" = None, compiled: list[Plan] | None = None
    ) -> None:
        """It touches no event loop, so a thread may build it. `compiled` saves making the settings' plans again."""
        self.trusted_proxies = settings.trusted_proxies
        self.peer = lru_cache(maxsize=1024)(partial(_peer, settings.trusted_proxies))
        self._upstreams: dict[UpstreamSettings | str, Upstream] = {}
        self._askers: dict[object, Callers] = {}
        self._key_sets: dict[str, KeySet] = {}
        self.fences = Fences()
        self._tasks = Tasks()
        self._checks: dict[object, tuple[float, asyncio.Task[None]]] = {}
        self._older_routes: list[OlderRoute] = []
        routes = []
        for plan in compiled or plans(settings):
            if plan.upstream not in self._upstreams:
                self._upstreams[plan.upstream] = Upstream(plan.upstream, before.upstreams if before else ())
            self._older_routes.append(plan.older_route)
            routes.append((plan.pattern, self._route(plan, before)))
        self.rules = [route.rules for _, route in routes]
        self._guessing = {route.upstream for _, route in routes if not route.rules.empty_body_stated}
        self.observing = {rules.route for rules in self.rules if rules.mode == "observe"}
        self.names = [rules.route for rules in self.rules]
        matcher = Matcher(routes[:-1], routes[-1][1], respelt=partial(msgspec.structs.replace, respelt=True))
        self.match, self.match_exactly = matcher.match, matcher.match_exactly

    @property
    def upstreams(self) -> list[Upstream]:
        """Those of the routes, without the servers that are only asked questions."""
        return [upstream for name, upstream in self._upstreams.items() if isinstance(name, UpstreamSettings)]

    @property
    def resenders(self) -> set[str]:
        """The proxies that have shown themselves behind a route whose operator may not know of them."""
        return {name for upstream in self._guessing for name in upstream.proxies.names}

    def _route(self, plan: Plan, before: "RouteTable | None") -> Route:
        settle, upstream = plan.rules.settle, self._upstreams[plan.upstream]
        if isinstance(settle, FenceRule):
            self.fences.add(settle, plan.rules, server=self._serving(settle.url, plan), prefix=upstream.prefix)
        return Route(
            rules=plan.rules,
            upstream=upstream,
            callers=self._callers(plan, before),
            fences=self.fences,
            lookup_server=self._serving(settle.url, plan) if isinstance(settle, LookupRule) else None,
            older_routes=self._older_routes,
        )

    def _callers(self, plan: Plan, before: "RouteTable | None") -> Callers | None:
        rule = plan.rules.caller
        if plan.auth:
            # Routes that ask the same question share its answers.
            name = plan.auth, rule, plan.upstream
            if name not in self._askers:
                self._askers[name] = AuthCallers(plan.auth, rule, self._serving(plan.auth.url, plan))
            return self._askers[name]
        if not plan.jwt:
            return None
        url = plan.jwt.jwks_url
        if url and url not in self._key_sets:
            # Kept over a reload, which must work while the issuer is down.
            self._key_sets[url] = (before and before._key_sets.get(url)) or KeySet(url)
        if (alike := (repr(dict(plan.jwt)), rule)) not in self._askers:  # and so do those that take the same tokens
            self._askers[alike] = JwtCallers(plan.jwt, rule, self._key_sets[url] if url else None)
        return self._askers[alike]

    def _serving(self, endpoint: str, plan: Plan) -> Upstream:
        if endpoint.startswith("/"):
            return self._upstreams[plan.upstream]
        if endpoint not in self._upstreams:
            self._upstreams[endpoint] = Upstream.serving(endpoint)
        return self._upstreams[endpoint]

    def start(self) -> None:
        """Begins the background work, once it is sure that this table will be used."""
        self.watch_upstreams()
        for key_set in self._key_sets.values():
            key_set.start()

    def watch_upstreams(self) -> None:
        for upstream in self._upstreams.values():
            upstream.start()

    async def check(self, *, instances: bool) -> None:
        """Asks whether a fence that has failed is back and, with `instances`, which of those accept connections."""
        groups = [group for upstream in self.upstreams for group in upstream.groups if instances]
        parts: list[Fences | InstanceGroup] = [self.fences, *groups]
        begun = []
        for part in parts:
            began_at, task = self._checks.get(part, (-inf, None))
            if (not task or task.done()) and monotonic() > began_at + _CHECK_EVERY:
                begun.append(task := self._tasks.spawn(part.check()))
                self._checks[part] = monotonic(), task
        if begun:
            await asyncio.wait(begun, timeout=_CHECK_AWAITED)

    def retire(self, successor: "RouteTable | None" = None) -> None:
        """Ends the background work. Requests that still use the table can finish."""
        for upstream in self._upstreams.values():
            upstream.close()
        for _, task in self._checks.values():
            task.cancel()
        for url, key_set in self._key_sets.items():
            if not successor or url not in successor._key_sets:
                key_set.retire()


def _peer(proxies: list[IPv4Network | IPv6Network], address: str, scheme: str) -> Peer:
    trusted = False
    with contextlib.suppress(ValueError):  # another ASGI server may listen on a Unix socket
        trusted = any(ip_address(address) in network for network in proxies)
    return Peer(address.encode() or b"unknown", scheme.encode(), trusted)
