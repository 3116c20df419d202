"""The SQLite file, and the thread that commits batches to it."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic
from typing import Any

from gateway.store.batching import Batcher, StoreCall, fail
from gateway.store.contract import StoreRefused, StoreUnavailable, Unreadable
from gateway.store.sqlite.schema import is_busy, prepare
from gateway.store.sqlite.transaction import NeedsWrite, Transaction

# Short, so that replays are read between two tries for the write lock.
_BUSY_TIMEOUT = 0.02

Op = tuple[Callable[..., Any], tuple[Any, ...]]  # a method of Transaction, and its arguments

_AGAIN = object()


class Database(Batcher[Op]):
    def __init__(self, path: Path, timeout: float) -> None:
        super().__init__(timeout)
        self._path = path
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._db: sqlite3.Connection | None = None
        self._committing: asyncio.Task[None] | None = None
        self._locked = False

    async def open(self) -> None:
        give_up = monotonic() + self.timeout
        while True:
            try:
                await asyncio.wrap_future(self._thread.submit(self._connection))
                return
            except sqlite3.Error as error:
                if not is_busy(error):
                    raise StoreRefused(f"can't use {self._path} as the store: {error}") from None
                if monotonic() > give_up:
                    raise StoreUnavailable(f"{self._path} is locked by another program") from None
                await asyncio.sleep(_BUSY_TIMEOUT)
            except OSError as error:
                raise StoreRefused(f"can't use {self._path} as the store: {error.strerror}") from None

    async def close(self) -> None:
        await self._stop()
        if self._committing:
            await self._committing
        if self._db:
            await asyncio.wrap_future(self._thread.submit(self._db.close))
        self._thread.shutdown(wait=False)

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            if not self._path.exists():
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
            prepare(self._path, _BUSY_TIMEOUT)
            db = sqlite3.connect(self._path, timeout=_BUSY_TIMEOUT, isolation_level=None)
            try:
                self._configure(db)
            except BaseException:
                db.close()
                raise
            self._db = db
        return self._db

    def _configure(self, db: sqlite3.Connection) -> None:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS, fsync alone stops at the drive's cache
        db.execute("PRAGMA journal_size_limit = 67108864")
        db.execute("PRAGMA cache_size = -16000")  # KiB: the upper levels of the index of some millions of keys

    def _dispatch(self) -> None:
        self._committing = self._committing or asyncio.create_task(self._commit_batches())

    async def _commit_batches(self) -> None:
        while batch := self._take():
            try:
                await self._commit(batch)
            except Exception as error:
                if self._db is None:  # it could not be opened, so nothing was applied
                    for call in batch:
                        call.sent_at = None
                fail(batch, str(error))
            self._forget_answered()
            await asyncio.sleep(0)  # those just answered may have a next call, which can then share a commit
        self._committing = None

    async def _commit(self, batch: list[StoreCall[Op]]) -> None:
        now = monotonic()
        for call in batch:
            call.sent_at = now
        results = await asyncio.wrap_future(self._thread.submit(self._transact, [call.op for call in batch]))
        self._locked = any(result is _AGAIN for result in results)
        again, last_try = [], monotonic() + 5 * _BUSY_TIMEOUT
        for call, result in zip(batch, results, strict=True):
            if result is not _AGAIN:
                call.answer(result)
                continue
            call.sent_at = None
            if call.deadline > last_try:  # a call that ran out in the thread would have to be withdrawn
                again.append(call)
        self._queue[:0] = again

    def _why_late(self) -> str:
        return "the database is locked" if self._locked else super()._why_late()

    def _transact(self, ops: list[Op]) -> list[Any]:
        db = self._connection()
        try:
            return self._write(db, ops)
        except sqlite3.Error as error:
            if is_busy(error):
                return self._read(db, ops, _AGAIN)
            if len(ops) > 1 and error.sqlite_errorcode != sqlite3.SQLITE_CORRUPT:
                # On a nearly full disk, one large response must not keep a release from landing.
                return [self._transact([op])[0] for op in ops]
            return self._read(db, ops, StoreUnavailable(str(error)))

    def _write(self, db: sqlite3.Connection, ops: list[Op]) -> list[Any]:
        db.execute("BEGIN IMMEDIATE")
        with db:
            transaction = Transaction(db, writable=True)
            return [_apply(transaction, op, None) for op in ops]

    def _read(self, db: sqlite3.Connection, ops: list[Op], otherwise: object) -> list[Any]:
        """Replays need no write, so they work on a locked file or a full disk."""
        db.execute("BEGIN")
        with db:
            transaction = Transaction(db, writable=False)
            return [_apply(transaction, op, otherwise) for op in ops]


def _apply(transaction: Transaction, op: Op, otherwise: object) -> Any:
    try:
        return op[0](transaction, *op[1])
    except NeedsWrite:
        return otherwise
    except Unreadable as error:
        return error
