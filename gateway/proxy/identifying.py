"""The steps from a request to its facts that need I/O: reading the body, and finding out who the caller is."""

from dataclasses import dataclass

from gateway.core.admission import Protect, ReadBody, Refuse, admit_body, admit_head, admit_size
from gateway.core.callers.rule import Caller
from gateway.core.errors import messages
from gateway.core.facts import Facts, facts_of
from gateway.core.http.request import Request
from gateway.core.identity.older.formats import OlderFacts, older_facts
from gateway.core.identity.older.routes import route_of
from gateway.core.problems import Problem
from gateway.core.records import FORMAT
from gateway.core.repeats import Note
from gateway.engine.engine import Engine
from gateway.engine.keyed import KeyedRequest
from gateway.engine.notes import Notes
from gateway.engine.sink import ResponseSink
from gateway.proxy.body_worker import BodyWorker
from gateway.proxy.route_table import Route
from gateway.proxy.upload import Upload
from gateway.telemetry.trace import Trace

# A generated key's response goes to no other request, so it doesn't matter who sent it.
_NOBODY = Caller(None, {})


@dataclass(slots=True)
class IncomingRequest:
    """One whose head has not ruled out that it is protected. Its methods raise Problem to refuse it."""

    request: Request
    route: Route
    upload: Upload
    body_worker: BodyWorker
    sink: ResponseSink
    trace: Trace

    async def identify(self, step: ReadBody, namespace: str) -> KeyedRequest | None:
        """None if the request is to pass through."""
        request, route, upload = self.request, self.route, self.upload
        rules, body = route.rules, upload.spool
        # Where the head has the key, a caller who will be refused uploads nothing.
        caller = await route.callers.identify(request) if step.key_parts and route.callers else None
        if not upload.complete or body.size > rules.max_request_size:
            try:
                await self.read_body()
            except Problem as problem:
                if step.keyless and problem.code == "request_too_large":
                    return None
                raise
        if body.file or b"content-encoding" in request.fields:
            admission = await self.body_worker.run(admit_body, rules, request, upload, key_parts=step.key_parts)
        else:
            admission = admit_body(rules, request, bytes(body.data), key_parts=step.key_parts)
        if call := admission.identity.call if isinstance(admission, Protect) else admission.call:
            self.sink.call, self.trace.tool = call, call.tool
        if isinstance(admission, Refuse):
            raise admission.problem
        if not isinstance(admission, Protect):
            return None
        self.trace.key = admission.identity.key
        if admission.identity.generated:
            caller = _NOBODY
        elif caller is None:
            caller = await route.callers.identify(request) if route.callers else rules.caller.identify(request)
        facts = facts_of(request, rules, admission.identity, caller)
        upstream, fences, lookup_server = route.upstream, route.fences, route.lookup_server
        return KeyedRequest(
            facts, body, namespace, upstream, fences, lookup_server, self._older_facts, self.sink, self.trace
        )

    async def holds_back(self, notes: Notes, namespace: str) -> bool:
        """Notes it if the request cancels a call. True if it must go no further, so that the call runs on."""
        if not self.sink.call or not (cancels := self.sink.call.cancels):
            return False
        note = Note.STOPPED if cancels.is_certain and not cancels.timed_out else Note.GAVE_UP
        await notes.write(namespace, cancels.listener, note, self.route.rules.note_ttl)
        return cancels.timed_out

    async def has_an_older_record(self, engine: Engine) -> bool:
        """0.3.0 matched routes exactly. A request that it has run stays with that route, which may find another key."""
        step = admit_head(self.route.rules, self.request)
        if self.route.rules.mode != "enforce" or not isinstance(step, ReadBody):
            return False
        try:
            keyed = await self.identify(step, engine.namespace)
        except Problem as problem:
            if problem.retry:
                raise
            return False
        if not keyed:
            return False
        keyed.facts.older = await self._older_facts(keyed.facts, None)
        await engine.claimer.read(keyed)
        found = keyed.decide().record
        return bool(found and found.record.version < FORMAT)

    async def read_body(self) -> None:
        rules = self.route.rules
        try:
            size = await self.upload.read_up_to(rules.max_request_size, self.trace)
        except OSError:
            raise messages.overloaded("has no disk space for a large request") from None
        if refusal := admit_size(rules, size):
            raise refusal.problem

    async def _older_facts(self, facts: Facts, joined: str | None) -> OlderFacts:
        route = route_of(self.request, self.route.older_routes)
        known = {"identity": facts.identity, "caller": facts.caller, "joined": joined}
        return await self.body_worker.run(older_facts, route, self.request, self.upload, **known)
