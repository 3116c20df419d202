"""An API with Starlette's CORS middleware, whose list doesn't name the key's header."""

import asyncio
import os
import uuid

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Route


async def pay(request):
    await asyncio.sleep(float(request.query_params.get("sleep", 0)))
    return JSONResponse({"id": uuid.uuid4().hex}, int(request.query_params.get("status", 201)))


cors = {"allow_origins": [os.environ["ORIGIN"]], "allow_methods": ["POST"], "allow_credentials": True}
app = Starlette(
    routes=[Route("/{rest:path}", pay, methods=["POST"])],
    middleware=[Middleware(CORSMiddleware, allow_headers=["X-User-Id", "X-Padding"], max_age=600, **cors)],
)
