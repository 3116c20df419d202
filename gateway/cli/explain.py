"""`oncegate explain`: what the gateway would do with a request, from the code that does it."""

import os
from typing import Annotated

import typer

from gateway.cli.common import Config, HeaderLines, Upstream, fail, headers_from, print_pairs, read_file
from gateway.config.loading import Sources
from gateway.config.routing import Plan, plans
from gateway.config.showing import show
from gateway.core.headers import values_of
from gateway.core.identity import identify
from gateway.core.problems import Problem
from gateway.core.request import Request, parse_request
from gateway.core.routes import Router

_MAX_BODY = 2**32


def explain(
    method: Annotated[str, typer.Argument(metavar="METHOD")],
    target: Annotated[str, typer.Argument(metavar="PATH", help="With its query, if any; or a whole URL.")],
    config: Config = None,
    header: HeaderLines = None,
    data: Annotated[str | None, typer.Option("--data", "-d", metavar="BODY", help="The body, or @FILE.")] = None,
    upstream: Upstream = None,
) -> None:
    """Show the route that a request matches, its effective settings and its key."""
    *routes, fallback = plans(Sources(config, {"--upstream": upstream}).load())
    body = read_file(data[1:], _MAX_BODY) if data and data.startswith("@") else os.fsencode(data or "")
    headers = headers_from(header)
    if not values_of(headers, b"host"):
        headers.append((b"Host", b"localhost"))
    if data is not None and not values_of(headers, b"content-type"):
        headers.append((b"Content-Type", b"application/x-www-form-urlencoded"))  # as curl does
    try:
        request = parse_request(method.upper(), os.fsencode(target or "?"), "1.1", headers, trusted=True)
    except Problem as problem:
        fail(problem.detail)

    plan = Router([(plan.pattern, plan) for plan in routes], fallback).match(request.host, request.segments)
    route = plan.rules.route + (" (no route matches)" if plan is fallback else "")
    print_pairs([("Route", route), ("Upstream", plan.upstream.url), *_decide(plan, request, body)])
    print("\nSettings")
    print_pairs([(name, show(name, value)) for name, value in plan.settings], "  ")


def _decide(plan: Plan, request: Request, body: bytes) -> list[tuple[str, object]]:
    rules = plan.rules
    if not rules.protects(request.method):
        why = "mode is off" if rules.mode == "off" else f"{request.method} is not in methods"
        return [("Result", f"passes through: {why}")]
    refused = "forwarded, and counted as would_reject" if rules.mode == "observe" else "refused"
    lines: list[tuple[str, object]] = []
    try:
        identity = identify(rules.sameness, request, body, None)
        if identity is None:
            result = f"{refused}: key_missing" if rules.require_key else "passes through: it has no key"
            return [("Key", f"none in {rules.sameness.key}"), ("Result", result)]
        lines += [("Key", identity.key), ("Fingerprint", identity.fingerprint.hex())]
        if len(body) > rules.max_request_size:
            return [*lines, ("Result", f"{refused}: request_too_large")]
        if not plan.jwt:
            rules.caller.identify(request, rules.sameness.key.headers)
    except Problem as problem:
        return [*lines, ("Result", f"{refused}: {problem.code}. {problem.detail}")]
    result = "forwarded, and counted" if rules.mode == "observe" else "protected"
    return [*lines, ("Result", result + (", if its bearer token is valid (not checked here)" if plan.jwt else ""))]
