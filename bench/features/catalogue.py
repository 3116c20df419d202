"""The features: for each, a config and a request."""

import base64
import gzip
import json
import time
from dataclasses import dataclass, field

import jwt

from bench.features import bodies
from bench.features.bodies import KEY, PAYMENT
from bench.features.streams import EVENTS

NEW_KEY, PASSED, REPLAY = "A small new key", "Pass-through", "A replay"
_FORM = {"Content-Type": "application/x-www-form-urlencoded"}
_SIZES = {8_000: "8 KB", 14_000: "14 KB", 80_000: "80 KB", 140_000: "140 KB", 1_000_000: "1 MB", 10_000_000: "10 MB"}


@dataclass
class Feature:
    name: str
    least: str | None = NEW_KEY  # the feature that does only the work which this one can't do without
    workload: str = "first"  # or pass or replay, as in load.lua; or events or messages, as in streams.py
    rules: dict = field(default_factory=dict)  # of its route
    start: dict = field(default_factory=dict)  # for Rig.oncegate
    target: str = "/v1/charges"
    headers: dict = field(default_factory=dict)
    body: bytes = json.dumps(PAYMENT, separators=(",", ":")).encode()
    keyed: bool = True  # in the header Idempotency-Key
    connections: int = 16


def catalogue(rig, issuer):
    yield from (Feature(NEW_KEY, None), Feature(PASSED, None, "pass", keyed=False), Feature(REPLAY, None, "replay"))
    for group in (_stores, _callers, _keys, _bodies, _streams, _agents, _deployments):
        yield from group(rig, issuer)


def _stores(rig, _):
    postgres = rig.new_postgres()
    for connections, where in ((16, ""), (1, ", one connection")):
        for workload, what, usual in (("first", "a new key", NEW_KEY), ("replay", "a replay", REPLAY)):
            least = f"Redis, {what}{where}" if where else usual
            stores = {"Redis": None} if where else {}
            for name, store in (stores | {"SQLite": "sqlite", "PostgreSQL": postgres.new_database()}).items():
                yield Feature(
                    f"{name}, {what}{where}", store and least, workload, start={"store": store}, connections=connections
                )


def _callers(rig, issuer):
    claims, secret = {"sub": "ann", "tid": "acme", "scope": "pay", "exp": time.time() + 86400}, "s" * 32
    yield Feature("`caller: header:X-Api-Key`", rules={"caller": "header:X-Api-Key"}, headers={"X-Api-Key": "k" * 32})
    yield Feature(
        "`caller.jwt`, RS256", rules={"caller": {"jwt": {"jwks_url": issuer.url}}}, headers=issuer.bearer(**claims)
    )
    signed = {"Authorization": f"Bearer {jwt.encode(claims, secret)}"}
    yield Feature("`caller.jwt`, HS256", rules={"caller": {"jwt": {"secret": secret}}}, headers=signed)
    yield Feature("`caller.auth`", rules={"caller": {"auth": {"url": f"{rig.side_server()}/me", "id": "json:/id"}}})


def _keys(*_):
    with_id = {"body": json.dumps({"id": KEY, **PAYMENT}).encode(), "keyed": False}
    yield Feature("`key: json:/id`", rules={"key": "json:/id"}, **with_id)
    yield Feature("`key: content`", rules={"key": "content"}, **with_id)
    yield Feature("`key: query:id`", rules={"key": "query:id"}, target=f"/v1/charges?id={KEY}", keyed=False)
    yield Feature("`key: path:id`", rules={"key": "path:id", "path": "/v1/{id}"}, target=f"/v1/{KEY}", keyed=False)
    yield Feature(
        "`key: form:id`",
        rules={"key": "form:id"},
        headers=_FORM,
        body=bodies.form(250, id=KEY).replace(b"%40", b"@"),
        keyed=False,
    )
    yield Feature("`fingerprint.ignore`", rules={"fingerprint": {"ignore": ["/metadata"]}})
    yield Feature("`preset: stripe`", rules={"preset": "stripe"}, **with_id)
    yield Feature("`preset: github`", rules={"preset": "github"}, headers={"X-GitHub-Delivery": KEY}, keyed=False)
    yield Feature(
        "`preset: cloudevents`", rules={"preset": "cloudevents"}, headers={"ce-source": "/a", "ce-id": KEY}, keyed=False
    )


def _beside_pass_through(name, **request):
    yield Feature(f"{name}, passed through", None, "pass", keyed=False, **request)
    yield Feature(name, f"{name}, passed through", **request)


def _bodies(*_):
    for size in (8_000, 80_000, 1_000_000, 10_000_000):
        yield from _beside_pass_through(
            f"JSON of {_SIZES[size]}", body=bodies.order(size), connections=16 if size < 2e6 else 2
        )
    zipped = {"headers": {"Content-Encoding": "gzip"}, "body": gzip.compress(bodies.order(80_000), mtime=0)}
    yield Feature("JSON of 80 KB, in gzip", "JSON of 80 KB", **zipped)
    for size in (14_000, 140_000):
        yield from _beside_pass_through(f"A form of {_SIZES[size]}", headers=_FORM, body=bodies.form(size))
    for size in (1_000_000, 10_000_000):
        upload = {"Content-Type": "multipart/form-data; boundary=b0undary"}
        yield from _beside_pass_through(
            f"An upload of {_SIZES[size]}", headers=upload, body=bodies.multipart(size), connections=2
        )
    for size in (80_000, 1_000_000):
        yield from _beside_pass_through(f"A response of {_SIZES[size]}", target=f"/file/{size}", connections=2)
        yield Feature(
            f"A replay of {_SIZES[size]}",
            f"A response of {_SIZES[size]}, passed through",
            "replay",
            target=f"/file/{size}",
            connections=2,
        )


def _streams(rig, _):
    start = {"settings": {"upstream": rig.streaming_upstream()}}
    yield Feature(
        "One event of a stream, passed through", None, "events", start=start, target=f"/{EVENTS}", keyed=False
    )
    for name, events in (("a stream", EVENTS), ("a stream ten times as long", 10 * EVENTS)):
        yield Feature(
            f"One event of {name}", "One event of a stream, passed through", "events", start=start, target=f"/{events}"
        )
    yield Feature(
        "One WebSocket message", "One event of a stream, passed through", "messages", start=start, target=f"/{EVENTS}"
    )


def _agents(*_):
    headers = {
        "Accept": "application/json, text/event-stream",
        "Mcp-Session-Id": "5" * 32,
        "MCP-Protocol-Version": "2025-11-25",
    }
    mcp, request = {"preset": "mcp", "tools": ["create_order"]}, {"target": "/mcp", "headers": headers}
    protected, other = bodies.tool_call("create_order"), bodies.tool_call("look_up")
    yield Feature("A call as a keyed POST", None, body=protected, **request)
    yield Feature("MCP, a protected call", "A call as a keyed POST", rules=mcp, body=protected, keyed=False, **request)
    yield Feature("JSON-RPC", "A call as a keyed POST", rules={"protocol": "json-rpc"}, body=protected, **request)
    yield Feature("A call passed through", None, "pass", body=other, keyed=False, **request)
    yield Feature("MCP, any other call", "A call passed through", "pass", rules=mcp, body=other, keyed=False, **request)


def _deployments(rig, _):
    keys = {"encryption_keys": [base64.b64encode(bytes(32)).decode()]}
    collector = {"OTEL_EXPORTER_OTLP_ENDPOINT": rig.side_server()}
    yield Feature("Encryption", start={"settings": {"store": keys}})
    yield Feature("Observe mode", rules={"mode": "observe"})
    yield Feature("A fence", rules={"settle": {"fence": f"{rig.side_server()}/settle", "token": "t" * 32}})
    yield Feature("Tracing every request", start={"env": collector})
    yield Feature("TLS to the client", start={"settings": {"tls": rig.certificate()}})
    yield Feature("TLS to the upstream", start={"settings": {"upstream": rig.upstream_with_tls}})
    yield Feature("1,000 routes", start={"routes": 1000})
    yield Feature("Two workers on the one core", start={"settings": {"workers": 2}})
    yield Feature("Inside uvicorn", start={"embedded": True})
