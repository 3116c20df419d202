"""Answers a request whose claim met a record: with the stored response, or with the reason why not."""

import asyncio
from dataclasses import dataclass
from time import monotonic
from weakref import WeakValueDictionary

from gateway.aio.spool import IN_MEMORY, Spool
from gateway.core import answers
from gateway.core.headers import Headers
from gateway.core.life import Claim, Ref, State, Verdict
from gateway.core.problems import Problem
from gateway.core.rules import Rules
from gateway.engine.keyed import KeyedRequest
from gateway.engine.sink import ResponseSink
from gateway.engine.storage import Storage
from gateway.store.contract import Found, StoreUnavailable, Unreadable
from gateway.store.encoding import Response
from gateway.telemetry.trace import Trace

_REPLAYED = (b"Idempotent-Replayed", b"true")


@dataclass(eq=False)
class _Large:
    """A large response on disk, shared by the duplicates that are reading it now."""

    lock: asyncio.Lock
    response: tuple[int, Headers, memoryview] | None = None
    failure: StoreUnavailable | None = None


def _refusal(verdict: Verdict, rules: Rules) -> Problem:
    if verdict is Verdict.MISMATCH:
        return answers.key_reused()
    if verdict is Verdict.OTHER_COMPLETED:
        return answers.caller_changed()
    if verdict in (Verdict.UNKNOWN, Verdict.OTHER_UNKNOWN):
        return answers.unknown(rules, own=verdict is Verdict.UNKNOWN)
    return answers.in_progress()


class Duplicates:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._large: WeakValueDictionary[tuple[Ref, float], _Large] = WeakValueDictionary()

    async def answer(
        self, keyed: KeyedRequest, claim: Claim, found: Found, *, sink: ResponseSink, trace: Trace
    ) -> None:
        if found.verdict is not Verdict.COMPLETED:
            raise _refusal(found.verdict, keyed.rules)
        if found.payload is None:
            await self._replay_large(claim, found.since, sink=sink, trace=trace)
            return
        response = self._open(found.payload, claim)
        trace.outcome = "replayed"
        response.headers.append(_REPLAYED)
        await sink.respond(response.status, response.headers, response.body or b"")

    def _open(self, payload: bytes, claim: Claim) -> Response:
        try:
            response = self._storage.sealer.open(payload, claim.ref, claim.fingerprint)
        except Unreadable as error:
            self._storage.report("load", error)
            raise
        if response.body is None:
            raise answers.not_stored(response.status)
        return response

    async def _replay_large(self, claim: Claim, completed_at: float, *, sink: ResponseSink, trace: Trace) -> None:
        name = claim.ref, completed_at
        large = self._large.setdefault(name, _Large(asyncio.Lock()))
        async with large.lock:
            if large.failure:
                raise StoreUnavailable(str(large.failure))
            try:
                large.response = large.response or await self._load(claim, trace)
            except StoreUnavailable as error:
                large.failure = error
                del self._large[name]
                raise
        status, headers, body = large.response
        trace.outcome = "replayed"
        started = monotonic()
        await sink.start(status, [*headers, _REPLAYED])
        for start in range(0, len(body), IN_MEMORY):
            if sink.client.gone:
                break
            await sink.write(body[start : start + IN_MEMORY], True)
        else:
            await sink.write(b"")
        trace.waited += monotonic() - started

    async def _load(self, claim: Claim, trace: Trace) -> tuple[int, Headers, memoryview]:
        storage = self._storage
        async with storage.large:
            loaded = await storage.run("load", storage.store.load(claim.ref), trace)
            if not loaded or loaded[0].state is not State.COMPLETED or loaded[0].fingerprint != claim.fingerprint:
                raise answers.in_progress()  # it has expired or been released just now
            response = self._open(loaded[1], claim)
            body = Spool()
            try:
                await body.append(response.body or b"")
                return response.status, response.headers, body.view()
            except OSError:
                raise answers.overloaded("has no disk space for a large response") from None
