"""Any two requests with one key, under every rule that is not stable.

The oracle is written from README.md and docs/callers.md, and imports nothing from the gateway.
"""

import copy
import json
import os
import random
import uuid
from collections import Counter
from dataclasses import dataclass, field

import jwt
import pytest

from tests.harness.client import Wire, encode

SECRET = "s" * 32
LONG = ["a" * 24, "b" * 24]
GIVEN = "g" * 24
# What each route states, and the fields that this makes it compare. None is all that are not harmless.
RULES = {
    "default": ({}, None),
    "ignore": ({"caller": {"ignore": ["header:X-Nonce", "cookie:ab"]}}, None),
    "include": ({"fingerprint": {"include": ["header:X-Dry-Run"]}}, None),
    "query-key": ({"key": "query:id"}, None),
    "token": ({"caller": "header:Authorization"}, ["Authorization"]),
    "cookie": ({"caller": "cookie:session"}, ["session"]),
    "list": ({"caller": ["header:X-Sub", "cookie:cart"]}, ["X-Sub", "cart"]),
    "said": (
        {"caller": {"fields": ["header:X-Sub"], "stable": False}, "fingerprint": {"include": ["header:X-Dry-Run"]}},
        ["X-Sub"],
    ),
    "jwt": ({"caller": {"jwt": {"secret": SECRET, "from": "header:X-Jwt"}, "stable": False}}, ["X-Jwt"]),
}
CREDENTIALS = ["Authorization", "X-Api-Key", "X-Jwt", "session"]
HARMLESS = ["Accept", "User-Agent", "Referer", "traceparent", "X-Request-Id", "X-Forwarded-For", "_ga", "csrftoken"]
OF_THE_REQUEST = ["X-HTTP-Method-Override", "X-Forwarded-Host", "X-Original-URL"]
COOKIES = ["session", "cart", "ab", "authjs.callback-url", "_ga", "csrftoken"]
OTHERS = ["X-Sub", "X-Branch", "X-Nonce", "X-Dry-Run", "Origin", "Prefer", "HX-Trigger"]
STEERING = ["X-Dry-Run", "Prefer", "HX-Trigger"]
NAMES = sorted({*CREDENTIALS, *HARMLESS, *OF_THE_REQUEST, *COOKIES, *OTHERS})
SET_COOKIES = [None, ("_ga", GIVEN), ("session", GIVEN), ("cart", GIVEN), ("cart", "a")]


@dataclass
class Sent:
    method: str = "POST"
    host: str = "shop.example"
    path: str = "a"
    query: str = "x=1"
    body: str = "1"
    address: str = "127.0.0.1"
    fields: dict = field(default_factory=dict)

    @property
    def endpoint(self):
        return self.method, self.host, self.path


def may_have_the_response(rule, first, second, *, random_key, sets):
    settings, stated = RULES[rule]

    def differ(*names):
        return {name for name in names if first.fields.get(name) != second.fields.get(name)}

    included = ["X-Dry-Run"] * ("fingerprint" in settings)
    if (first.endpoint, first.query, first.body) != (second.endpoint, second.query, second.body):
        return False
    if differ(*OF_THE_REQUEST, *included):
        return False
    ignored = ["X-Nonce", "ab"] * (rule == "ignore")
    changed = differ(*([*stated, *STEERING] if stated else set(NAMES) - {*HARMLESS, *ignored}))
    if random_key and sets and len(sets[1]) >= 16 and second.fields.get(sets[0]) == sets[1]:
        changed.discard(sets[0])
    credentials = set(CREDENTIALS) - ({"X-Api-Key"} if "Origin" in first.fields else set())
    guest = not any(len(first.fields.get(name, "")) >= (16 if name in COOKIES else 1) for name in credentials)
    if not stated and not random_key and guest and sets and sets[0] not in HARMLESS:
        return False
    return not changed


def pair(rng, stated):
    def value(name):
        return rng.choice(["a", "b", *LONG, *[GIVEN] * 2 * (name in COOKIES)])

    names = {*rng.sample(NAMES, rng.randrange(6)), *stated}
    first = Sent(fields={name: value(name) for name in sorted(names)})
    second = copy.deepcopy(first)
    other = {
        "method": "PATCH",
        "host": "other.example",
        "path": "b",
        "query": "x=2",
        "body": "2",
        "address": "127.0.0.2",
    }
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        if rng.random() < 0.25:
            part = rng.choice([*other, "address", "body"])
            setattr(second, part, other[part])
        elif (name := rng.choice([*NAMES, *sorted(names) * 3, "session", "cart"])) in stated or rng.random() < 0.7:
            second.fields[name] = value(name)
        else:
            second.fields.pop(name, None)
    return first, second


def send(gateway, rule, key, sent):
    fields = dict(sent.fields)
    if "X-Jwt" in fields and rule == "jwt":
        fields["X-Jwt"] = jwt.encode({"sub": fields["X-Jwt"], "jti": uuid.uuid4().hex}, SECRET)
    headers = [("Host", sent.host)]
    headers += [("Cookie", f"{name}={value}") if name in COOKIES else (name, value) for name, value in fields.items()]
    with Wire(gateway.port, source=sent.address) as wire:
        target = f"/{rule}/{sent.path}?{sent.query}&id={key}"
        return wire.send(encode(sent.method, target, headers, sent.body, key)).answer()


@pytest.mark.parametrize("seed", os.environ.get("CALLER_SEEDS", "1").split())
def test_a_key_runs_once_on_its_endpoint_and_its_response_goes_only_where_the_docs_say(launch, upstream, store, seed):
    routes = [{"path": f"/{name}/**", **settings} for name, (settings, _) in RULES.items()]
    gateway = launch(store=store, routes=routes, trusted_proxies=["127.0.0.0/8"])
    rng, seen = random.Random(f"{seed} {store['url'][:5]}"), Counter()

    def api(exchange):
        exchange.read()
        if status is None:
            exchange.hang_up()
        exchange.respond(status, json.dumps(upstream.count).encode(), [("Set-Cookie", "=".join(sets))] if sets else [])

    upstream.handler = api
    for number in range(900):
        rule, random_key = rng.choice([*RULES, *["default"] * 3]), rng.random() < 0.5
        key = uuid.UUID(int=rng.getrandbits(128), version=4) if random_key else f"order-{number}"
        first, second = pair(rng, RULES[rule][1] or [])
        status, sets = rng.choice([201] * 6 + [400, 500, None]), rng.choice(SET_COOKIES)
        before, case = upstream.count, (number, rule, key, status, sets, first, second)
        one = send(gateway, rule, key, first)
        assert upstream.count == before + 1, case
        two = send(gateway, rule, key, second)
        ran = upstream.count - before - 1
        assert not (ran and first.endpoint == second.endpoint), case
        allowed = status is not None and may_have_the_response(rule, first, second, random_key=random_key, sets=sets)
        assert (two.is_replay_of(one), two.replayed) == (allowed, allowed), case
        assert ran or allowed or two.header("Proxy-Status"), case
        seen["ran" if ran else "replayed" if allowed else two.status] += 1
    assert min(seen[outcome] for outcome in ("ran", "replayed", 422, 502)) > 5, seen
