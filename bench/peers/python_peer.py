"""asgi-idempotency-header around a Starlette and httpx proxy."""

import os

import httpx
from idempotency_header_middleware import IdempotencyHeaderMiddleware
from idempotency_header_middleware.backends import RedisBackend
from redis.asyncio import Redis
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

# httpx's pool slows with each idle connection, so its default of 20 stays. Only the caps are lifted.
limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
upstream = httpx.AsyncClient(base_url=os.environ["UPSTREAM"], limits=limits, timeout=60, trust_env=False)


async def forward(request):
    answer = await upstream.post(request.url.path, content=await request.body(), headers=request.headers.raw)
    headers = {name: value for name, value in answer.headers.items() if name != "connection"}
    return Response(answer.content, answer.status_code, headers)


backend = RedisBackend(Redis.from_url(os.environ["REDIS"], max_connections=2000, socket_timeout=60))
app = IdempotencyHeaderMiddleware(Starlette(routes=[Route("/{path:path}", forward, methods=["POST"])]), backend)
