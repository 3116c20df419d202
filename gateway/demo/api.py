"""A payments API that knows nothing of idempotency: each request that it gets is a charge."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

_BANK_SECONDS = 0.3


class Payments:
    def __init__(self) -> None:
        self._count = 0
        self._latest: deque[dict[str, object]] = deque(maxlen=10)
        self.crash: Callable[[], None] | None = None  # if set, it comes between the next charge and its answer
        self.app = Starlette(routes=[Route("/charges", self._charge, methods=["POST"]), Route("/charges", self._list)])

    async def _charge(self, request: Request) -> JSONResponse:
        try:
            asked = await request.json()
            amount = asked["amount"]
        except (ValueError, KeyError, TypeError):
            amount = None
        if type(amount) is not int or amount <= 0:
            return JSONResponse({"error": 'Send JSON such as {"amount": 500}.'}, 400)
        charge = {"id": f"ch_{secrets.token_hex(4)}", "amount": amount}
        if "reference" in asked:
            charge["reference"] = asked["reference"]
        self._count += 1
        self._latest.append(charge)
        await asyncio.sleep(_BANK_SECONDS)
        if crash := self.crash:
            self.crash = None
            crash()
        return JSONResponse(charge, 201)

    async def _list(self, request: Request) -> JSONResponse:
        reference = request.query_params.get("reference")
        latest = [charge for charge in self._latest if reference in (None, charge.get("reference"))]
        return JSONResponse({"count": self._count, "latest": latest})
