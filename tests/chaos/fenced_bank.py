"""A bank on PostgreSQL with a fence. It can be told to die at a point of its transaction, or to run requests late."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import time

import psycopg
import uvloop

from tests.chaos.bank import Bank

TABLES = [
    "CREATE TABLE attempts (id text PRIMARY KEY, acted boolean NOT NULL, response text NOT NULL DEFAULT '{}')",
    "CREATE TABLE ledger (execution text NOT NULL)",
]
_INSERT = "INSERT INTO attempts VALUES (%s, %s, %s) ON CONFLICT DO NOTHING"


class FencedBank(Bank):
    def __init__(self, journal, url, only_looks):
        super().__init__(journal)
        self._url = url
        self._only_looks = only_looks  # a broken fence, for the test that the checker can fail
        self._idle = []
        self._room = asyncio.Semaphore(40)
        self._die_at = None
        self._late_until = 0

    @contextlib.asynccontextmanager
    async def _connection(self):
        # This server is never crashed, so it need not wait for its disk.
        options = {"autocommit": True, "options": "-c synchronous_commit=off"}
        db = self._idle.pop() if self._idle else await psycopg.AsyncConnection.connect(self._url, **options)
        yield db
        self._idle.append(db)

    def _pass(self, point):
        if self._die_at == point:
            os.kill(os.getpid(), signal.SIGKILL)

    async def control(self, target, body):
        if target == "/settle":
            return await self._settle(json.loads(body)["attempt"])
        if target == "/late":
            self._late_until = time.monotonic() + 0.5
        else:
            self._die_at = target.removeprefix("/die/")
        return {}

    async def _settle(self, attempt):
        async with self._connection() as db:
            if not self._only_looks:
                await db.execute(_INSERT, [attempt, False, "{}"])
            rows = await db.execute("SELECT acted, response FROM attempts WHERE id = %s", [attempt])
            acted, response = await rows.fetchone() or (False, "{}")
        return {"attempt": attempt, "acted": acted, **json.loads(response)}

    async def act(self, got, plan, execution, response, writer):
        attempt, (status, headers, body) = got["oncegate-attempt"], response
        echo = [("Oncegate-Attempt", attempt)]
        if time.monotonic() < self._late_until:  # as if a proxy had lost the connection, with the request in a queue
            writer.transport.abort()
            await asyncio.sleep(int(execution, 16) % 1000 / 1000)
        self._pass("before")
        saved = {"status": status, "headers": [": ".join(header) for header in headers], "body": body.decode()}
        async with self._room, self._connection() as db, db.transaction(force_rollback=status != 201):
            if not (await db.execute(_INSERT, [attempt, True, json.dumps(saved)])).rowcount:
                return 409, [("Oncegate-Outcome", "unknown"), *echo], b"late"
            await db.execute("INSERT INTO ledger VALUES (%s)", [execution])
            self._pass("inside")
            await asyncio.sleep(plan["delay"])
        self._pass("after")
        return status, headers + echo, body


if __name__ == "__main__":
    port, journal, url, fence = sys.argv[1:]
    uvloop.run(FencedBank(journal, url, fence == "only-looks").serve(int(port)))
