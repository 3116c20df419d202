"""The very files under examples/, in real Django, Express, FastAPI, Flask and Rails apps on real databases."""

import base64
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead
from uuid import uuid4

import pytest

from tests.harness import restarts
from tests.harness.gateway import oncegate
from tests.harness.mariadb import MariaDB
from tests.harness.processes import wait_for
from tests.harness.shops import KINDS, TOKEN, Shop

# What each handler answers with no key, and the orders that it leaves, as endings of the request's item.
HANDLERS = {
    "plain": (201, [""]),  # one transaction, in the framework's usual way
    "bare": (201, [""]),  # one statement
    "rollback": (201, [""]),  # rolls back after an integrity error, and goes on
    "early": (201, ["", "-first"]),  # commits twice
    "nested": (201, [""]),  # rolls back to a savepoint
    "durable": (201, [""]),  # insists on being the outermost transaction
    "strict": (201, [""]),  # SERIALIZABLE
    "aside": (201, ["", "-first"]),  # commits on a second connection meanwhile
    "function": (201, [""]),  # writes with a SELECT
    "stubborn": (201, [""]),  # writes again if its commit fails
    "by_hand": (201, [""]),  # BEGIN, ROLLBACK and COMMIT as SQL
    "script": (201, [""]),  # several statements at once, or one that commits by the way
    "driver": (201, [""]),  # goes round the framework
    "conflict": (409, []),  # catches an integrity error
    "swallowed": (409, []),  # and commits its failed transaction
    "dry": (200, []),  # rolls back
    "refused": (403, []),  # only reads
    "forbidden": (403, [""]),  # has committed
    "bug": (500, []),
    "late_bug": (500, [""]),
}
LACKS = {
    "django": ["aside", "swallowed"],
    "express": ["swallowed", "durable"],
    "rails": ["aside", "swallowed", "driver", "durable"],
}
# With a key these fail, with a 500 and nothing done.
LOUD = {"django": ["strict", "by_hand", "script"], "express": ["aside", "script", "driver"]}


def handlers(shop, names=HANDLERS):
    return [how for how in names if how not in LACKS.get(shop.kind, ["by_hand", "durable"])]


def with_a_key(shop, how):
    """A status that releases the key, and a 5xx, undo everything."""
    if how in LOUD.get(shop.kind, ["strict", "aside", "by_hand", "script", "driver"]):
        return 500, []
    status, endings = HANDLERS[how]
    return status, [] if status in (403, 500) else endings


def cookies(headers):
    return [value.strip()[:3] for name, value in headers if name.lower() == "set-cookie"]


def is_shut_out(answer):
    return (answer.status, answer.header("Oncegate-Outcome")) == (409, "unknown")


@pytest.fixture(scope="module")
def mariadb(tmp_path_factory):
    server = MariaDB(tmp_path_factory.mktemp("mariadb"))
    try:
        yield server.start()
    finally:
        server.kill()


@pytest.fixture(scope="module", params=KINDS)
def running_shop(request, tmp_path_factory):
    server = request.getfixturevalue("mariadb" if "mariadb" in request.param else "shared_postgres")
    shop = Shop(request.param, tmp_path_factory.mktemp(request.param), server)
    try:
        shop.app.start()
        yield shop
    finally:
        shop.app.kill()


@pytest.fixture
def shop(running_shop):
    """A running app with no orders. `shop.config` is a gateway's config file for it."""
    running_shop.reset()
    yield running_shop
    running_shop.stall.unlink(missing_ok=True)


def test_the_same_request_makes_an_order_each_time_and_its_response_is_saved(shop):
    answers = [shop.order(attempt, item="é; commit; 'x'") for attempt in ("a", "b", None)]
    assert [answer.header("Oncegate-Attempt") for answer in answers] == ["a", "b", None]
    wait_for(lambda: shop.orders() == [("é; commit; 'x'", answer.json["id"]) for answer in answers])
    said = shop.settle("a").json
    headers = [line.split(": ", 1) for line in said["headers"]]
    assert (said["acted"], said["status"], base64.b64decode(said["body_base64"])) == (True, 201, answers[0].body)
    assert answers[0].header("Location") in [value for name, value in headers if name.lower() == "location"]
    assert cookies(headers) == cookies(answers[0].headers) == ["a=1", "b=2"]


def test_it_passes_the_fence_test_and_has_as_many_orders_as_that_says(shop):
    sample = ["-H", "Content-Type: application/json", "-d", '{"item": "{uuid}"}']
    result = oncegate("fence", "test", "POST", "/orders", "--config", shop.config, *sample, "--yes")
    assert result.returncode == 0 and f"acted {len(shop.items())} times" in result.stdout, result.stdout


def test_each_handler_does_the_same_with_a_key_as_without_or_fails_loudly(shop):
    def seen(answer):
        names = sorted(name.lower() for name, _ in answer.essence()[1] if not name.lower().startswith("oncegate-"))
        body = answer.status < 500 and {**answer.json, "id": None}
        return answer.status, body, answer.status < 500 and names, cookies(answer.headers)

    for how in handlers(shop):
        status, endings = with_a_key(shop, how)
        shop.reset()
        keyed = shop.order(how, f"how={how}")
        assert (how, keyed.status, shop.items()) == (how, status, [f"{how}{ending}" for ending in endings])
        said = shop.settle(how).json
        assert (how, said["acted"], said.get("status", status)) == (how, status not in (403, 500), status)
        shop.reset()
        unkeyed, (status, endings) = shop.order(None, f"how={how}", how), HANDLERS[how]
        assert unkeyed.status == status and (keyed.status != status or seen(unkeyed) == seen(keyed)), how
        expected = [f"{how}{ending}" for ending in endings]
        wait_for(lambda expected=expected: shop.items() == expected)  # with no key, some respond before they commit
    assert "The fence needs" in shop.app.output()


def test_a_success_whose_work_has_all_gone_round_the_fence_marks_the_route(shop, launch):
    if shop.kind == "fastapi":
        pytest.skip("an async engine can't be used from another thread")
    gateway = launch(file=shop.config)
    assert gateway.post("/orders?how=elsewhere", body={"item": "a"}).status == 201
    assert wait_for(lambda: gateway.events("unfenced")) and shop.items() == ["a"]
    sample = ["-H", "Content-Type: application/json", "-d", '{"item": "{uuid}"}', "--yes"]
    result = oncegate("fence", "test", "POST", "/orders?how=elsewhere", "--config", shop.config, *sample)
    assert result.returncode == 1 and "a pool or a thread of its own" in " ".join(result.stdout.split())


def test_what_is_particular_to_one_stack(shop):
    if shop.kind == "express":  # a setting outlasts a change of the isolation level
        assert [shop.order(attempt, "how=tenant", item).status for attempt, item in [(None, "a"), ("b", "b")]] == [
            201
        ] * 2
        assert shop.items() == ["a", "b"]
    elif shop.kind == "django":  # a streamed response's work is in the transaction
        body = shop.order("a", "how=streamed").body
        assert base64.b64decode(shop.settle("a").json["body_base64"]) == body == b"%d" % shop.orders()[0][1]
    elif shop.kind == "flask":  # a connection from before the request is refused
        assert [shop.order(attempt, "how=kept", "a").status for attempt in (None, "b")] == [201, 500]
        assert shop.items() == ["a"]
    else:
        pytest.skip("there is nothing")


def test_a_commit_that_fails_is_never_a_2xx(shop):
    if "mariadb" in shop.kind:
        pytest.skip("it has no deferred constraint to fail a commit with")
    assert shop.order("a", "how=uncommittable").status == 500
    assert (shop.settle("a").json["acted"], shop.items()) == (False, [])


def test_an_attempt_that_was_settled_first_changes_nothing(shop):
    for how in handlers(shop):
        assert shop.settle(how).json == {"attempt": how, "acted": False}
        assert is_shut_out(shop.order(how, f"how={how}"))
    assert shop.items() == []


@pytest.mark.parametrize("how", ["rollback", "early"])
def test_a_question_between_two_of_a_handlers_transactions_waits_for_its_response(shop, how):
    with shop.begin("a", f"how={how}&stall=between"):  # and its client leaves
        wait_for(shop.stalled)
    with ThreadPoolExecutor() as pool:
        asked, twice = pool.submit(shop.settle, "a"), pool.submit(shop.order, "a")
        assert [shop.settle(f"other{number}").json["acted"] for number in range(5)] == [False] * 5
        assert (asked.done(), twice.done(), shop.items()) == (False, False, [])
        shop.stall.unlink()
    assert (asked.result().json["status"], is_shut_out(twice.result())) == (201, True)
    assert shop.items() == [f"a{ending}" for ending in HANDLERS[how][1]]


def test_the_fence_is_right_whoever_wins_a_race_of_four(shop):
    def race(number):
        how, attempt = ("plain", "rollback", "bug", "strict")[number % 4], f"a{number}"
        with shop.begin(attempt, f"how={how}") as one, shop.begin(attempt, f"how={how}") as two:
            # In MariaDB, those who wait for a transaction that rolls back can deadlock, and fail.
            said = {answer.json["acted"] for answer in askers.map(shop.settle, [attempt] * 2) if answer.status != 500}
            ran = [answer.status for answer in (one.answer(), two.answer()) if answer.status < 400]
        acted = shop.settle(attempt).json["acted"]
        assert ran == [201] * acted and said <= {acted}
        return [attempt] * acted

    with ThreadPoolExecutor(4) as pool, ThreadPoolExecutor(8) as askers:
        acted = sorted(itertools.chain(*pool.map(race, range(60))))
    assert shop.items() == acted


def test_serializable_handlers_do_not_fail_each_other(shop, stack):
    if with_a_key(shop, "strict")[0] == 500:
        pytest.skip("this fence keeps the connection's own isolation level")
    shop.order("first")
    shop.sql("ANALYZE oncegate_attempts")
    wires = [stack.enter_context(shop.begin(f"a{number}", "how=strict&stall=inside")) for number in range(8)]
    wait_for(lambda: shop.stalled() == 8)
    shop.stall.unlink()
    assert [wire.answer().status for wire in wires] == [201] * 8


def test_it_answers_only_the_gateway_and_only_for_what_it_fences(shop):
    assert shop.settle("a", token="guess").status == 401
    assert shop.settle("a", path="/emails").status == 404
    assert shop.order("a").status == 201


def test_the_clean_up_keeps_what_may_still_be_asked_about(shop):
    for attempt, days in ("a", 31), ("b", 61):
        shop.order(attempt)
        shop.sql(f"UPDATE oncegate_attempts SET created = now() - INTERVAL '{days}' DAY WHERE id = '{attempt}'")
    shop.sql(shop.clean_up)
    assert [shop.settle(attempt).json["acted"] for attempt in "ab"] == [True, False]


def test_killed_again_and_again_under_load_it_applies_nothing_twice(shop, launch, record_property):
    gateway = launch(file=shop.config)
    hows, numbers, answers, enough = handlers(shop), itertools.count(), {}, threading.Event()

    def customer():
        while not enough.is_set() and (number := next(numbers)) < 5000:
            how = hows[number % len(hows)]

            def final(how=how, number=number):
                answer = gateway.post(
                    f"/orders?how={how}", key=f"k{number}", headers={"X-Api-Key": "a"}, body={"item": f"{how}.{number}"}
                )
                return not answer.code and answer

            answers[how, number] = wait_for(final, 60, ignoring=IncompleteRead)

    with ThreadPoolExecutor(8) as pool:
        customers = [pool.submit(customer) for _ in range(8)]
        try:
            for _ in range(3):
                goal = len(answers) + 2 * len(hows)
                wait_for(lambda goal=goal: len(answers) >= goal, 60)
                shop.app.kill()
                shop.app.start()
        finally:
            enough.set()
    assert [customer.result() for customer in customers] == [None] * 8

    expected = [f"{how}.{number}{ending}" for how, number in answers for ending in with_a_key(shop, how)[1]]
    assert shop.items() == sorted(expected)
    assert {(how, answer.status) for (how, _), answer in answers.items()} == {
        (how, with_a_key(shop, how)[0]) for how in hows
    }
    assert gateway.metric("settled_total") > 0 and gateway.metric("audits_total", result="acted") > 0
    assert not gateway.events("unfenced")
    wait_for(lambda: gateway.metric("unknown_keys") == 0)
    caught = gateway.metric("settled_total") - sum(answer.status == 500 for answer in answers.values())
    assert caught > 0
    record_property("operations", len(answers))
    record_property("caught_by_a_kill", caught)


def test_killed_with_200_in_flight_all_settle_and_retries_give_200_orders(shop, launch, stack, record_property):
    if shop.kind not in ("django", "express"):
        pytest.skip("its app doesn't take so many at once")
    gateway = launch(file=shop.config)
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


def test_under_the_ride_out_recipe_no_client_sees_it_killed_or_restarted(shop, launch):
    if shop.kind != "fastapi":
        pytest.skip("one is enough here; `make ride-out` does more")
    gateway = launch(file=restarts.recipe_for(shop, [shop.app]), env={"SETTLE_TOKEN": TOKEN})
    ways = iter([restarts.kill, restarts.restart, restarts.kill])
    seen = restarts.ride(gateway, lambda app: next(ways)(app), [shop.app] * 3)
    assert set(seen.answers) == {201} and shop.items() == sorted(seen.items)
    assert gateway.metric("resent_total") > 0 and gateway.metric("held_total") > 0
