"""Carries a response to the client."""

import asyncio

from gateway.aio.spool import IN_MEMORY, Spool
from gateway.engine.sink import ResponseSink
from gateway.http.client.exchange import Exchange


async def stream(exchange: Exchange, sink: ResponseSink, silence: float) -> None:
    """The rest of a started response, at the client's pace. It ends early if the client leaves."""
    chunk = exchange.take()
    while not exchange.done:
        await sink.write(chunk, True)
        if sink.client.gone:
            return
        chunk = await exchange.read(silence)
    if exchange.still_sending:  # the end of the response would end the client's upload too
        await sink.write(chunk, True)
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
        self._task = asyncio.create_task(self._follow(exchange))

    def allow(self) -> None:
        """Lets the client have all that is recorded so far."""
        self._allowed = self._recording.size
        self._moved.set()

    async def catch_up(self) -> None:
        self._last = True
        self.allow()
        await self._task

    def cancel(self) -> None:
        self._task.cancel()
        del self._task  # its traceback leads back here, and that cycle would keep the recording's file open

    async def _follow(self, exchange: Exchange) -> None:
        sink = self._sink
        await sink.start(exchange.status, exchange.headers)
        sent = 0
        if not self._allowed:
            await sink.write(b"", True)  # an event stream's head must not wait for its first event
        while not sink.client.gone:
            if sent < self._allowed:
                chunk = await self._recording.read(sent, min(self._allowed - sent, IN_MEMORY))
                sent += len(chunk)
                await sink.write(chunk, True)
            elif self._last:
                return
            else:
                self._moved.clear()
                await self._moved.wait()
