"""Agents that give up in each of the ways that real ones do, and the tool that they call."""

import asyncio
import json

from tests.harness.agents import TIMED_OUT, ToolCall, ToolRun, result_of
from tests.harness.calls import cancellation, tool_call

_PROGRESS = 'data: {"jsonrpc":"2.0","method":"notifications/progress"}\n\n'


class Agents:
    def __init__(self, world):
        self._world, self._loop, self._rng = world, world.loop, world.rng
        self.calls, self.runs = [], []
        # Another user makes the same call, and so may the same user in another session.
        everyone = [("ann", "one"), *self._rng.sample([("ann", "one"), ("ann", "two"), ("eve", "one")], 2)]
        self.sessions = everyone[: self._rng.choice([0] * 12 + [1, 2, 3])]

    async def keep_calling(self, user, session):
        for _ in range(self._rng.randint(2, 5)):
            await asyncio.sleep(self._rng.choice([0, 0.002, 0.1, 1, 3.5]))
            way, patience = self._rng.choice(["hang up", "cancel", "say nothing"]), self._rng.choice([0.05, 1, 5.5, 30])
            await self._call(user, session, way, patience)

    async def repeat_in_the_calm(self):
        """The first may pick up an old result, and the second may still find that running."""
        for user, session in self.sessions[:1]:
            calls = [await self._call(user, session, "hang up", 30) for _ in range(3)]
            calls[-1].in_calm = True

    async def _call(self, user, session, way, patience):
        call = ToolCall(f"c{len(self.calls)}", user, session, "tea", self._loop.now)
        self.calls.append(call)
        message = tool_call(id=call.id, item=call.item)
        request, gateway = self._send(call, message)
        await asyncio.wait([request.over], timeout=patience)
        if request.whole:
            call.read(request.answer)
            self._world.note(f"{call.id} gets {call.run or call.refusal}")
        elif way == "cancel":
            cancelling, _ = self._send(call, cancellation(message, TIMED_OUT))
            await asyncio.wait([cancelling.over], timeout=30)
            call.gave_up = self._loop.now if cancelling.is_noted else call.gave_up
        elif way == "hang up":
            self._loop.call_soon(self._hang_up, call, request, context=gateway.context)
        return call

    def _hang_up(self, call, request):
        self._world.note(f"{call.id} hangs up")
        call.gave_up = self._loop.now
        request.leave()

    def _send(self, call, message):
        request = self._world.new_request(call.id, "agent", call.user, json.dumps(message), "default")
        request.call = call if "id" in message else None
        request.more = {"Mcp-Session-Id": call.session, "Accept": "application/json, text/event-stream"}
        gateway = self._rng.choice(self._world.gateways)
        self._world.note(f"{call.user} ({call.session}) sends {message['method']} of {call.id} to {gateway}")
        if not gateway.dead:
            gateway.accept(request)
        return request, gateway

    def run_the_tool(self, wire, body):
        rng, faulty = self._rng, self._world.faulty
        seconds, call_id = rng.choice([0.001, 0.3, 1.5, 6]) if faulty else 0.001, json.loads(body)["id"]
        self.runs.append(run := ToolRun(f"t{len(self.runs)}", call_id, self._loop.now, self._loop.now + seconds))
        self._world.note(f"{call_id} runs as {run.id}, for {seconds}s")
        result, dies = result_of(run.id, call_id), faulty and rng.random() < 0.05
        if rng.random() < 0.5:
            self._loop.later(seconds, wire.fail if dies else lambda: wire.respond(200, result))
        else:
            self._loop.later(0.0005, wire.begin_stream, _PROGRESS)
            self._loop.later(seconds, wire.fail if dies else lambda: wire.write(f"data: {result}\n\n", True))
