"""From each release to this one: after an upgrade and, from 0.3.0, side by side during it."""

import contextlib
import itertools
import json
import random
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness.gateway import checkout, oncegate
from tests.harness.processes import ROOT, wait_for
from tests.store.kinds import (
    KEYS_3,
    LIVES,
    LOST,
    PROXIED,
    REQUESTS,
    REQUESTS_2,
    REQUESTS_3,
    REQUESTS_4,
    REQUESTS_RELEASED,
    ROUTES,
    ROUTES_2,
    ROUTES_3,
    ROUTES_4,
    ROUTES_RELEASED,
    SHOP,
    TOOL_ROUTE,
    UUID,
    call_tool,
    echo_target,
    send,
)

UNCLEAR = ("X-User", "X-Forwarded-Client-Cert")
# By format: the commit of its release, its settings and its requests.
RELEASES = {
    1: ("0508e9c", {"routes": ROUTES}, REQUESTS),
    2: ("c3cd1d6", {"routes": ROUTES_2, "trusted_proxies": ["127.0.0.1"]}, REQUESTS_2),
    3: (None, {"routes": ROUTES_3, "trusted_proxies": ["127.0.0.1"]}, REQUESTS_3),
    4: (None, {"routes": ROUTES_4, "trusted_proxies": ["127.0.0.1"]}, REQUESTS_4),
    "release": ("d8e723c", {"routes": ROUTES_RELEASED, "trusted_proxies": ["127.0.0.1"]}, REQUESTS_RELEASED),
}


def upgraded(version):
    """Its settings, after the changelog's step for headers whose names don't say that they are stable."""
    settings = RELEASES[version][1]
    stated = {f"header:{name}": {"fields": [f"header:{name}"], "stable": True} for name in UNCLEAR}
    routes = [
        one | {"caller": stated[one["caller"]]} if str(one.get("caller")) in stated else one
        for one in settings["routes"]
    ]
    return settings | {"routes": routes}


KINDS = ["sqlite", "redis", "postgres"]
STORES = [(1, "sqlite"), (1, "redis"), *itertools.product([2, "release"], KINDS)]


@pytest.fixture
def launch_old(launch, tmp_path):
    def launch_old(version, store, **changes):
        commit, settings, _ = RELEASES[version]
        try:
            env = checkout(commit, tmp_path)
        except subprocess.CalledProcessError:
            pytest.skip("this checkout has no history; the frozen records stand in")
        return launch(env=env, store=store, **settings | changes)

    return launch_old


def test_each_example_config_of_the_last_release_passes_the_check(tmp_path):
    archive = subprocess.run(["git", "archive", "d8e723c", "config", "deploy"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    files = [*tmp_path.glob("config/**/*.yaml"), *tmp_path.glob("deploy/*/oncegate.yaml")]
    assert len(files) > 15
    for file in files:
        assert (result := oncegate("check", "--config", file, env={"SETTLE_TOKEN": "t"})).returncode == 0, result.stderr


def check_upgraded(gateway, upstream, version):
    before, requests = upstream.count, RELEASES[version][2]
    for (target, *_), answer in zip(requests, send(gateway, requests), strict=True):
        is_webhook = any(target.startswith(route["path"]) and "preset" in route for route in ROUTES_4)
        assert (answer.replayed, answer.body) == (True, b"" if is_webhook else target.encode()), target
    assert send(gateway, LOST[:1])[0].code == "outcome_unknown"
    # The old records still refuse another request and another caller, and a refreshed token runs nothing.
    assert gateway.post("/other", "plain", headers={"Authorization": "bob"}).code == "key_reused"
    assert gateway.post("/second-caller", "plain", body=b"\xff").code == "caller_changed"
    assert gateway.post("/token", "token", headers={"Authorization": "Bearer 2"}, body=b"x").code == "caller_changed"
    if version != 1:
        check_no_excuses(gateway, version)
    assert upstream.count == before
    assert len(json.loads(gateway.keys("list", "--json").stdout)) == len(requests + LOST)

    upstream.handler = upstream.default
    for target, key, headers in (
        ("/fourth-caller", "plain", {"X-Api-Key": "joe"}),
        ("/header", "shared", {"X-User": "joe"}),
    ):
        first = gateway.post(target, key, headers=headers, body=b"x")
        assert gateway.post(target, key, headers=headers, body=b"x").is_replay_of(first)
    assert all(answer.replayed for answer in send(gateway, requests))  # with records of two formats under one key
    upstream.handler = lambda exchange: exchange.respond(200)
    assert [(answer.status, answer.replayed) for answer in send(gateway, LOST[1:] * 2)] == [(200, False), (200, True)]
    assert upstream.count == before + 3


def check_no_excuses(gateway, version):
    for key in ("order-1", UUID[:-1] + "1"):
        for changed, amount, answer in [
            ({"X-Branch": "south"}, 5, "caller_changed"),
            ({"Cookie": SHOP["Cookie"].replace("cart=7", "cart=8")}, 5, "caller_changed"),
            ({"X-Dry-Run": 1}, 5, "caller_changed"),
            ({"Authorization": "new"}, 5, "caller_changed"),
            ({}, 6, "key_reused"),
            ({"X-Akamai-G2O-Auth-Data": 2, "x-fapi-interaction-id": 2}, 5, None),
        ]:
            assert gateway.post("/shop", key, headers=SHOP | changed, body={"amount": amount}).code == answer, changed
    headers = {**PROXIED, "X-HTTP-Method-Override": "DELETE", "Content-Type": "application/soap+xml"}
    assert gateway.post("/proxied", "proxied", headers=headers, body=b"x").status == 422
    assert (
        gateway.post(
            "/tenants?11" if version == 2 else "/tenants/11", "1001", headers={"X-Api-Key": "new"}, body=b"x"
        ).code
        == "caller_changed"
    )


@pytest.mark.parametrize(("version", "store"), STORES, indirect=["store"])
def test_an_old_releases_records_replay(launch, launch_old, upstream, store, version):
    requests = RELEASES[version][2]
    upstream.handler = echo_target
    old = launch_old(version, store)
    send(old, requests + LOST)
    assert (old.terminate(), upstream.count) == (0, len(requests + LOST))
    check_upgraded(launch(store=store, **upgraded(version)), upstream, version)


@pytest.mark.parametrize(("version", "kind"), [*STORES, *itertools.product([3, 4], KINDS)])
def test_its_frozen_records_replay(launch, upstream, request, tmp_path, version, kind):
    files = Path(__file__).parent / ("format-3/release" if version == "release" else f"format-{version}/kinds")
    if kind == "sqlite":
        url = "sqlite:///old.db"
        with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as db:
            db.executescript(Path(f"{files}.sql").read_text() + "UPDATE records SET expires = 9e12;")
    elif kind == "redis":
        url = (redis := request.getfixturevalue("own_redis")).url
        for command in json.loads(Path(f"{files}.json").read_text()):
            redis(*(argument.encode("latin-1") for argument in command))
    else:
        url = request.getfixturevalue("shared_postgres").new_database(Path(f"{files}-postgres.sql").read_text())
    check_upgraded(launch(store={"url": url, "encryption_keys": KEYS_3}, **upgraded(version)), upstream, version)
    if version == 4:
        check_lives(launch(store={"url": url, **LIVES}, routes=[TOOL_ROUTE]), upstream)


def check_lives(gateway, upstream):
    before, resolved, result = upstream.count, gateway.post("/lost?drop", "resolved"), call_tool(gateway, 2).json
    assert (resolved.status, resolved.header("Oncegate-Settled")) == (202, "operator")
    assert (result["id"], result["result"]["content"][-1]["text"], upstream.count) == (2, "paid", before)
    (released,) = gateway.admin("GET", "/keys/released").json["records"]
    assert (released["state"], len(released["history"])) == ("released", 1)


@pytest.fixture
def pair(launch, launch_old, store):
    store = {**store, "lease": "1s"}
    return launch_old("release", store), launch(store=store, **upgraded("release"))


def test_side_by_side_the_old_one_refuses_what_the_new_one_ran(pair, upstream):
    old, new = pair
    upstream.handler = echo_target
    requests = [one for one in REQUESTS_RELEASED if not one[0].startswith("/hosted")]  # another spelling of a route
    assert not any(answer.code or answer.replayed for answer in send(new, requests))
    assert {answer.code for answer in send(old, requests)} == {"store_unavailable"}
    assert upstream.count == len(requests)


@pytest.mark.parametrize("first_record", ["stays", "is released", "expires"])
@pytest.mark.parametrize("old_callers", [0, 1, 12])
def test_the_old_one_meets_a_later_callers_new_record(launch, pair, upstream, store, old_callers, first_record):
    old, new = pair

    def post(gateway, caller, token=None, query=""):
        return gateway.post(f"/pay/{caller}{query}", headers={"Authorization": token or caller})

    firsts = {f"old-{caller}": post(old, f"old-{caller}") for caller in range(old_callers)}
    brief = launch(store=store, defaults={"ttl": "1s"}) if first_record == "expires" else new
    post(brief, "brief")
    firsts |= {f"new-{caller}": post(new, f"new-{caller}") for caller in range(10)}

    def first_new():
        return [one for one in new.admin("GET", "/keys/key-1").json["records"] if one["path"] == "/pay/brief"]

    if first_record == "is released":
        assert new.admin("POST", f"/keys/key-1/release?id={first_new()[0]['id']}").status == 200
    elif first_record == "expires":
        wait_for(lambda: not first_new())
    assert {post(old, "new-9", token).code for token in ("new-9", "refreshed")} == {"store_unavailable"}
    assert all(post(new, caller).is_replay_of(first) for caller, first in firsts.items())
    assert upstream.count == len(firsts) + 1


@pytest.mark.parametrize("finished", [0, 1])
def test_the_new_one_lets_the_old_one_finish_its_work_on_a_key(pair, upstream, finished):
    old, new = pair
    for caller in range(finished):
        old.post("/header", headers={"X-User": caller})
    with old.begin("/header?hold", headers={"X-User": "ann"}) as anns:
        upstream.wait_for(finished + 1)
        with new.begin("/header", headers={"X-User": "bob"}) as bobs:
            wait_for(lambda: new.metric("waiting") or upstream.count == finished + 2)
            upstream.gate.set()
            first = anns.answer()
            assert bobs.answer().status == 201
    assert new.post("/header?hold", headers={"X-User": "ann"}).is_replay_of(first)


@pytest.mark.parametrize("path", ["/header", "/default"])
def test_side_by_side_under_load_nothing_runs_twice(pair, upstream, path):
    """Twenty callers share each key. Where they are not stable, each has an endpoint, and new tokens too."""
    rng = random.Random(path)
    # The old one has each key to itself at first, for ever longer.
    tries = [
        (key, caller, pair[place > key and rng.random() < 0.5])
        for key in range(0, 60, 4)
        for place, caller in enumerate(rng.sample(list(range(20)) * 4, 80))
    ]

    def post(key, caller, gateway):
        token = {} if path == "/header" else {"Authorization": rng.random() < 0.8}
        return gateway.post(path if path == "/header" else f"/{caller}", key, headers={"X-User": caller, **token})

    with ThreadPoolExecutor(12) as pool:
        codes = {answer.code for answer in pool.map(lambda one: post(*one), tries)}
    assert codes - {"caller_changed"} == {None, "store_unavailable"}
    for key, caller in {one[:2] for one in tries}:
        assert post(key, caller, pair[1]).code in (None, "caller_changed")
    ran = [(got.header("Idempotency-Key"), got.header("X-User")) for got in upstream.requests]
    assert len(ran) == len(set(ran)) == 300


def test_the_old_ones_sweep_does_not_hide_a_dead_new_gateways_key(pair, upstream):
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


def test_after_a_rollback_the_old_command_does_not_take_a_shared_key_for_one_record(pair, upstream):
    old, new = pair
    for caller in ("ann", "bob"):
        new.post("/header", headers={"X-User": caller})
    command = "keys", "release", "key-1", "--yes", "--config", old.config
    assert "records have this key" in oncegate(*command, env={"PYTHONPATH": old.env["PYTHONPATH"]}, cwd=old.cwd).stderr
    assert (old.post("/header", headers={"X-User": "ann"}).code, upstream.count) == ("store_unavailable", 2)


def test_an_older_record_of_one_address_is_not_replayed_to_another(launch, launch_old, store):
    settings = {"defaults": {"key": "query:id"}, "routes": [{"path": "/a", "host": f"10.0.0.{n}"} for n in (1, 2)]}
    first = launch_old("release", store, **settings).post("/a?id=1", headers={"Host": "10.0.0.1"})
    new = launch(store=store, **settings)
    assert new.post("/a?id=1", headers={"Host": "10.0.0.2"}).code == "key_reused"
    assert new.post("/a?id=1", headers={"Host": "10.0.0.1"}).is_replay_of(first)
