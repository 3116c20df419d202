"""`reconnect_for`: requests that have not been sent wait while their upstream accepts no connections."""

import asyncio
import logging
from functools import partial
from time import monotonic

from gateway.aio.tasks import wake
from gateway.core.errors import messages
from gateway.http.asgi import Client
from gateway.http.client.outage import Outage
from gateway.telemetry.log import Throttled
from gateway.telemetry.trace import Trace

# With no time left, a request still finds out whether the outage is over, and tries if it is.
_AT_ONCE = 0.1


class OutageQueue:
    def __init__(self, most: int) -> None:
        """`most` leaves room for replays, and for other upstreams."""
        self._most = most
        self._turns: dict[asyncio.Future[None], None] = {}
        self._stopping = False
        self._errors = Throttled()

    def __len__(self) -> int:
        return len(self._turns)

    async def wait(self, outage: Outage, client: Client, trace: Trace, *, since: float, seconds: float) -> bool:
        """True if the request is to try again, and False if its client has left. Otherwise it raises Problem.

        `since` is when the request first found no way, which bounds its wait while an upstream comes and goes.
        """
        started = monotonic()
        if client.gone:
            return False
        if since < started - seconds - _AT_ONCE or len(self._turns) >= self._most:
            raise self._unreachable(outage, trace)
        if self._stopping:
            raise messages.stopping()
        until = min(outage.since or started, since) + seconds
        turn: asyncio.Future[None] = asyncio.Future()
        self._turns[turn] = None
        client.on_leave = partial(wake, turn)
        try:
            over = await outage.wait(turn, until)
        finally:
            client.on_leave = None
            del self._turns[turn]
            spent = monotonic() - started
            trace.waited += spent
            trace.held += spent if until > started else 0
        if client.gone or over:
            return not client.gone
        raise messages.stopping() if self._stopping else self._unreachable(outage, trace)

    def _unreachable(self, outage: Outage, trace: Trace) -> Exception:
        self._errors.event("upstream_error", outage.cause, logging.WARNING, request_id=trace.request_id)
        return messages.unreachable()

    def stop(self) -> None:
        """For a drain: another gateway can do the waiting."""
        self._stopping = True
        for turn in self._turns:
            wake(turn)
