"""The ASGI app: match a route, then pass the request through or protect it. Every request ends in one log line."""

import asyncio
import logging
from random import Random
from time import monotonic

from gateway.config.routing import DEFAULT_ROUTE
from gateway.core.identity import identify
from gateway.core.problems import Problem
from gateway.core.request import parse_request
from gateway.core.rules import Rules
from gateway.engine import answers
from gateway.engine.call import Call, Message, Receive, Send
from gateway.engine.engine import Engine
from gateway.proxy.hashing import Hasher
from gateway.proxy.observing import observe
from gateway.proxy.passing import pass_through
from gateway.proxy.table import Route, Table
from gateway.proxy.upload import ClientLeft, Upload
from gateway.store.contract import Claim, observed
from gateway.telemetry.log import Log
from gateway.telemetry.trace import Trace

_MAX_REQUEST_ID = 200

logger = logging.getLogger(__name__)


class Proxy:
    def __init__(self, table: Table, engine: Engine, hasher: Hasher, log: Log, max_in_flight: int) -> None:
        self.table = table
        self._engine = engine
        self._hasher = hasher
        self._log = log
        self._metrics = engine.ledger.metrics
        self._max_in_flight = max_in_flight
        self._random = Random()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        call = Call(scope, send, DEFAULT_ROUTE, self._random.randbytes(10).hex(), self._report)
        metrics = self._metrics
        metrics.in_flight += 1
        try:
            route = self._match(call, scope)
            if metrics.in_flight > self._max_in_flight:
                raise answers.overloaded("has too many requests in flight")
            upload = Upload(call, receive)
            if not route.rules.protects(call.method) or call.client.websocket:
                await pass_through(call, upload)
            elif route.rules.mode == "observe":
                await self._observe(call, route, upload)
            elif not await self._protect(call, route, upload):
                await pass_through(call, upload)
        except Problem as problem:
            await call.refuse(problem)
            _drop_frames(problem)
        except ClientLeft:
            pass
        except asyncio.CancelledError:
            await call.refuse(_interrupted(call))
            raise
        except Exception:
            logger.exception("A request failed inside the gateway")
            await call.refuse(Problem("internal_error", "The gateway failed. Give the operator this request id."))
        finally:
            metrics.in_flight -= 1
            call.finish()

    def _match(self, call: Call, scope: Message) -> Route:
        client, table = call.client, self.table
        if client.refusal:
            raise client.refusal
        trusted = table.trusts(scope["client"][0])
        request = call.request = parse_request(
            call.method, client.target, scope["http_version"], scope["headers"], trusted
        )
        if given := request.fields.get(b"x-request-id"):
            call.request_id = given[0][:_MAX_REQUEST_ID].decode("latin-1")
        route = table.match(request.host, request.segments)
        call.path, call.rules, call.origin, call.route = request.path, route.rules, route.origin, route.rules.route
        return route

    async def _protect(self, call: Call, route: Route, upload: Upload) -> bool:
        """False if the request is to pass through instead."""
        # What the head alone decides is decided before the client uploads anything.
        parts = _key_in_head(call)
        if parts is None:
            return False
        caller = await _caller(call, route) if parts else None
        await upload.read_all(route.rules.max_request_size)
        claim = await self._claim(call, route, upload, parts, caller, self._engine.namespace)
        return claim is not None and await self._engine.protect(call, claim, upload.spool)

    async def _observe(self, call: Call, route: Route, upload: Upload) -> None:
        try:
            parts = _key_in_head(call)
            if parts is not None:
                await upload.read_all(route.rules.max_request_size)
        except Problem as problem:
            if problem.code in ("request_timeout", "bad_request"):
                raise  # there is no whole request to forward
            await pass_through(call, upload)
            call.outcome = "would_reject"
            return
        if parts is not None:
            namespace = observed(self._engine.namespace)
            await observe(self._engine, call, upload, lambda: self._claim(call, route, upload, parts, None, namespace))
        else:
            await pass_through(call, upload)

    async def _claim(
        self, call: Call, route: Route, upload: Upload, parts: list[str], caller: object, namespace: str
    ) -> Claim | None:
        """`caller` is None if it has not been worked out yet."""
        sameness, body = route.rules.sameness, upload.spool
        if body.file:
            identity = await self._hasher.identify(sameness, call.request, body, parts)
        else:
            identity = identify(sameness, call.request, bytes(body.data), parts)
        if identity is None:
            _refuse_if_key_required(route.rules)
            return None
        call.key = identity.key
        if caller is None:
            caller = await _caller(call, route)
        return self._engine.claim_for(call, identity, caller, namespace)

    def _report(self, trace: Trace) -> None:
        seconds = monotonic() - trace.started
        self._metrics.count(trace, seconds)
        self._log.access(trace, seconds)


async def _caller(call: Call, route: Route) -> object:
    if route.verifier:
        return await route.verifier.identify(call.request)
    return route.rules.caller.identify(call.request, route.rules.sameness.key.headers)


def _key_in_head(call: Call) -> list[str] | None:
    """The key's parts: empty if only the body can tell, and None if the request has no key."""
    key = call.rules.sameness.key
    parts = [] if key.needs_body else key.find(call.request, None)
    if parts is None:
        _refuse_if_key_required(call.rules)
    return parts


def _refuse_if_key_required(rules: Rules) -> None:
    if rules.require_key:
        raise Problem(
            "key_missing",
            f"This route needs an idempotency key ({rules.sameness.key}). Nothing was run. "
            "Send a unique key, such as a UUID, and the same one with each retry.",
        )


def _drop_frames(error: BaseException | None) -> None:
    """An error that a frame still names would keep the request's body until the next collection."""
    while error:
        error.__traceback__, error = None, error.__context__


def _interrupted(call: Call) -> Problem:
    """The drain has run out. A retry with a key learns from its record what became of it."""
    if call.key is None:
        return answers.unprotected("outcome_unknown", call.method)
    return answers.unknown(call.rules) if call.upstream else answers.overloaded("is stopping")
