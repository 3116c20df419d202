"""Gives a stored response to a duplicate."""

import contextlib
from time import monotonic
from weakref import WeakValueDictionary

from msgspec.structs import replace

from gateway.aio.spool import IN_MEMORY, Spool
from gateway.core.calls import Retold
from gateway.core.errors import messages
from gateway.core.http import cors
from gateway.core.http.headers import from_lines, no_content, to_lines, without
from gateway.core.life import Change
from gateway.core.records import SETTLED_BY, DecodedRecord, Record, Ref, StoredResponse, Update
from gateway.core.repeats import Note
from gateway.engine.keyed import KeyedRequest, LoadedResponse
from gateway.engine.metered_store import MeteredStore
from gateway.engine.notes import Notes
from gateway.store.contract import StoreUnavailable, Unreadable
from gateway.telemetry.trace import Trace

_REPLAYED = b"Idempotent-Replayed: true\r\n"
_EXPOSED = to_lines([cors.EXPOSE_REPLAYED])


class Replays:
    def __init__(self, storage: MeteredStore, notes: Notes) -> None:
        self._storage, self._notes = storage, notes
        self._loaded: WeakValueDictionary[tuple[Ref, bytes], LoadedResponse] = WeakValueDictionary()

    async def send(self, keyed: KeyedRequest, stored: DecodedRecord) -> None:
        """The only place where a stored response goes out."""
        request, rules, sink, response = keyed.facts.request, keyed.facts.rules, keyed.sink, stored.response
        assert response
        if response.body is None:  # a webhook's sender needs only the status
            response = StoredResponse(response.status or 200, to_lines(no_content(response.status)), b"")
        loaded = keyed.loaded.body if keyed.loaded else None
        if keyed.facts.identity.call or keyed.facts.meta.listener:
            whole = replace(response, body=bytes(loaded)) if loaded else response
            response, loaded = await self._hand_over(keyed, stored, whole), None
        lines, lower = response.lines, response.lines.lower()
        if settled_by := SETTLED_BY.get(stored.record.token):
            lines += b"Oncegate-Settled: %b\r\n" % settled_by.encode()
        if settled_by and keyed.progress.attempts and stored.meta.request_id == request.id:
            keyed.trace.outcome = "executed"
        else:
            keyed.trace.outcome = "replayed"
            if b"idempotent-replayed" in lower:  # an API with keys of its own says `false`
                lines = to_lines(without(from_lines(lines), {b"idempotent-replayed"}))
            lines += _REPLAYED
        if b"origin" in request.fields:
            if b"\naccess-control-allow-origin: " in b"\n" + lower:
                lines += _EXPOSED
            elif rules.status_only or settled_by:  # or else the API chose not to show this response to the page
                allowed = cors.consent(request.method, request.headers, rules.identity.key.headers)
                lines += to_lines(allowed) + _EXPOSED if allowed else b""
        if sink.is_between_events:
            await sink.write(response.body or b"")
            return
        if not loaded:
            await sink.respond(response.status, lines, response.body or b"")
            return
        started = monotonic()
        await sink.start(response.status, from_lines(lines))
        for start in range(0, len(loaded), IN_MEMORY):
            if not sink.client.gone:
                await sink.write(loaded[start : start + IN_MEMORY], more=True)
        await sink.write(b"")
        keyed.trace.waited += monotonic() - started

    async def _hand_over(self, keyed: KeyedRequest, stored: DecodedRecord, response: StoredResponse) -> StoredResponse:
        """Stores that it is delivered, before it goes out, since its client may repeat the request at once."""
        facts, record = keyed.facts, stored.record
        call, earlier, storage = facts.identity.call, response.delivered_to, self._storage
        if earlier and keyed.progress.notes.get(earlier.listener):  # it had given up
            earlier = None
        was_likely_read = bool(earlier and not earlier.is_sure and not keyed.progress.has_waited)
        # One that has waited may have been overtaken by another, and is told of the same result.
        delivered = bool(earlier and earlier.is_sure)
        # A promise that was read is not given again: words about it are, and those can be delivered.
        given = replace(response, body=None) if was_likely_read else response
        receiver = keyed.as_receiver(given, monotonic(), record.since + record.age - record.created)
        # Of several that have waited, only one can write, and that should be one who is sure to have it.
        if receiver and not delivered and (receiver.is_sure or not keyed.progress.has_waited):
            delivered = receiver.is_sure
            payload = storage.sealer.seal(replace(response, delivered_to=receiver), record.ref, record.fingerprint)
            update = Update(Change.COMPLETE, response.status, payload, stored.meta.ttl)
            with contextlib.suppress(StoreUnavailable):  # at worst, the next equal request gets it once more
                await storage.run("complete", storage.store.overrule(record, update), keyed.trace)
            if keyed.sink.client.gone:
                self._notes.write_later(keyed.namespace, receiver.listener, Note.GAVE_UP, facts.rules.note_ttl)
        if not call:
            return response
        runs_again_in = facts.rules.keep_delivered if delivered and facts.meta.listener else None
        about = Retold(
            record.created, facts.identity.from_content, runs_again_in, was_likely_read, stored.meta.call_ids
        )
        return call.retell(response, about, as_event=keyed.sink.is_between_events)

    async def load(self, keyed: KeyedRequest, stored: DecodedRecord) -> None:
        """Gives `stored` the response that its read did not bring along."""
        name = stored.record.ref, stored.record.revision
        loaded = self._loaded.setdefault(name, LoadedResponse())
        async with loaded.lock:
            if loaded.failure:
                raise StoreUnavailable(loaded.failure)
            try:
                if loaded.response is None:
                    loaded.response, loaded.body = await self._load(stored.record, keyed.trace)
            except StoreUnavailable as error:
                loaded.failure = str(error)
                del self._loaded[name]
                raise
        stored.response, keyed.loaded = loaded.response, loaded

    async def _load(self, seen: Record, trace: Trace) -> tuple[StoredResponse, memoryview | None]:
        storage = self._storage
        async with storage.large:
            record = await storage.run("load", storage.store.load(seen.ref), trace)
            if not record or record.revision != seen.revision:
                raise messages.in_progress()  # it has expired or been released just now, and may be another's
            try:
                response = storage.sealer.open(record)
            except Unreadable as error:
                storage.report("load", error)
                raise
            if not response.body:
                return response, None
            body = Spool()
            try:
                await body.append(response.body)
                return replace(response, body=b""), body.view()
            except OSError:
                raise messages.overloaded("has no disk space for a large response") from None
