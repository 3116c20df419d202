"""`oncegate demo agents`: an impatient agent and a slow tool, first on their own and then through a real gateway."""

import asyncio
import itertools
import json
import signal
import tempfile
from collections import Counter
from pathlib import Path

import httpx
from rich.markup import escape
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from gateway.config.loading import Sources
from gateway.config.values import Listen
from gateway.demo.tour import TourLog, say
from gateway.runtime.listening import Server, bind, url_of
from gateway.runtime.main import Gateway

_TOOL_SECONDS = 1.2
# How long the agent waits for its first call, and for each retry.
_PATIENCE = (0.4, 0.4, 5.0)
_CONFIG = """routes:
  - path: /mcp
    preset: mcp
    tools: [create_order]
"""


class _Shop:
    """As much of an MCP server as the demo needs. Its one tool is slow, and places an order each time."""

    def __init__(self) -> None:
        self.orders = Counter[str]()
        self.app = Starlette(routes=[Route("/mcp", self._call, methods=["POST"])])

    async def _call(self, request: Request) -> Response:
        call = await request.json()
        item = call["params"]["arguments"]["item"]
        self.orders[item] += 1
        text = f"Order {self.orders.total()} is placed: {item}."
        await asyncio.sleep(_TOOL_SECONDS)
        return JSONResponse(
            {"jsonrpc": "2.0", "id": call["id"], "result": {"content": [{"type": "text", "text": text}]}}
        )


class _Agent:
    def __init__(self, client: httpx.AsyncClient, url: str) -> None:
        self._client, self._url, self._ids = client, f"{url}/mcp", itertools.count(1)

    async def order(self, item: str, patience: float) -> None:
        """It gives up by hanging up, as clients of the revision 2026-07-28 do."""
        params = {"name": "create_order", "arguments": {"item": item}}
        call = {"jsonrpc": "2.0", "id": next(self._ids), "method": "tools/call", "params": params}
        say(f"   call {call['id']}: create_order({escape(json.dumps(item))})", end=" ")
        try:
            response = await self._client.post(self._url, json=call, timeout=patience)
        except httpx.TimeoutException:
            say("[yellow]timed out[/]")
            return
        *notices, text = (escape(item["text"]) for item in response.json()["result"]["content"])
        say(f"[green]{text}[/]", *(f'The model also reads: "{notice}"' for notice in notices), sep="\n      ")


async def show(log: TourLog) -> None:
    shop, headers = _Shop(), {"Authorization": "Bearer the-demo-agents-token", "Accept": "application/json"}

    async def act(title: str, url: str, item: str, patience: tuple[float, ...]) -> None:
        say(f"[bold]{title}[/]")
        async with httpx.AsyncClient(headers=headers, trust_env=False) as client:
            agent = _Agent(client, url)
            for seconds in patience:
                await agent.order(item, seconds)
        say(f"   The shop's count of orders for {item}: [bold]{shop.orders[item]}[/]\n")

    async def tour(gateway: str, admin: str) -> None:
        say("An agent wants one order. The tool is slow, so the agent times out and calls again.\n")
        await act("1. Straight to the MCP server", direct, "a lamp", _PATIENCE)
        await act("2. Through Oncegate", gateway, "a desk", _PATIENCE)
        await act("3. The agent has had its result, and wants a second one", gateway, "a desk", _PATIENCE[-1:])
        say(f"Apart from the server's address, this is the gateway's whole config:\n\n{_CONFIG}", markup=False)
        say("`oncegate example mcp` prints it with comments.")
        signal.raise_signal(signal.SIGTERM)  # which is how a gateway is stopped

    with tempfile.TemporaryDirectory() as folder, bind(Listen("127.0.0.1", 0), "listen", "--listen") as listener:
        direct, server = url_of(listener), Server(shop.app)
        (config := Path(folder, "agents.yaml")).write_text(_CONFIG)
        flags = {"--upstream": direct, "--listen": "0", "--admin-listen": "0", "--store": f"sqlite:///{folder}/demo.db"}
        await server.start(listener)
        try:
            await Gateway(Sources(config, flags, {}), log).run(tour)
        finally:
            await server.stop()
