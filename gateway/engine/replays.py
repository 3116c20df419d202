"""Gives a duplicate the stored response."""

import asyncio
from dataclasses import dataclass
from time import monotonic
from weakref import WeakValueDictionary

from gateway.aio.spool import IN_MEMORY, Spool
from gateway.core.headers import Headers
from gateway.core.states import State
from gateway.engine import answers
from gateway.engine.call import Call
from gateway.engine.ledger import Ledger
from gateway.store.contract import Claim, Found, Ref, StoreUnavailable, Unreadable
from gateway.store.encoding import Response

_REPLAYED = (b"Idempotent-Replayed", b"true")


@dataclass(eq=False)
class _Large:
    """A large response on disk, shared by the duplicates that are reading it now."""

    lock: asyncio.Lock
    response: tuple[int, Headers, memoryview] | None = None
    failure: StoreUnavailable | None = None


class Replays:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._large: WeakValueDictionary[tuple[Ref, float], _Large] = WeakValueDictionary()

    async def replay(self, call: Call, claim: Claim, found: Found) -> None:
        if found.payload is None:
            await self._replay_large(call, claim, found.completed_at)
            return
        response = self._open(found.payload, claim)
        call.outcome = "replayed"
        response.headers.append(_REPLAYED)
        await call.start(response.status, response.headers)
        await call.write(response.body or b"")

    def _open(self, payload: bytes, claim: Claim) -> Response:
        try:
            response = self._ledger.sealer.open(payload, claim.ref, claim.fingerprint)
        except Unreadable as error:
            self._ledger.report("load", error)
            raise
        if response.body is None:
            raise answers.not_stored(response.status)
        return response

    async def _replay_large(self, call: Call, claim: Claim, completed_at: float) -> None:
        name = claim.ref, completed_at
        large = self._large.setdefault(name, _Large(asyncio.Lock()))
        async with large.lock:
            if large.failure:
                raise StoreUnavailable(str(large.failure))
            try:
                large.response = large.response or await self._load(call, claim)
            except StoreUnavailable as error:
                large.failure = error
                del self._large[name]
                raise
        status, headers, body = large.response
        call.outcome = "replayed"
        started = monotonic()
        await call.start(status, [*headers, _REPLAYED])
        for start in range(0, len(body), IN_MEMORY):
            if call.client.gone:
                break
            await call.write(body[start : start + IN_MEMORY], True)
        else:
            await call.write(b"")
        call.waited += monotonic() - started

    async def _load(self, call: Call, claim: Claim) -> tuple[int, Headers, memoryview]:
        ledger = self._ledger
        async with ledger.large:
            loaded = await ledger.run("load", ledger.store.load(claim.ref), call)
            if not loaded or loaded[0].state is not State.COMPLETED or loaded[0].fingerprint != claim.fingerprint:
                raise answers.in_progress()  # it has expired or been released just now
            response = self._open(loaded[1], claim)
            body = Spool()
            try:
                await body.append(response.body or b"")
                return response.status, response.headers, body.view()
            except OSError:
                raise answers.overloaded("has no disk space for a large response") from None
