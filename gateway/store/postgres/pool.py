"""A process's few connections to PostgreSQL. One of them is never given to a write, so no read waits behind one."""

import asyncio
import re
import ssl
from collections.abc import Callable
from itertools import cycle
from math import ceil
from time import monotonic
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from gateway.aio.tasks import Tasks
from gateway.config.store_url import PostgresUrl, password_in
from gateway.store.batching import fail_unexpectedly
from gateway.store.contract import StoreRefused, StoreUnavailable
from gateway.store.postgres.connection import Connection, Statement, Table
from gateway.store.postgres.schema import BEAT, prepare

CONNECTIONS = 4
# While some connections work and the server refuses another.
_GROW_PAUSE = 1.0
_PROBE_PAUSE = 0.1
_OF_EACH_HOST = ("host", "hostaddr", "port")
# libpq gives no code for a failed login. These decide only whether a gateway stops at its start, or waits.
_MISTAKE = re.compile(
    "authentication failed|does not exist|pg_hba.conf|no password supplied|permission denied for"
    "|no such (user|database)|invalid .*(value|option)|may not be used with|channel binding"
)

# Is told that a connection may be free, or why none can be had.
Waiter = Callable[[StoreUnavailable | None], None]


def _options(dsn: str, timeout: float) -> dict[str, Any]:
    """What we ask of libpq, unless the URL, a service file or the environment says otherwise."""
    # It gathers its options from all three, and then stops at this value, before it connects.
    gathered = psycopg.pq.PGconn.connect_start(make_conninfo(dsn, gssencmode="only gather").encode())
    given = {one.keyword.decode(): one.val.decode() for one in gathered.info if one.val and one.val != one.compiled}
    gathered.finish()
    ours = {"connect_timeout": ceil(timeout), "target_session_attrs": "primary", "keepalives_idle": 60}
    options = ours | {name: given[name] for name in (*ours, *_OF_EACH_HOST) if name in given} | conninfo_to_dict(dsn)
    if (given.get("sslrootcert"), given.get("sslmode")) == ("system", "verify-full"):
        # The OpenSSL in psycopg's wheel doesn't know where the system keeps them.
        options |= {"sslmode": "verify-full", "sslrootcert": ssl.get_default_verify_paths().cafile or "system"}
    return options | {"fallback_application_name": "oncegate", "client_encoding": "UTF8"}


class Pool:
    def __init__(self, url: PostgresUrl, timeout: float, *, allow_volatile: bool) -> None:
        self._where, self._options = url.shown, _options(url.dsn, timeout)
        self._timeout, self._allow_volatile, self._password_file = timeout, allow_volatile, url.password_file
        self._open: set[Connection] = set()  # until each has been closed, so that they never number more
        self._idle: list[Connection] = []
        self._writing: set[Connection] = set()
        self._waiters: dict[Waiter, None] = {}
        self._tasks, self._closing = Tasks(), Tasks()
        self._connecting = self._probing = self._closed = False
        self._grow_at = 0.0
        self.stalled: str | None = None  # why writes fail, until one has worked
        self.lost_connections = 0

    def take(self, waiter: Waiter, *, write: bool) -> Connection | None:
        """If it has none to give, it tells `waiter` when to ask again."""
        if not write or len(self._writing) < (1 if self.stalled else CONNECTIONS - 1):
            if self._idle:
                db = self._idle.pop()
                if write:
                    self._writing.add(db)
                return db
            may_grow = len(self._open) < CONNECTIONS and (not self._open or monotonic() > self._grow_at)
            if may_grow and not self._connecting and not self._closed:
                self._connecting = True
                self._tasks.spawn(self._connect())
        self._waiters[waiter] = None
        return None

    def give_back(self, db: Connection) -> None:
        db.abandon()
        if not db.failure:
            self._writing.discard(db)
            self._idle.append(db)
            if self._waiters:
                self._tell(None)

    def _tell(self, error: StoreUnavailable | None) -> None:
        waiters, self._waiters = self._waiters, {}
        for waiter in waiters:
            waiter(error)

    async def run(self, *statements: Statement, timeout: float, write: bool = False) -> list[Table]:
        """As one transaction."""
        told: asyncio.Queue[StoreUnavailable | None] = asyncio.Queue()
        try:
            async with asyncio.timeout(timeout):
                while not (db := self.take(told.put_nowait, write=write)):
                    if error := await told.get():
                        raise error
        except TimeoutError:
            raise StoreUnavailable(self.why_late(timeout), maybe_applied=False) from None
        finally:
            self._waiters.pop(told.put_nowait, None)
        try:
            db.begin(timeout)
            return await db.commit(*statements)
        finally:
            self.give_back(db)

    def why_late(self, timeout: float) -> str:
        return self.stalled or f"PostgreSQL at {self._where}: no answer within {timeout:g}s"

    async def close(self) -> None:
        self._closed = True
        await self._tasks.cancel()
        for db in list(self._open):
            db.retire()
        await self._closing.wait(1)

    # A connection's life

    async def _connect(self) -> None:
        error = db = None
        place = 0
        try:
            if self._password_file:
                self._options["password"] = password_in(self._password_file)
            opened = await psycopg.AsyncConnection.connect(autocommit=True, **self._options)
            place = self._place_of(opened.info.host, opened.info.port)
            self._open.add(db := Connection(opened, self._where, self._on_failure))
            await prepare(db, self._where, self._timeout, allow_volatile=self._allow_volatile)
            self._idle += [] if db.failure else [db]
        except psycopg.errors.ConnectionTimeout:
            pass  # calls that still have time get another try
        except (psycopg.Error, OSError) as failure:
            error = self._explain(" ".join(str(failure).partition("Multiple connection attempts")[0].split()))
        except StoreUnavailable as failure:
            error, failure.maybe_applied = failure, False
        except Exception as failure:
            fail_unexpectedly([], failure)
            error = StoreUnavailable(f"an unexpected error: {failure!r}", maybe_applied=False)
        self._connecting = False
        # A pooler lets us in though its server is down, so libpq alone would never get past it.
        self._begin_with(place + bool(error and db))
        if error and db:
            db.retire()
        if error and any(not other.failure for other in self._open):
            self._grow_at = monotonic() + _GROW_PAUSE
        else:
            self._tell(error)

    def _place_of(self, host: str, port: int) -> int:
        hosts, ports = (str(self._options.get(name, "")).split(",") for name in ("host", "port"))
        pairs = enumerate(zip(hosts, cycle(ports), strict=False))
        return next((place for place, pair in pairs if pair in ((host, str(port)), (host, ""))), 0)

    def _begin_with(self, place: int) -> None:
        for name in self._options.keys() & _OF_EACH_HOST:
            values = str(self._options[name]).split(",")
            self._options[name] = ",".join(values[place:] + values[:place])

    def _explain(self, reason: str) -> StoreUnavailable:
        if "hot standby mode" in reason and "," not in self._options.get("host", ""):
            return StoreRefused(f"PostgreSQL at {self._where} is a standby. Name the primary in store.url")
        if _MISTAKE.search(reason):
            return StoreRefused(f"PostgreSQL at {self._where} refused the gateway: {reason}")
        return StoreUnavailable(f"PostgreSQL at {self._where}: {reason}", maybe_applied=False)

    def _on_failure(self, db: Connection) -> None:
        self.lost_connections += 1
        if db in self._idle:
            self._idle.remove(db)
        if db in self._writing and not db.lost and not self._closed:
            self.stalled = f"{db.failure}. No write is being confirmed: look at its standby, its locks and its disk"
            if not self._probing:
                self._probing = True
                self._tasks.spawn(self._probe()).add_done_callback(self._probed)
        self._closing.spawn(self._close(db))

    async def _close(self, db: Connection) -> None:
        if not await db.close() or db.read_only:
            for other in list(self._idle):  # each would cost another call to find that out
                other.retire()
        self._open.discard(db)
        self._writing.discard(db)
        self._tell(None)

    async def _probe(self) -> None:
        """Meanwhile new keys are refused at once, and leave nothing to withdraw."""
        while True:
            try:
                await self.run((BEAT, [b""]), timeout=self._timeout, write=True)
                return
            except StoreUnavailable:
                await asyncio.sleep(_PROBE_PAUSE)

    def _probed(self, _: object) -> None:
        self.stalled, self._probing = None, False
        self._tell(None)
