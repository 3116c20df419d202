"""One connection to PostgreSQL. Statements go out together through libpq's pipeline, and cost one round trip.

It keeps nothing between transactions that a pooler such as PgBouncer could hand to another client.
"""

import asyncio
import contextlib
import os
import struct
from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic
from typing import Any

import msgspec
import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGresult

from gateway.aio.alarm import Alarm
from gateway.store.batching import CLOSING
from gateway.store.contract import StoreRefused, StoreUnavailable

Statement = tuple[str, Sequence[bytes]]  # its parameters are in PostgreSQL's binary form
Table = list[tuple[Any, ...]]

# It begins each of our statements, so that a backend which one of them has left behind can be told from all others.
TAG = "/* oncegate */"
_BEGIN: Statement = "BEGIN ISOLATION LEVEL READ COMMITTED", ()
_COMMIT: Statement = "COMMIT", ()
_SETTINGS = {
    "synchronous_commit": "on",
    "client_min_messages": "warning",  # a commit whose wait for the standby is cancelled says so only by a warning
    # Each statement is written to leave one way through an index, so that no plan depends on statistics.
    "enable_seqscan": "off", "enable_bitmapscan": "off", "enable_sort": "off", "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}  # fmt: skip
# The timeouts end the transaction of a gateway that has frozen or been cut off, and so free its keys.
_LOCALLY = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in _SETTINGS.items())
_SET = f"""SELECT WHERE '' = concat({_LOCALLY},
    set_config('statement_timeout', $1, true), set_config('idle_in_transaction_session_timeout', $1, true))"""

_ROWS, _DONE, _SYNC = (int(pq.ExecStatus[name]) for name in ("TUPLES_OK", "COMMAND_OK", "PIPELINE_SYNC"))
_BINARY = [[1] * count for count in range(32)]
_ARRAY = struct.Struct(">5i").pack
_NUMBER = struct.Struct(">iq").pack
_NULL = b"\xff" * 4
_BYTEA, _INT8, _TEXT = 17, 20, 25
_NO_RIGHT, _NO_SUCH_SCHEMA, _READ_ONLY = b"42501", b"3F000", b"25006"


def number(value: int) -> bytes:
    return value.to_bytes(8, signed=True)


def numbers(values: Sequence[int | None]) -> bytes:
    return _ARRAY(1, 1, _INT8, len(values), 1) + b"".join([_NULL if v is None else _NUMBER(8, v) for v in values])


def blobs(values: Sequence[bytes | None], kind: int = _BYTEA) -> bytes:
    elements = [_NULL if v is None else len(v).to_bytes(4) + v for v in values]
    return _ARRAY(1, 1, kind, len(values), 1) + b"".join(elements)


def texts(values: Sequence[str]) -> bytes:
    return blobs([value.encode() for value in values], _TEXT)


class _Part(msgspec.Struct):
    """Statements whose results are awaited together."""

    future: asyncio.Future[list[Table]]
    wanted: deque[bool]  # for each result to come, whether the caller gets it
    commits: bool
    tables: list[Table] = []

    def fail(self, failure: StoreUnavailable) -> None:
        if not self.future.done():
            self.future.set_exception(failure)
            self.future.exception()  # nobody awaits a later part once an earlier one has failed


class Connection:
    """After any failure it is of no more use, and `failure` says why."""

    def __init__(
        self, db: psycopg.AsyncConnection[Any], where: str, on_failure: Callable[["Connection"], None]
    ) -> None:
        self._db, self._pq, self._where, self._on_failure = db, db.pgconn, where, on_failure
        self._loop = asyncio.get_running_loop()
        self._rows = Transformer(db)
        self._parts: deque[_Part] = deque()
        self._opening: list[Statement] = []
        self._alarm, self._timeout = Alarm(self._give_up), 0.0
        self._warning = ""
        self._socket = self._pq.socket
        self._prepared: dict[str, bytes] | None = None
        self.failure: StoreUnavailable | None = None
        self.lost = False  # it ended by itself, and did not refuse or fail to answer
        self.read_only = False
        db.add_notice_handler(self._on_notice)
        self._pq.enter_pipeline_mode()
        self._loop.add_reader(self._socket, self._receive)

    def is_pooled(self, backend: int) -> bool:
        """A pooler makes up the process id that it gives at login."""
        return backend != self._pq.backend_pid

    def keep_plans(self) -> None:
        """Planning is most of a statement's cost."""
        self._prepared = {}

    def begin(self, timeout: float) -> None:
        """It goes out with the next statements."""
        self._opening = [_BEGIN, (_SET, (b"%d" % max(timeout * 1000, 1),))]
        self._timeout, self._warning = timeout, ""
        self._alarm.set(monotonic() + timeout)

    def ahead(self, *statements: Statement) -> asyncio.Future[list[Table]]:
        """These go out with the next statements, and are answered without waiting for them."""
        return self._send(statements, sync=False, commits=False)

    def ask(self, *statements: Statement) -> asyncio.Future[list[Table]]:
        return self._send(statements, sync=True, commits=False)

    def commit(self, *statements: Statement) -> asyncio.Future[list[Table]]:
        return self._send(statements, sync=True, commits=True)

    def _send(self, statements: Sequence[Statement], *, sync: bool, commits: bool) -> asyncio.Future[list[Table]]:
        part = _Part(self._loop.create_future(), deque(), commits)
        if self.failure:
            part.fail(StoreUnavailable(str(self.failure), maybe_applied=False))
            return part.future
        self._parts.append(part)
        opening, self._opening = self._opening, []
        try:
            for some, wanted in ((opening, False), (statements, True), ((_COMMIT,) * commits, False)):
                for sql, values in some:
                    self._queue(sql, values, part.wanted)
                    part.wanted.append(wanted)
            if sync:
                part.wanted.append(False)
                self._pq.pipeline_sync()
                if self._pq.flush():
                    self._loop.add_writer(self._socket, self._flush)
            else:
                self._pq.send_flush_request()
        except psycopg.Error as error:
            self._lose(str(error))
        return part.future

    def _queue(self, sql: str, values: Sequence[bytes], results: deque[bool]) -> None:
        if self._prepared is None:
            self._pq.send_query_params(f"{TAG} {sql}".encode(), values, None, _BINARY[len(values)], 1)
            return
        if (name := self._prepared.get(sql)) is None:
            name = self._prepared[sql] = b"oncegate_%b" % os.urandom(8).hex().encode()  # no other client's
            self._pq.send_prepare(name, f"{TAG} {sql}".encode())
            results.append(False)
        self._pq.send_query_prepared(name, values, _BINARY[len(values)], 1)

    def _flush(self) -> None:
        try:
            if not self._pq.flush():
                self._loop.remove_writer(self._socket)
        except psycopg.Error as error:
            self._lose(str(error))
        else:
            self._receive()  # libpq reads while it writes

    def _receive(self) -> None:
        connection, parts = self._pq, self._parts
        try:
            connection.consume_input()
            while not connection.is_busy() and parts:
                if (result := connection.get_result()) is None:
                    continue
                part, status = parts[0], result.status
                if status != _ROWS and status != _DONE and status != _SYNC:
                    self._refused(result)
                    return
                if part.wanted.popleft():
                    part.tables.append(self._table(result))
                if not part.wanted:
                    self._finish(part)
        except psycopg.Error as error:
            self._lose(str(error))

    def _table(self, result: PGresult) -> Table:
        if not (count := result.ntuples):
            return []
        self._rows.set_pgresult(result)
        return self._rows.load_rows(0, count, tuple)

    def _finish(self, part: _Part) -> None:
        if part.commits:
            self._alarm.due = inf
            if self._warning:
                self._fail(f"a commit is not confirmed: {self._warning}")
                return
        self._parts.popleft()
        if not part.future.done():
            part.future.set_result(part.tables)

    def _on_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        if notice.severity_nonlocalized == "WARNING":
            self._warning = notice.message_primary or "a warning"

    # Failures

    def _refused(self, result: PGresult) -> None:
        field = result.error_field
        code, message = field(pq.DiagnosticField.SQLSTATE), field(pq.DiagnosticField.MESSAGE_PRIMARY)
        reason = (message or result.error_message).decode(errors="replace")
        if field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) != b"ERROR" or not code:
            self._lose(reason)
        elif code in (_NO_RIGHT, _NO_SUCH_SCHEMA):
            self._fail(reason, StoreRefused(f"PostgreSQL at {self._where} refused the gateway: {reason}"))
        else:
            self.read_only = code == _READ_ONLY
            part = self._parts[0]
            self._fail(reason, rolled_back=not part.commits or any(part.wanted))

    def _lose(self, reason: str) -> None:
        self.lost = True
        self._fail(" ".join(reason.split()))

    def _give_up(self) -> None:
        self._fail(f"no answer within {self._timeout:g}s")

    def _fail(self, reason: str, failure: StoreUnavailable | None = None, *, rolled_back: bool = False) -> None:
        if self.failure:
            return
        doubt = not rolled_back and any(part.commits for part in self._parts)
        self.failure = failure or StoreUnavailable(f"PostgreSQL at {self._where}: {reason}", maybe_applied=doubt)
        self._alarm.close()
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        while self._parts:
            self._parts.popleft().fail(self.failure)
        self._on_failure(self)

    def abandon(self) -> None:
        """Unless it is between transactions and well."""
        if self._alarm.due != inf:
            self.retire()

    def retire(self) -> None:
        self._lose("the connection was closed")

    async def close(self) -> bool:
        """Returns whether the server could be reached. A backend that waits for a standby outlives its client."""
        try:
            with contextlib.suppress(psycopg.Error):
                await self._db.cancel_safe(timeout=CLOSING)
                return True
            return False
        finally:
            self._pq.finish()
