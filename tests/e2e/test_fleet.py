"""The console of a platform team: two gateways behind a balancer, each with two workers and 40 routes."""

import contextlib
import os
import signal
import time
import uuid
from types import SimpleNamespace

import pytest

from gateway.core.digest import key_digest
from tests.e2e.test_fence import FENCE, Api
from tests.harness import client
from tests.harness.browser import Console
from tests.harness.gateway import TOKEN
from tests.harness.processes import children_of, keep_doing, wait_for
from tests.harness.proxies import Balancer
from tests.harness.redis import Redis
from tests.harness.upstream import Upstream

PROMISED = 10  # seconds, for a cause to be named and for its end to be
ROUTES = [f"r{number}" for number in range(40)]


@pytest.fixture
def fleet(launch, upstream, shared_redis, start, stack, browser, tmp_path):
    """Every route has traffic. The last one has an upstream of its own."""
    own, faults = Upstream().start(), {}
    stack.callback(own.stop)
    routes = [{"name": name, "path": f"/{name}"} for name in ROUTES]
    routes[-1] |= {"upstream": own.url, "reconnect_for": "0s"}
    routes[5] |= {"caller": "header:X-Api-Key"}
    store = {"url": shared_redis.url, "namespace": uuid.uuid4().hex}
    gateways = [launch(name=name, workers=2, store=store, routes=routes) for name in ("gw-a", "gw-b")]
    upstream.handler = lambda got: faults.get(got.target, upstream.default)(got)
    headers, turns = {"X-Api-Key": "k"}, iter(range(10**9))

    def send():
        number = next(turns)
        with contextlib.suppress(OSError), gateways[number % 2].wire() as wire:
            wire.socket.settimeout(0.02)
            wire.send(client.encode("POST", f"/{ROUTES[number // 2 % 40]}", headers, key=uuid.uuid4())).socket.recv(1)

    stack.enter_context(keep_doing(send))
    balancer = start(Balancer(tmp_path, [SimpleNamespace(port=one.admin_port) for one in gateways]))
    console = Console(browser, SimpleNamespace(admin_url=balancer.url))
    console.says("others", "also answers at this address")
    shown_first = gateways if "gw-a" in console.text("gateway") else gateways[::-1]
    return SimpleNamespace(console=console, gateways=shown_first, own=own, faults=faults, headers=headers)


def test_each_fault_is_named_with_its_route_and_nothing_healthy_turns_red(fleet, upstream):
    console, name = fleet.console, fleet.console.text("gateway")

    def shows(route, headline, *details):
        """Until it does, no other route may be red either."""

        def only_that_route():
            red = console.texts("#routes .name.bad")
            assert set(red) <= {route, shows.before} and console.text("gateway") == name
            return red == ([route] if route else []) and headline in console.text("verdict")

        wait_for(only_that_route, PROMISED)
        console.says("conditions", *details, within=2)
        assert not route or console.texts("#routes .name")[0] == route
        shows.before = route

    shows.before = None
    shows(None, "All is well")

    fleet.faults["/r1"] = lambda got: got.respond(500)
    shows("r1", "The API answers 5xx", "failed on r1")
    console.says("others", "The API answers 5xx on r1", within=PROMISED)
    fleet.faults.clear()
    fleet.faults["/r2"] = lambda got: got.respond(500)
    shows("r2", "The API answers 5xx", "failed on r2")
    assert "r1" not in console.text("conditions") and "failed on r1" in console.text("past")
    fleet.faults.clear()
    shows(None, "All is well")

    fleet.own.stop()
    shows("r39", "The API can't be reached", "refuses connections, for r39")
    fleet.own.start()
    shows(None, "All is well")

    fleet.faults["/r3"] = lambda got: upstream.gate.wait(60) and upstream.default(got)
    shows("r3", "Requests get no answer from the API", "on r3. The oldest has waited for")
    console.submit("token", TOKEN)
    console.says("conditions", "It is POST /r3")
    upstream.gate.set()
    shows(None, "All is well")

    fleet.headers.clear()
    shows("r5", "Most keyed requests are refused", "refused on r5", "got caller_unverified", "x-api-key")
    assert (console.text("stopped"), int(console.text("refused")) >= 5) == ("0", True)
    fleet.headers["X-Api-Key"] = "k"
    shows(None, "All is well")


def test_a_silent_worker_and_a_gateway_that_goes_away_are_named(fleet):
    console, (shown, other) = fleet.console, fleet.gateways
    names = [one.admin("GET", "/status").json["name"] for one in fleet.gateways]
    os.kill(worker := children_of(shown.pid)[0], signal.SIGSTOP)
    console.says("conditions", f"A worker does not answer. 1 of 2: process {worker}", within=PROMISED)
    assert console.text("in-flight") != "not known"
    os.kill(worker, signal.SIGCONT)
    console.says("verdict", "All is well", within=PROMISED)
    shown.kill()
    console.says("others", f"{names[0]} no longer answers here, so this page now shows {names[1]}", within=PROMISED)
    assert names[1] in console.text("gateway") and other.admin("GET", "/status").json["version"] in console.text(
        "gateway"
    )


def test_a_fenced_api_that_comes_back_raises_no_new_alarm(launch, upstream):
    api, gateway = Api(upstream), launch(routes=[{"path": "/**", "settle": FENCE, "wait": "0s", "reconnect_for": "0s"}])

    def alarms():
        conditions = gateway.admin("GET", "/status").json["conditions"]
        return {one["cause"] for one in conditions if one["level"] in ("failing", "warning")}

    upstream.handler = lambda got: upstream.gate.wait(60)
    wires = [gateway.begin(key=number) for number in range(20)]
    upstream.wait_for(20)
    upstream.stop()
    assert {wire.answer().code for wire in wires} == {"outcome_pending"}
    for wire in wires:
        wire.close()
    wait_for(lambda: gateway.metric("unknown_keys") == 20)
    wait_for(lambda: alarms() == {"upstream_unreachable"})
    upstream.handler = api.handle
    upstream.gate.set(), upstream.start()
    seen, until = set(), time.monotonic() + 8
    wait_for(lambda: seen.update(alarms()) or (time.monotonic() > until and not gateway.metric("unknown_keys")))
    assert (seen - {"upstream_unreachable"}, alarms()) == (set(), set())


def test_support_finds_a_key_by_its_path_and_a_rough_time(launch, store, browser):
    gateway = launch(store=store, routes=[{"name": "pay", "path": "/orders/{id}/pay", "labels": {"order": "path:id"}}])
    for number in range(1030, 1050):
        gateway.post(f"/orders/{number}/pay{'?drop' * (number == 1042)}", f"key-{number}")
    gateway.keys("release", "key-1042", "--yes")
    paid = gateway.post("/Orders/1042/pay", "key-1042")

    listed = gateway.keys("list", "--path", "/orders/1042/**", "--since", "1h", "--until", "0s").stdout.splitlines()[1:]
    assert len(listed) == 1 and listed[0].startswith("completed") and "key-1042  (POST /Orders/1042/pay)" in listed[0]
    assert len(gateway.keys("list", "--path", "/orders/{id}/pay").stdout.splitlines()) == 21
    assert "No records match" in gateway.keys("list", "--until", "1h").stdout
    assert "earlier than" in gateway.keys("list", "--since", "1h", "--until", "2h").stderr
    assert "as a route has it" in gateway.keys("list", "--path", "orders/*").stderr

    console = Console(browser, gateway)
    console.submit("token", TOKEN)
    path, _, _, since, until = console.all("#search input")
    path.send_keys("/orders/1042/**")
    since.send_keys("1h\n")
    console.says("searched", "1 key found among 20")
    console.all("#matches button")[0].click()
    console.says("found", "completed: it ran", "by the operator", paid.json["id"])
    until.send_keys("30m\n")
    console.says("searched", "No key matches")
    until.send_keys("x\n")
    console.says("searched", "Write `until` as in")


def test_a_search_shows_its_progress_and_can_be_stopped(launch, own_redis, browser):
    gateway = launch(store={"url": own_redis.url})
    gateway.post()
    (name,) = (one for one in own_redis("KEYS", "oncegate:{*}*") if ":" not in one.partition("}")[2])
    copy = "for n = 1, 300000 do redis.call('SET', 'oncegate:{00}' .. string.format('%030x', n), record) end"
    own_redis("EVAL", f"local record = redis.call('GET', KEYS[1]) {copy}", 1, name)
    console = Console(browser, gateway)
    console.submit("token", TOKEN)
    console.all("#search input")[0].send_keys("/nothing\n")
    wait_for(lambda: ",000 so far" in console.text("searched") or "among 0" not in console.text("searched"))
    assert len(children_of(gateway.pid)) == 1 and gateway.post(key="meanwhile").status == 201
    console["stop"].click()
    console.says("searched", "Stopped, with 0 keys found")
    wait_for(lambda: not children_of(gateway.pid))
    assert console.script("return document.activeElement.contains(document.getElementById('search'))")
    assert console.script("return document.activeElement != document.body")


def test_each_key_of_a_bulk_change_has_its_own_outcome(launch, own_redis, browser):
    gateway = launch(store={"url": own_redis.url, "timeout": "500ms"})
    for key in range(60):
        gateway.post("/?drop", key)
    console = Console(browser, gateway)
    console.submit("token", TOKEN)
    console.says("range", "60, oldest first")
    console["select-all"].click()
    console.says("range", "60 selected")
    for key in range(3, 60):  # most of them are not on this page
        gateway.admin("POST", f"/keys/{key}/release")
        if key == 55:
            console.says("range", "7 selected")
    console.says("range", "3 selected")
    console["release"].click()
    gateway.admin("POST", "/keys/0/resolve", body={"status": 204})
    own_redis("DEL", *own_redis("KEYS", "oncegate:{*}*" + key_digest("1").hex()[2:]))
    console["go"].click()
    console.says("outcome", "Released 1 key. 2 keys were not changed")
    reasons = dict(zip(console.texts("#outcome code"), console.texts("#outcome li span"), strict=True))
    assert "has changed" in reasons["0"] and "No record has this key" in reasons["1"]


def test_a_change_in_doubt_clears_once_the_store_answers(launch, start, tmp_path, browser):
    primary = start(Redis(tmp_path))
    replica = start(Redis(tmp_path, f"replicaof 127.0.0.1 {primary.port}"))
    wait_for(primary.replicas_in_sync)
    gateway = launch(store={"url": primary.url})
    gateway.post("/?drop")
    console = Console(browser, gateway)
    console.submit("token", TOKEN)
    console.submit("key", "key-1")
    console.says("found", "unknown: it may have run")
    console.all("#found button")[0].click()
    replica.freeze()
    console["go"].click()
    console.says("outcome", "The store did not confirm the change, and the key is now released")
    assert "in doubt" not in console.text("outcome")
