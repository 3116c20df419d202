"""The store contract on rows of a table, for SQLite and PostgreSQL alike.

Each of them reads the rows that an operation needs, lets `KeyRows` carry it out in memory, and writes what has changed.

Nearly every key has one record, in its *first slot*. Once it has two, each is in the slot named by its id, and the
first holds a placeholder that outlives them. A gateway of 0.3.0 always reads that slot, so it refuses such a key.
"""

from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.aio.tasks import gather_all
from gateway.core.life import COMPLETED, LAPSED, RELEASED, RUNNING, UNFINISHED, Change, State, has_just_lapsed, state_of
from gateway.core.records import ENDPOINT_SIZE, FORMAT, NO_ID_SCHEME, Claim, Record, Ref, Search, Update
from gateway.store.contract import (
    GRANTED,
    INLINE,
    WITHDRAWN_FOR,
    ClaimResult,
    MaySkip,
    Store,
    Unreadable,
    unreadable_record,
)

FIRST = b""
# The phases of rows that are no records. A withdrawn claim's has that claim's token as its slot.
WITHDRAWN, PLACEHOLDER = 4, 6
# A placeholder is given this much more time than it needs, so that it is seldom written.
_PLACEHOLDER_SLACK = 86_400_000


class Row(msgspec.Struct, gc=False):
    key: bytes
    slot: bytes
    version: int
    phase: int
    id: bytes = b""
    fingerprint: bytes = b""
    id_scheme: bytes = b""  # its column is called `rule`
    token: bytes = b""
    created: int = 0
    deadline: int = 0
    lease: int = 0
    unknown_ttl: int = 0
    expires: int | None = None  # a running record never does
    status: int = 0  # a placeholder's is 1 while its key may have records of older formats
    meta: bytes = b""
    payload: bytes | None = None  # only where it has been asked for

    @property
    def readable(self) -> bool:
        return 1 <= self.version <= FORMAT

    def has_just_lapsed(self, now: int) -> bool:
        return self.readable and has_just_lapsed(self.phase, self.deadline, lease=self.lease, now=now)

    def record(self, namespace: str, now: int) -> Record:
        ref = Ref(namespace, self.key, self.id)
        if not self.readable:
            return unreadable_record(ref)
        state = state_of(self.phase, self.deadline, now)
        since = self.created if state is State.IN_FLIGHT else self.deadline
        return Record(
            ref=ref,
            version=self.version,
            state=state,
            fingerprint=self.fingerprint,
            id_scheme=self.id_scheme,
            token=self.token,
            created=self.created,
            since=since,
            status=self.status,
            meta=self.meta,
            payload=self.payload,
            expires=self.expires,
            age=now - since,
            grace=max(self.deadline - now, 0) if self.phase == LAPSED else 0,
        )

    def is_found_by(self, search: Search) -> bool:
        if self.id == search.record_id:
            return True
        in_its_id_scheme = self.id_scheme == search.id_scheme != NO_ID_SCHEME
        on_its_endpoint = self.fingerprint[:ENDPOINT_SIZE] == search.fingerprint[:ENDPOINT_SIZE]
        return on_its_endpoint and not in_its_id_scheme and (self.phase != RELEASED or self.slot == FIRST)


class KeyRows:
    """Some rows of one key. A store writes the changes in this order: what is gone, the move, and the rest."""

    def __init__(self, namespace: str, rows: list[Row], now: int) -> None:
        self._namespace, self._now = namespace, now
        self._rows = {row.slot: row for row in rows if row.expires is None or row.expires > now}
        self.gone: list[bytes] = []  # slots
        self.first_moved_to: bytes | None = None
        self.written: dict[bytes, Row] = {}

    @property
    def changed(self) -> bool:
        return bool(self.written or self.gone)

    def read(self, searches: tuple[Search, ...]) -> list[Record]:
        rows = [self._lapse_if_due(self._rows[slot]) for slot in sorted(self._rows) if self._rows[slot].id]
        found = (row for row in rows if row.version < FORMAT or any(map(row.is_found_by, searches)))
        return [row.record(self._namespace, self._now) for row in found]

    def claim(self, claim: Claim) -> ClaimResult:
        found = self.read(claim.searches)
        if claim.token in self._rows or [one.revision for one in found] != [one.revision for one in claim.expected]:
            return ClaimResult(False, found)
        for record in claim.replaces:
            if row := self._with_id(record.ref.id):
                self._delete(row.slot)
        now, unknown = self._now, claim.takes_over
        created, status = (int(unknown.created), unknown.status) if unknown else (now, 0)
        row = Row(
            claim.ref.key, FIRST, FORMAT, RUNNING, claim.ref.id, claim.fingerprint, claim.id_scheme, claim.token,
            created, now + claim.lease, claim.lease, claim.unknown_ttl, None, status, claim.meta,
        )  # fmt: skip
        if first := self._rows.get(FIRST):
            row.slot = row.id
            if first.phase != PLACEHOLDER:
                self._move_aside(first)
            has_older = any(record.version < FORMAT for record in found)
            if self._rows[FIRST].status != has_older:
                self._write(replace(self._rows[FIRST], status=int(has_older)))
        self._write(row)
        return GRANTED

    def update(self, ref: Ref, token: bytes, update: Update) -> bool:
        row = self._with_id(ref.id)
        if row is None or self._lapse_if_due(row).token != token:
            return False
        if row.phase not in UNFINISHED:
            return update.change is Change.COMPLETE  # the answer to its first try was lost
        self._change(row, update)
        return True

    def withdraw(self, claim: Claim, update: Update) -> bool:
        self._write(Row(claim.ref.key, claim.token, FORMAT, WITHDRAWN, expires=self._now + WITHDRAWN_FOR))
        return self.update(claim.ref, claim.token, update)

    def overrule(self, seen: Record, update: Update) -> bool:
        row = self._with_id(seen.ref.id)
        if row and not row.readable and not seen.version and update.change is Change.RELEASE:
            self._delete(row.slot)
            return True
        record = self.load(seen.ref)
        if not row or not record or record.state is State.IN_FLIGHT or record.revision != seen.revision:
            return False
        self._change(row, update)
        return True

    def load(self, ref: Ref) -> Record | None:
        row = self._with_id(ref.id)
        return self._lapse_if_due(row).record(self._namespace, self._now) if row else None

    def _with_id(self, record_id: bytes) -> Row | None:
        return next((row for row in self._rows.values() if row.id == record_id), None)

    def _lapse_if_due(self, row: Row) -> Row:
        if not row.readable:
            raise Unreadable(f"a record has format {row.version}; this Oncegate reads up to {FORMAT}")
        if row.has_just_lapsed(self._now):
            row.phase, row.deadline = LAPSED, self._now + row.lease // 2
            row.expires = row.deadline + row.unknown_ttl
            self._write(row)
        return row

    def _change(self, row: Row, update: Update) -> None:
        now = self._now
        row.token, row.meta, row.status = (
            update.token or row.token,
            update.meta or row.meta,
            update.status or row.status,
        )
        row.payload = update.payload or None
        match update.change:
            case Change.RENEW:
                row.phase, row.deadline, row.expires = RUNNING, now + row.lease, None
            case Change.ABANDON:
                row.phase, row.deadline, row.expires = LAPSED, now, now + row.unknown_ttl
            case Change.COMPLETE:
                row.phase, row.deadline, row.expires = COMPLETED, now, max(now + update.ttl, update.keep_until)
                row.status = update.status
            case Change.RELEASE if update.keep_until > now:
                row.version, row.phase, row.deadline, row.expires = FORMAT, RELEASED, now, update.keep_until
            case Change.RELEASE:
                self._delete(row.slot)
                return
        self._write(row)

    def _move_aside(self, first: Row) -> None:
        self.gone.append(first.id)  # an expired row may still be there
        self.first_moved_to = first.slot = first.id
        self._rows[first.slot] = first
        if self.written.pop(FIRST, None):
            self.written[first.slot] = first
        self._write(Row(first.key, FIRST, FORMAT, PLACEHOLDER, expires=self._now))
        self._keep_placeholder_for(first)

    def _write(self, row: Row) -> None:
        self._rows[row.slot] = self.written[row.slot] = row
        if row.id:
            self._keep_placeholder_for(row)

    def _keep_placeholder_for(self, row: Row) -> None:
        placeholder, needed = self._rows.get(FIRST), row.expires or row.deadline + row.lease + row.unknown_ttl
        if placeholder and placeholder.phase == PLACEHOLDER and (placeholder.expires or 0) < needed:
            self._write(replace(placeholder, expires=needed + _PLACEHOLDER_SLACK))

    def _delete(self, slot: bytes) -> None:
        del self._rows[slot]
        self.written.pop(slot, None)
        self.gone.append(slot)


class Operation(msgspec.Struct, frozen=True, gc=False):
    """It needs its key's first slot, the slots of `ref.id` and `token`, and what `Store.read` says of its searches."""

    ref: Ref
    run: Callable[[KeyRows], Any]
    searches: tuple[Search, ...] = ()
    token: bytes = b""
    whole: bool = False  # it needs the payload of `ref`, however large
    # What `run` writes, for a store that has a quicker way to do the usual thing.
    claim: Claim | None = None
    update: Update | None = None


class RowStore(Store):
    @abstractmethod
    def _submit(self, operation: Operation, *, large: bool = False) -> Awaitable[Any]:
        """`large` if a large response may be in it, or in its answer."""

    @abstractmethod
    def _pages(self, namespace: str, *, unfinished: bool) -> AsyncIterator[list[Record]]:
        """All records, or those that are in flight or unknown, in the order of an index."""

    def read(self, ref: Ref, searches: tuple[Search, ...]) -> Awaitable[list[Record]]:
        return self._submit(Operation(ref, lambda rows: rows.read(searches), searches))

    def claim(self, claim: Claim) -> Awaitable[ClaimResult]:
        return self._submit(
            Operation(claim.ref, lambda rows: rows.claim(claim), claim.searches, claim.token, claim=claim)
        )

    def update(self, ref: Ref, token: bytes, update: Update) -> Awaitable[bool]:
        operation = Operation(ref, lambda rows: rows.update(ref, token, update), token=token, update=update)
        return self._submit(operation, large=len(update.payload) > INLINE)

    def withdraw(self, claim: Claim, update: Update) -> Awaitable[bool]:
        return self._submit(Operation(claim.ref, lambda rows: rows.withdraw(claim, update)))

    def overrule(self, seen: Record, update: Update) -> Awaitable[bool]:
        operation = Operation(seen.ref, lambda rows: rows.overrule(seen, update))
        return self._submit(operation, large=len(update.payload) > INLINE)

    def load(self, ref: Ref) -> Awaitable[Record | None]:
        return self._submit(Operation(ref, lambda rows: rows.load(ref), whole=True), large=True)

    async def scan(self, namespace: str, state: State | None, may_skip: MaySkip | None = None) -> AsyncIterator[Record]:
        running: set[Ref] = set()  # these move on in the index as they are renewed or lapse
        async for records in self._pages(namespace, unfinished=state in (State.IN_FLIGHT, State.UNKNOWN)):
            for record in records:
                if record.ref not in running:
                    if record.state is State.IN_FLIGHT:
                        running.add(record.ref)
                    yield record

    async def _as_records(self, namespace: str, rows: list[Row], now: int) -> list[Record]:
        """For rows of many keys. One whose lease has just run out is loaded again, which starts its grace."""
        living = [row for row in rows if row.id and (row.expires is None or row.expires > now)]
        lapsed = await gather_all(
            self.load(Ref(namespace, row.key, row.id)) for row in living if row.has_just_lapsed(now)
        )
        return [*(row.record(namespace, now) for row in living if not row.has_just_lapsed(now)), *filter(None, lapsed)]
