"""Unprotected requests: streamed both ways, and never near the store."""

import logging
from asyncio import CancelledError
from time import monotonic

from gateway.core import answers
from gateway.core.delivery import Delivery
from gateway.core.request import Request
from gateway.engine.relay import stream
from gateway.engine.sink import ResponseSink
from gateway.http.client.exchange import Exchange, Framing, ResponseCut
from gateway.proxy.routes import Route
from gateway.proxy.upload import ClientLeft, Upload
from gateway.telemetry.log import event
from gateway.telemetry.trace import Trace

_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_FRAMING_HEADERS = {"length": None, "chunked": [(b"Transfer-Encoding", b"chunked")], "tunnel": _UPGRADE}


class Forwarding:
    __slots__ = ("_request", "_route", "_sink", "_trace", "_upload", "cut", "exchange")

    def __init__(self, request: Request, route: Route, *, upload: Upload, sink: ResponseSink, trace: Trace) -> None:
        self._request = request
        self._route = route
        self._upload = upload
        self._sink = sink
        self._trace = trace
        framing: Framing = "tunnel" if request.websocket else "chunked" if request.chunked else "length"
        self.exchange = Exchange(route.upstream.head_for(request, _FRAMING_HEADERS[framing]), b"", framing=framing)
        self.cut = False  # the upstream or a drain ended it with no whole response

    async def run(self, hear_head: bool = False) -> None:
        """With `hear_head`, it waits for the response's head even if the client leaves."""
        exchange, sink, rules = self.exchange, self._sink, self._route.rules
        started = monotonic()
        try:
            exchange.body = self._upload.chunks() if self._request.websocket else await self._upload.to_forward()
            if not hear_head:
                sink.client.on_leave = exchange.abort_if_sent
            delivery = await self._route.upstream.send(exchange, rules.timeout)
            if delivery is Delivery.NOT_SENT:
                event("upstream_error", exchange.failure, logging.WARNING, request_id=self._request.id)
                raise answers.unreachable()
            if delivery is Delivery.UNKNOWN:
                raise answers.unprotected("upstream_timeout", self._request.method) if exchange.wire else ResponseCut
            self._trace.outcome = "passed"
            if exchange.done and exchange.status != 101:
                await sink.respond(exchange.status, exchange.headers, exchange.take())
                return
            sink.client.on_leave = exchange.abort
            status = exchange.status
            await sink.start(status, exchange.headers + _UPGRADE if status == 101 else exchange.headers)
            await stream(exchange, sink, rules.give_up_after)
        except ResponseCut:
            if sink.client.gone or self._upload.broken or exchange.status == 101:
                raise ClientLeft from None
            self.cut = True
            message = f"No whole response: {exchange.failure}"
            event("upstream_error", message, logging.WARNING, request_id=self._request.id)
            raise answers.unprotected("outcome_unknown", self._request.method) from None
        except CancelledError:  # the drain has run out
            exchange.abort()
            if exchange.delivery is not Delivery.NOT_SENT:
                self.cut = True
                await sink.refuse(answers.unprotected("outcome_unknown", self._request.method))
            raise
        finally:
            sink.client.on_leave = None
            self._trace.upstream = monotonic() - started
            exchange.abort()
