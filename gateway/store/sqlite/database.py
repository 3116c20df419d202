"""The SQLite file, and the thread that commits batches to it."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from gateway.store.batching import Batcher, StoreCall, fail, fail_unexpectedly
from gateway.store.contract import LARGE_TIMEOUTS, StoreRefused, StoreUnavailable
from gateway.store.rows import Operation
from gateway.store.sqlite.schema import is_busy, prepare
from gateway.store.sqlite.thread import CallThread
from gateway.store.sqlite.transaction import Transaction, Work
from gateway.store.sqlite.writer_lock import WriterLock

T = TypeVar("T")

# Short, so that replays are read between two tries for the write lock.
_BUSY_TIMEOUT = 0.02
_MEASURE_EVERY = 1.0
_AGAIN = object()  # the result of a call that must wait for the lock


class Database(Batcher[Work]):
    def __init__(self, path: Path, timeout: float) -> None:
        super().__init__(timeout)
        self._path = path
        self._thread = CallThread("sqlite")
        self._db: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None  # the event loop's
        self._committing: asyncio.Task[None] | None = None
        self._locked = False
        self._writer = WriterLock(path)
        self._measured_at = 0.0
        self.fullness: float | None = None

    async def open(self) -> None:
        give_up = monotonic() + self.timeout
        while True:
            try:
                await self._in_thread(self._connection)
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
        if self._reader:
            self._reader.close()
        if self._db:
            await self._in_thread(self._db.close)
        self._writer.close()
        self._thread.close()

    def _in_thread(self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return self._thread.call(partial(function, *arguments))

    def if_completed(self, operation: Operation) -> Any:
        """Its result if its key has one record, which is completed and stays as it is. Otherwise None.

        That is one read, which waits for no lock and no fsync, and costs less than the way to the thread and back.
        """
        if not self._db:
            return None
        try:
            self._reader = self._reader or sqlite3.connect(f"{self._path.as_uri()}?mode=ro", timeout=0, uri=True)
            result = Transaction(self._reader, writable=False).if_completed(operation)
        except sqlite3.Error:
            return None
        return result if result is not None and self._file == _identity(self._path) else None

    async def rewrite(self) -> None:
        """Only this leaves no old copy of a row. `secure_delete` misses those that have moved between pages."""
        for statement in ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"):
            give_up = monotonic() + LARGE_TIMEOUTS * self.timeout
            while trouble := await self._in_thread(self._maintain, statement):
                if monotonic() > give_up:
                    raise StoreUnavailable(f"the file may still have what was erased, so erase it again: {trouble}")
                await asyncio.sleep(_BUSY_TIMEOUT)

    def _maintain(self, statement: str) -> str | None:
        """Why it has to be tried again, if it has."""
        try:
            db = self._connection()
            with self._writer.turn(_BUSY_TIMEOUT) as ours:
                busy = not ours or any(row[0] for row in db.execute(statement).fetchall())
        except sqlite3.Error as error:
            return str(error)
        return "the database is in use" if busy else None

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            if not self._path.exists():
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
            prepare(self._path, _BUSY_TIMEOUT)
            db = sqlite3.connect(self._path, timeout=_BUSY_TIMEOUT, isolation_level=None)
            try:
                self._configure(db)
                self._writer.open()
            except BaseException:
                db.close()
                raise
            self._db, self._file = db, _identity(self._path)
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
        try:
            while batch := self._take():
                try:
                    await self._commit(batch)
                except (sqlite3.Error, OSError, StoreUnavailable) as error:
                    if self._db is None:  # it could not be opened, so nothing was applied
                        for call in batch:
                            call.sent_at = None
                    fail(batch, str(error))
                except Exception as error:
                    fail_unexpectedly(batch, error)
                self._forget_answered()
                await asyncio.sleep(0)  # those just answered may have a next call, which can then share a commit
        finally:
            self._committing = None

    async def _commit(self, batch: list[StoreCall[Work]]) -> None:
        now = monotonic()
        for call in batch:
            call.sent_at = now
        results = await self._in_thread(self._transact, [call.op for call in batch])
        again = []
        for call, result in zip(batch, results, strict=True):
            if result is _AGAIN:
                call.sent_at = None
                again.append(call)
            else:
                call.answer(result)
        self._locked = bool(again)
        # A call that ran out in the thread would have to be withdrawn, so one that is nearly out is not tried again.
        last_try = monotonic() + 5 * _BUSY_TIMEOUT
        self._queue[:0] = [call for call in again if call.deadline > last_try]

    def _why_late(self) -> str:
        return "the database is locked" if self._locked else super()._why_late()

    def _transact(self, ops: list[Work]) -> list[Any]:
        db = self._connection()
        if self._file != _identity(self._path):  # other processes would use another file, and run our keys again
            reason = f"{self._path} has been deleted or replaced while it was in use. Restart the gateway"
            return [StoreUnavailable(reason, maybe_applied=False) for _ in ops]
        self._measure(db)
        with self._writer.turn(_BUSY_TIMEOUT) as ours:
            return self._write_or_read(db, ops) if ours else self._read(db, ops, _AGAIN)

    def _write_or_read(self, db: sqlite3.Connection, ops: list[Work]) -> list[Any]:
        try:
            return self._write(db, ops)
        except sqlite3.Error as error:
            if is_busy(error):
                return self._read(db, ops, _AGAIN)
            if len(ops) > 1 and error.sqlite_errorcode != sqlite3.SQLITE_CORRUPT:
                # On a nearly full disk, one large response must not keep a release from landing.
                return [self._write_or_read(db, [op])[0] for op in ops]
            return self._read(db, ops, StoreUnavailable(str(error)))

    def _write(self, db: sqlite3.Connection, ops: list[Work]) -> list[Any]:
        db.execute("BEGIN IMMEDIATE")
        with db:
            transaction = Transaction(db, writable=True)
            return [transaction.apply(op, None) for op in ops]

    def _read(self, db: sqlite3.Connection, ops: list[Work], otherwise: object) -> list[Any]:
        """Replays need no write, so they work on a locked file or a full disk."""
        db.execute("BEGIN")
        with db:
            transaction = Transaction(db, writable=False)
            return [transaction.apply(op, otherwise) for op in ops]

    def _measure(self, db: sqlite3.Connection) -> None:
        """The share that records take of the room that they could have."""
        if monotonic() > self._measured_at + _MEASURE_EVERY:
            self._measured_at = monotonic()
            with contextlib.suppress(sqlite3.Error, OSError):
                query = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_freelist_count"
                size, pages, unused = db.execute(query).fetchone()
                self.fullness = (pages - unused) * size / (pages * size + shutil.disk_usage(self._path).free)


def _identity(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None
