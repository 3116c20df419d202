"""Gives a stored response to a duplicate."""

from time import monotonic
from weakref import WeakValueDictionary

from gateway.aio.spool import IN_MEMORY, Spool
from gateway.core.errors import messages
from gateway.core.http import cors
from gateway.core.http.headers import from_lines, no_content, to_lines, without
from gateway.core.records import SETTLED_BY, DecodedRecord, Record, Ref, StoredResponse
from gateway.engine.keyed import KeyedRequest, LoadedResponse
from gateway.engine.metered_store import MeteredStore
from gateway.store.contract import StoreUnavailable, Unreadable
from gateway.telemetry.trace import Trace

_REPLAYED = b"Idempotent-Replayed: true\r\n"
_EXPOSED = to_lines([cors.EXPOSE_REPLAYED])


class Replays:
    def __init__(self, storage: MeteredStore) -> None:
        self._storage = storage
        self._loaded: WeakValueDictionary[tuple[Ref, bytes], LoadedResponse] = WeakValueDictionary()

    async def send(self, keyed: KeyedRequest, stored: DecodedRecord) -> None:
        """The only place where a stored response goes out."""
        request, rules, sink, response = keyed.facts.request, keyed.facts.rules, keyed.sink, stored.response
        assert response
        if response.body is None:  # a webhook's sender needs only the status
            response = StoredResponse(response.status or 200, to_lines(no_content(response.status)), b"")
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
        loaded = keyed.loaded
        if not loaded or not loaded.body:
            await sink.respond(response.status, lines, response.body or b"")
            return
        started = monotonic()
        await sink.start(response.status, from_lines(lines))
        for start in range(0, len(loaded.body), IN_MEMORY):
            if not sink.client.gone:
                await sink.write(loaded.body[start : start + IN_MEMORY], more=True)
        await sink.write(b"")
        keyed.trace.waited += monotonic() - started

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
                return StoredResponse(response.status, response.lines, b""), body.view()
            except OSError:
                raise messages.overloaded("has no disk space for a large response") from None
