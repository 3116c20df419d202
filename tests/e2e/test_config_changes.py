"""No change of config runs the very same request again."""

import itertools
import json
import os
import random
import select
import uuid

import jwt
import pytest

from tests.harness.client import encode
from tests.harness.upstream import Upstream

SECRET = "s" * 32
# Each of these finds the same key in the requests below.
KEYS = [
    {},
    {"key": {"first_of": ["header:Idempotency-Key", "query:id"]}},
    {"key": {"first_of": ["form:id", "json:/id"]}},
    {"key": "header:X-GitHub-Delivery"},
    {"key": "query:id"},
    {"key": "path:id"},
    {"key": ["header:X-Left", "header:X-Right"]},
    {"key": ["query:first", "json:/rest"]},
    {"key_scope": "endpoint"},
    *({"preset": name} for name in ("github", "stripe", "sns", "pubsub", "cloudevents")),
    {"preset": "github", "key": "query:id"},
]
CALLERS = [
    "credentials",
    "none",
    "header:X-User-Id",
    "header:X-Api-Key",
    "header:Authorization",
    "cookie:session",
    ["header:X-User-Id", "header:X-Api-Key"],
    {"ignore": ["header:X-User-Id", "cookie:ab"]},
    {"fields": ["header:X-User-Id"], "stable": False},
    {"fields": ["cookie:session"], "stable": True},
    {"jwt": {"secret": SECRET}},
    {"jwt": {"secret": SECRET}, "stable": False},
    {"jwt": {"secret": SECRET, "claim": "org"}},
    {"jwt": {"secret": SECRET, "from": "header:X-Other-Token"}},
]
FINGERPRINTS = [
    "request",
    "none",
    {"ignore": ["/at", "query:at"]},
    {"ignore": ["/subscription"], "include": ["header:X-Mode"]},
    {"numbers": "value"},
]
PLACES = [{"path": "/Pay/{id}"}, {"path": "/{kind}/{id}"}, {"path": "/Pay/{id}/**", "host": "127.0.0.1"}]
REFUSALS = ("request_in_progress", "key_reused", "caller_changed")


def draw(rng, who):
    rules = {**rng.choice(KEYS), **rng.choice(PLACES), "wait": "0s"}
    asked = [{"auth": {"url": f"{who.url}/me", "id": f"header:{name}"}} for name in ("X-Id", "X-Team")]
    if "preset" not in rules or rng.random() < 0.5:
        rules["caller"], rules["fingerprint"] = rng.choice([*CALLERS, *asked]), rng.choice(FINGERPRINTS)
        if rules["fingerprint"] == "none" and (rules["caller"] == "credentials" or "ignore" in rules["caller"]):
            rules["fingerprint"] = "request"
    return {"routes": [rules], "trusted_proxies": rng.choice([[], ["127.0.0.1"]])}


def request(number, query):
    key = f"a:b:{number}"
    headers = {
        **dict.fromkeys(("X-GitHub-Delivery", "x-amz-sns-message-id"), key),
        "X-Left": "a:b", "X-Right": number, "ce-source": "a", "ce-id": f"b:{number}",
        "x-amz-sns-subscription-arn": "arn:1", "X-User-Id": "ann", "X-Api-Key": "anns", "X-Mode": "live",
        "Authorization": "Bearer " + jwt.encode({"sub": "ann", "org": "acme"}, SECRET),
        "X-Other-Token": jwt.encode({"sub": "service"}, SECRET), "X-Forwarded-Host": "shop.example",
        "Cookie": "session=anns; ab=1, session=hidden",
    }  # fmt: skip
    body = {"id": key, "rest": f"b:{number}", "message": {"message_id": key}, "subscription": "s", "at": 1.50}
    return encode("POST", f"/Pay/{key}?id={key}&first=a&at=1{query}", headers, body, key)


def reload(gateway, changes):
    gateway.config.write_text(json.dumps(json.loads(gateway.config.read_text()) | changes))
    assert (answer := gateway.admin("POST", "/reload")).status == 200, answer.body


@pytest.mark.parametrize("seed", os.environ.get("CONFIG_SEEDS", "1").split())
def test_a_completed_or_running_request_never_runs_again(launch, upstream, stack, store, seed):
    """Each config runs two new requests, and is then sent those of all the configs before it."""
    rng, gateway, who, sent = random.Random(f"{seed} {store['url'][:5]}"), launch(store=store), Upstream().start(), []
    stack.callback(who.stop)
    who.handler = lambda exchange: exchange.respond(200, b"", [("X-Id", "7"), ("X-Team", "8")])
    wire, numbers = stack.enter_context(gateway.wire()), itertools.count()
    for _ in range(30):
        reload(gateway, config := draw(rng, who))
        completed, running = request(next(numbers), ""), request(next(numbers), "&hold")
        assert wire.send(completed).answer().status == 201, config
        stack.enter_context(gateway.wire()).send(running)
        sent += [(completed, config), (running, config)]
        upstream.wait_for(len(sent))
        assert wire.send(completed).answer().replayed, config
        for again, first_config in sent:
            wire.send(again)
            while not select.select([wire.socket], [], [], 0.05)[0] and upstream.count == len(sent):
                pass  # one that runs again may never be answered
            assert upstream.count == len(sent), (first_config, config)
            assert (answer := wire.answer()).replayed or answer.code in REFUSALS, (first_config, config)


def test_a_new_source_of_keys_still_gives_the_replay(launch, upstream, store):
    gateway = launch(store=store, defaults={"caller": "header:X-User-Id"})
    first = gateway.post(headers={"X-User-Id": "ann"})
    for rules in ({"key": {"first_of": ["header:Idempotency-Key", "json:/id"]}}, {"key_scope": "endpoint"}):
        reload(gateway, {"defaults": {"caller": "header:X-User-Id", **rules}})
        assert gateway.post(headers={"X-User-Id": "ann"}).is_replay_of(first)
        assert not gateway.post(headers={"X-User-Id": uuid.uuid4()}).replayed


@pytest.mark.parametrize("caller", ["none", "header:X-User-Id", "header:Authorization"])
def test_key_scope_and_fingerprint_can_change_together(launch, upstream, caller):
    gateway, headers = launch(), {"X-User-Id": "ann", "Authorization": "ann"}
    settings = list(itertools.product(["api", "endpoint"], ["none", "request"]))
    for number, change in enumerate(itertools.permutations(settings, 2), 1):
        for scope, fingerprint in change:
            reload(gateway, {"defaults": {"caller": caller, "key_scope": scope, "fingerprint": fingerprint}})
            answer = gateway.post(key=number, headers=headers)
        assert upstream.count == number and answer.replayed == (change[0][1] == change[1][1]), change


@pytest.mark.parametrize("rules", [{"key": "query:id"}, {"preset": "github"}, {}], ids=str)
def test_addresses_are_two_endpoints_only_where_both_routes_name_them(launch, upstream, store, rules):
    routes = [{"path": "/a", "host": host, **rules} for host in ("10.0.0.1", "10.0.0.2")]
    gateway = launch(store=store, routes=[*routes, {"path": "/a", **rules}])

    def post(host):
        return gateway.post("/a?id=1", headers={"Host": host, "X-GitHub-Delivery": "1"})

    one, two = post("10.0.0.1"), post("10.0.0.2")
    assert not two.replayed and two.code == (None if rules else "key_reused")  # as for two host names
    assert post("10.0.0.1").replayed and post("10.0.0.3").replayed and one.status == 201
    assert upstream.count == (2 if rules else 1)


@pytest.mark.parametrize("rules", [{"key": "query:id"}, {"preset": "github"}], ids=str)
def test_another_spelling_of_the_path_is_neither_run_nor_replayed(launch, upstream, rules):
    gateway = launch(routes=[{"path": "/**", **rules}])
    answers = [
        gateway.post(f"{path}?id=1", headers={"X-GitHub-Delivery": "1"})
        for path in ("/purchase", "/Purchase", "/purchase;jsessionid=1", "/;a=1/purchase")
    ]
    assert ([answer.code for answer in answers], upstream.count) == ([None] + ["key_reused"] * 3, 1)


@pytest.mark.parametrize("rules", [{"preset": "stripe"}, {"caller": "none", "fingerprint": "none"}], ids=str)
def test_an_id_from_another_source_is_not_taken_for_the_old_one(launch, upstream, store, rules):
    gateway = launch(store=store, routes=[{"path": "/a", "key": "json:/order", **rules}])
    gateway.post("/a", body={"order": 7, "event": 1})
    gateway.post("/a", body={"order": 8, "event": 8})
    reload(gateway, {"routes": [{"path": "/a", "key": "json:/event", **rules}]})
    assert gateway.post("/a", body={"order": 8, "event": 8}).replayed
    other, again = (gateway.post("/a", body={"order": 9, "event": 7}) for _ in range(2))
    expected = (None, True, 3) if "preset" in rules else ("key_reused", False, 2)  # a webhook must not be lost
    assert not other.replayed and (other.code, again.replayed, upstream.count) == expected


def test_requests_that_only_two_different_rules_make_equal_are_not_the_same(launch):
    gateway = launch(defaults={"fingerprint": {"ignore": ["/a"]}})
    gateway.post(body={"a": 1, "c": 1})
    reload(gateway, {"defaults": {"fingerprint": {"ignore": ["/b"]}}})
    assert gateway.post(body={"b": 2, "c": 1}).code == "key_reused"
    reload(gateway, {"defaults": {"fingerprint": {"ignore": ["/a", "/b"]}}})
    assert gateway.post(body={"a": 2, "b": 2, "c": 1}).replayed


@pytest.mark.parametrize("order", [1, -1])
def test_a_long_id_that_a_preset_shortens_is_still_the_same_key(launch, upstream, order):
    gateway, body = launch(), {"id": "x" * 300}
    for rules in [{"preset": "stripe"}, {"key": "json:/id", "max_key_length": 1000}][::order]:
        reload(gateway, {"routes": [{"path": "/a", **rules}]})
        assert gateway.post("/a", body=body).status in (201, 422) and upstream.count == 1


def test_a_retry_gets_its_own_addresss_response_after_its_route_has_gone(launch, store):
    hosts = ["10.0.0.1", "10.0.0.2", "10.0.0.3"]
    gateway = launch(store=store, defaults={"key": "query:id"}, routes=[{"path": "/a", "host": one} for one in hosts])
    firsts = [gateway.post("/a?id=1", headers={"Host": host}) for host in hosts]
    reload(gateway, {"routes": []})
    for host, first in zip(hosts, firsts, strict=True):
        assert gateway.post("/a?id=1", headers={"Host": host}).is_replay_of(first)
