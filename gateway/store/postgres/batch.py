"""Calls that share a transaction. There are three kinds, and each takes one round trip.

- *Quick*: read the keys of claims, insert those that have no row, and complete records.
- *Reading*: read the rows for any call. A claim waits here too, so that a replay never waits behind a write.
- *Writing*: write what a call has made of the rows that were read, unless they have changed. Then it reads them again.

Whoever changes a key's rows holds its advisory lock. A lock that another has is never waited for, so a gateway that is
frozen holds up no other key.
"""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any, NamedTuple

from msgspec.structs import astuple

from gateway.aio.tasks import Tasks
from gateway.core.life import Change
from gateway.core.records import ENDPOINT_SIZE, NO_ID_SCHEME, Claim, Ref, Search
from gateway.store.batching import Batcher, StoreCall, fail, fail_unexpectedly
from gateway.store.contract import GRANTED, StoreUnavailable, Unreadable
from gateway.store.postgres import statements as sql
from gateway.store.postgres.connection import Connection, Statement, Table, blobs, numbers, texts
from gateway.store.postgres.pool import CONNECTIONS, Pool
from gateway.store.rows import FIRST, KeyRows, Operation, Row

# Each takes one of the server's locks, of which it has 6,400 by default.
_MAX_KEYS = 128
_LOCKED_PAUSE = 0.002

Call = StoreCall[Operation]


class _Read(NamedTuple):
    """The rows that were read for one call."""

    rows: list[Row]
    stamps: list[int]  # their sum, for each of its searches
    now: int


class _Write(NamedTuple):
    rows: KeyRows
    stamps: list[int]
    result: Any


_Batch = dict[Call, _Write | None]


class _Lane:
    def __init__(self, run: Callable[[Connection, _Batch], Coroutine[Any, Any, None]], most: int) -> None:
        self.run = run
        self.room = most  # for more transactions at once
        self.calls: _Batch = {}


class Batches(Batcher[Operation]):
    def __init__(self, pool: Pool, timeout: float, *, large: bool) -> None:
        super().__init__(timeout)
        self._pool = pool
        self._tasks = Tasks()
        self._writing = _Lane(self._run_writing, 1)
        self._quick = _Lane(self._run_quick, 1 if large else CONNECTIONS)
        self._reading = _Lane(self._run_reading, 1 if large else CONNECTIONS)

    async def close(self) -> None:
        await self._stop()
        await self._tasks.cancel()

    def _why_late(self) -> str:
        return self._pool.why_late(self.timeout)

    def _dispatch(self) -> None:
        self._forget_answered()
        for call in self._take():
            completes = call.op.update is not None and call.op.update.change is Change.COMPLETE
            if call.op.claim or completes:
                self._quick.calls[call] = None
            if not completes:
                self._reading.calls[call] = None
        self._start(None)

    def _start(self, error: StoreUnavailable | None) -> None:
        for lane in (self._writing, self._quick, self._reading):
            for call in [call for call in lane.calls if call.sent_at is not None or call.future.done()]:
                del lane.calls[call]
            if error:
                fail(lane.calls, str(error))
            elif lane.calls and lane.room and (db := self._pool.take(self._start, write=lane is not self._reading)):
                lane.room -= 1
                self._tasks.spawn(self._run(lane, db, self._next_batch(lane)))
                if lane.calls:
                    self._loop.call_soon(self._start, None)

    def _next_batch(self, lane: _Lane) -> _Batch:
        calls = list(lane.calls)[:_MAX_KEYS]
        if lane is self._writing:  # one of each key, since each was worked out without the others
            calls = list({_lock_of(call): call for call in reversed(calls)}.values())
        for call in calls:
            call.sent_at = None if lane is self._reading else monotonic()
        return {call: lane.calls.pop(call) for call in calls}

    async def _run(self, lane: _Lane, db: Connection, batch: _Batch) -> None:
        """Each kind takes out of `batch` the calls that it hands on."""
        try:
            db.begin(self.timeout)
            await lane.run(db, batch)
        except StoreUnavailable as error:
            failed = [call for call in batch if lane is not self._reading or call.sent_at is None]
            for call in failed:
                call.sent_at = call.sent_at if error.maybe_applied else None
            fail(failed, str(error))
        except Exception as error:
            fail_unexpectedly(batch, error)
        finally:
            lane.room += 1
            self._pool.give_back(db)
            self._start(None)

    async def _run_quick(self, db: Connection, batch: _Batch) -> None:
        claims = [call for call in batch if call.op.claim]
        completions = [call.op for call in batch if not call.op.claim]
        new = {
            call.op.ref.key: call.op.claim for call in reversed(claims) if call.op.claim and not call.op.claim.expected
        }
        writes = [_complete(completions)] if completions else []
        if claims:
            reading = db.ahead(_read(claims, list(new)))
            writes.append(_insert(list(new.values())))
        written = db.commit(*writes)
        if claims:
            (table,) = await reading
            # INSERT leaves out the keys that have rows, so these need not wait for the commit.
            for call, read in _reads_in(table, claims):
                if read.rows:
                    del batch[call]
                    self._carry_out(call, read)
            self._start(None)
        done = {name for table in await written for (name,) in table}
        for call in batch:
            if call.op.ref.key + call.op.ref.id + call.op.token in done:
                call.answer(GRANTED if call.op.claim else True)
            else:
                self._read_again(call)

    async def _run_reading(self, db: Connection, batch: _Batch) -> None:
        """A claim may get into a quick transaction meanwhile. Then only that can say what became of it."""
        (table,) = await db.commit(_read(list(batch), []))
        for call, read in _reads_in(table, list(batch)):
            if call.sent_at is None and (read.rows or call not in self._quick.calls):
                self._quick.calls.pop(call, None)
                self._carry_out(call, read)

    def _carry_out(self, call: Call, read: _Read) -> None:
        call.sent_at = None
        rows = KeyRows(call.op.ref.namespace, read.rows, read.now)
        try:
            result = call.op.run(rows)
        except Unreadable as error:
            call.answer(error)
            return
        if rows.changed:
            self._writing.calls[call] = _Write(rows, read.stamps, result)
        else:
            call.answer(result)

    async def _run_writing(self, db: Connection, batch: _Batch) -> None:
        writes = {call: write for call, write in batch.items() if write}
        stamps = numbers([stamp for write in writes.values() for stamp in write.stamps])
        _, [(unchanged,)], *_ = await db.commit(
            (sql.LOCK, [blobs([call.op.ref.key for call in writes])]),
            (sql.CHECK, [*_searches(list(writes)), stamps]),
            *_write({call.op.ref: write.rows for call, write in writes.items()}),
        )
        locks = set(unchanged.strip("{}").split(","))
        for call, write in writes.items():
            if str(_lock_of(call)) in locks:
                call.answer(write.result)
        if unchanged == "{}":
            await asyncio.sleep(_LOCKED_PAUSE)
        written = {call.op.ref for call in writes}
        for call in [*writes, *(call for call in self._writing.calls if call.op.ref in written)]:
            self._read_again(call)

    def _read_again(self, call: Call) -> None:
        call.sent_at = None
        self._writing.calls.pop(call, None)
        self._reading.calls[call] = None


def _lock_of(call: Call) -> int:
    return int.from_bytes(call.op.ref.key[:8], signed=True)


def _searches_of(operation: Operation) -> tuple[Search, ...]:
    """The last finds only the slot of its own id, unless another does."""
    if operation.searches and operation.searches[0].record_id == operation.ref.id:
        return operation.searches
    return *operation.searches, Search(0, operation.ref.id, bytes(ENDPOINT_SIZE), NO_ID_SCHEME)


def _searches(calls: list[Call]) -> tuple[bytes, bytes]:
    namespaces, packed = [], []
    for operation in (call.op for call in calls):
        for search in _searches_of(operation):
            namespaces.append(operation.ref.namespace)
            where = operation.ref.key + search.record_id + search.fingerprint[:ENDPOINT_SIZE] + search.id_scheme
            packed.append(b"%b%c%c%b" % (where, search.version, operation.whole, operation.token))
    return texts(namespaces), blobs(packed)


def _read(calls: list[Call], new_keys: list[bytes]) -> Statement:
    return sql.READ, (*_searches(calls), blobs(new_keys))


def _reads_in(table: Table, calls: list[Call]) -> list[tuple[Call, _Read]]:
    by_search: dict[int, list[tuple[Any, ...]]] = {}
    for _, _, place, *found in table:
        by_search.setdefault(place, []).append(tuple(found))
    reads, places = [], itertools.count(1)
    for call in calls:
        searched = [by_search.get(next(places), []) for _ in _searches_of(call.op)]
        # Two searches may find one row, and only one of them with its payload.
        rows = sorted((Row(*row[1:]) for found in searched for row in found), key=lambda row: row.payload is not None)
        reads.append((call, _Read(rows, [sum(row[0] for row in found) for found in searched], table[0][0])))
    return reads


def _insert(claims: list[Claim]) -> Statement:
    return sql.INSERT, (
        texts([claim.ref.namespace for claim in claims]),
        blobs([claim.ref.key for claim in claims]),
        blobs([claim.ref.id + claim.fingerprint + claim.id_scheme + claim.token + claim.meta for claim in claims]),
        numbers([claim.lease for claim in claims]),
        numbers([claim.unknown_ttl for claim in claims]),
    )


def _complete(operations: list[Operation]) -> Statement:
    updates = [one.update for one in operations if one.update]
    return sql.COMPLETE, (
        texts([one.ref.namespace for one in operations]),
        blobs([one.ref.key for one in operations]),
        blobs([one.ref.key + one.ref.id + one.token + one.ref.namespace.encode() for one in operations]),
        numbers([update.status for update in updates]),
        numbers([update.ttl for update in updates]),
        blobs([update.payload for update in updates]),
    )


def _write(changes: dict[Ref, KeyRows]) -> list[Statement]:
    gone = [(ref.namespace, ref.key, slot) for ref, rows in changes.items() for slot in rows.gone]
    moved = [(ref.namespace, ref.key, FIRST) for ref, rows in changes.items() if rows.first_moved_to]
    written = [(ref.namespace, *astuple(row)) for ref, rows in changes.items() for row in rows.written.values()]
    pack: dict[str, Callable[[Any], bytes]] = {"text": texts, "bytea": blobs, "int8": numbers}
    slots = "text", "bytea", "bytea"
    return [
        (statement, [pack[kind](column) for kind, column in zip(kinds, zip(*rows, strict=True), strict=True)])
        for statement, kinds, rows in (
            (sql.DELETE, slots, gone),
            (sql.MOVE_ASIDE, slots, moved),
            (sql.UPSERT, sql.WRITTEN.values(), written),
        )
        if rows
    ]
