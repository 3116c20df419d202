"""The ASGI app: match a route, admit the request, then pass it through or protect it. Each ends in one log line."""

import asyncio
import logging
from random import getrandbits
from time import monotonic

from gateway.aio.tasks import next_turn
from gateway.config.routing import DEFAULT_ROUTE
from gateway.config.schema import Limits
from gateway.core.admission import KEYLESS, Pass, Refuse, admit_head, refuse_target
from gateway.core.advice.requests import about_no_key
from gateway.core.errors import messages
from gateway.core.http import cors
from gateway.core.http.headers import no_content, to_lines
from gateway.core.http.request import parse_request
from gateway.core.problems import Problem
from gateway.engine.engine import Engine, NoStore
from gateway.engine.places import Places
from gateway.engine.sink import ResponseSink
from gateway.http.asgi import Client, Receive, Scope, Send
from gateway.proxy.asgi_adapter import AsgiClient
from gateway.proxy.body_worker import BodyWorker
from gateway.proxy.identifying import IncomingRequest
from gateway.proxy.observing import Observation
from gateway.proxy.passing import Forwarding
from gateway.proxy.route_table import RouteTable
from gateway.proxy.upload import ClientLeft, Upload
from gateway.proxy.upload_budget import UploadBudget
from gateway.store.contract import StoreUnavailable
from gateway.telemetry.observed import NO_KEY
from gateway.telemetry.reporting import Reporter
from gateway.telemetry.trace import Trace

logger = logging.getLogger(__name__)


def _new_request_id() -> str:
    return getrandbits(80).to_bytes(10).hex()


class Proxy:
    def __init__(
        self, routes: RouteTable, *, engine: Engine, body_worker: BodyWorker, reporter: Reporter, limits: Limits
    ) -> None:
        self.routes = routes
        self.places = Places(limits.max_in_flight, limits.max_streams)
        self._engine = engine
        self._body_worker = body_worker
        self._report = reporter.add
        self._traces_steps = reporter.export is not None
        self._budget = UploadBudget(limits.max_upload_disk)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = AsgiClient(scope, receive, send)
        try:
            await self.serve(client)
        finally:
            client.close()
        client.raise_if_cut()

    async def serve(self, client: Client) -> None:
        request_id = _new_request_id()
        trace = Trace(DEFAULT_ROUTE, request_id, self._report, monotonic())
        trace.method = client.head.method
        if self._traces_steps:
            trace.steps = []
        sink = ResponseSink(client, trace, request_id, places := self.places)
        places.requests += 1
        try:
            refusal, stopped = None, False
            try:
                await self._route(client, sink, trace)
            except Problem as problem:
                refusal, sink.rules = problem.detached(), sink.rules or self.routes.rules[-1]
            except StoreUnavailable as error:
                error.__traceback__ = None  # its frames hold the request's body
                refusal = messages.store_unavailable()
            except ClientLeft:
                refusal = client.failure
            except asyncio.CancelledError:  # whatever sends a request also answers for it, so any other was not sent
                refusal, stopped = sink.if_stopped or (None if sink.started else messages.stopping()), True
            except Exception:
                logger.exception("A request failed inside the gateway")
                refusal = Problem("internal_error", "The gateway failed. Give the operator this request id.")
            if refusal:
                await sink.refuse(refusal)
            if stopped:
                raise asyncio.CancelledError
        finally:
            if sink.is_stream:
                places.streams -= 1
            else:
                places.requests -= 1
            trace.finish()

    async def _route(self, client: Client, sink: ResponseSink, trace: Trace) -> None:
        """Protects the request, or passes it through. Raises Problem for the gateway's own answers."""
        request_id, places = sink.request_id, self.places
        routes = self.routes
        request = parse_request(client.head, routes.peer(*client.origin), request_id)
        route = routes.match(request)
        rules = route.rules
        if request.id is not request_id:
            sink.request_id = trace.request_id = request.id
        sink.rules, trace.path, trace.route = rules, request.path, rules.route
        if b"traceparent" in request.fields:
            trace.traceparent = request.fields[b"traceparent"][0]
        if request.lost_forwarding and not routes.trusted_proxies:
            trace.untrusted_proxy = request.peer.address
        if self._traces_steps or rules.mode == "observe" or trace.untrusted_proxy:
            trace.request, trace.rules = request, rules
        if rules.keep_delivered is not None:
            client.take_half_closing_for_leaving()
        # A call is read first, since it can only be refused under its id.
        full = places.requests > places.max_requests and not self._budget.free_a_place()
        if full and not (rules.identity.protocol and request.method in rules.methods and rules.mode == "enforce"):
            raise messages.overloaded("has too many requests in flight")
        if rules.prefix or rules.reserved:
            refuse_target(request, rules)

        upload = Upload(request, client, self._budget)
        try:
            if route.respelt:
                exact = IncomingRequest(request, routes.match_exactly(request), upload, self._body_worker, sink, trace)
                if await exact.has_an_older_record(self._engine):
                    route, rules = exact.route, exact.route.rules
                trace.key = None
            step = admit_head(rules, request)
            if not isinstance(step, Pass):
                incoming = IncomingRequest(request, route, upload, self._body_worker, sink, trace)
                if rules.mode == "observe":
                    await Observation(self._engine, incoming).run(step)
                    return
                if isinstance(step, Refuse):
                    raise step.problem
                # Requests that came together take each step together, while its code is in the CPU's cache.
                if client.batched:
                    await next_turn()
                keyed = await incoming.identify(step, self._engine.namespace)
                if full:
                    raise messages.overloaded("has too many requests in flight")
                if keyed:
                    if client.batched:
                        await next_turn()
                    try:
                        if not await self._engine.protect(keyed):
                            return
                    except NoStore:
                        if not rules.forward_on_store_error:
                            raise messages.store_unavailable() from None
                        sink.reword = None
                elif await incoming.holds_back(self._engine.notes, self._engine.namespace):
                    trace.outcome, allowed = "held_back", cors.consent(request.method, request.headers, ())
                    await sink.respond(202, to_lines([*no_content(202), *allowed]), b"")
                    return
            elif step is KEYLESS and rules.mode == "observe":
                trace.reason, trace.diagnosis = NO_KEY, about_no_key(NO_KEY, request, rules)
            await Forwarding(request, route, upload=upload, sink=sink, trace=trace).run(self._engine.outage_queue)
        except Problem as problem:
            if problem.diagnosis:
                trace.diagnosis, trace.request, trace.rules = problem.diagnosis, request, sink.rules
            raise
        finally:
            if upload.on_disk:
                upload.close()

    async def refuse(self, problem: Problem, client: Client) -> None:
        """Answers, counts and logs a request that our server could not read."""
        request_id = _new_request_id()
        trace = Trace(DEFAULT_ROUTE, request_id, report=self._report, started=monotonic())
        await ResponseSink(client, trace, request_id=request_id, rules=self.routes.rules[-1]).refuse(problem)
        trace.finish()
