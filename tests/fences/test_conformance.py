"""What every fence under examples/ must do, in a real app on a real database. tests/harness/shops.py lists them."""

import base64
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pymysql
import pytest

from tests.harness.gateway import oncegate
from tests.harness.processes import wait_for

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
    "hushed": (201, [""]),  # the same, and ignores an error
    "driver": (201, [""]),  # goes round the framework
    "conflict": (409, []),  # catches an integrity error
    "swallowed": (409, []),  # and commits its failed transaction
    "dry": (200, []),  # rolls back
    "refused": (403, []),  # only reads
    "forbidden": (403, [""]),  # has committed
    "bug": (500, []),
    "late_bug": (500, [""]),
}


def handlers(shop, names=HANDLERS):
    return [how for how in names if how not in shop.stack.lacks.split()]


def with_a_key(shop, how):
    """A status that releases the key, and a 5xx, undo everything."""
    if how in shop.stack.loud.split():
        return 500, []
    status, endings = HANDLERS[how]
    return status, [] if status in (403, 500) else endings


def cookies(headers):
    return [value.strip()[:3] for name, value in headers if name.lower() == "set-cookie"]


def is_shut_out(answer):
    return (answer.status, answer.header("Oncegate-Outcome")) == (409, "unknown")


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
    assert "the fence needs" in shop.app.output().lower()


def test_a_success_whose_work_has_all_gone_round_the_fence_marks_the_route(shop, launch):
    if shop.kind == "fastapi":
        pytest.skip("an async engine can't be used from another thread")
    gateway = launch(file=shop.config)
    assert gateway.post("/orders?how=elsewhere", body={"item": "a"}).status == 201
    assert wait_for(lambda: gateway.events("unfenced")) and shop.items() == ["a"]
    sample = ["-H", "Content-Type: application/json", "-d", '{"item": "{uuid}"}', "--yes"]
    result = oncegate("fence", "test", "POST", "/orders?how=elsewhere", "--config", shop.config, *sample)
    assert result.returncode == 1 and "a pool or a thread of its own" in " ".join(result.stdout.split())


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
        meanwhile = asked.done(), twice.done(), shop.items()
        shop.stall.unlink()
    assert meanwhile == (False, False, [])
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


@pytest.mark.parametrize("how", ["early", "reconnect"])
def test_no_work_is_done_after_the_connection_is_lost(shop, how):
    """One handler just goes on, which Laravel answers by reconnecting. The other reconnects by itself."""

    def cut_off(attempt):
        shop.reset()
        with shop.begin(attempt, f"how={how}&stall=between", "a") as wire:
            wait_for(shop.stalled)
            wait_for(lambda: time.sleep(0.11) or shop.end_open_transactions())  # InnoDB's list is that old
            shop.stall.unlink()
            return wire.answer().status

    assert (cut_off("a"), shop.items(), shop.settle("a").json["acted"]) == (500, [], False)
    assert shop.order("b").status == 201
    if how == "reconnect":
        assert cut_off(None) == 201 and wait_for(shop.items) == ["a"]


def test_no_work_is_done_after_a_deadlock_has_ended_the_transaction(shop):
    if "mariadb" not in shop.kind:
        pytest.skip("PostgreSQL rolls back only to the last savepoint")
    rival = pymysql.connect(host="127.0.0.1", port=shop.server.port, database=shop.database.rpartition("/")[2])
    with rival, rival.cursor() as db, shop.begin("a", "how=deadlock&stall=between") as wire:
        wait_for(shop.stalled)
        # The transaction that has written less loses.
        db.executemany("INSERT INTO customers VALUES (%s)", [(name,) for name in ("bob", *range(50))])
        shop.stall.unlink()
        db.execute("SELECT * FROM customers WHERE name = 'ann' FOR UPDATE")
        rival.rollback()
        assert (wire.answer().status, shop.items(), shop.settle("a").json["acted"]) == (500, [], False)


def test_a_procedure_cannot_commit_half_of_the_work(shop):
    if "mariadb" not in shop.kind:
        pytest.skip("PostgreSQL lets no procedure commit inside a transaction")
    assert (shop.order("a", "how=procedure").status, shop.items(), shop.settle("a").json["acted"]) == (500, [], False)


def test_a_handler_sees_what_others_have_committed_since_its_first_read(shop):
    if "mariadb" not in shop.kind:
        pytest.skip("by default, PostgreSQL takes a snapshot for each statement")
    with shop.begin("a", "how=recheck&stall=between") as wire:
        wait_for(shop.stalled)
        shop.order("rival")
        shop.stall.unlink()
        assert (wire.answer().status, shop.items()) == (409, ["rival"])


def test_a_job_is_sent_only_after_the_commit(shop):
    with shop.begin("a", "how=job&stall=between") as one, shop.begin("b", "how=job&stall=between", "fails") as other:
        wait_for(lambda: shop.stalled() == 2)
        before = shop.jobs()
        shop.stall.unlink()
        assert (before, one.answer().status, other.answer().status) == ([], 201, 500)
    assert shop.order(None, "how=job", "no key").status == 201
    assert shop.jobs() == ["a", "no key"]
