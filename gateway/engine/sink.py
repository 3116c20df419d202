"""Where a response goes."""

from collections.abc import Awaitable
from email.utils import formatdate

from gateway.core.headers import Headers
from gateway.core.problems import Problem
from gateway.core.rendering import render
from gateway.core.rules import Rules
from gateway.http.asgi import Client, Send
from gateway.telemetry.trace import Trace


class ResponseSink:
    __slots__ = ("_send", "_trace", "client", "request_id", "rules", "started")

    def __init__(self, send: Send, client: Client, trace: Trace) -> None:
        self._send = send
        self._trace = trace
        self.client = client
        # For the gateway's own answers:
        self.request_id = ""
        self.rules: Rules | None = None
        self.started = False

    def start(self, status: int, headers: Headers) -> Awaitable[None]:
        """The head goes out with the first `write`."""
        self.started = True
        self._trace.status = status
        return self._send({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, body: bytes | memoryview, more: bool = False) -> Awaitable[None]:
        """Waits for a slow client only if there is `more`."""
        return self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def respond(self, status: int, headers: Headers, body: bytes) -> None:
        self.started = True
        self._trace.status = status
        if not self.client.respond(self._send, status, headers, body):
            await self.start(status, headers)
            await self.write(body)

    async def refuse(self, problem: Problem) -> None:
        """Once a response has begun there is nothing to say: it stays unfinished, which cuts the connection."""
        self._trace.outcome = problem.code
        if not self.started:
            status, headers, body = render(problem, self.client.head, request_id=self.request_id, rules=self.rules)
            await self.respond(status, [*headers, (b"Date", formatdate(usegmt=True).encode())], body)
