"""The routes, and the configs that gateways may have at the same time. Each gives a request the same key."""

import functools

from gateway.config.routing import plans
from gateway.config.schema import Settings
from tests.simulation.api import LONGEST

FENCE = {"fence": "/settle", "token": "t"}
LOOKUP = {"lookup": "/found?key={key}", "status": 201}
ROUTES = {
    "plain": {},
    "fenced": {"settle": FENCE},
    "fencedthrice": {"settle": {**FENCE, "attempts": 3}},
    "lying": {"settle": FENCE},
    "keyless": {"settle": FENCE, "key": {"first_of": ["header:Idempotency-Key", "generated"]}},
    "read": {"resend_reads": True},
    "passing": {"resend_reads": True, "methods": ["PATCH"]},
    "lookup": {"settle": LOOKUP},
    "vouched": {"settle": {**LOOKUP, "release_after": f"{LONGEST}s"}},
    "brief": {"settle": LOOKUP, "unknown_ttl": "1s"},
    "retry": {"on_unknown": "retry"},
}
AGENT = {
    "preset": "mcp", "tools": ["*"], "caller": "credentials", "fingerprint": "request",
    "timeout": "8s", "give_up_after": "8s", "wait": "12s",
}  # fmt: skip
STABLE = {"caller": {"fields": ["header:X-User"], "stable": True}}
TWO_SOURCES = {"key": {"first_of": ["header:Idempotency-Key", "query:id"]}}
CONFIGS = {
    "default": {},
    "two sources": TWO_SOURCES,
    "per endpoint": {"key_scope": "endpoint"},
    "token": {"caller": "header:Authorization"},
    "stable": STABLE,
    "stable, two sources": STABLE | TWO_SOURCES,
    "stable, per endpoint": STABLE | {"key_scope": "endpoint"},
    "stable, no fingerprint": STABLE | {"fingerprint": "none"},
    "stable by another field": {"caller": {"fields": ["header:Authorization"], "stable": True}},
}


@functools.cache
def configured(wait, config):
    """Its settings, and the rules of each route."""
    routes = [{"name": name, "path": f"/{name}", **rules} for name, rules in (ROUTES | {"agent": AGENT}).items()]
    defaults = {"wait": wait, "timeout": "1500ms", "give_up_after": "5s", **CONFIGS[config]}
    settings = Settings(upstream="http://api", store={"lease": "2s"}, defaults=defaults, routes=routes)
    return settings, {plan.rules.route: plan.rules for plan in plans(settings)}
