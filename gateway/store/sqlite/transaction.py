"""The store's operations in SQL, inside the transaction of their batch. core/life.py takes the decisions."""

import sqlite3
import time
from typing import Any

import msgspec

from gateway.core import life
from gateway.core.life import COMPLETED, GUARD_SIZE, LAPSED, RUNNING, Change, Claim, Outcome, Ref, State, Verdict
from gateway.store.contract import (
    FORMAT_VERSION,
    INLINE,
    WITHDRAWN_FOR,
    Census,
    Completion,
    Found,
    Record,
    Unreadable,
)

_MARK = 4  # beside the phases in core/life.py
# Rows in one step of a scan or sweep: a few milliseconds of holding the write lock.
PAGE = 1000

# Every query names its index, so that no plan depends on the planner's guesses.
_COLUMNS = (
    "rowid, key, slot, version, phase, id, fingerprint, rule, token, created, deadline, lease,"
    " unknown_ttl, expires, status, meta"
)
_SMALL_PAYLOAD = f", CASE WHEN length(payload) <= {INLINE} THEN payload END"
_OF_KEY = "INDEXED BY by_key WHERE key = ? AND namespace = ?"
_LIVING = "(expires IS NULL OR expires > ?)"


class NeedsWrite(Exception):
    pass


class Row(msgspec.Struct, gc=False):
    rowid: int
    key: bytes
    slot: bytes
    version: int
    phase: int
    id: bytes
    fingerprint: bytes
    rule: bytes
    token: bytes
    created: int
    deadline: int
    lease: int
    unknown_ttl: int
    expires: int | None
    status: int
    meta: bytes
    payload: bytes | None = None  # only where a claim has asked for it
    state: State = State.IN_FLIGHT


class Position(msgspec.Struct, frozen=True):
    """Where a scan goes on."""

    phase: int = RUNNING
    deadline: int = -1
    rowid: int = 0


class Transaction:
    def __init__(self, db: sqlite3.Connection, writable: bool) -> None:
        self._db = db
        self._writable = writable
        self._now = time.time_ns() // 1_000_000

    # An owner's operations

    def claim(self, claim: Claim, take: bool) -> Found:
        ref = claim.ref
        # Nearly always a key has no row, or one. Only for more is it worth a second look.
        some = self._rows(f"{_OF_KEY} LIMIT 2", (ref.key, ref.namespace), _SMALL_PAYLOAD)
        if not some:
            if take:
                self._insert(claim, b"", self._now)
            return Found(Verdict.CLAIMED)
        rows = {row.slot: row for row in some if row.expires is None or row.expires > self._now}
        if len(some) > 1 or some[0].slot:
            rows = self._by_slot(ref, claim.token)
        withdrawn = rows.pop(claim.token, None) is not None
        verdict, met = life.judge(claim, rows.values(), withdrawn)
        if not withdrawn and not (met and met.id == ref.id) and (len(some) > 1 or some[0].slot):
            verdict, met = life.judge(claim, [*rows.values(), *self._guarding(claim)])
        if verdict is not Verdict.CLAIMED:
            return self._found(verdict, met)
        if take:
            if met:
                self._apply(met, Change.RELEASE, None)
                rows.pop(met.slot, None)
            self._insert(claim, ref.id if b"" in rows else b"", met.created if met else self._now)
        return Found(Verdict.CLAIMED)

    def _insert(self, claim: Claim, slot: bytes, created: int) -> None:
        ref = claim.ref
        self._write(
            "INSERT OR REPLACE INTO records (key, namespace, slot, id, fingerprint, rule, token, created, deadline,"
            " lease, unknown_ttl, meta, status, version, phase)"
            f" VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {FORMAT_VERSION}, {RUNNING})",
            (ref.key, ref.namespace, slot, ref.id, claim.fingerprint, claim.rule, claim.token, created,
             self._now + claim.lease, claim.lease, claim.unknown_ttl, claim.meta, claim.earlier_status),
        )  # fmt: skip

    def _guarding(self, claim: Claim) -> list[Row]:
        """Further records that may decide. It reads ranges of an index, so as not to walk independent callers."""
        ref, former = claim.ref, claim.former
        others = f"INDEXED BY guard WHERE key = ? AND namespace = ? AND slot != x'' AND phase != {_MARK} AND {_LIVING}"
        start = (ref.key, ref.namespace, self._now)
        if former:
            own = f"{_OF_KEY} AND {_LIVING} AND slot = ?"
            rows = self._rows(own, (*start, former.id), _SMALL_PAYLOAD)
        else:
            rows = self._rows(f"{others} AND version = 1 LIMIT 1", start)
        for version, fingerprint in [
            (FORMAT_VERSION, claim.fingerprint),
            *([(1, former.fingerprint)] if former else []),
        ]:
            for comparison in ("<", ">" if claim.stable else ">="):
                where = f"{others} AND version = ? AND substr(fingerprint, 1, 8) = ? AND rule {comparison} ? LIMIT 1"
                rows += self._rows(where, (*start, version, fingerprint[:GUARD_SIZE], claim.rule), _SMALL_PAYLOAD)
        return rows

    def _found(self, verdict: Verdict, row: Row | None) -> Found:
        if row is None:
            return Found(verdict)
        return Found(
            verdict,
            version=row.version,
            id=row.id,
            fingerprint=row.fingerprint,
            rule=row.rule,
            token=row.token,
            status=row.status,
            since=row.deadline,
            meta=row.meta,
            payload=row.payload,
        )

    def change(self, claim: Claim, change: Change, completion: Completion | None = None, status: int = 0) -> bool:
        own = self._own(claim.ref)
        if own and life.owner_may(change, own, claim.token):
            own.status = status or own.status
            self._apply(own, change, completion)
            return True
        # A completion whose answer was lost is asked for again.
        return own is not None and own.token == claim.token and change is Change.COMPLETE

    def withdraw(self, claim: Claim) -> bool:
        self._write(
            "INSERT OR REPLACE INTO records (key, slot, namespace, version, phase, expires) VALUES (?,?,?,?,?,?)",
            (claim.ref.key, claim.token, claim.ref.namespace, FORMAT_VERSION, _MARK, self._now + WITHDRAWN_FOR),
        )
        return self.change(claim, life.change_for(Outcome.NOT_SENT, claim))

    def _apply(self, row: Row, change: Change, completion: Completion | None) -> None:
        now = self._now
        if change is Change.RELEASE:
            self._write("DELETE FROM records WHERE rowid = ?", (row.rowid,))
        elif change is Change.RENEW:
            self._move(row, RUNNING, now + row.lease)
        elif change is Change.ABANDON:
            self._move(row, LAPSED, now)
        else:
            assert completion
            self._write(
                "UPDATE records SET phase = ?, token = ?, deadline = ?, expires = ?, status = ?, payload = ?"
                " WHERE rowid = ?",
                (COMPLETED, row.token, now, now + completion.ttl, completion.status, completion.payload, row.rowid),
            )

    def _move(self, row: Row, phase: int, deadline: int) -> None:
        row.phase, row.deadline = phase, deadline
        row.expires = None if phase == RUNNING else deadline + row.unknown_ttl
        sql = "UPDATE records SET phase = ?, deadline = ?, expires = ?, status = ? WHERE rowid = ?"
        self._write(sql, (phase, deadline, row.expires, row.status, row.rowid))

    # An operator's

    def load(self, ref: Ref) -> tuple[Record, bytes] | None:
        own = self._own(ref)
        if own is None:
            return None
        (payload,) = self._db.execute("SELECT payload FROM records WHERE rowid = ?", (own.rowid,)).fetchone()
        return self._record(ref.namespace, own), payload or b""

    def find(self, namespace: str, key: bytes) -> list[Record]:
        rows = self._rows(f"{_OF_KEY} AND phase != {_MARK} AND {_LIVING}", (key, namespace, self._now))
        return [self._record(namespace, row) for row in rows]

    def scan_all(self, namespace: str, after: Position) -> tuple[list[Record], Position | None]:
        """One page, newest first, and where the next one starts."""
        rows = self._rows(
            f"NOT INDEXED WHERE rowid < ? AND namespace = ? AND phase != {_MARK} AND {_LIVING}"
            f" ORDER BY rowid DESC LIMIT {PAGE}",
            (after.rowid or 2**63 - 1, namespace, self._now),
        )
        following = Position(rowid=rows[-1].rowid) if len(rows) == PAGE else None
        return [self._record(namespace, row) for row in rows], following

    def scan_unsettled(self, namespace: str, after: Position) -> tuple[list[Record], Position | None]:
        """Likewise, in the order of the index. A record whose deadline moves may come twice."""
        # Two ranges, since the planner would walk all the rows that share a deadline, and a batch gives many one.
        part = "SELECT deadline, rowid FROM records INDEXED BY unsettled"
        part += " WHERE phase != 3 AND namespace = ?1 AND phase = ?2"
        keys = self._db.execute(
            f"{part} AND deadline = ?3 AND rowid > ?4 UNION ALL {part} AND deadline > ?3 ORDER BY 1, 2 LIMIT {PAGE}",
            (namespace, after.phase, after.deadline, after.rowid),
        ).fetchall()
        rowids = ",".join(str(rowid) for _, rowid in keys)
        rows = self._rows(f"NOT INDEXED WHERE rowid IN ({rowids}) AND {_LIVING}", (self._now,))
        following = Position(LAPSED) if after.phase == RUNNING else None
        if len(keys) == PAGE:
            following = Position(after.phase, *keys[-1])
        return [self._record(namespace, row) for row in rows], following

    def overrule(self, seen: Record, completion: Completion | None) -> bool:
        own, change = self._own(seen.ref), Change.COMPLETE if completion else Change.RELEASE
        if own is None or not life.operator_may(change, own, seen):
            return False
        if completion:
            own.token = completion.token
            completion = msgspec.structs.replace(completion, ttl=max(completion.ttl, (own.expires or 0) - self._now))
        self._apply(own, change, completion)
        return True

    # The sweep's

    def drop_expired(self) -> int:
        expired = f"SELECT rowid FROM records INDEXED BY by_expiry WHERE expires <= ? LIMIT {PAGE}"
        return self._write(f"DELETE FROM records WHERE rowid IN ({expired})", (self._now,))

    def census(self, namespace: str) -> Census:
        """Counts in the index alone, so drop what has expired first."""
        due = "INDEXED BY unsettled WHERE phase != 3 AND namespace = ? AND phase = ? AND deadline <= ?"
        self._rows(f"{due} LIMIT {10 * PAGE}", (namespace, RUNNING, self._now))  # to see them is to start their grace
        count, oldest = self._db.execute(
            f"SELECT count(*), min(deadline) FROM records {due}", (namespace, LAPSED, self._now)
        ).fetchone()
        return Census(count, self._now - oldest if count else 0)

    # Rows

    def _by_slot(self, ref: Ref, token: bytes) -> dict[bytes, Row]:
        where = f"{_OF_KEY} AND slot IN (x'', ?, ?) AND {_LIVING}"
        rows = self._rows(where, (ref.key, ref.namespace, ref.id, token, self._now), _SMALL_PAYLOAD)
        return {row.slot: row for row in rows}

    def _own(self, ref: Ref) -> Row | None:
        for slot in (b"", ref.id):
            where = f"{_OF_KEY} AND slot = ? AND id = ? AND {_LIVING}"
            if rows := self._rows(where, (ref.key, ref.namespace, slot, ref.id, self._now)):
                return rows[0]
        return None

    def _rows(self, where: str, parameters: tuple[Any, ...], more_columns: str = "") -> list[Row]:
        sql = f"SELECT {_COLUMNS}{more_columns} FROM records {where}"
        rows = [Row(*values) for values in self._db.execute(sql, parameters).fetchall()]
        for row in rows:
            if not 1 <= row.version <= FORMAT_VERSION:
                raise Unreadable(f"a record has format {row.version}; this Oncegate reads up to {FORMAT_VERSION}")
            phase, deadline = life.lapse(row.phase, row.deadline, lease=row.lease, now=self._now)
            if phase != row.phase and self._writable:
                self._move(row, phase, deadline)
            row.state = life.state_of(phase, deadline, self._now)
        return rows

    def _write(self, sql: str, parameters: tuple[Any, ...]) -> int:
        if not self._writable:
            raise NeedsWrite
        return self._db.execute(sql, parameters).rowcount

    def _record(self, namespace: str, row: Row) -> Record:
        return Record(
            ref=Ref(namespace, row.key, row.id),
            version=row.version,
            state=row.state,
            fingerprint=row.fingerprint,
            rule=row.rule,
            token=row.token,
            created=row.created,
            since=row.deadline,
            age=self._now - row.deadline,
            grace=max(row.deadline - self._now, 0) if row.phase == LAPSED else 0,
            expires=row.expires,
            status=row.status,
            meta=row.meta,
        )
