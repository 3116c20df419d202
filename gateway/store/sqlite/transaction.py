"""Rows in SQLite, inside the transaction of their batch."""

import sqlite3
import time
from collections.abc import Callable
from typing import Any

import msgspec

from gateway.core.life import COMPLETED, RELEASED
from gateway.core.records import ENDPOINT_SIZE, FORMAT, MOST_READ, NO_ID_SCHEME
from gateway.store.contract import INLINE, Unreadable
from gateway.store.rows import KeyRows, Operation, Row

# In the order of Row.
COLUMNS = (
    "key, slot, version, phase, id, fingerprint, rule, token, created, deadline, lease, unknown_ttl, expires, status,"
    " meta"
)
_CHANGING = f"{COLUMNS.removeprefix('key, slot, ')}, payload".split(", ")
_UPSERT = f"""
INSERT INTO records (namespace, {COLUMNS}, payload) VALUES (?{", ?" * 16})
ON CONFLICT (key, namespace, slot) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _CHANGING)}"""
_IN_SLOT = "WHERE key = ? AND namespace = ? AND slot = ?"
# Every query names its index, so that no plan depends on the planner's guesses.
_BY_KEY = f"SELECT {COLUMNS}, CASE WHEN length(payload) <= ? THEN payload END FROM records INDEXED BY by_key"
_FIRST_ROWS = f"{_BY_KEY} WHERE key = ? AND namespace = ? LIMIT 2"
_OTHERS = f"""
SELECT {COLUMNS} FROM records INDEXED BY guard
WHERE key = ? AND namespace = ? AND slot != x'' AND id != x'' AND (expires IS NULL OR expires > ?)"""
_ON_ENDPOINT = f"{_OTHERS} AND version = ? AND substr(fingerprint, 1, 8) = ? AND phase != {RELEASED}"

Work = Callable[["Transaction"], Any]


class NeedsWrite(Exception):
    pass


def _largest(operation: Operation) -> int:
    return 2**31 if operation.whole else INLINE


class Transaction:
    def __init__(self, db: sqlite3.Connection, writable: bool) -> None:
        self.now = time.time_ns() // 1_000_000
        self._db = db
        self._writable = writable

    def apply(self, work: Work, otherwise: object) -> Any:
        """Its result or its error; or `otherwise`, if it needs a write that this transaction can't make."""
        try:
            return work(self)
        except NeedsWrite:
            return otherwise
        except Unreadable as error:
            return error

    def read(self, sql: str, *values: object) -> list[Any]:
        return self._db.execute(sql, values).fetchall()

    def write(self, sql: str, *values: object) -> int:
        if not self._writable:
            raise NeedsWrite
        return self._db.execute(sql, values).rowcount

    def if_completed(self, operation: Operation) -> Any:
        """Needs no transaction around it, since it reads only once."""
        found = self._first_rows(operation)
        if len(found) != 1 or Row(*found[0]).phase != COMPLETED:
            return None
        return self.apply(lambda _: self._carry_out_on(found, operation), None)

    def carry_out(self, operation: Operation) -> Any:
        return self._carry_out_on(self._rows_for(operation), operation)

    def _carry_out_on(self, found: list[Any], operation: Operation) -> Any:
        namespace, key = operation.ref.namespace, operation.ref.key
        rows = KeyRows(namespace, [Row(*values) for values in found], self.now)
        result = operation.run(rows)
        for slot in rows.gone:
            self.write(f"DELETE FROM records {_IN_SLOT}", key, namespace, slot)
        if rows.first_moved_to:
            self.write(f"UPDATE records SET slot = ? {_IN_SLOT}", rows.first_moved_to, key, namespace, b"")
        for row in rows.written.values():
            self.write(_UPSERT, namespace, *msgspec.structs.astuple(row))
        return result

    def _first_rows(self, operation: Operation) -> list[Any]:
        return self.read(_FIRST_ROWS, _largest(operation), operation.ref.key, operation.ref.namespace)

    def _rows_for(self, operation: Operation) -> list[Any]:
        ref, largest = operation.ref, _largest(operation)
        # Nearly always a key has no row, or one. Only for more is it worth a second look.
        if len(found := self._first_rows(operation)) < 2:
            return found
        found, others = [], (ref.key, ref.namespace, self.now)
        if operation.searches:
            found += self.read(f"{_OTHERS} AND version < {FORMAT} LIMIT 1", *others)
            found += self.read(f"{_OTHERS} AND version > {FORMAT} LIMIT 1", *others)
        for search in operation.searches:
            for side in (
                "<",
                ">=" if search.id_scheme == NO_ID_SCHEME else ">",
            ):  # two ranges, so as not to walk its own id scheme
                query = f"{_ON_ENDPOINT} AND rule {side} ? LIMIT {MOST_READ + 1}"
                found += self.read(query, *others, search.version, search.fingerprint[:ENDPOINT_SIZE], search.id_scheme)
        for slot in {b"", ref.id, operation.token, *(search.record_id for search in operation.searches)}:
            found += self.read(f"{_BY_KEY} {_IN_SLOT}", largest, ref.key, ref.namespace, slot)
        return found
