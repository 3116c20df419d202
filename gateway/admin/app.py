"""The admin port: health, metrics, the status page and, behind the token, keys and reload."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from importlib.resources import files
from typing import Protocol

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from gateway import __version__
from gateway.admin.keys import key_routes
from gateway.admin.records import Declined, KeyAdmin
from gateway.config.document import ConfigError
from gateway.store.contract import StoreUnavailable
from gateway.telemetry.exposition import Health, Report

Endpoint = Callable[[Request], Awaitable[Response]]

_PAGE = {
    "/": ("index.html", "text/html"),
    "/status.js": ("status.js", "text/javascript"),
    "/status.css": ("status.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_DECLINED = {"not_found": 404, "ambiguous": 409, "conflict": 409, "invalid": 400}


class Running(Protocol):
    health: Health

    async def report(self) -> Report: ...
    async def reload(self) -> list[str]: ...


def make_admin(gateway: Running, keys: KeyAdmin, token: str | None) -> Starlette:
    async def healthz(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readyz(_: Request) -> Response:
        # Not the store: unprotected traffic needs none, and its outage would take every gateway out at once.
        if gateway.health.draining:
            return PlainTextResponse("draining\n", 503)
        return PlainTextResponse("ok\n")

    async def metrics(_: Request) -> Response:
        report = await gateway.report()
        return Response(await asyncio.to_thread(report.render), media_type="text/plain; version=0.0.4")

    async def status(_: Request) -> Response:
        report = await gateway.report()
        counts = report.metrics
        routes = [
            {"name": name, "outcomes": {o: n for o, n in route.outcomes.items() if n}, "overhead": route.overhead.total}
            for name, route in counts.routes.items()
        ]
        gauges = {"in_flight": counts.in_flight, "waiting": counts.waiting, "pending_writes": counts.pending_writes}
        return JSONResponse(
            {
                "version": __version__,
                **asdict(report.health),
                "store_up": report.store_up,
                "stuck_keys": report.health.stuck,
                **gauges,
                "routes": routes,
            }
        )

    async def reload(_: Request) -> Response:
        try:
            return JSONResponse({"reloaded": True, "restart_needed": await gateway.reload()})
        except ConfigError as error:
            return JSONResponse({"reloaded": False, "mistakes": error.mistakes}, 400)

    private = [*key_routes(keys), Route("/reload", reload, methods=["POST"])]
    return Starlette(
        routes=[
            *(Route(f"/{endpoint.__name__}", endpoint) for endpoint in (healthz, readyz, metrics, status)),
            *(Route(path, _static(*file)) for path, file in _PAGE.items()),
            *(Route(route.path, _guarded(route.endpoint, token), methods=route.methods) for route in private),
        ]
    )


def _static(name: str, media_type: str) -> Endpoint:
    content = files(__package__).joinpath("static", name).read_bytes()

    async def serve(_: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return serve


def _guarded(endpoint: Endpoint, token: str | None) -> Endpoint:
    async def answer(request: Request) -> Response:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not token or scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), token.encode()):
            detail = "Send admin.token as a bearer token" if token else "This endpoint is off until admin.token is set"
            return JSONResponse({"error": "unauthorized", "detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        try:
            response = await endpoint(request)
        except Declined as declined:
            response = JSONResponse(declined.document(), _DECLINED[declined.code])
        except StoreUnavailable as error:
            response = JSONResponse({"error": "store_unavailable", "detail": str(error)}, 503)
        response.headers["Cache-Control"] = "no-store"
        return response

    return answer
