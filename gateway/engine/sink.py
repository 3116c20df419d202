"""Where a response goes, and the two ways in which a streamed one gets there."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from email.utils import formatdate

from gateway.aio.spool import IN_MEMORY, Spool
from gateway.core.calls import Call
from gateway.core.errors.rendering import render
from gateway.core.http import cors
from gateway.core.http.headers import Headers, from_lines, to_lines, values_of
from gateway.core.problems import Problem
from gateway.core.rules import Rules
from gateway.engine.places import Places
from gateway.http.asgi import Client
from gateway.http.client.exchange import Exchange
from gateway.telemetry.trace import Trace

# Python's httpx gives up after five seconds of silence by default.
_KEEP_ALIVE_EVERY = 3.0
_IS_EVENTS = re.compile(rb"\s*text/event-stream", re.IGNORECASE)
_OF_A_STREAM = [(b"Content-Type", b"text/event-stream"), (b"Cache-Control", b"no-store"), (b"X-Accel-Buffering", b"no")]


class ResponseSink:
    def __init__(
        self,
        client: Client,
        trace: Trace,
        request_id: str = "",
        places: Places | None = None,
        rules: Rules | None = None,
    ) -> None:
        self.client, self._trace, self.request_id, self.places = client, trace, request_id, places
        self.is_stream = False  # it has moved to the places for those
        self.started = False
        self.is_between_events = False  # it has begun as an event stream, which an answer of ours can still end
        # For the gateway's own answers:
        self.rules = rules
        self.reword: Callable[[Problem], Problem] | None = None
        self.call: Call | None = None
        self.if_stopped: Problem | None = None  # for an unprotected request that has been sent

    def find_a_place(self, status: int, headers: Headers) -> bool:
        """False for a stream that has to keep its place among the requests, since there are too many."""
        kinds = values_of(headers, b"content-type")
        if self.places and not self.is_stream and (status == 101 or any(map(_IS_EVENTS.match, kinds))):
            self.is_stream = self.places.move_to_streams()
            return self.is_stream
        return True

    def start(self, status: int, headers: Headers) -> Awaitable[None]:
        """The head goes out with the first `write`."""
        self.find_a_place(status, headers)
        self.started = True
        self._trace.status = status
        return self.client.send({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, body: bytes | memoryview, *, more: bool = False) -> Awaitable[None]:
        """Waits for a slow client only if there is `more`."""
        return self.client.send({"type": "http.response.body", "body": body, "more_body": more})

    async def respond(self, status: int, lines: bytes, body: bytes) -> None:
        """`lines` is its headers."""
        self.started = True
        self._trace.status = status
        if not self.client.respond(status, lines, body):
            await self.start(status, from_lines(lines))
            await self.write(body)

    async def refuse(self, problem: Problem) -> None:
        """Once a response has begun there is nothing to say: it stays unfinished, which cuts the connection."""
        if self.reword:
            problem = self.reword(problem)
        self._trace.outcome = problem.code
        answer = self.call.refusal(problem, self.request_id, as_event=self.is_between_events) if self.call else None
        if answer and self.is_between_events:
            await self.write(answer)
        elif not self.started:
            head, request_id = self.client.head, self.request_id
            status, headers, body = render(problem, head, request_id=request_id, rules=self.rules, in_protocol=answer)
            await self.respond(status, to_lines([*headers, (b"Date", formatdate(usegmt=True).encode())]), body)

    async def keep_alive(self) -> None:
        """Until it is cancelled. A call that waits for minutes would otherwise be cut by its client or by a proxy."""
        while True:
            await asyncio.sleep(_KEEP_ALIVE_EVERY)
            if not self.started:
                head, self.is_between_events = self.client.head, True
                await self.start(200, [*_OF_A_STREAM, *cors.consent(head.method, head.headers, ())])
            await self.write(b": waiting\n\n", more=True)


async def stream(exchange: Exchange, sink: ResponseSink, silence: float) -> None:
    """The rest of a started response, at the client's pace. It ends early if the client leaves."""
    chunk = exchange.take()
    while not exchange.done:
        await sink.write(chunk, more=True)
        if sink.client.gone:
            return
        chunk = await exchange.read(silence)
    if exchange.still_sending:  # the end of the response would end the client's upload too
        await sink.write(chunk, more=True)
        await exchange.finish_sending()
        chunk = b""
    await sink.write(chunk)


class Relay:
    """Follows a recording, so that a slow client never holds up the exchange with the upstream."""

    def __init__(self, sink: ResponseSink, exchange: Exchange, recording: Spool) -> None:
        self._sink = sink
        self._recording = recording
        self._allowed = 0
        self._last = False
        self._moved = asyncio.Event()
        self._task: asyncio.Task[None] | None = asyncio.create_task(self._follow(exchange))

    def allow(self, size: int) -> None:
        """Lets the client have this much of what is recorded."""
        self._allowed = size
        self._moved.set()

    async def catch_up(self, size: int | None = None) -> None:
        """By default with all that is recorded."""
        self._last = True
        self.allow(self._recording.size if size is None else size)
        if self._task:
            await self._task

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None  # its traceback leads back here, and that cycle would keep the recording's file open

    async def _follow(self, exchange: Exchange) -> None:
        sink = self._sink
        await sink.start(exchange.status, exchange.headers)
        sent = 0
        if not self._allowed:
            await sink.write(b"", more=True)  # an event stream's head must not wait for its first event
        while not sink.client.gone:
            if sent < self._allowed:
                chunk = await self._recording.read(sent, min(self._allowed - sent, IN_MEMORY))
                sent += len(chunk)
                await sink.write(chunk, more=True)
            elif self._last:
                return
            else:
                self._moved.clear()
                await self._moved.wait()
