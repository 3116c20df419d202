"""From the release that wrote format 1 to this one: after an upgrade, and side by side during it."""

import contextlib
import json
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness.gateway import checkout
from tests.harness.processes import wait_for
from tests.store.kinds import LOST, REQUESTS, ROUTES, echo_target, send

RELEASE = "0508e9c"
FOLDER = Path(__file__).parent / "format-1"


@pytest.fixture
def launch_old(launch, tmp_path):
    try:
        env = checkout(RELEASE, tmp_path)
    except subprocess.CalledProcessError:
        pytest.skip("this checkout has no history; the frozen records stand in")
    return lambda **settings: launch(env=env, **settings)


def check_upgraded(gateway, upstream):
    before = upstream.count
    for (target, *_), answer in zip(REQUESTS, send(gateway, REQUESTS), strict=True):
        is_webhook = any(route["path"] == target and "preset" in route for route in ROUTES)
        assert (answer.replayed, answer.body) == (True, b"" if is_webhook else target.encode()), target
    assert send(gateway, LOST[:1])[0].code == "outcome_unknown"
    # The old records still refuse another request and another caller, and a refreshed token runs nothing.
    assert gateway.post("/other", "plain", headers={"Authorization": "bob"}).code == "key_reused"
    assert gateway.post("/second-caller", "plain", body=b"\xff").code == "caller_changed"
    assert gateway.post("/token", "token", headers={"Authorization": "Bearer 2"}, body=b"x").code == "caller_changed"
    assert upstream.count == before
    assert len(json.loads(gateway.keys("list", "--json").stdout)) == len(REQUESTS + LOST)

    upstream.handler = upstream.default
    for target, key, headers in (
        ("/fourth-caller", "plain", {"X-Api-Key": "joe"}),
        ("/header", "shared", {"X-User": "joe"}),
    ):
        first = gateway.post(target, key, headers=headers, body=b"x")
        assert gateway.post(target, key, headers=headers, body=b"x").is_replay_of(first)
    assert all(answer.replayed for answer in send(gateway, REQUESTS))  # with records of both formats under one key
    upstream.handler = lambda exchange: exchange.respond(200)
    assert [(answer.status, answer.replayed) for answer in send(gateway, LOST[1:] * 2)] == [(200, False), (200, True)]
    assert upstream.count == before + 3


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
def test_the_old_releases_records_replay(launch, launch_old, upstream, store):
    upstream.handler = echo_target
    old = launch_old(store=store, routes=ROUTES)
    send(old, REQUESTS + LOST)
    assert (old.terminate(), upstream.count) == (0, len(REQUESTS + LOST))
    check_upgraded(launch(store=store, routes=ROUTES), upstream)


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_its_frozen_records_replay(launch, upstream, own_redis, tmp_path, kind):
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript((FOLDER / "kinds.sql").read_text() + "UPDATE records SET expires = 9e12;")
    for command in json.loads((FOLDER / "kinds.json").read_text()):
        own_redis(*(argument.encode("latin-1") for argument in command))
    url = own_redis.url if kind == "redis" else "sqlite:///old.db"
    check_upgraded(launch(store={"url": url}, routes=ROUTES), upstream)


@pytest.fixture
def pair(launch, launch_old, own_redis):
    settings = {"store": {"url": own_redis.url, "lease": "1s"}, "routes": ROUTES}
    return launch_old(**settings), launch(**settings)


def test_side_by_side_the_old_one_refuses_what_the_new_one_ran(pair, upstream):
    old, new = pair
    requests = [request for request in REQUESTS if request[0] != "/joined"]  # the changelog says why
    assert {answer.status for answer in send(new, requests)} == {201}
    assert {answer.code for answer in send(old, requests)} == {"store_unavailable"}
    assert upstream.count == len(requests)


@pytest.mark.parametrize("first_record", ["stays", "is released"])
@pytest.mark.parametrize("old_callers", [1, 3])
def test_the_old_one_meets_a_second_callers_new_record(pair, upstream, old_callers, first_record):
    old, new = pair

    def post(gateway, caller):
        return gateway.post("/header", headers={"X-User": caller})

    firsts = [post(old, caller) for caller in range(old_callers)]
    ran = post(new, "new")
    if first_record == "is released":
        oldest = new.admin("GET", "/keys/key-1").json["records"][0]
        assert new.admin("POST", f"/keys/key-1/release?id={oldest['id']}").status == 200
        del firsts[0]
    assert post(old, "new").code == "store_unavailable"
    assert post(new, "new").is_replay_of(ran)
    for caller, first in enumerate(firsts, old_callers - len(firsts)):
        assert post(new, caller).is_replay_of(first) and post(old, caller).is_replay_of(first)
    assert upstream.count == old_callers + 1


def test_side_by_side_racing_duplicates_run_once(pair, upstream):
    def post(number):
        key, caller = divmod(number // 4, 3)
        return pair[number % 2].post("/header", key, headers={"X-User": caller})

    with ThreadPoolExecutor(12) as pool:
        assert {answer.status for answer in pool.map(post, range(1200))} <= {201, 503}
    for number in range(1, 1200, 4):
        assert wait_for(lambda: post(number).status == 201)  # noqa: B023
    ran = [(got.header("Idempotency-Key"), got.header("X-User")) for got in upstream.requests]
    assert len(ran) == len(set(ran)) == 300


def test_the_old_ones_sweep_does_not_hide_a_dead_new_gateways_key(pair, launch, upstream):
    old, new = pair
    with new.begin("/charges?hold"):
        upstream.wait_for(1)
        new.kill()
    with old.begin("/charges?hold", key="old"):
        upstream.wait_for(2)
        renewals = old.metric("store_duration_seconds_count", operation="renew")
        wait_for(lambda: old.metric("store_duration_seconds_count", operation="renew") > renewals + 5)
        old.kill()
    new.start()
    wait_for(lambda: new.metric("unknown_keys") == 2)
