"""What the console says is so, from each cause's start to its end, with default timeouts."""

import contextlib
import itertools
import json
import os
import random
import signal
import threading
import uuid
from collections import Counter

import pytest

from gateway.admin import failures
from gateway.telemetry.metrics import Metrics
from tests.e2e.test_fence import FENCE, Api
from tests.harness.browser import Console
from tests.harness.gateway import TOKEN
from tests.harness.processes import children_of, wait_for
from tests.harness.redis import SentinelGroup
from tests.harness.upstream import Upstream

PROMISED = 10  # seconds, for a cause to be named and for its end to be


@pytest.fixture(params=["busy", "quiet"])
def watch(request, browser, stack):
    """Opens the console. A busy gateway has clients that go on, and give up after a second."""

    def watch(gateway):
        over = threading.Event()

        def client():
            while not over.wait(0.1):
                with contextlib.suppress(OSError), gateway.begin(key=uuid.uuid4()) as wire:
                    wire.socket.settimeout(1)
                    wire.socket.recv(1)

        if request.param == "busy":
            (thread := threading.Thread(target=client)).start()
            stack.callback(thread.join)
            stack.callback(over.set)
        console = Console(browser, gateway)
        console.says("verdict", "All is well")
        return console

    return watch


def begins(console, headline, *details):
    console.says("verdict", headline, within=PROMISED)
    console.says("conditions", *details, within=PROMISED)


def ends(console, headline, past):
    wait_for(lambda: headline not in console.text("conditions") and past in console.text("past"), PROMISED)
    assert " UTC." in console.text("past").partition(past)[2]


def test_the_api_and_its_instances(launch, upstream, start, stack, watch):
    other = Upstream().start()
    console = watch(launch(upstream={"url": [upstream.url, other.url]}, workers=2))
    other.stop()
    console.says(
        "conditions", "An instance of the API is down", f"1 of 2: 127.0.0.1:{other.port} refuses", within=PROMISED
    )
    upstream.stop()
    begins(console, "The API can't be reached", f"{upstream.port} refuses connections")
    upstream.start(), other.start()
    stack.callback(other.stop)
    ends(console, "The API can't be reached", "The API could not be reached")
    ends(console, "An instance of the API", "An instance of the API was down")


def test_a_frozen_api(launch, upstream, watch):
    gateway = launch()
    console = watch(gateway)
    upstream.handler = lambda got: upstream.gate.wait(60) and upstream.default(got)
    with gateway.begin():
        begins(console, "Requests get no answer from the API", f"{upstream.port} has answered nothing")
        upstream.gate.set()
        ends(console, "Requests get no answer", "Requests got no answer from the API")


def test_an_api_that_answers_5xx(launch, upstream, watch):
    gateway = launch()
    console = watch(gateway)
    upstream.handler = lambda got: got.read() and got.respond(500)
    gateway.post(body="x"), gateway.post(key="2", body="x"), gateway.post(key="3", body="x")
    begins(console, "The API answers 5xx", "failed on default")
    upstream.handler = upstream.default
    ends(console, "The API answers 5xx", "The API answered 5xx")
    console.says("routes", "executed with a 5xx")
    assert console.all("rect.failed")


def test_the_store(launch, own_redis, watch):
    console = watch(launch(store={"url": own_redis.url}))
    own_redis.freeze()
    begins(console, "The store is down", "no answer")
    console.says("unknown", "not known")
    own_redis.thaw()
    ends(console, "The store is down", "The store was down")
    own_redis("CONFIG", "SET", "maxmemory", 1)
    begins(console, "takes no new keys")
    own_redis("CONFIG", "SET", "maxmemory", 0)
    ends(console, "The store is down", "The store was down")


@pytest.mark.parametrize("status", [401, 500])
def test_a_fence(launch, upstream, watch, status):
    api = Api(upstream)
    gateway = launch(routes=[{"path": "/**", "settle": FENCE, "wait": "0s"}])
    console = watch(gateway)
    api.fence = lambda got, _: got.respond(status)
    api.plans = [({}, "drop")] * 12
    while api.plans:
        gateway.post(key=uuid.uuid4())
    cause = "A fence refuses the gateway's token" if status == 401 else "A fence gives no usable answer"
    begins(console, cause, f"/settle: status {status}", *["settle.token"] * (status == 401))
    console.says("conditions", "12 unknown keys will settle once it answers")
    console.submit("token", TOKEN)
    console.says("advice", "they need nobody")
    assert "need a person" not in console.text("conditions")
    api.fence = api.honest
    ends(console, cause, "A fence ")
    console.says("conditions", "Settling unknown keys", "It needs nobody")
    console.says("past", "Settled unknown keys. 12 keys by this gateway")
    console.says("verdict", "All is well")


def test_reloads_workers_and_restarts(launch, upstream, watch, start):
    gateway = launch(routes=[{"name": "<i>old</i>", "path": "/old"}], workers=2)
    gateway.post("/old")
    console, settings = watch(gateway), json.loads(gateway.config.read_text())
    gateway.config.write_text("upstream: http://a\nwrokers: 2\n")
    gateway.signal(signal.SIGHUP)
    begins(console, "The last reload failed", "wrokers")
    routes = [{"name": "new", "path": "/new", "mode": "observe"}]
    gateway.config.write_text(json.dumps({**settings, "routes": routes, "store": {"lease": "20s"}}))
    gateway.signal(signal.SIGHUP)
    ends(console, "The last reload failed", "A reload had failed")
    begins(console, "Changed settings need a restart", "store.lease")
    console.says("routes", "<i>old</i> no longer in the config", "new only observed", "default enforced")

    workers = children_of(gateway.pid)
    os.kill(workers[0], signal.SIGSTOP)
    begins(console, "A worker does not answer", "1 of 2")
    os.kill(workers[0], signal.SIGCONT)
    ends(console, "A worker does not answer", "A worker did not answer")

    started = console.text("past").partition("The gateway started")[2]
    gateway.kill()
    begins(console, "The gateway does not answer")
    assert console.text("in-flight") == "not known" and console.all("rect.gap")
    gateway.command += ["--admin-listen", str(gateway.admin_port)]
    gateway.start()
    console.says("just-over", "The gateway started")
    assert started not in console.text("past")


def test_one_line_for_each_cause_and_each_request_counted_once(launch, upstream, browser):
    api = Api(upstream)
    api.fence, api.plans = api.down, [(None, 500)] * 40
    gateway = launch(routes=[{"path": f"/{n}", "settle": FENCE, "wait": "0s"} for n in range(40)])
    gateway.config.write_text("{")
    gateway.admin("POST", "/reload")
    assert {gateway.post(f"/{n}", n).code for n in range(40)} == {"outcome_pending"}
    console = Console(browser, gateway)
    console.says("conditions", "40 requests failed on /0, /1, /2 and 37 more", "The last reload failed")
    assert [text.partition(".")[0] for text in console.texts("#conditions b")] == [
        "The API answers 5xx", "A fence gives no usable answer", "The last reload failed, and the old rules run on",
    ]  # fmt: skip
    route = gateway.admin("GET", "/status").json["routes"][0]
    assert (route["outcomes"], route["failed"]) == ({}, {"outcome_pending": 1})


def test_held_requests_need_nobody(launch, upstream, browser):
    gateway = launch(defaults={"reconnect_for": "1m"})
    console = Console(browser, gateway)
    upstream.stop()
    with gateway.begin() as wire:
        console.says("conditions", "Holding requests until the API is back. 1 request", "It needs nobody")
        upstream.start()
        assert wire.answer().status == 201
    console.says("past", "Held requests until the API was back. 1 request")


def test_localhost_is_one_instance_whatever_its_other_address_does(launch, upstream):
    gateway = launch(upstream=f"http://localhost:{upstream.port}")
    gateway.post()
    assert gateway.admin("GET", "/status").json["conditions"] == []


def test_a_sentinel_failover_shows_and_passes(launch, start, tmp_path, browser):
    group = start(SentinelGroup(tmp_path))
    gateway = launch(store={"url": group.url, "lease": "1s"})
    console = Console(browser, gateway)
    group.primary().kill()
    gateway.post()
    console.says("conditions", "The store is down")
    console.says("past", "The store was down")


@pytest.mark.parametrize("rate", [2, 20, 500])
def test_a_steady_share_of_errors_is_a_steady_line(monkeypatch, rate):
    for seed in range(10):
        rng, metrics, found, levels = random.Random(seed), Metrics(), failures.Failures(), []
        counts = metrics.routes["r"]
        for second, share in enumerate([0.04] * 420 + [1] * 15 + [0] * 10):
            monkeypatch.setattr(failures, "monotonic", lambda second=second: second)
            counts.outcomes["executed"] += rate
            counts.failed += Counter({("executed", "5xx"): sum(rng.random() < share for _ in range(rate))})
            spell = found.note(metrics).get(("5xx", "r"))
            levels.append(spell and spell.level)
        troubled = [level in ("warning", "failing") for level in levels[120:420]]
        assert len(list(itertools.groupby(troubled))) <= (3 if rate == 2 else 1), seed
        assert (levels[430], levels[-1]) == ("failing", None), seed


def test_an_outage_that_ends_between_two_looks_is_soon_over_on_a_quiet_route(monkeypatch):
    metrics, found = Metrics(), failures.Failures()
    for second, (bad, good) in enumerate([(1, 0)] * 8 + [(1, 1)] + [(0, 1)] * 6):
        monkeypatch.setattr(failures, "monotonic", lambda second=second: second)
        metrics.routes["r"].outcomes["caller_unverified"] += bad
        metrics.routes["r"].outcomes["executed"] += good
        spells = found.note(metrics)
        assert spells or second > 8
    assert not spells
