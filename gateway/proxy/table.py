"""All that a reload replaces. A request keeps the table that it began with."""

import ipaddress
from functools import lru_cache
from typing import NamedTuple

from gateway.config.routing import plans
from gateway.config.rule_schema import Jwt
from gateway.config.schema import Settings, UpstreamSettings
from gateway.core.routes import Router
from gateway.core.rules import Rules
from gateway.proxy.jwks import KeySet
from gateway.proxy.tokens import Verifier
from gateway.upstream.origin import Origin


class Route(NamedTuple):
    rules: Rules
    origin: Origin
    verifier: Verifier | None


class Table:
    def __init__(self, settings: Settings, before: "Table | None" = None) -> None:
        self._networks = settings.trusted_proxies
        self.trusts = lru_cache(maxsize=1024)(self._trusts)
        self._origins: dict[UpstreamSettings, Origin] = {}
        self._key_sets: dict[str, KeySet] = {}
        routes = []
        for plan in plans(settings):
            if plan.upstream not in self._origins:
                self._origins[plan.upstream] = Origin(plan.upstream)
            verifier = self._verifier(plan.jwt, before) if plan.jwt else None
            routes.append((plan.pattern, Route(plan.rules, self._origins[plan.upstream], verifier)))
        self.names = [route.rules.route for _, route in routes]
        self.match = Router(routes[:-1], routes[-1][1]).match

    def _verifier(self, settings: Jwt, before: "Table | None") -> Verifier:
        url = settings.jwks_url
        if url and url not in self._key_sets:
            # Kept over a reload, which must work while the issuer is down.
            self._key_sets[url] = (before and before._key_sets.get(url)) or KeySet(url)
        return Verifier(settings, self._key_sets[url] if url else None)

    def _trusts(self, peer: str) -> bool:
        address = ipaddress.ip_address(peer)
        return any(address in network for network in self._networks)

    async def close(self, successor: "Table | None" = None) -> None:
        for origin in self._origins.values():
            await origin.transport.aclose()
        for url, key_set in self._key_sets.items():
            if not successor or url not in successor._key_sets:
                await key_set.close()
