"""Unprotected requests: streamed both ways, and never near the store."""

import logging
from asyncio import CancelledError, sleep
from dataclasses import replace
from time import monotonic

from gateway.core.errors import messages
from gateway.core.http import cors
from gateway.core.http.forwarding import Delivery, forwards_left, with_one_forward_less
from gateway.core.http.headers import to_lines
from gateway.core.http.request import Request
from gateway.core.http.selectors import METHOD_OVERRIDES
from gateway.core.problems import Problem
from gateway.core.routing.matching import preflighted_method
from gateway.engine.outages import OutageQueue
from gateway.engine.sink import ResponseSink, stream
from gateway.http.client.exchange import Exchange, Framing, ResponseCut, signs_in
from gateway.proxy.route_table import Route
from gateway.proxy.upload import ClientLeft, Upload
from gateway.telemetry.log import event
from gateway.telemetry.trace import Trace

# A process that is killed may close its listening socket last, and would take the second try with it.
_DYING_FOR = 0.25
_READS = ("GET", "HEAD", "OPTIONS")
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_FRAMING_HEADERS = {"length": b"", "chunked": b"Transfer-Encoding: chunked\r\n", "tunnel": to_lines(_UPGRADE)}


class Forwarding:
    received_in_time: int | None = None  # if it is observed: how much of the response had come when its client left

    def __init__(self, request: Request, route: Route, *, upload: Upload, sink: ResponseSink, trace: Trace) -> None:
        self._request = request
        self._route = route
        self._upload = upload
        self._sink = sink
        self._trace = trace
        self._allow: set[bytes] | None = None  # the key's headers, if this is a preflight that asks for them
        if request.method in ("OPTIONS", "TRACE"):
            request = self._as_forwarded(request)
        framing: Framing = "tunnel" if request.websocket else "chunked" if request.chunked else "length"
        self.exchange = Exchange(route.upstream.head_for(request, _FRAMING_HEADERS[framing]), b"", framing=framing)
        self.exchange.on_interim, self.exchange.rules = sink.client.inform, route.rules
        owner, credentials = sink.client.owner, request.fields.get(b"authorization")
        if credentials and signs_in(credentials):
            self.exchange.sign_in_for(owner)
        elif owner.reserved:
            self.exchange.owner = owner

    def _as_forwarded(self, request: Request) -> Request:
        headers, rules = request.headers, self._route.rules
        if left := forwards_left(request):
            headers = with_one_forward_less(headers, left)
        if rules.mode != "off" and preflighted_method(request) in rules.methods:
            headers, self._allow = cors.split_preflight(headers, rules.identity.key.headers)
        return replace(request, headers=headers)

    async def run(self, outage_queue: OutageQueue, *, observed: bool = False) -> None:
        """If it is `observed`, the exchange goes on when the client leaves, and the caller has to end it."""
        if self._request.method in ("OPTIONS", "TRACE") and forwards_left(self._request) == 0:
            self._trace.outcome = "passed"  # to its last stop. We don't echo a TRACE, which would show credentials.
            await self._sink.respond(200 if self._request.method == "OPTIONS" else 501, b"Content-Length: 0\r\n", b"")
            return
        exchange, sink, rules = self.exchange, self._sink, self._route.rules
        try:
            body = self._upload.in_one_piece()
            exchange.body = await self._upload.to_forward() if body is None else body
            sink.client.on_leave = self._note_leaving if observed else exchange.abort_if_sent
            upstream, self._sent_at = self._route.upstream, monotonic()
            if upstream.outage.since or await upstream.send(exchange, rules.timeout) is not Delivery.ANSWERED:
                await self._hold_or_resend(outage_queue, observed=observed)
                exchange = self.exchange
            self._trace.outcome = "passed"
            if exchange.signs_in:  # a challenge before the body's end would close the client's connection
                await exchange.finish_sending()
            if self._allow:
                origin = self._request.fields[b"origin"][0].strip()
                exchange.lines = to_lines(cors.allowing(self._allow, origin, exchange.status, exchange.headers))
            if exchange.done and exchange.status != 101 and not exchange.still_sending:
                await sink.respond(exchange.status, exchange.lines, exchange.take())
                return
            sink.client.on_leave = self._note_leaving if observed else exchange.abort
            status = exchange.status
            # Any other method may have acted, so its response is not thrown away.
            if not sink.find_a_place(status, exchange.headers) and self._request.method == "GET":
                raise messages.overloaded("has too many open streams")
            await sink.start(status, exchange.headers + _UPGRADE if status == 101 else exchange.headers)
            await stream(exchange, sink, rules.give_up_after)
        except ResponseCut:
            if sink.client.gone or self._upload.broken or exchange.status == 101:
                raise ClientLeft from None
            message = f"No whole response: {self.exchange.failure}"
            event("upstream_error", message, logging.WARNING, request_id=self._request.id)
            raise messages.unprotected("outcome_unknown", self._request.method) from None
        except CancelledError:  # the drain has run out
            self.exchange.abort()
            if exchange.delivery is not Delivery.NOT_SENT:
                sink.if_stopped = messages.unprotected("outcome_unknown", self._request.method)
            raise
        finally:
            sink.client.on_leave = None
            if self.exchange.delivery is not Delivery.NOT_SENT:
                self._trace.upstream_ended(self._sent_at, self.exchange.status, self.exchange.server)
            if not observed:
                self.exchange.abort()

    def _note_leaving(self) -> None:
        self.received_in_time = self.exchange.received if self.exchange.status else -1

    async def _hold_or_resend(self, outage_queue: OutageQueue, *, observed: bool) -> None:
        """Until a response has begun. With no record to protect it, only a harmless read is ever sent again."""
        upstream, rules, client = self._route.upstream, self._route.rules, self._sink.client
        first, held_since, may_resend = self.exchange, 0.0, not observed and self._is_harmless_read
        while (exchange := self.exchange).delivery is not Delivery.ANSWERED:
            if exchange.delivery is not Delivery.NOT_SENT:
                if exchange.wire:
                    raise messages.unprotected("upstream_timeout", self._request.method)
                if not may_resend or exchange.heard or client.gone:
                    raise ResponseCut
                await sleep(_DYING_FOR)
                if client.gone:
                    raise ClientLeft
                self.exchange = Exchange(exchange.head, b"", rules=rules)
                self.exchange.on_interim = exchange.on_interim
                self._sink.reword, held_since, may_resend = _after_a_lost_read, 0.0, False
            else:
                if exchange.failure:  # it has tried, and not only heard of the outage
                    upstream.outage.begin(self._sent_at, exchange.failure)
                held_since = held_since or monotonic()
                outage, seconds = upstream.outage, rules.reconnect_for
                if not await outage_queue.wait(outage, client, self._trace, since=held_since, seconds=seconds):
                    raise ClientLeft
            client.on_leave = self._note_leaving if observed else self.exchange.abort_if_sent
            self._sent_at = monotonic()
            if await upstream.send(self.exchange, rules.timeout) is not Delivery.NOT_SENT:
                self._trace.attempts = 1 if self.exchange is first else 2

    @property
    def _is_harmless_read(self) -> bool:
        """A method that the route protects is one that acts."""
        request, rules, exchange = self._request, self._route.rules, self.exchange
        if not rules.resend_reads or request.method not in _READS or exchange.owner:
            return False
        protected = request.method in rules.methods and rules.mode != "off"
        overridden = any(name in request.fields for name in METHOD_OVERRIDES)
        return exchange.body == b"" and not protected and not overridden


def _after_a_lost_read(problem: Problem) -> Problem:
    """It may no longer be called unsent."""
    unsent = problem.code in ("upstream_unreachable", "overloaded")
    return messages.unprotected("outcome_unknown", "GET") if unsent else problem
