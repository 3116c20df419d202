"""A client's connection, as uvicorn's HTTP protocol.

Uvicorn's own loses the body of an h2c request, turns trailers into headers, lowers the case of
names, chunks for HTTP/1.0 and has no limit on a slow or endless head.
"""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import cast

from gateway.aio.alarm import Alarm
from gateway.aio.tasks import Together, wake
from gateway.config.schema import Limits
from gateway.core.errors import messages
from gateway.core.http.request import Head
from gateway.core.problems import Problem
from gateway.http.asgi import Client
from gateway.http.client.exchange import Owner
from gateway.http.server.cycle import HIGH_WATER, Cycle
from gateway.http.server.reader import RequestReader

_MAX_PIPELINED = 64
_BATCH = 8
# Closing on unread bytes resets the connection, and the client would lose an early answer.
_LINGER = 30.0
# A request may be on its way on an idle connection when the gateway is told to stop.
_IDLE_GRACE = 0.5


@dataclass(slots=True)
class ServerState:
    """What a worker's connections share."""

    serve: Callable[[Client], Awaitable[None]]
    refuse: Callable[[Problem, Client], Awaitable[None]]  # answers a request that can't be read
    limits: Limits
    max_connections: int = 1000
    connections: set["ClientConnection"] = field(default_factory=set)
    # Those with no request running, the longest first. One of them gives way to a new one when there is no room.
    idle: dict["ClientConnection", None] = field(default_factory=dict)
    tasks: dict[Cycle, asyncio.Task[None]] = field(default_factory=dict)
    writes: Together = field(default_factory=Together)
    arriving: int = 0  # requests that will begin in the next turn of the event loop
    crowded: bool = False  # there were several for this turn
    closing: bool = False  # each connection's next response is its last


class ClientConnection(RequestReader, asyncio.Protocol):
    def __init__(self, server: ServerState, **_uvicorn: object) -> None:
        super().__init__(server.limits.max_header_size)
        self._server = server
        self._limits = server.limits
        self._keep_alive = server.limits.keep_alive  # a setting is slow to read
        self._loop = asyncio.get_running_loop()
        self._alarm = Alarm(self._on_alarm)
        self._stall: asyncio.TimerHandle | None = None
        self._queue: deque[Cycle] = deque()
        self._queued_bytes = 0
        self._answering: Cycle | None = None
        self._reading: Cycle | None = None
        self._spare: tuple[asyncio.Task[None], asyncio.Future[Cycle | None]] | None = None  # it waits for a request
        self._timing_head = False
        self._paused = False
        self._ended = False  # no more requests will be answered
        self.writable: asyncio.Future[None] | None = None
        self.owner = Owner()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        peer = transport.get_extra_info("peername")
        server = self._server
        if peer and len(server.connections) >= server.max_connections and server.idle:
            next(iter(server.idle)).abort()
        if not peer or len(server.connections) >= server.max_connections:
            self._ended = True
            self._transport.abort()
            return
        server.connections.add(self)
        server.idle[self] = None
        self._scheme = "https" if transport.get_extra_info("sslcontext") else "http"
        self.origin = peer[0].removeprefix("::ffff:"), self._scheme
        self._alarm.set(monotonic() + (_IDLE_GRACE if self._server.closing else self._limits.header_timeout))

    def data_received(self, data: bytes) -> None:
        if self._ended:
            return
        self.feed(data)
        if self._answering is None:
            self._next()
        elif self._queue:
            self._queued_bytes += len(data)
            if self._queued_bytes > HIGH_WATER:
                self._pause()

    def eof_received(self) -> bool:
        cycle = self._queue[-1] if self._queue else self._answering
        # An old client closes its half, and waits. Any other has left.
        if not (cycle and cycle.complete and not cycle.keep_alive and cycle.may_half_close and self._scheme == "http"):
            return False
        cycle.half_closed = True
        return True

    def connection_lost(self, error: Exception | None) -> None:
        self._ended = True
        self._forget()
        self.owner.leave()
        self.stop_reading()
        self._alarm.close()
        self._queue.clear()
        self.resume_writing()
        if self._answering:
            self._answering.leave()
        if self._spare and not self._spare[1].done():
            self._spare[1].set_result(None)
        self._answering = self._reading = self._spare = None

    def pause_writing(self) -> None:
        self.writable = self._loop.create_future()
        self._stall = self._loop.call_later(self._limits.body_timeout, self._transport.abort)

    def resume_writing(self) -> None:
        wake(self.writable)
        if self._stall:
            self._stall.cancel()
        self.writable = self._stall = None
        if self._answering is None and not self._ended:
            self._next()

    # What the reader finds

    def on_request(self, head: Head, keep_alive: bool) -> None:
        self._timing_head = False
        self._reading = Cycle(self, head, keep_alive)
        self._queue.append(self._reading)

    def on_data(self, data: bytes) -> None:
        if cycle := self._reading:
            cycle.chunks.append(data)
            cycle.buffered += len(data)
            if cycle.buffered > HIGH_WATER:
                self._pause()
            if cycle.waiter:
                wake(cycle.waiter)

    def on_request_complete(self) -> None:
        if cycle := self._reading:
            self._reading = None
            cycle.complete = True
            if cycle.waiter:
                wake(cycle.waiter)
            if not cycle.keep_alive or len(self._queue) >= _MAX_PIPELINED:
                cycle.keep_alive = False
                self.stop_reading()

    def on_malformed(self, problem: Problem) -> None:
        if self._reading is None:
            # Its headers so far tell whether a page on another origin may read the answer.
            self.on_request(Head(method="-", target=b"", headers=self.partial_headers), keep_alive=False)
        assert self._reading
        self._reading.failure = problem
        wake(self._reading.waiter)

    # What a cycle needs

    @property
    def closing(self) -> bool:
        return self._server.closing

    def read_on(self) -> None:
        if self._queued_bytes <= HIGH_WATER:
            self._resume()

    def interrupt(self, cycle: Cycle, problem: Problem) -> None:
        if cycle is self._reading:
            self._refuse(problem)

    def write(self, data: bytes | memoryview) -> None:
        if data and not self._transport.is_closing():
            self._transport.write(data)

    async def wait_for_body(self, cycle: Cycle) -> None:
        assert cycle.waiter
        if cycle.complete:  # the app is listening for a hang-up
            await cycle.waiter
            return
        self._resume()
        started, rate = monotonic(), self._limits.min_body_rate
        if not cycle.head.websocket:
            self._alarm.set(started + self._limits.body_timeout - cycle.behind)
        await cycle.waiter
        if rate:
            cycle.behind = max(cycle.behind + monotonic() - started - cycle.buffered / rate, 0)
        if cycle is self._answering:
            self._alarm.due = inf

    def write_last(self, cycle: Cycle, data: bytes) -> None:
        self._answering = None
        if not self._ended:
            self._server.idle[self] = None
        if cycle.waiter:
            wake(cycle.waiter)
        if cycle.keep_alive:
            if len(self._server.tasks) == 1:
                self.write(data)
            else:
                self._server.writes.soon(self.write, data)
            self._next()
            return
        self.write(data)
        if (cycle.complete and not self._queue) or cycle.tunnel or self._transport.is_closing():
            self._close(self._limits.body_timeout)
        else:
            self._ended = True
            if self._transport.can_write_eof():
                self._transport.write_eof()
            self._resume()
            self._alarm.set(monotonic() + (_IDLE_GRACE if self._server.closing else _LINGER))

    # The connection's own life

    def _next(self) -> None:
        if self.writable:
            self._pause()  # a client that doesn't read gets no more answers
            self._alarm.due = inf
        elif self._queue:
            cycle = self._answering = self._queue.popleft()
            self._server.idle.pop(self, None)
            if not self._queue:
                self._queued_bytes = 0
            if self._paused and cycle.buffered <= HIGH_WATER:
                self.read_on()
            self._alarm.due = inf
            if self._spare:
                (task, turn), self._spare = self._spare, None
                turn.set_result(cycle)
            else:
                task = self._loop.create_task(self._serve(cycle))
            self._server.tasks[cycle] = task
            self._server.arriving += 1
        else:
            if self._paused:
                self._resume()
            if self.in_head:
                if not self._timing_head:
                    self._timing_head = True
                    self._alarm.set(monotonic() + self._limits.header_timeout)
            elif self._alarm.due == inf:
                self._alarm.set(monotonic() + (_IDLE_GRACE if self._server.closing else self._keep_alive))

    async def _serve(self, cycle: Cycle | None) -> None:
        """Runs a request, and stays for the next: waking a task is cheaper than making one."""
        server = self._server
        while cycle:
            if server.arriving:
                server.crowded, server.arriving = server.arriving >= _BATCH, 0
            cycle.batched = server.crowded
            try:
                if cycle.failure:
                    await server.refuse(cycle.failure, cycle)
                else:
                    await server.serve(cycle)
            finally:
                task = server.tasks.pop(cycle)
                if not cycle.finished:
                    self._cut(cycle)
            if self._ended or self._spare:
                return
            cycle = None  # an idle connection must not hold a request
            self._spare = task, self._loop.create_future()
            cycle = await self._spare[1]

    def _cut(self, cycle: Cycle) -> None:
        """Ends a response so that the client can tell that it is not whole."""
        if cycle.legacy and not self._transport.is_closing():
            # Its body may end with the connection, so only a reset says so.
            self._transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
            self._transport.abort()
        self._close(self._limits.body_timeout)

    def _close(self, patience: float) -> None:
        """Aborts if what is unsent has not gone in `patience` seconds."""
        self._ended = True
        self._transport.close()
        self._alarm.set(monotonic() + patience)

    def _on_alarm(self) -> None:
        if self._ended:
            self._transport.abort()
        elif self._answering or self.in_head:
            if self._answering is None or self._answering is self._reading:
                self._refuse(messages.too_slow())
            if self._answering is None:
                self._next()
        else:
            # A slow client gets time for the end of its response. TLS's goodbye may never come.
            self._close(self._limits.body_timeout if self._transport.get_write_buffer_size() else _IDLE_GRACE)

    def _pause(self) -> None:
        if not self._paused and not self._transport.is_closing():
            self._paused = True
            self._transport.pause_reading()

    def _resume(self) -> None:
        if self._paused and not self._transport.is_closing():
            self._paused = False
            self._transport.resume_reading()

    def shutdown(self) -> None:
        """Once the server is closing: ends what would not end with a response."""
        if self._answering and self._answering.tunnel:
            self._transport.close()  # a WebSocket never ends by itself, and its client reconnects
        elif not self._answering and not self.in_head and not self._transport.get_write_buffer_size():
            self._alarm.set(monotonic() + _IDLE_GRACE)

    def _forget(self) -> None:
        self._server.connections.discard(self)
        self._server.idle.pop(self, None)

    def abort(self) -> None:
        self._ended = True
        self._forget()
        self._transport.abort()
