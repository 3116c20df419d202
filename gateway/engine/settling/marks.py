"""The routes whose fence is not trusted, and the audit that finds them. Each is a record, so that all gateways know."""

import asyncio
import contextlib
import logging
from functools import partial
from time import monotonic

from gateway.aio.tasks import Tasks
from gateway.core.digest import digest, key_digest
from gateway.core.life import Change
from gateway.core.records import FORMAT, NO_ID_SCHEME, REMOVE, Claim, Meta, Record, Ref, Search, Update, encode
from gateway.core.settling import SuppliedResponse
from gateway.engine.settling.asking import MAX_AT_ONCE, Fence, Fences, Unanswered
from gateway.store.contract import Store, StoreUnavailable
from gateway.store.encoding import decode_meta
from gateway.telemetry.log import Throttled
from gateway.telemetry.metrics import Metrics

NO_ECHO = "A 2xx did not echo Oncegate-Attempt"
_DENIED = "The fence says that an attempt which answered 2xx did not act"

_KEY = "unfenced"
_FOR_GOOD = 3650 * 86_400_000
_RETRY_EVERY = 1.0
_AUDIT_EVERY = 1.0


class RouteMarks:
    def __init__(self, store: Store, namespace: str) -> None:
        self._store = store
        self._namespace = f"{namespace}~marks"  # no configured namespace can have this name
        self._unwritten: dict[str, asyncio.Event] = {}
        self._tasks = Tasks()
        self._events = Throttled()

    async def find(self) -> dict[str, Record]:
        records = await self._store.find(self._namespace, key_digest(_KEY))
        return {decode_meta(record.meta).route: record for record in records}

    async def has(self, route: str) -> bool:
        return route in self._unwritten or await self._store.load(self._ref(route)) is not None

    async def clear(self, mark: Record) -> bool:
        return await self._store.overrule(mark, REMOVE)

    async def set(self, attempt: Meta, cause: str) -> None:
        """Waits a second at most. Until the store has it, this gateway knows."""
        route = attempt.route
        message = f"{cause}, so the fence releases none of this route's keys until its mark is cleared"
        self._events.event(
            "unfenced", message, logging.ERROR, route=route, path=attempt.path, request_id=attempt.request_id
        )
        if route not in self._unwritten:
            meta = Meta(
                _KEY, route, attempt.method, attempt.path, attempt.request_id, _FOR_GOOD, labels={"cause": cause}
            )
            self._unwritten[route] = asyncio.Event()
            self._tasks.keep(partial(self._write, route, meta))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._unwritten[route].wait(), _RETRY_EVERY)

    async def _write(self, route: str, meta: Meta) -> None:
        ref, token = self._ref(route), digest(route, meta.request_id)[:12]  # the same if this starts again
        searches = (Search(FORMAT, ref.id, ref.id, NO_ID_SCHEME),)
        while True:
            with contextlib.suppress(StoreUnavailable):
                seen = await self._store.read(ref, searches)
                claim = Claim(
                    ref=ref, fingerprint=ref.id, id_scheme=NO_ID_SCHEME, token=token, lease=1000, unknown_ttl=_FOR_GOOD,
                    meta=encode(meta), searches=searches, expected=seen,
                )  # fmt: skip
                if any(record.ref == ref for record in seen) or (await self._store.claim(claim)).granted:
                    await self._store.update(ref, token, Update(Change.COMPLETE, ttl=_FOR_GOOD))
                    self._unwritten.pop(route).set()
                    return
            await asyncio.sleep(_RETRY_EVERY)

    def _ref(self, route: str) -> Ref:
        return Ref(self._namespace, key_digest(_KEY), digest(route))

    async def close(self) -> None:
        await self._tasks.cancel()


class Audit:
    """Asks a fence about attempts that are known to have acted: each route's first, and then about one a second."""

    def __init__(self, marks: RouteMarks, metrics: Metrics, *, workers: int) -> None:
        self._marks = marks
        self._metrics = metrics
        self._every = _AUDIT_EVERY * workers
        self._due: dict[str, float] = {}  # by route
        self._tasks = Tasks()
        self._errors = Throttled()

    def offer(self, meta: Meta, token: bytes, fences: Fences) -> None:
        route, now = meta.route, monotonic()
        if now >= self._due.get(route, now) and len(self._tasks) < MAX_AT_ONCE:
            # The routes in use share the rate, so that a busy one doesn't crowd out a quiet one.
            self._due = {name: due for name, due in self._due.items() if due > now and name != route}
            self._due[route] = now + self._every * (len(self._due) + 1)
            if fence := fences.find(meta):
                self._tasks.spawn(self._ask(fence, token.hex(), meta))

    async def _ask(self, fence: Fence, attempt: str, meta: Meta) -> None:
        try:
            try:
                acted = isinstance(await fence.ask_now(attempt, meta), SuppliedResponse)
            except Unanswered as error:
                if error.status:
                    raise
                # A server whose commit has failed after its response closes the connection that we have just reused.
                acted = isinstance(await fence.ask_now(attempt, meta), SuppliedResponse)
        except Unanswered as error:
            self._metrics.audits["error"] += 1
            message = f"The fence did not answer an audit, and may not settle keys either: {error}"
            self._errors.event("settle_error", message, logging.WARNING, key=meta.key, route=meta.route)
            return
        self._metrics.audits["acted" if acted else "not_acted"] += 1
        if not acted:
            await self._marks.set(meta, _DENIED)

    async def close(self) -> None:
        await self._tasks.cancel()
