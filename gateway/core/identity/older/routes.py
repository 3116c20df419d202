"""Which route 0.3.0 chose for a request, and what its presets meant."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from gateway.core.callers.rule import CallerRule
from gateway.core.http.request import Request, site
from gateway.core.identity.fingerprint import IdentityRule

# Each preset's key sources, and those of its subscription.
PRESETS = {
    "github": ("header:x-github-delivery", ""),
    "shopify": ("header:x-shopify-webhook-id header:x-shopify-event-id", ""),
    "stripe": ("json:/id", ""),
    "standard-webhooks": ("header:webhook-id", ""),
    "sns": ("header:x-amz-sns-message-id", "header:x-amz-sns-subscription-arn"),
    "pubsub": (
        "header:x-goog-pubsub-message-id json:/message/message_id json:/message/messageId",
        "header:x-goog-pubsub-subscription-name json:/subscription",
    ),
    "cloudevents": ("header:ce-source header:ce-id json:/source json:/id", ""),
}


class OlderRoute(NamedTuple):
    """A route of today's config."""

    name: str
    path: str  # as written
    host: bytes | None
    methods: frozenset[str]
    preset: str | None
    has_presets_key: bool
    identity: IdentityRule
    caller: CallerRule
    # If it names an address, the routes that name another. These formats took all addresses for one, and kept only the
    # route's name. That is enough to refuse a request, though not to run it.
    other_addresses: frozenset[str] = frozenset()


def route_of(request: Request, routes: Sequence[OlderRoute]) -> OlderRoute:
    """The last route matches everything. Of routes with the very same path, the first that has the method counts."""
    path = b"".join(b"/" + segment for segment in request.segments)
    matching = [
        route for route in routes[:-1] if route.host in (None, request.host) and _pattern(route.path).match(path)
    ]
    if not matching:
        return routes[-1]
    first = matching[0]
    twins = (route for route in matching if (route.host, _pattern(route.path)) == (first.host, _pattern(first.path)))
    chosen = next((route for route in twins if request.method in route.methods), first)
    if not chosen.host or site(chosen.host):
        return chosen
    others = (route.name for route in routes if route.host and route.host != chosen.host and not site(route.host))
    return chosen._replace(other_addresses=frozenset(others))


@cache
def _pattern(path: str) -> re.Pattern[bytes]:
    parts = [part for part in path.split("/") if part]
    rest = parts[-1:] == ["**"]
    pattern = b""
    for part in parts[:-1] if rest else parts:
        around = [unquote_to_bytes(text) for text in re.split(r"\{[\w-]+\}", part)]
        if len(around) == 2:
            pattern += b"/" + b"[^/]+".join(map(re.escape, around))
        else:
            pattern += b"".join(b"/" + re.escape(piece) for piece in around[0].split(b"/") if piece)
    return re.compile(pattern + (rb"(/|\Z)" if rest else rb"\Z"))
