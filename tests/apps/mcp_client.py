"""A client on either Python SDK. It reads commands as JSON lines, and prints [id, answer] for each."""

import asyncio
import contextlib
import json
import sys
from datetime import timedelta

import mcp
from mcp import types
from mcp.client.auth.extensions.client_credentials import ClientCredentialsOAuthProvider
from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

OPTIONS = json.loads(sys.argv[1])
V2 = OPTIONS["major"] == 2
ENDPOINT = OPTIONS["url"] + "/mcp"
TIMED_OUT = -32001 if V2 else 408


class Storage:
    tokens = client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client


async def elicit(context, params):
    return types.ElicitResult(action="accept", content={"answer": OPTIONS["elicited"]})


async def sample(context, params):
    content = types.TextContent(type="text", text=OPTIONS["sampled"])
    return types.CreateMessageResult(role="assistant", content=content, model="fixed")


@contextlib.asynccontextmanager
async def connect():
    auth = None
    if OPTIONS["sign_in"]:
        auth = ClientCredentialsOAuthProvider(ENDPOINT, Storage(), "tests", "secret", issuer=OPTIONS["url"])
    callbacks = {"elicitation_callback": elicit, "sampling_callback": sample}
    async with create_mcp_http_client(headers=OPTIONS["headers"], auth=auth) as http:
        transport = streamable_http_client(ENDPOINT, http_client=http)
        if V2:
            mode = {None: {}, "legacy": {"mode": "legacy"}, "modern": {"mode": "2026-07-28"}}[OPTIONS["revision"]]
            async with mcp.Client(transport, **mode, **callbacks) as client:
                yield client, client.protocol_version
        else:
            async with transport as (read, write, _), mcp.ClientSession(read, write, **callbacks) as client:
                yield client, (await client.initialize()).protocolVersion


async def tools(client, command=None):
    listed = await client.list_tools(**({"cache_mode": "refresh"} if V2 else {}))
    return {"tools": [tool.name for tool in listed.tools]}


async def call(client, command):
    progress = []

    async def note(done, total, message):
        progress.append(done)

    timeout = command["timeout"]
    result = await client.call_tool(
        command["tool"],
        command["arguments"],
        read_timeout_seconds=timeout if V2 or timeout is None else timedelta(seconds=timeout),
        progress_callback=note if command["progress"] else None,
    )
    result = result.model_dump(mode="json", by_alias=True)
    return {
        "texts": [part["text"] for part in result["content"] if part["type"] == "text"],
        "is_error": bool(result["isError"]),
        "meta": result["_meta"] or {},
        "structured": result["structuredContent"],
        "progress": progress,
    }


def failure(error):
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    code = getattr(getattr(error, "error", None), "code", None)
    return {"error": f"{type(error).__name__}: {error}", "timed_out": code == TIMED_OUT}


def answer(number, value):
    print(json.dumps([number, value]), flush=True)


async def main():
    commands, tasks = asyncio.StreamReader(limit=2**28), {}
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)

    def begin(client, command):
        def report(task):
            if tasks.pop(command["id"], None):
                try:
                    answer(command["id"], task.result())
                except BaseException as error:
                    answer(command["id"], failure(error))

        tasks[command["id"]] = asyncio.create_task({"call": call, "tools": tools}[command["do"]](client, command))
        tasks[command["id"]].add_done_callback(report)

    unanswered = [0]
    try:
        async with connect() as (client, revision):
            await tools(client)
            answer(unanswered.pop(), {"revision": revision})
            try:
                async for line in commands:
                    command = json.loads(line)
                    if command["do"] != "stop":
                        begin(client, command)
                    elif command["id"] in tasks:
                        tasks[command["id"]].cancel()
            finally:
                unanswered += tasks
                tasks.clear()
    except Exception as error:
        # A failure in the transport is raised here, not in the call, and it ends the session for good.
        ended = {**failure(error), "session_ended": True}
        for number in unanswered:
            answer(number, ended)
        async for line in commands:
            if (command := json.loads(line))["do"] != "stop":
                answer(command["id"], ended)


asyncio.run(main())
