"""One attempt: it holds a lease, sends the request, hears the upstream out, and answers the first client."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from functools import partial
from time import monotonic, time
from typing import Self

from gateway.aio.chunks import chunks_of
from gateway.aio.spool import IN_MEMORY, Spool
from gateway.core.cut_answers import is_quick_to_judge, stops_midway
from gateway.core.decide import LastAttempt
from gateway.core.errors import messages
from gateway.core.http.forwarding import Delivery, without_body
from gateway.core.http.headers import no_content, to_lines, tokens, values_of, without
from gateway.core.http.redirects import WITHHELD, repeats_the_request
from gateway.core.http.request import Request
from gateway.core.life import EFFECTS, Outcome, outcome_of
from gateway.core.outcomes import MAX_JUDGED, ResponseToJudge
from gateway.core.problems import Problem
from gateway.core.rules import Rules
from gateway.engine.keyed import KeyedRequest
from gateway.engine.leases import Lease, Leases, Recording
from gateway.engine.sink import Relay, stream
from gateway.http.client.exchange import Exchange, ResponseCut, signs_in
from gateway.telemetry.log import event

_STREAMS = (b"text/event-stream", b"multipart/")
_BODY_FOLLOWS_WITHIN = 0.25  # or else the response is taken for a stream
_NOT_BUILT = Exchange(b"", b"")


class Attempt:
    """Its lease is renewed for the length of one `async with`, and every way out of that finishes its record.

    Its response outlives that, for `answer`, until `close`.
    """

    def __init__(self, keyed: KeyedRequest, lease: Lease, leases: Leases) -> None:
        self.claim = lease.claim
        self._keyed, self._rules, self._sink, self._trace = keyed, keyed.facts.rules, keyed.sink, keyed.trace
        self._lease, self._leases = lease, leases
        self._started = monotonic()
        self._exchange = _NOT_BUILT
        self._fence_id = lease.claim.token.hex().encode() if keyed.facts.meta.fenced else None
        self._sent_504 = False
        self._relay: Relay | None = None
        self._held_back: Spool | None = None  # a recording that no relay follows
        self._unread_limit: asyncio.TimerHandle | None = None
        self._unsent = b""  # read from the upstream, and not on its way to the client yet
        self._response_says: Outcome | None = None
        self._recording: Recording | None = None

    async def __aenter__(self) -> Self:
        self._leases.to_renew[self._lease] = None
        return self

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if self.was_sent:
                self._keyed.progress.last_attempt, self._keyed.progress.token = (
                    LastAttempt.MAY_HAVE_ACTED,
                    self.claim.token,
                )
            if error is None:
                await self._leases.finish(self._lease, self.outcome, self._recording)
            else:
                self._exchange.abort("the gateway stopped, or failed")  # so a request that is unsent stays so
                self._leases.finish_later(self._lease, self.outcome, self._recording)
        finally:
            self._leases.to_renew.pop(self._lease, None)

    @property
    def outcome(self) -> Outcome:
        """True at every moment."""
        return outcome_of(self._exchange.delivery, self._response_says)

    @property
    def was_sent(self) -> bool:
        return self._exchange.delivery is not Delivery.NOT_SENT

    @property
    def echo_missing(self) -> bool:
        if not self._fence_id:
            return False
        return (
            200 <= self._exchange.status < 300
            and self._exchange.gateway_headers.get(b"oncegate-attempt") != self._fence_id
        )

    @property
    def surely_acted(self) -> bool:
        """By its fence's rules. After a 202 the work may be yet to come, and while a response streams, the commit."""
        if not self._fence_id or self._response_says is not Outcome.ACTED or self.echo_missing:
            return False
        return 200 <= self._exchange.status < 300 and self._exchange.status != 202 and self._exchange.done

    @property
    def has_own_error(self) -> bool:
        """A fence's 409 for an attempt that it has shut out is none. Nor is a proxy's error, which has no echo."""
        status, gateway_headers = self._exchange.status, self._exchange.gateway_headers
        shut_out = status == 409 and b"oncegate-outcome" in gateway_headers
        from_a_proxy = status in (502, 503) and bool(self._fence_id) and not gateway_headers
        return self._response_says is Outcome.AMBIGUOUS_RESPONSE and status >= 400 and not shut_out and not from_a_proxy

    @property
    def awaits_settling(self) -> bool:
        """It has ended with no clear answer, its client has had nothing yet, and the API can be asked."""
        unclear = self.outcome in (Outcome.NO_RESPONSE, Outcome.AMBIGUOUS_RESPONSE)
        return unclear and self._has_fence_or_lookup and not self._sink.started and not self._relay

    @property
    def _has_fence_or_lookup(self) -> bool:
        return bool(self._fence_id or self._keyed.facts.identity.lookup)

    @property
    def _resenders(self) -> set[str]:
        return set() if self._rules.empty_body_stated else self._keyed.upstream.proxies.names

    # Sending, and listening

    async def send(self) -> None:
        """Until `outcome` says what happened, or nothing more will come."""
        exchange = self._exchange = self._build()
        upstream, lease = self._keyed.upstream, self._lease
        while await upstream.send(exchange, self._rules.timeout) is Delivery.NOT_SENT:
            if lease.holds():  # so it is the upstream that takes no connections
                upstream.outage.begin(self._started, exchange.failure)
                return
            await self._leases.regain(lease)  # we stalled; this raises if the key is another's by now
        await self._listen()

    async def _listen(self) -> None:
        """The request has been sent. The response's head has come, or `timeout` is over, or the connection is lost."""
        exchange = self._exchange
        self._trace.attempts = self._keyed.progress.attempts = self._keyed.progress.attempts + 1
        if exchange.delivery is Delivery.MAYBE_SENT and exchange.wire:
            await self._listen_past_timeout()
        if exchange.delivery is Delivery.ANSWERED:
            await (self._receive() if exchange.done else self._receive_for_a_limited_time())
        self._trace.upstream_ended(self._started, exchange.status, exchange.server)

    async def _receive_for_a_limited_time(self) -> None:
        """An upstream can send keep-alive comments for ever, and nobody could settle its key meanwhile."""
        client = self._sink.client
        client.on_leave = self._on_leave
        try:
            if client.gone or self._sent_504:
                self._on_leave()
            await self._receive()
        finally:
            client.on_leave = None
            if self._unread_limit:
                self._unread_limit.cancel()

    def _on_leave(self) -> None:
        if self._exchange.status and not self._unread_limit:
            why = "the response went on for give_up_after, with nobody to read it"
            loop = asyncio.get_running_loop()
            self._unread_limit = loop.call_later(self._rules.give_up_after, self._exchange.abort, why)

    def _build(self) -> Exchange:
        facts, body = self._keyed.facts, self._keyed.body
        request = asking_for_a_readable_response(facts.request, self._rules)
        extra = b"Content-Length: %d\r\n" % body.size if request.chunked else b""
        content = (
            chunks_of(body, before_each=partial(self._leases.until_held, self._lease))
            if body.file
            else bytes(body.data)
        )
        if not content:
            request, extra, content = without_body(request, self._rules.empty_body, self._resenders)
        if self._fence_id:
            extra += b"Oncegate-Attempt: %b\r\n" % self._fence_id
            if facts.identity.generated and b"idempotency-key" not in request.fields:
                extra += b"Idempotency-Key: %b\r\n" % facts.identity.key.encode()
        head = self._keyed.upstream.head_for(request, extra)
        exchange = Exchange(head, content, may_send=self._lease.holds, rules=self._rules)
        # Only with credentials of its own may it use a signed-in connection, or its record would be nobody's.
        if (credentials := request.fields.get(b"authorization")) and signs_in(credentials):
            exchange.sign_in_for(self._sink.client.owner)
        return exchange

    async def _receive(self) -> None:
        """Judges the response, and records it if the API has acted. One that is cut says nothing."""
        exchange, outcomes = self._exchange, self._rules.outcomes
        if 300 < exchange.status < 400:
            self._redirect_to_the_gateway()
        try:
            body = await self._small_body() if exchange.status in outcomes.body_statuses else None
            stated = exchange.gateway_headers.get(b"oncegate-outcome")
            says: Outcome | None = outcomes.judge(
                self._keyed.facts.request, ResponseToJudge(exchange.status, exchange.lines, stated, body)
            )
            if not exchange.done and says is Outcome.ACTED and self._has_fence_or_lookup:
                await self._await_body()
            if says is Outcome.ACTED:
                says = await self._record()
            if says not in (Outcome.ACTED, None):
                self._recording = Recording(exchange.status, b"", None)
            if exchange.still_sending and (says is Outcome.ACTED or exchange.signs_in):
                await exchange.finish_sending()
        except ResponseCut:
            return
        self._response_says = says

    def _redirect_to_the_gateway(self) -> None:
        exchange, request = self._exchange, self._keyed.facts.request
        if repeats_the_request(exchange.status, request.method):
            headers = self._keyed.upstream.redirects.to_the_gateway(exchange.headers, request)
            exchange.lines = to_lines(headers)
            if any(name == WITHHELD for name, _ in headers):
                why = "The upstream redirects a keyed request to a place that the gateway does not serve"
                self._log("redirect_withheld", f"{why}. Check upstream.url and the client's path", logging.WARNING)

    async def _record(self) -> Outcome | None:
        """Of a response whose head says that the API has acted. Its body may say otherwise."""
        exchange = self._exchange
        if exchange.done and exchange.buffered <= IN_MEMORY:
            self._unsent = exchange.take()
            body: Spool | None = Spool(self._unsent)
            self._passable(self._unsent, 0)
        else:
            body = await self._record_stream()
        says = await self._judge_body(body)
        if says is Outcome.ACTED:
            self._recording = self._to_store(body)
        return says

    async def _judge_body(self, body: Spool | None) -> Outcome | None:
        exchange = self._exchange
        if exchange.length is not None or not body:
            return Outcome.ACTED
        if not body.file and is_quick_to_judge(exchange.headers, bytes(body.data)):
            cut = stops_midway(exchange.headers, bytes(body.data))
        else:
            cut = await asyncio.to_thread(lambda: stops_midway(exchange.headers, body.view()))
        if cut:
            exchange.failure = "the response has no length, and stops in the middle of its JSON or its gzip"
        return None if cut else Outcome.ACTED

    async def _small_body(self) -> bytes | None:
        """The whole body, if it is small enough to be judged. It stays in the exchange."""
        if any(kind.lower().startswith(_STREAMS) for kind in values_of(self._exchange.headers, b"content-type")):
            return None
        return await self._exchange.peek(MAX_JUDGED, self._rules.give_up_after)

    def _to_store(self, body: Spool | None) -> Recording:
        exchange = self._exchange
        if self._rules.status_only:
            return Recording(exchange.status, to_lines(no_content(exchange.status)), Spool())
        if body is None or exchange.received > self._rules.max_response_size:
            return Recording(exchange.status, b"", None)
        length = b"Content-Length: %d\r\n" % body.size if exchange.length is None else b""
        return Recording(exchange.status, exchange.lines + length, body)

    async def _listen_past_timeout(self) -> None:
        exchange, rules = self._exchange, self._rules
        if rules.timeout < rules.give_up_after:
            self._sent_504 = True
            self._trace.upstream_ended(self._started, exchange.status, exchange.server)
            await self._sink.refuse(messages.still_running())
            self._trace.finish(early=True)
            if await exchange.wait_for_head(rules.give_up_after) is Delivery.ANSWERED:
                self._log("late_response", "The upstream answered after the timeout", logging.INFO)
                return
        exchange.abort("the upstream was silent for give_up_after")

    async def _await_body(self) -> None:
        """An API can die between a response's head and its body. A client that has had neither can still get both."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_BODY_FOLLOWS_WITHIN):
                await self._small_body()

    async def _record_stream(self) -> Spool | None:
        """The whole body, or None if it can't be kept. The client gets all but the last chunk meanwhile."""
        exchange, rules = self._exchange, self._rules
        body = Spool()
        if self._relays:
            self._relay = Relay(self._sink, exchange, body)
        elif not self._sent_504:
            self._held_back = body
        while True:
            chunk = self._unsent = await exchange.read(rules.give_up_after)
            last = exchange.done
            if exchange.received - exchange.buffered > rules.max_response_size:
                return None
            try:
                await body.append(chunk)
            except OSError as error:
                self._log("spool_error", f"A response can't be recorded: {error}", logging.ERROR)
                return None
            self._unsent, passable = b"", self._passable(chunk, body.size)
            if last or passable is None:
                return body
            if self._relay:
                self._relay.allow(passable)

    @property
    def _relays(self) -> bool:
        return not self._sent_504

    def _passable(self, chunk: bytes, recorded: int) -> int | None:
        """How much the client may have now that `chunk` has come. None if the rest must wait for the record."""
        return recorded

    # Answering

    async def answer(self, *, released: bool = False) -> None:
        """Once its record is finished. `released` if it is proven not to have acted: its error is then only that."""
        exchange, sink = self._exchange, self._sink
        outcome = Outcome.NOT_ACTED if released else self.outcome
        if outcome is Outcome.NO_RESPONSE:
            raise self._unknown()
        if not self._sent_504:
            self._trace.outcome = EFFECTS[outcome].logged_as
        if not self._sent_504 and not self._relay and exchange.done:
            await sink.respond(exchange.status, exchange.lines, self._unsent + exchange.take())
            return
        started = monotonic()
        with contextlib.suppress(ResponseCut):  # the record is finished, so this only cuts the client's connection
            await self._stream_the_rest()
            if outcome is Outcome.ACTED:
                await self._hear_out()
        self._trace.waited += monotonic() - started

    async def _stream_the_rest(self) -> None:
        exchange, sink = self._exchange, self._sink
        if self._sent_504:
            return
        if self._relay:
            await self._relay.catch_up()
        else:
            await sink.start(exchange.status, exchange.headers)
        if not sink.client.gone:
            if self._unsent:
                await sink.write(self._unsent, more=True)
            await stream(exchange, sink, self._rules.give_up_after)

    async def _hear_out(self) -> None:
        """An upstream may stop its work if we hang up."""
        patience = self._rules.give_up_after
        give_up = monotonic() + patience
        while not self._exchange.done and monotonic() < give_up:
            await self._exchange.read(patience)
        await self._exchange.finish_sending()

    async def answer_at_once(self) -> None:
        """The gateway is stopping, and waits for nobody."""
        if self.outcome is Outcome.NOT_SENT:
            await self._sink.refuse(messages.stopping())
        elif self.awaits_settling:
            await self._sink.refuse(messages.pending())
        elif self._response_says and self._exchange.done and not self._sink.started and not self._relay:
            await self.answer()
        else:
            await self._sink.refuse(self._unknown())

    def _unknown(self) -> Problem:
        facts = self._keyed.facts
        held_until = (time() + facts.unknown_ttl) * 1000 if facts.identity.from_content else 0
        return messages.unknown(will_retry=self._rules.retry_unknown, held_until=held_until)

    def close(self) -> None:
        exchange = self._exchange
        exchange.abort()
        if self._relay:
            self._relay.cancel()
        if exchange.delivery is not Delivery.NOT_SENT and self._response_says in (None, Outcome.AMBIGUOUS_RESPONSE):
            why = f"the upstream answered {exchange.status}" if self._response_says else exchange.failure
            level = logging.WARNING if self._has_fence_or_lookup else logging.ERROR
            self._log("outcome_unknown", f"A key's outcome is unknown: {why}", level)

    def _log(self, name: str, message: str, level: int) -> None:
        meta = self._keyed.facts.meta
        status = {"status": self._exchange.status} if self._exchange.status else {}
        event(name, message, level, key=meta.key, route=meta.route, request_id=meta.request_id, **status)


def asking_for_a_readable_response(request: Request, rules: Rules) -> Request:
    """Where a rule looks into responses, they must come in a coding that we can read."""
    is_read = rules.identity.protocol or rules.keep_delivered is not None  # as it streams
    if not (is_read or rules.outcomes.reads_json) or b"accept-encoding" not in request.fields:
        return request
    coding = b"gzip" if not is_read and b"gzip" in tokens(request.fields[b"accept-encoding"]) else b"identity"
    return replace(request, headers=[*without(request.headers, {b"accept-encoding"}), (b"Accept-Encoding", coding)])
