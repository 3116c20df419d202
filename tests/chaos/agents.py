"""Seeded agents that call a tool, give up in each of the ways that real ones do, call again, and mean some repeats."""

import asyncio
import contextlib
import http.client
import itertools
import json
import random
import time
from io import BytesIO
from types import SimpleNamespace

from tests.harness.agents import TIMED_OUT, ToolCall
from tests.harness.calls import ACCEPT, cancellation, tool_call
from tests.harness.client import encode

# Seconds that the tool takes, and that the agent waits for it.
_TIMINGS = {(0, 5): 60, (0.3, 5): 10, (0.4, 0.1): 25, (0.3, 0.3): 3, (6, 5.3): 2}


class Agents:
    def __init__(self, ports, history, seed):
        self._ports, self._calls, self._seed = ports, history.tool_calls, seed
        self.going = True

    async def run(self, count):
        await asyncio.gather(*map(self._agent, range(count)))

    async def repeat_in_the_calm(self):
        rng = random.Random(self._seed)
        for user, session, item in {(call.user, call.session, call.item) for call in self._calls[-50:]}:
            calls = [await self._call(rng, user, session, item, 0, 30) for _ in range(3)]
            calls[-1].in_calm = True

    async def _agent(self, number):
        rng = random.Random(f"{self._seed}-agent-{number}")
        for serial in itertools.takewhile(lambda _: self.going, itertools.count()):
            owner = f"agent-{number}", f"session-{number}"
            company = rng.choice([[], [], [owner], [("stranger", owner[1])], [(owner[0], "another")]])
            wishes = [(random.Random(rng.random()), *who, f"item-{number}-{serial}") for who in (owner, *company)]
            await asyncio.gather(*itertools.starmap(self._keep_calling, wishes))

    async def _keep_calling(self, rng, *wish):
        for _ in range(rng.randint(1, 5)):
            await asyncio.sleep(rng.choice([0, 0.05, 0.5]))
            await self._call(rng, *wish, *rng.choices(list(_TIMINGS), list(_TIMINGS.values()))[0])

    async def _call(self, rng, user, session, item, seconds, patience):
        self._calls.append(call := ToolCall(f"c{len(self._calls)}", user, session, item, time.time()))
        headers = {"Authorization": f"Bearer the-token-of-{user}", "Mcp-Session-Id": session, "Connection": "close"}
        headers |= ACCEPT | {"tracestate": json.dumps({"delay": seconds, "chunked": rng.random() < 0.5})}
        message, way = tool_call(id=call.id, item=item), rng.choice(["hang up", "cancel", "say nothing"])
        answer = asyncio.ensure_future(self._post(rng, headers, message))
        await asyncio.wait([answer], timeout=patience)
        if answer.done():
            if body := answer.result():
                call.read(body)
        elif way == "hang up":
            answer.cancel()
            call.gave_up = time.time()
        elif way == "cancel" and await self._post(rng, headers, cancellation(message, TIMED_OUT)) is not None:
            call.gave_up, call.cancelled = time.time(), True
        return call

    async def _post(self, rng, headers, message):
        """The answer's body, if it is whole."""
        with contextlib.suppress(OSError, http.client.HTTPException):
            reader, writer = await asyncio.open_connection("127.0.0.1", rng.choice(self._ports))
            try:
                writer.write(encode("POST", "/mcp", headers, message))
                async with asyncio.timeout(60):
                    whole = BytesIO(await reader.read())
            finally:
                writer.transport.abort()
            response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: whole))
            response.begin()
            return response.read()
