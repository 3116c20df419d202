"""The SQLite file, and the thread that commits batches to it."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic
from typing import Any

from gateway.store.batching import Batcher, Call
from gateway.store.contract import FORMAT_VERSION, StoreRefused, StoreUnavailable, Unreadable
from gateway.store.sqlite.table import SCHEMA, NeedsWrite, Table

_APPLICATION_ID = int.from_bytes(b"OnGa")
# Short, so that replays are read between two tries for the write lock.
_BUSY_TIMEOUT = 0.02

Op = tuple[Callable[..., Any], tuple[Any, ...]]  # a method of Table, and its arguments

_AGAIN = object()


class Database(Batcher[Op]):
    def __init__(self, path: Path, timeout: float) -> None:
        super().__init__(timeout)
        self._path = path
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._db: sqlite3.Connection | None = None

    async def open(self) -> None:
        give_up = monotonic() + self.timeout
        while True:
            try:
                await asyncio.wrap_future(self._thread.submit(self._connection))
                return
            except sqlite3.Error as error:
                if not _is_busy(error):
                    raise StoreRefused(f"can't use {self._path} as the store: {error}") from None
                if monotonic() > give_up:
                    raise StoreUnavailable(f"{self._path} is locked by another program") from None
                await asyncio.sleep(_BUSY_TIMEOUT)
            except OSError as error:
                raise StoreRefused(f"can't use {self._path} as the store: {error.strerror}") from None

    async def close(self) -> None:
        await self._stop()
        if self._db:
            await asyncio.wrap_future(self._thread.submit(self._db.close))
        self._thread.shutdown(wait=False)

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            if not self._path.exists():
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
            db = sqlite3.connect(self._path, timeout=_BUSY_TIMEOUT, isolation_level=None)
            try:
                self._prepare(db)
            except BaseException:
                db.close()
                raise
            self._db = db
        return self._db

    def _prepare(self, db: sqlite3.Connection) -> None:
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION_ID:
            raise StoreRefused(f"{self._path} is another program's database; name a new file in store.url")
        if tables and version != FORMAT_VERSION:
            raise StoreRefused(f"{self._path} has format {version}, from a newer Oncegate; this one reads format 1")
        if not tables:
            self._path.chmod(0o600)  # it may have been made empty by hand
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS, fsync alone stops at the drive's cache
        db.execute("PRAGMA journal_size_limit = 67108864")
        db.execute("PRAGMA cache_size = -16000")  # KiB: the upper levels of the index of some millions of keys
        if not tables:
            db.executescript(
                f"BEGIN IMMEDIATE; {SCHEMA} PRAGMA application_id = {_APPLICATION_ID};"
                f"PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
            )

    async def _execute(self, batch: list[Call[Op]]) -> None:
        for call in batch:
            call.sent = True
        results = await asyncio.wrap_future(self._thread.submit(self._transact, [call.op for call in batch]))
        last_try = monotonic() + 5 * _BUSY_TIMEOUT
        for call, result in zip(batch, results, strict=True):
            call.sent = False
            if result is not _AGAIN:
                call.answer(result)
            elif call.deadline < last_try:
                call.answer(StoreUnavailable("the database is locked", maybe_applied=False))

    def _transact(self, ops: list[Op]) -> list[Any]:
        db = self._connection()
        try:
            return self._write(db, ops)
        except sqlite3.Error as error:
            if _is_busy(error):
                return self._read(db, ops, _AGAIN)
            if len(ops) > 1 and error.sqlite_errorcode != sqlite3.SQLITE_CORRUPT:
                # On a nearly full disk, one large response must not keep a release from landing.
                return [self._transact([op])[0] for op in ops]
            return self._read(db, ops, StoreUnavailable(str(error)))

    def _write(self, db: sqlite3.Connection, ops: list[Op]) -> list[Any]:
        db.execute("BEGIN IMMEDIATE")
        with db:
            table = Table(db, writable=True)
            return [_apply(table, op, None) for op in ops]

    def _read(self, db: sqlite3.Connection, ops: list[Op], otherwise: object) -> list[Any]:
        """Replays need no write, so they work on a locked file or a full disk."""
        db.execute("BEGIN")
        with db:
            table = Table(db, writable=False)
            return [_apply(table, op, otherwise) for op in ops]


def _apply(table: Table, op: Op, otherwise: object) -> Any:
    try:
        return op[0](table, *op[1])
    except NeedsWrite:
        return otherwise
    except Unreadable as error:
        return error


def _is_busy(error: sqlite3.Error) -> bool:
    return error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
