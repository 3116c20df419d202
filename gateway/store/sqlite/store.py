"""The store contract on SQLite."""

from collections.abc import AsyncIterator, Awaitable
from pathlib import Path
from typing import Any

from gateway.core.life import LAPSED, RUNNING, UNFINISHED
from gateway.core.records import Record
from gateway.store.contract import Census, ClaimResult, Vitals
from gateway.store.rows import Operation, Row, RowStore
from gateway.store.sqlite.database import Database
from gateway.store.sqlite.transaction import COLUMNS, Transaction

# Rows in one step of a scan or sweep: a few milliseconds of holding the write lock.
_PAGE = 1000
# Pages of expired rows in one sweep: more than one host writes between two sweeps.
_SWEEP_PAGES = 200
_DROP_EXPIRED = f"""
DELETE FROM records WHERE rowid IN (SELECT rowid FROM records INDEXED BY by_expiry WHERE expires <= ? LIMIT {_PAGE})"""
_IN_PHASE = "FROM records INDEXED BY unsettled WHERE phase != 3 AND namespace = ?1 AND phase = ?2"


class SqliteStore(RowStore):
    def __init__(self, path: Path, timeout: float) -> None:
        self._database = Database(path, timeout)

    async def open(self) -> None:
        await self._database.open()

    async def close(self) -> None:
        await self._database.close()

    def _submit(self, operation: Operation, *, large: bool = False) -> Awaitable[Any]:
        if operation.claim and isinstance(replay := self._database.if_completed(operation), ClaimResult):
            return _at_once(replay)
        return self._database.submit(lambda transaction: transaction.carry_out(operation))

    @property
    def fullness(self) -> float | None:
        return self._database.fullness

    async def _query(self, sql: str, *values: object) -> tuple[list[Any], int]:
        """Its rows, and the time."""
        rows, now = await self._database.submit(lambda transaction: (transaction.read(sql, *values), transaction.now))
        return rows, now

    async def _records(self, namespace: str, query: str, *values: object) -> tuple[list[Record], list[Any]]:
        """The query gives a rowid and COLUMNS. Its rows come too."""
        found, now = await self._query(query, namespace, *values)
        return await self._as_records(namespace, [Row(*row[1:]) for row in found], now), found

    async def find(self, namespace: str, key: bytes) -> list[Record]:
        query = f"SELECT rowid, {COLUMNS} FROM records INDEXED BY by_key WHERE namespace = ? AND key = ?"
        return (await self._records(namespace, query, key))[0]

    def _pages(self, namespace: str, *, unfinished: bool) -> AsyncIterator[list[Record]]:
        return self._unfinished(namespace) if unfinished else self._newest_first(namespace)

    async def _newest_first(self, namespace: str) -> AsyncIterator[list[Record]]:
        query = f"SELECT rowid, {COLUMNS} FROM records NOT INDEXED WHERE namespace = ? AND rowid < ?"
        before = 2**63 - 1
        while before:
            records, rows = await self._records(namespace, f"{query} ORDER BY rowid DESC LIMIT {_PAGE}", before)
            before = rows[-1][0] if len(rows) == _PAGE else 0
            yield records

    async def _unfinished(self, namespace: str) -> AsyncIterator[list[Record]]:
        # Two ranges, since the planner would walk all the rows that share a deadline, and a batch gives many one.
        part = f"SELECT rowid, {COLUMNS} {_IN_PHASE}"
        query = f"{part} AND deadline = ?3 AND rowid > ?4 UNION ALL {part} AND deadline > ?3 ORDER BY deadline, 1"
        for phase in UNFINISHED:
            after: tuple[int, int] | None = -1, 0
            while after:
                records, rows = await self._records(namespace, f"{query} LIMIT {_PAGE}", phase, *after)
                after = (Row(*rows[-1][1:]).deadline, rows[-1][0]) if len(rows) == _PAGE else None
                yield records

    async def scrub(self) -> None:
        await self._database.rewrite()

    async def sweep(self, namespace: str) -> Census:
        for _ in range(_SWEEP_PAGES):
            if await self._database.submit(_drop_expired) < _PAGE:
                break
        _, now = await self._query("SELECT 1")
        due, ahead = "deadline <= ?3", "deadline > ?3 AND deadline > ?3 + 2 * lease"
        for where, phase in ((due, RUNNING), (ahead, RUNNING), (ahead, LAPSED)):  # to see them is to start their grace
            await self._records(
                namespace, f"SELECT rowid, {COLUMNS} {_IN_PHASE} AND {where} LIMIT {5 * _PAGE}", phase, now
            )
        query = f"SELECT count(*), min(deadline) {_IN_PHASE} AND {due}"
        [(count, oldest)], _ = await self._query(query, namespace, LAPSED, now)
        return Census(count, now - oldest if count else 0)

    async def vitals(self, namespace: str) -> Vitals:
        await self._database.submit(_drop_expired)  # which fails if nothing can be written
        return Vitals()  # an open file can't be swapped for an older one


async def _at_once(result: ClaimResult) -> ClaimResult:
    return result


def _drop_expired(transaction: Transaction) -> int:
    return transaction.write(_DROP_EXPIRED, transaction.now)
