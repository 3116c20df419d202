"""The admin port: health, metrics, the console and, behind the token, keys and reload."""

import asyncio
import hmac
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Protocol

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from gateway import __version__
from gateway.admin import advice
from gateway.admin.conditions import Conditions
from gateway.admin.views import Declined, InDoubt, View
from gateway.config.document import ConfigError
from gateway.core.rules import Rules
from gateway.store.contract import StoreUnavailable
from gateway.telemetry.exposition import Health, Report
from gateway.telemetry.metrics import FAILURES, RouteCounts

Endpoint = Callable[[Request], Awaitable[Response]]

_MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "txt": "text/plain"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_NOT_KEPT = {"Cache-Control": "no-store"}
_DECLINED = {"not_found": 404, "ambiguous": 409, "conflict": 409, "invalid": 400}


class Running(Protocol):
    name: str
    started: float
    health: Health
    conditions: Conditions
    rules: list[Rules]

    async def report(self, probe: bool = False) -> Report: ...
    async def reload(self) -> list[str]: ...


def make_admin(gateway: Running, key_commands: list[Route], token: str | None) -> Starlette:
    async def healthz(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readyz(_: Request) -> Response:
        if gateway.health.draining:
            return PlainTextResponse("draining\n", 503)
        # Once is enough to stop a rollout with a wrong URL. A later outage would take every gateway out at once.
        if not gateway.health.store_reached and _enforces(gateway.rules):
            return PlainTextResponse("the store has not answered yet\n", 503)
        return PlainTextResponse("ok\n")

    async def metrics(_: Request) -> Response:
        report = await gateway.report()
        return Response(await asyncio.to_thread(report.render), media_type="text/plain; version=0.0.4")

    async def status(request: Request) -> Response:
        now, private = await gateway.report(probe=True), _has_token(request, token)
        found = _status(now, gateway, private=private) | {"observed": _observed(now, gateway.rules, private)}
        return JSONResponse(found | {"keys_on": bool(token)}, headers=_NOT_KEPT)

    async def report(request: Request) -> Response:
        found = _observed(await gateway.report(), gateway.rules, _has_token(request, token))
        return JSONResponse(found, headers=_NOT_KEPT)

    async def reload(_: Request) -> Response:
        try:
            return JSONResponse({"reloaded": True, "restart_needed": await gateway.reload()})
        except ConfigError as error:
            return JSONResponse({"reloaded": False, "mistakes": error.mistakes}, 400)

    private = [*key_commands, Route("/reload", reload, methods=["POST"])]
    return Starlette(
        routes=[
            *(Route(f"/{endpoint.__name__}", endpoint) for endpoint in (healthz, readyz, metrics, status, report)),
            *map(_static, files(__package__).joinpath("static").iterdir()),
            *(Route(route.path, _guarded(route.endpoint, token), methods=route.methods) for route in private),
        ]
    )


def _enforces(routes: list[Rules]) -> bool:
    """A gateway that only watches needs no store to forward."""
    *named, default = routes
    takes_the_rest = any(rules.path == "/**" and not rules.host for rules in named)
    return any(rules.mode == "enforce" for rules in (named if takes_the_rest else (*named, default)))


def _status(report: Report, gateway: Running, *, private: bool) -> View:
    """A figure that isn't known is null."""
    health, metrics = report.health, report.metrics
    modes = {rules.route: rules.mode for rules in gateway.rules}
    counted = {"unknown_keys": health.unknown_keys, "stuck_keys": health.stuck}
    heard = {name: getattr(metrics, name) for name in ("in_flight", "streams", "waiting", "holding", "pending_writes")}
    routes = [_route(name, counts, modes.get(name, "removed")) for name, counts in metrics.routes.items()]
    return {
        "name": gateway.name,
        "version": __version__,
        "started": gateway.started,
        "now": time.time(),
        "store": health.store,
        "store_up": report.store_up,
        "store_fullness": health.store_fullness,
        **(counted if health.counted else dict.fromkeys(counted)),
        **(dict.fromkeys(heard) if len(health.workers_silent) >= max(health.workers, 1) else heard),
        "conditions": gateway.conditions.present(private=private),
        "past": gateway.conditions.past(),
        "routes": [route for route in routes if route["mode"] != "removed" or route["outcomes"] or route["failed"]],
    }


def _route(name: str, counts: RouteCounts, mode: str) -> View:
    """A request is in one of `outcomes` and `failed`."""
    outcomes, failed = Counter(counts.outcomes), Counter[str]()
    for (outcome, _), count in counts.failed.items():
        outcomes[outcome] -= count
        failed[outcome if outcome in FAILURES else f"{outcome} with a 5xx"] += count
    return {
        "name": name,
        "mode": mode,
        "outcomes": +outcomes,
        "failed": failed,
        "overhead": counts.overhead.total,
        "tools": counts.tools,
    }


def _observed(report: Report, running: list[Rules], examples: bool) -> list[View]:
    """What was found under other rules is no guide to these."""
    counts = report.metrics.routes
    found = {rules.route: counts[rules.route].observed.get(rules.version) for rules in running if rules.route in counts}
    return advice.report({name: observed for name, observed in found.items() if observed}, examples=examples)


def _static(file: Traversable) -> Route:
    content, media_type = file.read_bytes(), _MEDIA_TYPES[file.name.rpartition(".")[2]]

    async def serve(_: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return Route("/" + file.name.removesuffix("index.html"), serve)


def _has_token(request: Request, token: str | None) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return bool(token and scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode()))


def _guarded(endpoint: Endpoint, token: str | None) -> Endpoint:
    async def answer(request: Request) -> Response:
        if not _has_token(request, token):
            detail = "Send admin.token as a bearer token" if token else "This endpoint is off until admin.token is set"
            return JSONResponse({"error": "unauthorized", "detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        try:
            response = await endpoint(request)
        except Declined as declined:
            response = JSONResponse(declined.document(), _DECLINED[declined.code])
        except InDoubt as doubt:
            response = JSONResponse(doubt.document(), 504)
        except StoreUnavailable as error:
            response = JSONResponse({"error": "store_unavailable", "detail": str(error)}, 503)
        response.headers.update(_NOT_KEPT)
        return response

    return answer
