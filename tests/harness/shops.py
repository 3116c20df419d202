"""The apps that run the very fences under examples/. Each takes `POST /orders` with `{"item": "..."}`.

`?how=` picks a handler, from HANDLERS in tests/fences/test_conformance.py. With `?stall=`, the request waits at that
point while the file `stall` exists.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

from tests.harness import client, gateway
from tests.harness.apps import Go, Gunicorn, Node, PhpFpm, Puma, Uvicorn
from tests.harness.processes import ROOT

TOKEN = "the-fence-token"
POSTGRES_TABLES = """
    CREATE TABLE orders (id serial PRIMARY KEY, item text);
    CREATE TABLE customers (name text PRIMARY KEY);
    CREATE TABLE coupons (code text UNIQUE DEFERRABLE INITIALLY DEFERRED);
    INSERT INTO customers VALUES ('ann');
    INSERT INTO coupons VALUES ('used');
    CREATE FUNCTION place(text) RETURNS int LANGUAGE sql AS 'INSERT INTO orders (item) VALUES ($1) RETURNING id'
"""
MARIADB_TABLES = """
    CREATE TABLE orders (id serial PRIMARY KEY, item text);
    CREATE TABLE customers (name varchar(20) PRIMARY KEY);
    INSERT INTO customers VALUES ('ann');
    CREATE FUNCTION place(what text) RETURNS int
        BEGIN INSERT INTO orders (item) VALUES (what); RETURN last_insert_id(); END;
    CREATE PROCEDURE commit_an_order()
        BEGIN START TRANSACTION; INSERT INTO orders (item) VALUES ('first'); COMMIT; END
"""
_IN_TRANSACTION_ON_MARIADB = """
    SELECT id FROM information_schema.processlist JOIN information_schema.innodb_trx ON id = trx_mysql_thread_id
    WHERE db = database() AND id != connection_id()
"""
_END_ON_POSTGRES = """
    SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
    WHERE datname = current_database() AND state = 'idle in transaction'
"""


class Stack(NamedTuple):
    fence: str  # under examples/
    server: Callable
    app: str
    lacks: str  # the handlers that can't be written in it
    loud: str  # those that fail with a key, with a 500 and nothing done
    on_mariadb: bool = False  # as well as on PostgreSQL


def _gunicorn(app, folder, env):
    return Gunicorn(app, folder, "--threads", 220 if "django" in app else 32, env=env)


# To join the conformance suite, a stack needs an app and an entry here.
STACKS = {
    "django": Stack("django/fence.py", _gunicorn, "tests.apps.django_orders:app",
        lacks="aside swallowed", loud="strict by_hand script hushed"),
    "express": Stack("express/fence.mjs", Node, "tests/apps/express_orders.mjs",
        lacks="swallowed durable", loud="aside script hushed driver"),
    "fastapi": Stack("sqlalchemy/fence.py", Uvicorn, "tests.apps.fastapi_orders:app",
        lacks="by_hand durable", loud="strict aside script hushed driver", on_mariadb=True),
    "flask": Stack("sqlalchemy/fence.py", _gunicorn, "tests.apps.flask_orders:app",
        lacks="by_hand durable", loud="strict aside script hushed driver"),
    "go": Stack("go/fence.go", Go, "tests/apps/go_orders.go",
        lacks="durable driver", loud="strict aside by_hand script hushed", on_mariadb=True),
    "laravel": Stack("laravel/fence.php", PhpFpm, "tests/apps/laravel_orders.php",
        lacks="aside durable", loud="strict by_hand script hushed driver", on_mariadb=True),
    "rails": Stack("rails/fence.rb", Puma, "tests/apps/rails_orders.ru",
        lacks="aside swallowed durable", loud="strict by_hand script hushed driver"),
}  # fmt: skip
KINDS = [*STACKS, *(f"{name}-mariadb" for name, stack in STACKS.items() if stack.on_mariadb)]


class Shop:
    def __init__(self, kind, folder, server, flaws=()):
        """`flaws` are pairs of a text in the fence and what to put in its place."""
        self.kind, self.folder, self.stall, self.server = kind, folder, folder / "stall", server
        self.stack = STACKS[kind.removesuffix("-mariadb")]
        source = ROOT / "examples" / self.stack.fence
        suffix, tables = ("-mariadb", MARIADB_TABLES) if "mariadb" in kind else ("", POSTGRES_TABLES)
        text, self.clean_up = source.read_text(), (ROOT / f"examples/fence-clean-up{suffix}.sql").read_text()
        for right, wrong in flaws:
            assert right in text + self.clean_up, right
            text, self.clean_up = text.replace(right, wrong), self.clean_up.replace(right, wrong)
        (folder / "shipped").mkdir()
        (fence := folder / "shipped" / source.name).write_text(text)
        self.database = url = server.new_database((ROOT / f"examples/fence{suffix}.sql").read_text(), tables)
        self.sql = lambda statement: server(statement, url=url)
        self._env = {"DATABASE_URL": url, "SETTLE_TOKEN": TOKEN, "FENCE": str(fence)}
        self.app = self.new_app()
        route = {"path": "/orders", "settle": {"fence": "/oncegate/settle", "token": TOKEN}}
        self.config = folder / "oncegate.yaml"
        settings = {"upstream": self.app.url, "admin": {"token": gateway.TOKEN}, "routes": [route]}
        self.config.write_text(json.dumps(settings))

    def new_app(self):
        return self.stack.server(self.stack.app, self.folder, self._env)

    def reset(self):
        self.sql("DELETE FROM orders; DELETE FROM oncegate_attempts")
        for file in (*self.folder.glob("at-*"), *self.folder.glob("job-*")):
            file.unlink()
        self.stall.touch()

    def begin(self, attempt, query="", item=None):
        headers = {"Oncegate-Attempt": attempt} if attempt else {}
        request = client.encode("POST", f"/orders?{query}", headers, {"item": item or attempt})
        return client.Wire(self.app.port).send(request)

    def order(self, attempt, query="", item=None):
        with self.begin(attempt, query, item) as wire:
            return wire.answer()

    def settle(self, attempt, path="/orders", token=TOKEN):
        question = {"attempt": attempt, "path": path}
        return client.request(self.app.port, "POST", "/oncegate/settle", {"Authorization": f"Bearer {token}"}, question)

    def stalled(self):
        return len(list(self.folder.glob("at-*")))

    def jobs(self):
        return sorted(file.name.removeprefix("job-") for file in self.folder.glob("job-*"))

    def end_open_transactions(self):
        """As a failover or a pooler's timeout does, by ending their connections. Gives their number."""
        if "mariadb" in self.kind:
            threads = self.sql(_IN_TRANSACTION_ON_MARIADB)
            return len([self.sql(f"KILL {thread}") for (thread,) in threads])
        return len(self.sql(_END_ON_POSTGRES))

    def orders(self):
        return sorted(self.sql("SELECT item, id FROM orders"))

    def items(self):
        return [item for item, _ in self.orders()]
