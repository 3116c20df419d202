"""An Oncegate fence for SQLAlchemy 2, under FastAPI or Flask. `oncegate example fence-table` prints its table.
It needs SQLAlchemy 2.0.43 or later, and was tested with SQLAlchemy 2.1, FastAPI 0.170 and Flask 3.1.

    fence = Fence(engine, token=os.environ["SETTLE_TOKEN"], paths=r"/orders(/|$)")
    app.add_middleware(fence.asgi)           # FastAPI, after all other middleware; the engine may be async
    app.wsgi_app = fence.wsgi(app.wsgi_app)  # Flask

With Flask-SQLAlchemy, take the engine in a block: `with app.app_context(): engine = db.engine`. A statement is known
by its request's context, so start threads with `asyncio.to_thread` or `contextvars.copy_context().run`.

It answers POST /oncegate/settle. `paths` must match only handlers that do all their work through that engine. A keyed
request is one transaction, with the attempt's row and the response. The handler's own become savepoints. The response
is kept back until the request has wholly ended, which in FastAPI includes its background tasks.

Send a job to a queue with `after_commit(send)` from this file. A session's own after_commit event comes too early.
"""

import base64
import hmac
import json
import logging
import re
from contextvars import ContextVar
from http.client import responses
from types import SimpleNamespace

from sqlalchemy import Engine, event, text
from sqlalchemy.util import greenlet_spawn

SETTLE_PATH = "/oncegate/settle"
INSERT = {
    "postgresql": "INSERT INTO oncegate_attempts (id, acted) VALUES (:id, :acted) ON CONFLICT DO NOTHING",
    **dict.fromkeys(("mariadb", "mysql"), "INSERT IGNORE INTO oncegate_attempts (id, acted) VALUES (:id, :acted)"),
}
SAVE = "UPDATE oncegate_attempts SET response = :response WHERE id = :id AND acted AND response = '{}'"
READ = "SELECT acted, concat(response) FROM oncegate_attempts WHERE id = :id"
# The gateway releases a key after these, so they must leave no work behind.
ROLLED_BACK = {401, 403, 405, 411, 412, 413, 414, 415, 419, 421, 425, 426, 428, 429, 431, *range(500, 600)}
AUTOCOMMIT = "The fence needs an engine with transactions, and this one is in AUTOCOMMIT mode"
SHUT_OUT = 409, [("Oncegate-Outcome", "unknown")], b""
QUOTED = re.compile(r"'[^']*'|--[^\n]*|/\*.*?\*/|(\$\w*\$).*?\1", re.S)
# From CREATE on, these commit by the way in MariaDB. There, a procedure may commit too.
ENDS = re.compile(r"(^|;)\s*(BEGIN|START|COMMIT|END|ABORT|ROLLBACK(?!\s+TO)|CREATE|ALTER|DROP|TRUNCATE|RENAME)\b", re.I)
CALLS = re.compile(r"(^|;)\s*(CALL|EXECUTE|LOCK)\b", re.I)
READS = re.compile(r"""\s*SELECT\b(?!.*\bFOR\s).*?\bFROM\s+[\w."`]+(?![\w."`]*\s*\()""", re.I | re.S)

current = ContextVar("attempt", default=None)


def _refuse(attempt, need):
    """The request fails even if its handler catches this, since a part of its work would be missing."""
    attempt.refusal = RuntimeError(f"The fence needs {need}")
    raise attempt.refusal


class Nested:
    """What a handler takes for a connection of the pool. It has a savepoint from its first write on."""

    def __init__(self, attempt):
        self.attempt, self.real = attempt, attempt.db.connection

    def __getattr__(self, name):
        if name in ("dbapi_connection", "driver_connection"):
            _refuse(self.attempt, "the engine's own isolation level, and no use of the driver")
        return getattr(self.real, name)

    def before(self, statement):
        self.attempt.used = True
        statement = QUOTED.sub(" ", statement)
        if ENDS.search(statement) or (self.attempt.db.dialect.name != "postgresql" and CALLS.search(statement)):
            _refuse(self.attempt, "commit() and rollback(), and no SQL that may end its transaction")
        if self.attempt.writer is not self and not READS.match(statement):
            if self.attempt.writer:
                _refuse(self.attempt, "one transaction to write at a time")
            self.attempt.db.exec_driver_sql("SAVEPOINT handler")
            self.attempt.writer = self

    def commit(self):
        if self.attempt.writer is self:
            try:
                self.attempt.db.exec_driver_sql("RELEASE SAVEPOINT handler")
                self.attempt.writer = None
            except Exception:  # one of its statements has failed, so it can only roll back
                self.rollback()

    def rollback(self, **_):
        if self.attempt.writer is self:
            self.attempt.db.exec_driver_sql("ROLLBACK TO SAVEPOINT handler")
            self.attempt.db.exec_driver_sql("RELEASE SAVEPOINT handler")
            self.attempt.writer = None

    close = _close_special = rollback


def after_commit(hook):
    """Calls it once the request's work has been committed. With no key that is at once, so commit first."""
    attempt = current.get()
    if attempt and not attempt.committed:
        attempt.hooks.append(hook)
    else:
        hook()


def _attempt_on(engine):
    attempt = current.get()
    return attempt if attempt and not attempt.db.closed and attempt.db.engine.pool is engine.pool else None


def _raw_connection(engine, from_the_pool=Engine.raw_connection):
    return Nested(attempt) if (attempt := _attempt_on(engine)) else from_the_pool(engine)


def _echo(name, attempt, status, headers):
    """A success that has not used the transaction has gone round it. With no echo, the gateway stops trusting us."""
    stated = any(header.lower() == "oncegate-outcome" for header, _ in headers)
    escaped = status < 300 and status != 202 and not stated and not attempt.used
    return headers if escaped else [*headers, ("Oncegate-Attempt", name)]


Engine.raw_connection = _raw_connection


@event.listens_for(Engine, "before_cursor_execute")
def _before_statement(connection, cursor, statement, *_):
    if isinstance(connection.connection, Nested):
        connection.connection.before(statement)
    elif (attempt := _attempt_on(connection.engine)) and connection is not attempt.db:
        _refuse(attempt, "each request to have a session of its own, and no older connection")


class Fence:
    def __init__(self, engine, token, paths):
        self.engine, self.token, self.paths = getattr(engine, "sync_engine", engine), token, re.compile(paths)
        self.insert = text(INSERT[engine.dialect.name])
        levels = self.engine.dialect._on_connect_isolation_level, engine.get_execution_options().get("isolation_level")
        if "AUTOCOMMIT" in (str(level).upper() for level in levels):
            raise ValueError(AUTOCOMMIT)

    async def call(self, step, *arguments):
        import anyio

        if self.engine.dialect.is_async:
            return await greenlet_spawn(step, *arguments)
        # A thread of its own: in a shared pool, those who wait for a connection could keep out those who hold one.
        return await anyio.to_thread.run_sync(step, *arguments, limiter=anyio.CapacityLimiter(1))

    def begin(self, name):
        """None if the attempt has been settled, or has come twice."""
        db = self.engine.connect()
        try:
            if db.dialect.detect_autocommit_setting(db.connection.dbapi_connection):  # as through connect_args
                raise RuntimeError(AUTOCOMMIT)
            if db.dialect.name != "postgresql" and db.default_isolation_level == "REPEATABLE READ":
                # Or else all the handler's transactions would read the one snapshot of its first statement.
                db.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
            if db.execute(self.insert, {"id": name, "acted": True}).rowcount:
                return SimpleNamespace(id=name, db=db, writer=None, used=False, refusal=None, hooks=[], committed=False)
        except BaseException:
            db.close()
            raise
        return db.close()

    def finish(self, attempt, response):
        with attempt.db as db:  # which rolls back what is not committed
            if response and response[0] not in ROLLED_BACK:
                if attempt.refusal:
                    raise attempt.refusal
                if attempt.writer:
                    attempt.writer.rollback()
                lines = [f"{name}: {value}" for name, value in response[1]]
                saved = {"status": response[0], "headers": lines, "body_base64": base64.b64encode(response[2]).decode()}
                if not db.execute(text(SAVE), {"id": attempt.id, "response": json.dumps(saved)}).rowcount:
                    raise RuntimeError("The fence's transaction has been rolled back")
                db.commit()
                attempt.committed = True
        for hook in attempt.hooks if attempt.committed else ():
            try:
                hook()
            except Exception:
                logging.exception("A hook failed after the commit")

    def settle(self, authorization, question):
        if not self.token or not hmac.compare_digest(authorization.encode(), f"Bearer {self.token}".encode()):
            return 401, [], b""
        asked = json.loads(question)
        if not self.paths.match(asked["path"]):
            return 404, [], b""
        with self.engine.connect() as db:
            # This waits for an open transaction, and shuts out a late one.
            db.execute(self.insert, {"id": asked["attempt"], "acted": False})
            db.commit()
            acted, response = db.execute(text(READ), {"id": asked["attempt"]}).one()
        answer = {"attempt": asked["attempt"], "acted": bool(acted), **json.loads(response)}
        return 200, [("Content-Type", "application/json")], json.dumps(answer).encode()

    def wsgi(self, app):
        from werkzeug.test import run_wsgi_app
        from werkzeug.wsgi import get_input_stream

        def run(environ, attempt):
            before, response = current.set(attempt), None
            try:
                body, status, headers = run_wsgi_app(app, environ, buffered=True)
                response = int(status[:3]), list(headers), b"".join(body)
            finally:
                current.reset(before)
                self.finish(attempt, response)
            return response

        def fenced(environ, start_response):
            if name := environ.get("HTTP_ONCEGATE_ATTEMPT"):
                status, headers, body = run(environ, attempt) if (attempt := self.begin(name)) else SHUT_OUT
                headers = _echo(name, attempt, status, headers)
            elif environ["PATH_INFO"] == SETTLE_PATH:
                question = get_input_stream(environ).read(65536)
                status, headers, body = self.settle(environ.get("HTTP_AUTHORIZATION", ""), question)
            else:
                return app(environ, start_response)
            start_response(f"{status} {responses.get(status, 'Unknown')}", headers)
            return [body]

        return fenced

    def asgi(self, app):
        from starlette.requests import Request

        async def run(scope, receive, attempt):
            before, response, sent = current.set(attempt), None, []

            async def keep(message):
                sent.append(message)

            try:
                await app({**scope, "extensions": {}}, receive, keep)  # to its end, where a dependency may commit
                headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in sent[0]["headers"]]
                response = sent[0]["status"], headers, b"".join(message.get("body", b"") for message in sent)
            finally:
                current.reset(before)
                await self.call(self.finish, attempt, response)
            return response

        async def fenced(scope, receive, send):
            request = Request(scope, receive) if scope["type"] == "http" else None
            if request and (name := request.headers.get("oncegate-attempt")):
                attempt = await self.call(self.begin, name)
                status, headers, body = await run(scope, receive, attempt) if attempt else SHUT_OUT
                headers = _echo(name, attempt, status, headers)
            elif request and scope["path"] in (SETTLE_PATH, scope.get("root_path", "") + SETTLE_PATH):
                authorization = request.headers.get("authorization", "")
                status, headers, body = await self.call(self.settle, authorization, await request.body())
            else:
                return await app(scope, receive, send)
            headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            return await send({"type": "http.response.body", "body": body})

        return fenced
