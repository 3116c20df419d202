"""The transitions in SQL. Each runs inside the transaction of its batch."""

import sqlite3
import time
from typing import Any, NamedTuple

from gateway.core.states import GUARD, LAPSED, OWN, RUNNING, State, Verdict, state_of
from gateway.store.contract import (
    FORMAT_VERSION,
    INLINE,
    OPERATOR,
    WITHDRAWN_FOR,
    Census,
    Claim,
    Found,
    Record,
    Ref,
    Resolution,
    Unreadable,
)

# Nearly every key has one record. It takes the empty seat, so a new key costs one look-up and one
# random index page. Further records sit in the seat of their id; a withdrawn claim's mark, in that of
# its token.
SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    key BLOB NOT NULL, seat BLOB NOT NULL, namespace TEXT NOT NULL, version INTEGER NOT NULL,
    phase INTEGER NOT NULL, id BLOB, fingerprint BLOB, rule BLOB, token BLOB, created INTEGER,
    deadline INTEGER, lease INTEGER, unknown_ttl INTEGER, expires INTEGER, status INTEGER,
    meta BLOB, payload BLOB
);
CREATE UNIQUE INDEX IF NOT EXISTS by_key ON records (key, namespace, seat);
CREATE INDEX IF NOT EXISTS guard ON records (key, namespace, fingerprint, rule) WHERE seat != x'';
CREATE INDEX IF NOT EXISTS unsettled ON records (namespace, phase, deadline) WHERE phase < 3;
CREATE INDEX IF NOT EXISTS by_expiry ON records (expires) WHERE expires IS NOT NULL;
"""
_MARK = 4  # beside the phases in core.states
# Rows in one step of a scan or sweep: a few milliseconds of holding the write lock.
PAGE = 1000

_SELECT = (
    "SELECT rowid, key, seat, version, phase, id, fingerprint, rule, token, created, deadline, lease,"
    " unknown_ttl, expires, status, meta FROM records"
)
_LIVING = "(expires IS NULL OR expires > ?)"
_OWNED = "key = ? AND namespace = ? AND seat IN (x'', ?) AND token = ?"


class NeedsWrite(Exception):
    pass


class Row(NamedTuple):
    rowid: int
    key: bytes
    seat: bytes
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


class Table:
    def __init__(self, db: sqlite3.Connection, writable: bool) -> None:
        self._db = db
        self._writable = writable
        self._now = time.time_ns() // 1_000_000

    def claim(self, claim: Claim, take: bool) -> Found:
        ref = claim.ref
        seat = b""
        if self._db.execute(
            "SELECT 1 FROM records WHERE key = ? AND namespace = ?", (ref.key, ref.namespace)
        ).fetchone():
            rows = self._seated(ref, claim.token)
            if claim.token in rows:
                return Found(Verdict.WITHDRAWN)
            first = rows.get(b"")
            own = first if first and first.id == ref.id else rows.get(ref.id)
            if own:
                if found := self._judge(claim, own):
                    return found
                seat = own.seat
            elif other := self._guard(claim, first):
                return Found(GUARD[self._state(other)])
            elif first:
                seat = ref.id
        if take:
            self._write(
                "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, 0, ?, NULL)",
                ref.key, seat, ref.namespace, FORMAT_VERSION, RUNNING, ref.id, claim.fingerprint, claim.rule,
                claim.token, self._now, self._now + claim.lease, claim.lease, claim.unknown_ttl, claim.meta,
            )  # fmt: skip
        return Found(Verdict.CLAIMED)

    def _judge(self, claim: Claim, own: Row) -> Found | None:
        """None if the claim takes the record over."""
        if own.fingerprint != claim.fingerprint:
            return Found(Verdict.MISMATCH)
        state = self._state(own)
        if state is State.COMPLETED:
            sql = "SELECT CASE WHEN length(payload) <= ? THEN payload END FROM records WHERE rowid = ?"
            return Found(Verdict.COMPLETED, self._db.execute(sql, (INLINE, own.rowid)).fetchone()[0], own.deadline)
        if state is State.IN_FLIGHT and own.token == claim.token:
            return Found(Verdict.CLAIMED)
        return None if state is State.UNKNOWN and claim.take_over else Found(OWN[state])

    def _guard(self, claim: Claim, first: Row | None) -> Row | None:
        if first and first.fingerprint == claim.fingerprint and not (claim.stated and first.rule == claim.rule):
            return first
        # Two ranges, so as not to walk the independent callers under the same rule.
        for comparison in ("<", ">" if claim.stated else ">="):
            rows = self._rows(
                f"INDEXED BY guard WHERE key = ? AND namespace = ? AND fingerprint = ? AND rule {comparison} ?"
                f" AND seat != x'' AND {_LIVING} LIMIT 1",
                claim.ref.key, claim.ref.namespace, claim.fingerprint, claim.rule, self._now,
            )  # fmt: skip
            if rows:
                return rows[0]
        return None

    def renew(self, claim: Claim) -> bool:
        return self._as_owner(claim, "phase = 1, deadline = ?, expires = NULL", self._now + claim.lease)

    def complete(self, claim: Claim, status: int, payload: bytes, ttl: int) -> bool:
        change = "phase = 3, deadline = ?, expires = ?, status = ?, payload = ?"
        if self._as_owner(claim, change, self._now, self._now + ttl, status, payload):
            return True
        own = self._own(claim.ref)
        return own is not None and own.token == claim.token

    def abandon(self, claim: Claim) -> bool:
        return self._as_owner(claim, "phase = 2, deadline = ?, expires = ?", self._now, self._now + claim.unknown_ttl)

    def release(self, claim: Claim, withdraw: bool) -> bool:
        ref = claim.ref
        released = self._write(
            f"DELETE FROM records WHERE {_OWNED} AND phase < 3 AND {_LIVING}",
            ref.key, ref.namespace, ref.id, claim.token, self._now,
        )  # fmt: skip
        if withdraw:
            self._write(
                "INSERT OR REPLACE INTO records (key, seat, namespace, version, phase, expires)"
                " VALUES (?, ?, ?, ?, ?, ?)",
                ref.key, claim.token, ref.namespace, FORMAT_VERSION, _MARK, self._now + WITHDRAWN_FOR,
            )  # fmt: skip
        return released > 0

    def load(self, ref: Ref) -> tuple[Record, bytes] | None:
        own = self._own(ref)
        if own is None:
            return None
        (payload,) = self._db.execute("SELECT payload FROM records WHERE rowid = ?", (own.rowid,)).fetchone()
        return self._record(ref.namespace, own), payload or b""

    def find(self, namespace: str, key: bytes) -> list[Record]:
        rows = self._rows(f"WHERE key = ? AND namespace = ? AND phase <= 3 AND {_LIVING}", key, namespace, self._now)
        return [self._record(namespace, row) for row in rows]

    def scan(self, namespace: str, unsettled: bool, after: int) -> tuple[list[Record], int | None]:
        """One page, newest first, and where the next one starts."""
        which = "INDEXED BY unsettled WHERE phase < 3" if unsettled else "NOT INDEXED WHERE phase <= 3"
        rows = self._rows(
            f"{which} AND namespace = ? AND rowid < ? AND {_LIVING} ORDER BY rowid DESC LIMIT {PAGE}",
            namespace, after, self._now,
        )  # fmt: skip
        return [self._record(namespace, row) for row in rows], rows[-1].rowid if len(rows) == PAGE else None

    def overrule(self, record: Record, resolution: Resolution | None) -> bool:
        own = self._own(record.ref)
        if (
            not own
            or own.token != record.token
            or self._state(own) is not record.state
            or record.state is State.IN_FLIGHT
        ):
            return False
        if resolution is None:
            self._write("DELETE FROM records WHERE rowid = ?", own.rowid)
        else:
            self._write(
                "UPDATE records SET phase = 3, token = ?, deadline = ?, expires = ?, status = ?, payload = ?"
                " WHERE rowid = ?",
                OPERATOR, self._now, self._now + resolution.ttl, resolution.status, resolution.payload, own.rowid,
            )  # fmt: skip
        return True

    def drop_expired(self) -> int:
        sql = f"DELETE FROM records WHERE rowid IN (SELECT rowid FROM records WHERE expires <= ? LIMIT {PAGE})"
        return self._write(sql, self._now)

    def census(self, namespace: str) -> Census:
        due = "namespace = ? AND phase < 3 AND phase = ? AND deadline <= ?"
        self._lapse(due, namespace, RUNNING, self._now)
        count, oldest = self._db.execute(
            f"SELECT count(*), min(deadline) FROM records WHERE {due} AND expires > ?",
            (namespace, LAPSED, self._now, self._now),
        ).fetchone()
        return Census(count, self._now - oldest if count else 0)

    def _seated(self, ref: Ref, token: bytes = b"") -> dict[bytes, Row]:
        where = f"WHERE key = ? AND namespace = ? AND seat IN (x'', ?, ?) AND {_LIVING}"
        return {row.seat: row for row in self._rows(where, ref.key, ref.namespace, ref.id, token, self._now)}

    def _own(self, ref: Ref) -> Row | None:
        return next((row for row in self._seated(ref).values() if row.id == ref.id), None)

    def _rows(self, where: str, *parameters: Any) -> list[Row]:
        rows = []
        for row in map(Row._make, self._db.execute(f"{_SELECT} {where}", parameters).fetchall()):
            if row.version != FORMAT_VERSION:
                raise Unreadable(f"a record has format {row.version}; this Oncegate reads format 1")
            if row.phase == RUNNING and row.deadline <= self._now:
                self._lapse("rowid = ?", row.rowid)
                deadline = self._now + row.lease // 2
                row = row._replace(phase=LAPSED, deadline=deadline, expires=deadline + row.unknown_ttl)
            rows.append(row)
        return rows

    def _lapse(self, where: str, *parameters: Any) -> None:
        if self._writable:
            self._write(
                f"UPDATE records SET phase = 2, deadline = ? + lease / 2, expires = ? + lease / 2 + unknown_ttl"
                f" WHERE {where}",
                self._now, self._now, *parameters,
            )  # fmt: skip

    def _as_owner(self, claim: Claim, change: str, *values: Any) -> bool:
        ref = claim.ref
        sql = f"UPDATE records SET {change} WHERE {_OWNED} AND phase < 3 AND {_LIVING}"
        return self._write(sql, *values, ref.key, ref.namespace, ref.id, claim.token, self._now) > 0

    def _write(self, sql: str, *parameters: Any) -> int:
        if not self._writable:
            raise NeedsWrite
        return self._db.execute(sql, parameters).rowcount

    def _state(self, row: Row) -> State:
        return state_of(row.phase, row.deadline, self._now)

    def _record(self, namespace: str, row: Row) -> Record:
        grace = max(row.deadline - self._now, 0) if row.phase == LAPSED else 0
        return Record(
            Ref(namespace, row.key, row.id), self._state(row), row.fingerprint, row.token, row.created,
            row.deadline, grace, row.expires, row.status, row.meta,
        )  # fmt: skip
