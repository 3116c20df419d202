"""The fenced apps behind a gateway, killed under load."""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead
from uuid import uuid4

import pytest

from tests.fences.test_conformance import handlers, with_a_key
from tests.harness import restarts
from tests.harness.processes import wait_for
from tests.harness.shops import TOKEN


def test_killed_again_and_again_under_load_it_applies_nothing_twice(shop, launch, record_property):
    gateway = launch(file=shop.config)
    hows, numbers, answers, enough = handlers(shop), itertools.count(), {}, threading.Event()

    def order(how, number, query=""):
        def final():
            answer = gateway.post(
                f"/orders?how={how}{query}", f"k{number}", headers={"X-Api-Key": "a"}, body={"item": f"{how}.{number}"}
            )
            return not answer.code and answer

        answers[how, number] = wait_for(final, 60, ignoring=IncompleteRead)

    def customer():
        while not enough.is_set() and (number := next(numbers)) < 5000:
            order(hows[number % len(hows)], number)

    with ThreadPoolExecutor(9) as pool:
        customers = [pool.submit(customer) for _ in range(8)]
        try:
            for _ in range(3):
                goal, stalled = len(answers) + 2 * len(hows), shop.stalled()
                # A fast app may be idle when it is killed, so one order waits inside its transaction.
                shop.stall.touch()
                customers.append(pool.submit(order, hows[0], next(numbers), "&stall=inside"))
                wait_for(lambda goal=goal, stalled=stalled: len(answers) >= goal and shop.stalled() > stalled, 60)
                shop.app.kill()
                shop.stall.unlink()
                shop.app.start()
                customers[-1].result()
        finally:
            enough.set()
    assert [customer.result() for customer in customers] == [None] * 11

    expected = [f"{how}.{number}{ending}" for how, number in answers for ending in with_a_key(shop, how)[1]]
    assert shop.items() == sorted(expected)
    assert {(how, answer.status) for (how, _), answer in answers.items()} == {
        (how, with_a_key(shop, how)[0]) for how in hows
    }
    assert gateway.metric("settled_total") > 0 and gateway.metric("audits_total", result="acted") > 0
    assert not gateway.events("unfenced")
    wait_for(lambda: gateway.metric("unknown_keys") == 0)
    caught = gateway.metric("settled_total") - sum(answer.status == 500 for answer in answers.values())
    assert caught >= 3
    record_property("operations", len(answers))
    record_property("caught_by_a_kill", caught)


@pytest.mark.parametrize("kind", ["django", "express"])
def test_killed_with_200_in_flight_all_settle_and_give_200_orders(kind, open_shop, launch, stack, record_property):
    shop = open_shop(kind)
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


def test_under_the_ride_out_recipe_no_client_sees_it_killed_or_restarted(open_shop, launch):
    shop = open_shop("fastapi")  # `make ride-out` does the others
    gateway = launch(file=restarts.recipe_for(shop, [shop.app]), env={"SETTLE_TOKEN": TOKEN})
    ways = iter([restarts.kill, restarts.restart, restarts.kill])
    seen = restarts.ride(gateway, lambda app: next(ways)(app), [shop.app] * 3)
    assert set(seen.answers) == {201} and shop.items() == sorted(seen.items)
    assert gateway.metric("resent_total") > 0 and gateway.metric("held_total") > 0
