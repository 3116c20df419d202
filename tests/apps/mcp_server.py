"""A shop on either Python SDK. mcp_server.mjs is its twin."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Annotated

import uvicorn
from mcp.server.streamable_http import EventMessage, EventStore
from mcp.types import CallToolResult, CreateMessageResult, SamplingMessage, TextContent
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse

OPTIONS = json.loads(sys.argv[1])
V2 = OPTIONS["major"] == 2
JOURNAL, RELEASE = Path(OPTIONS["journal"]), Path(OPTIONS["release"])


class Events(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        last = int(last_event_id)
        wanted = self.events[last - 1][0]
        for number, (stream, message) in enumerate(self.events, 1):
            if number > last and stream == wanted and message is not None:
                await send_callback(EventMessage(message, str(number)))
        return wanted


class Order(BaseModel):
    number: int
    item: str


class Survey(BaseModel):
    answer: str


transport = {"json_response": OPTIONS["json"]}
if OPTIONS["resumable"]:
    transport |= {"event_store": Events(), "retry_interval": 100}

if V2:
    from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve, Sample

    server = MCPServer("shop")
else:
    from mcp.server.fastmcp import Context, FastMCP

    server = FastMCP("shop", **transport)


def journal(line):
    with JOURNAL.open("a") as file:
        file.write(line + "\n")


def orders():
    return sum(line.startswith("done ") for line in JOURNAL.read_text().splitlines())


async def order(item, context, hold, close_stream=False):
    journal(f"start {item}")
    try:
        await context.report_progress(1, 2)
        if close_stream:
            await asyncio.sleep(0.1)  # so that the client has an event's id to resume from
            await context.close_sse_stream()
        while hold and not RELEASE.exists():  # noqa: ASYNC240
            await asyncio.sleep(0.01)
        await context.report_progress(2, 2)
    except asyncio.CancelledError:
        journal(f"cancelled {item}")
        raise
    journal(f"done {item}")
    number = orders()
    content = [TextContent(type="text", text=f"order {number}: {item}")]
    return CallToolResult(content=content, structuredContent={"number": number, "item": item})


@server.tool()
async def create_order(item: str, context: Context, hold: bool = False) -> Annotated[CallToolResult, Order]:
    return await order(item, context, hold)


@server.tool()
async def send_slowly(item: str, context: Context) -> Annotated[CallToolResult, Order]:
    return await order(item, context, hold=True, close_stream=True)


@server.tool(structured_output=False)
async def look_up(item: str):
    journal(f"look {item}")
    return f"found {item}"


def prompt(text):
    return [SamplingMessage(role="user", content=TextContent(type="text", text=text))]


if V2:
    # A resolver asks in the middle of the call in a session, and by input_required without one.
    def ask_user(question: str) -> Elicit[Survey]:
        return Elicit(question, Survey)

    def ask_model(text: str) -> Sample:
        return Sample(prompt(text), max_tokens=10)

    @server.tool(structured_output=False)
    async def send_survey(question: str, survey: Annotated[Survey, Resolve(ask_user)]):
        journal("start survey")
        return survey.answer

    @server.tool(structured_output=False)
    async def send_summary(text: str, summary: Annotated[CreateMessageResult, Resolve(ask_model)]):
        journal("start summary")
        return summary.content.text

else:

    @server.tool(structured_output=False)
    async def send_survey(question: str, context: Context):
        survey = await context.elicit(question, Survey)
        journal("start survey")
        return survey.data.answer

    @server.tool(structured_output=False)
    async def send_summary(text: str, context: Context):
        summary = await context.session.create_message(
            prompt(text), max_tokens=10, related_request_id=context.request_id
        )
        journal("start summary")
        return summary.content.text


def oauth(request):
    """The answer to a request that may not reach the SDK, whose own OAuth routes can't follow the Host."""
    base, token = f"http://{request.headers['host']}", OPTIONS["token"]
    metadata = "/.well-known/oauth-protected-resource/mcp"
    documents = {
        metadata: {"resource": f"{base}/mcp", "authorization_servers": [base]},
        "/.well-known/oauth-authorization-server": {
            "issuer": base,
            "authorization_endpoint": f"{base}/authorize",
            "token_endpoint": f"{base}/token",
            "response_types_supported": ["code"],
            "grant_types_supported": ["client_credentials"],
            "token_endpoint_auth_methods_supported": ["client_secret_basic"],
        },
        "/token": {"access_token": token, "token_type": "Bearer", "expires_in": 3600},
    }
    if request.url.path in documents:
        return JSONResponse(documents[request.url.path])
    if request.headers.get("authorization") != f"Bearer {token}":
        challenge = f'Bearer resource_metadata="{base}{metadata}"'
        return JSONResponse({"error": "invalid_token"}, 401, {"WWW-Authenticate": challenge})
    return None


shop = server.streamable_http_app(**(transport if V2 else {}))


async def app(scope, receive, send):
    guarded = scope["type"] == "http" and OPTIONS["token"]
    await ((guarded and oauth(Request(scope))) or shop)(scope, receive, send)


uvicorn.run(app, host="127.0.0.1", port=OPTIONS["port"])
