"""One HTTP/1.1 connection to an upstream: its socket, and its place in the pool."""

import asyncio
import contextlib
import os
import select
import ssl
from collections.abc import AsyncIterable
from math import inf
from time import monotonic
from typing import Literal, cast

from gateway.aio.alarm import Alarm
from gateway.aio.tasks import Together, wake
from gateway.core.http.forwarding import Delivery
from gateway.http.client.exchange import Exchange, Owner
from gateway.http.client.parser import Malformed, ResponseParser
from gateway.http.client.proxies import ProxiesBehind
from gateway.telemetry.metrics import SILENT_AFTER, Silence, Unanswered

# With more of a body than this untaken, reading pauses until someone asks for more.
HIGH_WATER = 64 * 1024
# A busy connection would otherwise stay with one instance behind a balancer for good.
MAX_AGE = 30.0
# How long an upstream that has accepted a request may leave the rest of its body unread.
_UNREAD_FOR = 15.0
# Any client can reserve a connection by naming NTLM. Past this many in a pool, the longest idle has to sign in again.
_MAX_RESERVED = 256


_State = Literal[
    "idle",  # new, in the pool, or reserved for its owner
    "queued",  # it has a request, of which no byte has been written
    "sent",  # the request has started to leave, and the response is not whole
    "tunnel",  # after a 101
    "finishing",  # the response is whole, and the request is not
    "closed",  # from any other state, and for good
]


class Connections:
    """Those of one pool. They enter and leave by themselves."""

    def __init__(self, proxies: ProxiesBehind) -> None:
        self.proxies = proxies
        self.has_answered = False  # and no connection has been lost since before its first answer
        self.asked_at = 0.0
        self.unanswered_since = 0.0  # requests have been sent from then on, and no byte has come back
        self.open: set[UpstreamConnection] = set()
        self.idle: dict[UpstreamConnection, None] = {}  # a stack
        self.reserved: dict[Owner, UpstreamConnection] = {}  # idle too, the longest first
        self.writes = Together()

    def silence(self) -> Silence:
        now = monotonic()
        waits = [(now - one.quiet_since, one) for c in self.open if (one := c._exchange) and not one.status]
        # A route with a long `timeout` is slow by nature.
        long = [
            (wait, one) for wait, one in waits if wait > max(SILENT_AFTER, one.rules.timeout / 12 if one.rules else 0)
        ]
        # Clients may give up sooner than that, so a stream of short waits counts too.
        asked = bool(long) or self.unanswered_since + SILENT_AFTER < now < self.asked_at + SILENT_AFTER
        silence = Silence(total=bool(self.unanswered_since) and asked, routes={})
        for seconds, one in long:
            if one.rules and (silence.total or not one.head.startswith(b"GET ")):  # or else a long poll
                silence.add(one.rules.route, Unanswered.of(one.head, seconds))
        return silence


class UpstreamConnection(asyncio.Protocol):
    def __init__(self, keep_alive: float, pool: Connections) -> None:
        self.loop = asyncio.get_running_loop()
        self.alarm = Alarm(self._on_alarm)
        self._state: _State = "idle"
        self._pool = pool
        self._parser = ResponseParser(keep_alive)
        self._poll = select.poll()
        self._exchange: Exchange | None = None
        self._owner: Owner | None = None  # once set, it is never among the pool's idle ones again
        self._retire_at = monotonic() + MAX_AGE
        self._idle_until: float | None = None  # None until the first response
        self._why_lost = ""
        self._upload: asyncio.Task[None] | None = None
        self._writable: asyncio.Future[None] | None = None  # while the transport's buffer is full

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._pool.open.add(self)
        descriptor: int = transport.get_extra_info("socket").fileno()
        self._poll.register(descriptor, select.POLLIN)
        self._plain_descriptor = None if transport.get_extra_info("ssl_object") else descriptor

    async def await_acceptance(self, seconds: float) -> bool:
        """Under TLS 1.3 a server judges our certificate only after our handshake has ended, and says no by hanging up.

        Raises SSLError if it does so. Returns whether it has said yes with a session ticket, as most servers do.
        """
        tls, until = self._transport.get_extra_info("ssl_object"), monotonic() + seconds
        # It has no version any more once the refusal has been read, a moment before the connection is closed.
        while self._state != "closed" and tls.version() in ("TLSv1.3", None) and monotonic() < until:
            if tls.session and tls.session.has_ticket:
                return True
            await asyncio.sleep(0.001)
        if self._state == "closed":
            raise ssl.SSLError(
                ssl.SSL_ERROR_EOF,
                "it hung up just after the TLS handshake, so it wants a client certificate or refuses the one in "
                f"upstream.cert_file ({self._why_lost})",
            )
        return False

    # Sending

    def carry(self, exchange: Exchange) -> None:
        self._exchange, exchange.wire, exchange.failure = exchange, self, ""
        if self._state == "idle":
            self._state = "queued"
        if exchange.owner:
            self._unreserve()
            if exchange.signs_in:
                self._owner = exchange.owner
        pool = self._pool
        if len(pool.open) - len(pool.idle) == 1:
            self._transmit(exchange)
        else:
            pool.writes.soon(self._transmit, exchange)

    def _transmit(self, exchange: Exchange) -> None:
        """The only place where a request starts to leave."""
        now, idle_until = monotonic(), self._idle_until
        # The poll finds a close that has reached the kernel but not yet the event loop.
        if self._state != "queued" or (idle_until is not None and (now >= idle_until or self._poll.poll(0))):
            self.fail("the upstream closed the connection before the request")
        elif not exchange.may_send():
            self.fail("the request was held back")
        else:
            assert exchange.delivery is Delivery.NOT_SENT, "a request must never be sent twice"
            self._state, exchange.delivery, exchange.quiet_since = "sent", Delivery.MAYBE_SENT, now
            body, pool = exchange.body, self._pool
            if not pool.unanswered_since or now > pool.asked_at + SILENT_AFTER:
                pool.unanswered_since = now
            pool.asked_at = now
            if isinstance(body, bytes):
                self._transport.write(exchange.head + body)
            elif exchange.framing == "tunnel":
                # Its body waits for the 101. Before that, the upstream would read it as a second request.
                self._transport.write(exchange.head)
                self._parser.reusable = False
            else:
                self._transport.write(exchange.head)
                self._upload = asyncio.create_task(self._write_body(exchange, body))

    async def _write_body(self, exchange: Exchange, body: AsyncIterable[bytes]) -> None:
        framing = exchange.framing
        chunks = aiter(body)
        try:
            while True:
                if framing != "tunnel":
                    exchange.quiet_since = inf  # a slow client is not a silent upstream
                chunk = await anext(chunks, None)
                exchange.quiet_since = monotonic()
                if chunk is None:
                    break
                if self._transport.is_closing():
                    return
                if chunk:
                    self._transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if framing == "chunked" else chunk)
                if self._writable:
                    await self._writable
            if framing == "chunked" and not self._transport.is_closing():
                self._transport.write(b"0\r\n\r\n")
            self._upload = None
        except Exception as error:
            self._upload = None
            self.fail(f"the request's body broke off: {error!r}")

    def pause_writing(self) -> None:
        self._writable = self._writable or self.loop.create_future()

    def resume_writing(self) -> None:
        wake(self._writable)
        self._writable = None

    # Receiving

    def data_received(self, data: bytes) -> None:
        exchange = self._exchange
        if exchange is None or (self._state != "sent" and self._state != "tunnel"):
            self.close()  # nobody asked: it must never be taken for the next response
            return
        self._pool.unanswered_since = 0.0
        try:
            self._parser.feed(data, exchange)
        except Malformed as error:
            exchange.heard = True
            self.fail(f"malformed response: {error}")
            return
        if exchange.done:
            self._finish(exchange)
        elif exchange.status:
            if exchange.status == 101 and self._state == "sent":
                self._open_tunnel(exchange)
            if exchange.buffered > HIGH_WATER:
                self._transport.pause_reading()
            wake(exchange.waiter)
        else:
            exchange.heard = True

    def resume(self) -> None:
        if self._state != "closed":
            self._transport.resume_reading()

    def _open_tunnel(self, exchange: Exchange) -> None:
        self._state = "tunnel"
        if not isinstance(exchange.body, bytes):
            self._upload = asyncio.create_task(self._write_body(exchange, exchange.body))

    # After a whole response

    def _finish(self, exchange: Exchange) -> None:
        self._exchange = exchange.wire = None
        self._pool.has_answered = True
        self._pool.proxies.look_at(exchange.lines)
        wake(exchange.waiter)
        if not self._is_sending():
            self._rest()
        elif 200 <= exchange.status < 400 or (exchange.status == 401 and exchange.signs_in and self._parser.reusable):
            # An upstream that has accepted may well be reading on. A challenge needs this very connection.
            self._state = "finishing"
            exchange.still_sending = asyncio.create_task(self._finish_sending(exchange))
            exchange.still_sending.add_done_callback(self._after_sending)
        else:
            self.close()  # a refusal needs no more of the body

    def _is_sending(self) -> bool:
        return bool(self._upload or self._transport.get_write_buffer_size())

    async def _finish_sending(self, exchange: Exchange) -> None:
        unsent, moved_at = -1.0, monotonic()
        while self._state == "finishing" and self._is_sending():
            progress = exchange.quiet_since if self._upload else self._transport.get_write_buffer_size()
            if progress != unsent or progress == inf:
                unsent, moved_at = progress, monotonic()
            elif monotonic() > moved_at + _UNREAD_FOR:
                return
            await asyncio.sleep(0.005)

    def _after_sending(self, sending: asyncio.Task[None]) -> None:
        if self._owner and self._state == "finishing" and not sending.cancelled() and not self._is_sending():
            self._rest()
        else:
            self.close()

    def _rest(self) -> None:
        """Nothing is left over in either direction."""
        self._state, now = "idle", monotonic()
        if not self._parser.reusable:
            self.close()
        elif self._owner:
            self._reserve(self._owner)
        elif now > self._retire_at:
            self.close()
        else:
            self._idle_until = now + self._parser.keep_alive
            self._pool.idle[self] = None
            self.alarm.set(self._idle_until)

    def _reserve(self, owner: Owner) -> None:
        """For as long as both ends stay: a new connection would not be signed in."""
        reserved = self._pool.reserved
        if owner.gone:
            self.close()
            return
        if owner in reserved:
            reserved[owner].close()
        elif len(reserved) >= _MAX_RESERVED:
            next(iter(reserved.values())).close()
        self._idle_until = inf
        reserved[owner] = self
        owner.reserved.add(self)

    def _unreserve(self) -> None:
        if self._owner and self in self._owner.reserved:
            self._owner.reserved.remove(self)
            del self._pool.reserved[self._owner]

    def _on_alarm(self) -> None:
        if self._exchange:
            wake(self._exchange.waiter)
        elif self in self._pool.idle:
            self.close()

    # Closing

    def eof_received(self) -> bool:
        if exchange := self._exchange:
            self._parser.feed_eof(exchange)
            if exchange.done:
                self._finish(exchange)
        if self._state == "finishing" and self._plain_descriptor is not None:
            return True  # it may have closed only its own half
        self._lost("the upstream closed the connection")
        return False

    def connection_lost(self, error: Exception | None) -> None:
        exchange, descriptor = self._exchange, self._plain_descriptor
        if error and exchange and descriptor is not None and self._state in ("sent", "tunnel"):
            # An upstream that answers early and hangs up fails our write. Its answer is still in the kernel.
            with contextlib.suppress(OSError, Malformed):
                while not exchange.done and (data := os.read(descriptor, HIGH_WATER)):
                    self._parser.feed(data, exchange)
        self._lost(f"the connection was lost: {error}")

    def _lost(self, reason: str) -> None:
        self._why_lost = self._why_lost or reason
        if self._idle_until is None and self._state in ("queued", "sent"):
            self._pool.has_answered = False
        if self._exchange:
            self._pool.unanswered_since = 0.0  # an upstream that hangs up is not frozen
        if self._exchange and self._exchange.delivery is Delivery.NOT_SENT:
            self.close()  # and `_transmit` will say so
        else:
            self.fail(reason)

    def fail(self, reason: str) -> None:
        if exchange := self._exchange:
            self._exchange = exchange.wire = None
            exchange.failure = "" if exchange.done else reason
            wake(exchange.waiter)
        self.close()

    def close(self) -> None:
        self._state = "closed"
        self._pool.idle.pop(self, None)
        self._unreserve()
        self._pool.open.discard(self)
        self.alarm.close()
        if self._upload:
            self._upload.cancel()
            self._upload = None
        self._transport.abort()
