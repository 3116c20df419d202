"""The store contract on PostgreSQL."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from gateway.config.store_url import PostgresUrl
from gateway.core.life import COMPLETED, LAPSED, RUNNING
from gateway.core.records import Claim, Record
from gateway.store.contract import LARGE_TIMEOUTS, Census, ClaimResult, StoreRefused, StoreUnavailable, Vitals
from gateway.store.postgres.batch import Batches
from gateway.store.postgres.connection import TAG, Table, number
from gateway.store.postgres.pool import Pool
from gateway.store.postgres.schema import BEAT, LIVING, NOW, TABLE
from gateway.store.postgres.statements import SELECTED
from gateway.store.rows import Operation, Row, RowStore

_PAGE = 1000
_SWEEP_PAGES = 200
# While vacuum is blocked, an index keeps an entry for every key that has ever been in it. So a sweep starts about where
# the last one ended, and only one in so many starts from the beginning.
_OVERLAP, _WHOLE_SWEEP_EVERY = 30_000, 120
_DROP_EXPIRED = f"""
WITH gone AS (DELETE FROM {TABLE} WHERE ctid = ANY(ARRAY(
    SELECT ctid FROM {TABLE} WHERE expires BETWEEN $1::int8 AND {NOW} ORDER BY expires LIMIT {_PAGE}
    FOR UPDATE SKIP LOCKED)) RETURNING expires)
SELECT count(*), max(expires) FROM gone"""
_UNFINISHED_ORDER = "ORDER BY phase, deadline, key, slot"
_CENSUS = f"""
SELECT count(*), coalesce({NOW} - min(deadline), 0) FROM (
    SELECT deadline FROM {TABLE} WHERE namespace = $1 AND phase = {LAPSED} AND deadline <= {NOW}
    {_UNFINISHED_ORDER}) unknown"""
# No timeout of the server's ends a commit that waits for a standby, or a transaction that has only half arrived. Their
# gateway cancels them, unless it has died or its cancel has gone astray.
_END_LEFTOVERS = f"""
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE usename = session_user AND datname = current_database() AND starts_with(query, '{TAG}') AND state != 'idle'
    AND wait_event IN ('SyncRep', 'ClientRead') AND query_start < now() - $1::int8 * interval '1 ms'
        * CASE wait_event WHEN 'SyncRep' THEN 1 ELSE {LARGE_TIMEOUTS} END"""


class PostgresStore(RowStore):
    def __init__(self, url: PostgresUrl, timeout: float, *, allow_volatile: bool) -> None:
        self._timeout = timeout
        self._pool = Pool(url, timeout, allow_volatile=allow_volatile)
        self._small = Batches(self._pool, timeout, large=False)
        self._large = Batches(self._pool, timeout * LARGE_TIMEOUTS, large=True)
        self._swept: dict[str, tuple[int, int]] = {}  # by namespace: how often, and up to which time

    @property
    def lost_connections(self) -> int:
        return self._pool.lost_connections

    def _submit(self, operation: Operation, *, large: bool = False) -> Awaitable[Any]:
        return (self._large if large else self._small).submit(operation)

    def claim(self, claim: Claim) -> Awaitable[ClaimResult]:
        return self._claim_while_stalled(claim) if self._pool.stalled else super().claim(claim)

    async def _claim_while_stalled(self, claim: Claim) -> ClaimResult:
        if not claim.expected and (found := await self.read(claim.ref, claim.searches)):
            return ClaimResult(False, found)
        if self._pool.stalled:
            raise StoreUnavailable(self._pool.stalled, maybe_applied=False)
        return await super().claim(claim)

    async def open(self) -> None:
        # With time to give up on one silent host.
        await self._pool.run((f"SELECT FROM {TABLE} LIMIT 0", ()), timeout=max(self._timeout, 2) + self._timeout)

    async def close(self) -> None:
        await asyncio.gather(self._small.close(), self._large.close())
        await self._pool.close()

    async def _query(self, query: str, *values: str | bytes | int, write: bool = False) -> Table:
        """For what no client waits on."""
        packed = [number(v) if isinstance(v, int) else v.encode() if isinstance(v, str) else v for v in values]
        return (await self._pool.run((query, packed), timeout=self._timeout * LARGE_TIMEOUTS, write=write))[0]

    async def _records(self, namespace: str, where: str, *values: bytes | int) -> tuple[list[Record], Row | None]:
        """The records, and the last row as it was read."""
        query = f"SELECT {NOW}, {SELECTED} FROM {TABLE} WHERE namespace = $1 AND {LIVING} AND {where}"
        found = await self._query(query, namespace, *values)
        rows = [Row(*columns) for _, *columns in found]
        return (await self._as_records(namespace, rows, found[0][0]), rows[-1]) if rows else ([], None)

    async def find(self, namespace: str, key: bytes) -> list[Record]:
        return (await self._records(namespace, "key = $2", key))[0]

    async def _pages(self, namespace: str, *, unfinished: bool) -> AsyncIterator[list[Record]]:
        names = ["phase", "deadline", "key", "slot"][0 if unfinished else 2 :]
        if unfinished:
            where = f"phase < {COMPLETED} AND ({', '.join(names)}) > ($2::int8, $3::int8, $4, $5) {_UNFINISHED_ORDER}"
        else:
            where = "(key, namespace, slot) > ($2, $1, $3) ORDER BY key, slot"
        last: Row | None = Row(b"", b"", 0, 0)
        while last:
            values = (getattr(last, name) for name in names)
            records, last = await self._records(namespace, f"{where} LIMIT {_PAGE}", *values)
            yield records

    async def sweep(self, namespace: str) -> Census:
        [(now,)] = await self._query(f"SELECT {NOW}")
        rounds, until = self._swept.get(namespace, (0, now))
        since = dropped = min(until, now) - _OVERLAP if rounds % _WHOLE_SWEEP_EVERY else 0
        self._swept[namespace] = rounds + 1, until
        full = False
        for _ in range(0 if self._pool.stalled else _SWEEP_PAGES):
            [(count, dropped)] = await self._query(_DROP_EXPIRED, dropped, write=True)
            if not (full := count == _PAGE):
                break
        limit = f"{_UNFINISHED_ORDER} LIMIT {5 * _PAGE}"
        due, last = await self._records(
            namespace, f"phase = {RUNNING} AND deadline BETWEEN $2::int8 AND {NOW} {limit}", since
        )
        for phase in (RUNNING, LAPSED):  # the clock has stepped back
            await self._records(
                namespace, f"phase = {phase} AND deadline > {NOW} AND deadline > {NOW} + 2 * lease {limit}"
            )
        if not self._pool.stalled:
            until = min(dropped if full else now, last.deadline if last and len(due) >= _PAGE else now)
            self._swept[namespace] = rounds + 1, until
        return Census(*(await self._query(_CENSUS, namespace))[0])

    async def has_beats(self, namespace: str) -> bool:
        return bool(await self._query(f"SELECT 1 FROM {TABLE} WHERE (key, namespace, slot) = ('', $1, '')", namespace))

    async def vitals(self, namespace: str) -> Vitals:
        with contextlib.suppress(StoreRefused):  # the role may not end backends
            await self._pool.run((_END_LEFTOVERS, [number(int(self._timeout * 1000))]), timeout=self._timeout)
        if self._pool.stalled:
            return Vitals(self._pool.stalled)
        [[(beat,)]] = await self._pool.run((BEAT, [namespace.encode()]), timeout=self._timeout, write=True)
        return Vitals(beats={0: beat})
