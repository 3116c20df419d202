"""A scripted API with a fence and a look-up, and the connections to it."""

import asyncio
import json
import re
from dataclasses import dataclass
from types import SimpleNamespace

from gateway.aio.alarm import Alarm
from gateway.aio.tasks import wake
from gateway.core.http.forwarding import Delivery, forwarded_head
from gateway.http.client.outage import Outage
from tests.simulation.loop import NODE, Injected

# No request is at the API for longer, which is what `release_after` vouches for.
LONGEST = 3.5
# What a handler does, and how often.
PLANS = {
    "answers": 8, "declines": 1, "fails": 1, "fails after its commit": 1, "never arrives": 1,
    "dies before its commit": 2, "dies after its commit": 2, "outlives a proxy's 502": 1, "is cut": 1,
    "streams": 1, "is silent": 0.2,
}  # fmt: skip


@dataclass
class Execution:
    """A request that has left a gateway."""

    id: str
    request: str
    key: str
    caller: str
    attempt: str | None  # under a fence
    sent_key: str  # `key` names the operation, for which this may have been generated
    at: float
    running: bool = True
    acted: bool = False
    denied: bool = False  # the API has since said that it did not act
    earlier: list = None  # whether it had said so of each of this request's earlier ones, when this one left

    @property
    def body(self):
        return json.dumps({"id": self.id, "key": self.key}, separators=(",", ":"))


class Wire:
    def __init__(self, loop, exchange):
        self.loop, self._exchange = loop, exchange
        self.alarm = Alarm(lambda: wake(exchange.waiter))
        exchange.wire, exchange.delivery, exchange.quiet_since = self, Delivery.MAYBE_SENT, loop.now

    def resume(self):
        pass

    def fail(self, reason="the connection was lost"):
        if self._exchange.wire is self:
            self._exchange.wire, self._exchange.failure = None, reason
            self.alarm.close()
            wake(self._exchange.waiter)

    def respond(self, status, body="", *, gateway_headers=None, rest=0):
        """All but its last `rest` bytes."""
        exchange = self._exchange
        if exchange.wire is self:
            exchange.status, exchange.delivery, exchange.length = status, Delivery.ANSWERED, len(body)
            exchange.lines, exchange.gateway_headers = b"Content-Length: %d\r\n" % len(body), gateway_headers or {}
            self.write(body[: len(body) - rest], last=not rest)

    def begin_stream(self, text):
        exchange = self._exchange
        if exchange.wire is self:
            exchange.status, exchange.delivery, exchange.length = 200, Delivery.ANSWERED, None
            exchange.lines, exchange.gateway_headers = b"Content-Type: text/event-stream\r\n", {}
            self.write(text, last=False)

    def write(self, text, last):
        exchange = self._exchange
        if exchange.wire is self:
            exchange.chunks.append(text.encode())
            exchange.buffered += len(text)
            exchange.received += len(text)
            exchange.done = last
            self.fail("") if last else wake(exchange.waiter)


class Api:
    """To the engine, it is an Upstream."""

    prefix = ""

    def __init__(self, world):
        self._world, self._loop, self._rng = world, world.loop, world.rng
        self.executions = []
        self.down_until = 0
        self._rows = {}  # the fence's table: an attempt's execution, or None if it is shut out
        self._open = {}  # attempts whose transaction is open, with the questions that wait for it

    def seen_from_here(self):
        """Each gateway finds out about an outage by itself."""
        return SimpleNamespace(head_for=self.head_for, send=self.send, outage=Outage(self._connects))

    async def _connects(self):
        await asyncio.sleep(0.001)
        return self._loop.now >= self.down_until

    def host_for(self, clients):
        return clients

    def head_for(self, request, extra=b""):
        if self._world.nemesis.does("bug"):
            raise Injected
        return forwarded_head(request, target=request.target, host=None, extra=extra)

    async def send(self, exchange, timeout):
        nemesis = self._world.nemesis
        if nemesis.does("stall"):  # where a freeze matters most
            nemesis.freeze(NODE.get())
        await asyncio.sleep(0.001)
        if self._loop.now >= self.down_until and nemesis.does("restart"):
            self.down_until = self._loop.now + (seconds := self._rng.choice([0.2, 1, 2.9, 5]))
            self._world.note(f"the API refuses connections for {seconds}s")
        if self._loop.now < self.down_until or nemesis.does("refuse") or not exchange.may_send():
            exchange.failure = "refused"
            return exchange.delivery
        assert exchange.delivery is Delivery.NOT_SENT
        wire, head = Wire(self._loop, exchange), exchange.head.decode()
        if head.startswith(("GET /found", "POST /settle")) and nemesis.does("fence down"):
            self._loop.later(0.01, self._rng.choice([wire.fail, lambda: wire.respond(503)]))
        elif head.startswith("GET /found"):
            self._loop.later(
                0.01, self._look_up, wire, re.search(r"key=(\S+)", head)[1], _header(head, "authorization")
            )
        elif head.startswith("POST /settle"):
            self._loop.later(0.01, self._settle, wire, json.loads(exchange.body)["attempt"])
        elif head.startswith("POST /agent"):
            self._world.agents.run_the_tool(wire, exchange.body)
        else:
            self._depart(wire, head)
        return await exchange.wait_for_head(timeout)

    def _depart(self, wire, head):
        names = "x-request-id", "x-operation", "authorization", "oncegate-attempt", "idempotency-key"
        execution = Execution(f"e{len(self.executions)}", *(_header(head, name) for name in names), self._loop.now)
        request = execution.request
        execution.earlier = [other.denied for other in self.executions if other.request == request]
        self.executions.append(execution)
        calm = not self._world.faulty
        plan = "answers" if calm else self._rng.choices(list(PLANS), list(PLANS.values()))[0]
        self._world.note(f"{NODE.get()} sends {request} as {execution.id}, which {plan}")
        late, slow = (0.001, 0.001) if calm else (self._rng.choice([0.001, 0.001, 0.2, 1.6]) for _ in range(2))
        if plan == "never arrives":
            execution.running = False
            self._loop.later(0.01, wire.fail)
            return
        if plan == "outlives a proxy's 502":
            self._loop.later(0.0005, wire.respond, 502, "Bad gateway")
        self._loop.later(late, self._begin, wire, execution, plan, slow)

    def _begin(self, wire, execution, plan, seconds):
        if execution.attempt in self._rows:
            execution.running = False
            self._world.note(f"{execution.id} is shut out")
            wire.respond(409, gateway_headers={b"oncegate-outcome": b"unknown"})
            return
        self._open[execution.attempt] = []
        self._loop.later(seconds, self._end, wire, execution, plan)

    def _end(self, wire, execution, plan):
        # A lying fence has no part in the handler's work, and so calls every attempt "not acted".
        fenced, execution.running = not execution.key.startswith("lying") and execution.attempt, False
        # With no fence, nothing says that a 500 has been rolled back.
        execution.acted = plan not in ("declines", "dies before its commit") and not (plan == "fails" and fenced)
        self._world.note(f"{execution.id} {'commits' if execution.acted else 'rolls back'}")
        if execution.acted and fenced:
            self._rows[execution.attempt] = execution
        for question in self._open.pop(execution.attempt, ()):
            self._settle(question, execution.attempt)
        echo = {b"oncegate-attempt": fenced.encode()} if fenced else {}
        if plan.startswith("dies"):
            wire.fail()
        elif plan in ("is cut", "streams"):
            wire.respond(201, execution.body, gateway_headers=echo, rest=2)
            self._loop.later(0.01, wire.fail if plan == "is cut" else lambda: wire.write(execution.body[-2:], True))
        elif plan != "is silent":
            status = 429 if plan == "declines" else 500 if plan.startswith("fails") else 201
            wire.respond(status, execution.body, gateway_headers=echo)

    def _settle(self, wire, attempt):
        if attempt in self._open:
            self._open[attempt].append(wire)
            return
        answer = {"attempt": attempt, "acted": False}
        if row := self._rows.setdefault(attempt, None):
            answer |= {"acted": True, "status": 201, "body": row.body}
        for execution in self.executions:
            if execution.attempt == attempt:
                execution.denied = not row
                self._world.note(f"the fence says that {execution.id} {'acted' if row else 'did not act'}")
        wire.respond(200, json.dumps(answer))

    def _look_up(self, wire, key, caller):
        theirs = [execution for execution in self.executions if (execution.key, execution.caller) == (key, caller)]
        found = next((execution for execution in theirs if execution.acted), None)
        for execution in theirs:
            execution.denied |= not found and not execution.running
        self._world.note(f"the look-up of {key} finds {found.id if found else 'nothing'}")
        self._loop.later(self._rng.choice([0.001, 0.001, 1]), wire.respond, *((200, found.body) if found else (404,)))


def _header(head, name):
    found = re.search(rf"(?im)^{name}: (.*)\r", head)
    return found and found[1]
