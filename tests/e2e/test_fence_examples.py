"""The very files under examples/, in real Django and Express apps on real PostgreSQL."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from tests.harness import client
from tests.harness.apps import Gunicorn, Node
from tests.harness.processes import ROOT, wait_for

TOKEN = "the-fence-token"


class Shop:
    def __init__(self, kind, folder, postgres):
        tables = (ROOT / "examples/fence.sql").read_text(), "CREATE TABLE orders (id serial, item text)"
        url = postgres.new_database(*tables)
        self.sql = lambda statement: postgres(statement, url=url)
        self.folder = folder
        env = {"DATABASE_URL": url, "SETTLE_TOKEN": TOKEN}
        if kind == "django":
            self.app = Gunicorn("tests.apps.django_orders:app", folder, "--threads", 220, env=env)
        else:
            self.app = Node("tests/apps/express_orders.mjs", folder, env)
        self.stall = folder / "stall"
        self.stall.touch()

    def begin(self, attempt, query=""):
        request = client.encode("POST", f"/orders?{query}", {"Oncegate-Attempt": attempt}, {"item": attempt})
        return client.Wire(self.app.port).send(request)

    def order(self, attempt, query=""):
        with self.begin(attempt, query) as wire:
            return wire.answer()

    def settle(self, attempt, path="/orders", token=TOKEN):
        question = {"attempt": attempt, "path": path}
        return client.request(self.app.port, "POST", "/oncegate/settle", {"Authorization": f"Bearer {token}"}, question)

    def stalled(self):
        return len(list(self.folder.glob("at-*")))

    def orders(self):
        return sorted(self.sql("SELECT item, id FROM orders"))


@pytest.fixture(params=["django", "express"])
def shop(request, start, tmp_path, shared_postgres):
    shop = Shop(request.param, tmp_path, shared_postgres)
    start(shop.app)
    return shop


def test_the_fence_waits_for_an_open_transaction_and_shuts_out_a_late_one(shop):
    with shop.begin("open", "stall=inside") as wire, shop.begin("late", "stall=before") as late:
        wait_for(lambda: shop.stalled() == 2)
        assert shop.settle("late").json == {"attempt": "late", "acted": False}
        with ThreadPoolExecutor() as pool:
            asked = pool.submit(shop.settle, "open")
            wait_for(lambda: shop.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            shop.stall.unlink()
        answer, said, refusal = wire.answer(), asked.result().json, late.answer()
    assert (answer.status, answer.header("Oncegate-Attempt")) == (201, "open")
    assert (said["acted"], said["status"]) == (True, 201) and "Location: /orders/1" in said["headers"]
    assert (refusal.status, refusal.header("Oncegate-Outcome")) == (409, "unknown")
    assert shop.orders() == [("open", 1)]


def test_the_fence_is_right_whoever_wins_the_race(shop):
    def race(attempt):
        with shop.begin(attempt) as wire:
            acted = shop.settle(attempt).json["acted"]
            assert wire.answer().status == (201 if acted else 409)
        return acted

    attempts = [f"a{number}" for number in range(120)]
    with ThreadPoolExecutor(6) as pool:
        acted = [attempt for attempt, did in zip(attempts, pool.map(race, attempts), strict=True) if did]
    assert [item for item, _ in shop.orders()] == sorted(acted)


def test_it_answers_only_the_gateway_and_only_for_what_it_fences(shop):
    assert shop.settle("a", token="guess").status == 401
    assert shop.settle("a", path="/emails").status == 404
    assert shop.order("a").status == 201
    assert shop.order("b", "fail").status == 500
    assert (shop.settle("b").json["acted"], len(shop.orders())) == (False, 1)
    shop.sql("UPDATE oncegate_attempts SET created = now() - interval '61 days' WHERE id = 'b'")
    shop.sql("UPDATE oncegate_attempts SET created = now() - interval '31 days' WHERE id = 'a'")
    shop.sql((ROOT / "examples/fence-clean-up.sql").read_text())
    assert shop.sql("SELECT id FROM oncegate_attempts") == [("a",)]


def test_killed_with_200_in_flight_all_settle_and_retries_give_200_orders(shop, launch, stack, record_property):
    settle = {"fence": "/oncegate/settle", "token": TOKEN}
    gateway = launch("--upstream", shop.app.url, routes=[{"path": "/orders", "settle": settle}])
    orders = [
        {"target": f"/orders?stall={('inside', 'after')[n % 2]}", "key": uuid4(), "body": {"item": f"é{n}"}}
        for n in range(200)
    ]
    wires = [stack.enter_context(gateway.begin(**order)) for order in orders]
    wait_for(lambda: shop.stalled() == 200, 90)
    assert len(shop.orders()) == 100
    for wire in wires:
        wire.close()
    shop.app.kill()
    wait_for(lambda: gateway.metric("unknown_keys") == 200 and gateway.metric("in_flight") == 0)
    assert gateway.metric("stuck_keys") == 0

    shop.stall.unlink()
    shop.app.start()
    back = time.monotonic()
    wait_for(lambda: gateway.metric("settled_total") == 200, 90)
    record_property("settled_within", time.monotonic() - back)
    assert [gateway.metric("settled_total", action=action) for action in ("resolve", "release")] == [100, 100]
    assert json.loads(gateway.keys("list", "--state", "unknown", "--json").stdout) == []

    answers = [gateway.post(**order) for order in orders]
    assert [answer.header("Oncegate-Settled") for answer in answers] == [None, "fence"] * 100
    assert all(answer.header("Location") == f"/orders/{answer.json['id']}" for answer in answers)
    assert shop.orders() == sorted((answer.json["item"], answer.json["id"]) for answer in answers)
    assert len({item for item, _ in shop.orders()}) == 200
