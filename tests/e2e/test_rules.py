"""JWT callers, presets, observing and reloading."""

import base64
import hmac
import json
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.harness.issuer import Issuer
from tests.harness.processes import free_port, wait_for

SECRET = "s" * 32


def bearer(key, algorithm, **claims):
    return {"Authorization": "bearer " + jwt.encode({"jti": uuid.uuid4().hex, **claims}, key, algorithm)}


def test_jwt_with_a_secret_and_another_claim(launch, upstream):
    gateway = launch(defaults={"caller": {"jwt": {"secret": "${SECRET}", "claim": "org"}}}, env={"SECRET": SECRET})
    first = gateway.post(headers=bearer(SECRET, "HS256", org=7, sub="ann", aud="anyone"))
    assert gateway.post(headers=bearer(SECRET, "HS256", org=7, sub="bob", aud="anyone")).is_replay_of(first)
    for forged in (
        bearer("f" * 32, "HS256", org=7), bearer(None, "none", org=7), bearer(SECRET, "HS256", org=7, exp=1),
        bearer(SECRET, "HS256", org=7, exp=[]), bearer(SECRET, "HS256", org=None), bearer(SECRET, "HS256", org=[7]),
        {"Authorization": "Bearer \xff.\xff."}, {"Authorization": "Basic YTpi"}, {},
    ):  # fmt: skip
        assert gateway.post(headers=forged).code == "caller_unverified", forged
    assert upstream.count == 1


def test_jwt_with_public_keys_is_not_fooled_into_hmac(launch, tmp_path):
    keys = {
        "RS256": rsa.generate_private_key(65537, 2048),
        "ES256": ec.generate_private_key(ec.SECP256R1()),
        "EdDSA": ed25519.Ed25519PrivateKey.generate(),
    }
    for name, key in keys.items():
        pem = key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        (tmp_path / name).write_bytes(pem)
    gateway = launch(routes=[{"path": f"/{name}", "caller": {"jwt": {"public_key_file": name}}} for name in keys])
    for name, key in keys.items():
        assert gateway.post(f"/{name}", name, headers=bearer(key, name, sub="ann")).status == 201
        signed = b".".join(
            base64.urlsafe_b64encode(part).strip(b"=") for part in (b'{"alg":"HS256"}', b'{"sub":"ann"}')
        )
        signature = base64.urlsafe_b64encode(hmac.digest((tmp_path / name).read_bytes(), signed, "sha256")).strip(b"=")
        forged = {"Authorization": f"Bearer {signed.decode()}.{signature.decode()}"}
        assert gateway.post(f"/{name}", name, headers=forged).code == "caller_unverified"


def test_jwks_is_cached_follows_a_rotation_and_bounds_its_fetches(launch, stack):
    issuer = stack.enter_context(Issuer())
    gateway = launch(defaults={"caller": {"jwt": {"jwks_url": issuer.url}}})
    first = gateway.post(headers=issuer.bearer())
    assert gateway.post(headers=issuer.bearer()).is_replay_of(first) and issuer.count == 1
    issuer.rotate()
    assert gateway.post(headers=issuer.bearer()).is_replay_of(first) and issuer.count == 2
    for made_up in range(20):
        assert gateway.post(headers=issuer.bearer(key_id=str(made_up))).code == "caller_unverified"
    assert issuer.count == 2
    issuer.handler = lambda exchange: exchange.respond(500)
    assert gateway.admin("POST", "/reload").status == 200
    assert gateway.post(headers=issuer.bearer()).is_replay_of(first)


def test_a_reload_during_a_jwks_fetch_cancels_nothing(launch, stack):
    issuer = stack.enter_context(Issuer())
    issuer.handler = lambda exchange: issuer.gate.wait(30) and issuer.default(exchange)
    gateway = launch(defaults={"caller": {"jwt": {"jwks_url": issuer.url}}})
    with gateway.begin(headers=issuer.bearer()) as wire:
        wait_for(lambda: gateway.metric("in_flight") == 1)
        gateway.config.write_text(gateway.config.read_text().replace(issuer.url, f"{issuer.url}/moved"))
        assert gateway.admin("POST", "/reload").status == 200
        issuer.gate.set()
        assert wire.answer().status == 201


def test_an_unreachable_jwks_says_to_retry(launch):
    gateway = launch(defaults={"caller": {"jwt": {"jwks_url": f"http://127.0.0.1:{free_port()}/keys"}}})
    answer = gateway.post(headers=Issuer().bearer())
    assert (answer.code, answer.header("X-Should-Retry")) == ("auth_unavailable", "true")


DELIVERIES = [
    ("github", lambda n: {"headers": {"X-GitHub-Delivery": n}}),
    ("shopify", lambda n: {"headers": {"X-Shopify-Event-Id": n}}),
    ("shopify", lambda n: {"headers": {"X-Shopify-Event-Id": "one event", "X-Shopify-Webhook-Id": n}}),
    ("shopify", lambda n: {"headers": {"Shopify-Event-Id": "one event", "Shopify-Webhook-Id": n}}),
    ("standard-webhooks", lambda n: {"headers": {"svix-id": n}}),
    ("sns", lambda n: {"headers": {"x-amz-sns-message-id": "one message", "x-amz-sns-subscription-arn": n}}),
    ("pubsub", lambda n: {"body": {"message": {"message_id": "one message"}, "subscription": n}}),
    ("pubsub", lambda n: {"headers": {"x-goog-pubsub-message-id": "7", "x-goog-pubsub-subscription-name": n}}),
    ("cloudevents", lambda n: {"headers": {"ce-source": "/" * 300 + n, "ce-id": '"caf\xe9'}}),
    ("cloudevents", lambda n: {"body": {"source": "é" * 300 + n, "id": "1"}}),
    ("stripe", lambda n: {"body": {"id": n, "pending_webhooks": uuid.uuid4().hex}}),
    ("standard-webhooks", lambda n: {"headers": {"Webhook-Id": n, "webhook-signature": uuid.uuid4().hex}}),
    ("sns", lambda n: {"headers": {"x-amz-sns-message-id": n}}),
    ("pubsub", lambda n: {"body": {"message": {"message_id": n}}}),
    ("cloudevents", lambda n: {"headers": {"ce-source": n, "ce-id": "1"}}),
    ("cloudevents", lambda n: {"body": {"source": "shop", "id": n}}),
]


def test_every_preset_keys_by_its_senders_id_and_its_path(launch, upstream):
    gateway = launch(routes=[{"path": f"/{n}/**", "preset": preset} for n, (preset, _) in enumerate(DELIVERIES)])
    for n, (preset, delivery) in enumerate(DELIVERIES):
        sent = [(f"/{n}/a", "one"), (f"/{n}/a", "one"), (f"/{n}/a", "two"), (f"/{n}/b", "one")]
        answers = [gateway.post(path, None, **delivery(name)) for path, name in sent]
        assert [answer.replayed for answer in answers] == [False, True, False, False], preset
        assert answers[1].essence() == (201, [], b"")
    huge = [gateway.post("/0?size=9000000", None, headers={"X-GitHub-Delivery": "x"}) for _ in range(2)]
    assert [(answer.status, len(answer.body)) for answer in huge] == [(201, 9_000_000), (201, 0)]


def test_no_preset_gives_its_sender_a_reason_to_drop_an_event(launch, upstream):
    routes = [{"path": f"/{n}", "preset": preset} for n, (preset, _) in enumerate(DELIVERIES)]
    whole = {"path": "/whole", "preset": "github", "replay": "response", "max_response_size": 1}
    gateway = launch(routes=[*routes, whole], defaults={"wait": "0s"}, limits={"body_timeout": "200ms"})
    for n, (preset, delivery) in enumerate(DELIVERIES):
        with gateway.begin(f"/{n}?hold", None, **delivery("one")):
            upstream.wait_for(n + 1)
            answer = gateway.post(f"/{n}?hold", None, **delivery("one"))
            assert (answer.status, answer.json["status"], answer.code) == (503, 503, "request_in_progress"), preset
    github = {"X-GitHub-Delivery": "slow"}
    assert gateway.post("/whole", None, headers={**github, "Content-Length": 9}).status == 503
    assert [gateway.post("/whole", None, headers=github).status for _ in range(2)] == [201, 201]


def test_a_2xx_that_the_sender_takes_for_more_than_an_ack_is_not_replayed(launch, upstream):
    structured = ("Content-Type", "Application/CloudEvents+json; charset=utf-8")
    event = {"specversion": "1.0", "id": "reply", "source": "/shop", "type": "paid"}
    cases = [
        *(("cloudevents", 200, [], {"status": word}, True) for word in ("RETRY", "retry", "Retry", "DROP")),
        ("cloudevents", 202, [], {"Status": "RETRY"}, True),
        ("cloudevents", 200, [("Ce-Specversion", "1.0"), ("Ce-Id", "reply")], "secret", True),
        ("cloudevents", 200, [structured], event, True),
        ("cloudevents", 200, [structured], {**event, "data": "x" * 300_000}, True),
        ("cloudevents", 200, [("Content-Type", "application/cloudevents-batch+json")], [event], True),
        *(("cloudevents", 200, [], body, False) for body in ({"status": "SUCCESS"}, {"status": "ok"}, {}, "RETRY")),
        ("cloudevents", 200, [("Content-Type", "application/json")], "x" * 300_000, False),
        *(("pubsub", status, [], "", True) for status in (203, 205, 206, 207, 226, 299)),
        *(("pubsub", status, [], "", False) for status in (200, 201, 202, 204)),
    ]
    gateway = launch(routes=[{"path": f"/{name}", "preset": name} for name in ("cloudevents", "pubsub")])
    for number, (preset, status, headers, content, runs_again) in enumerate(cases):
        body, before = json.dumps(content).encode() if content else b"", upstream.count
        upstream.handler = lambda exchange: (exchange.read(), exchange.respond(status, body, headers))  # noqa: B023
        ids = {"ce-source": "/shop", "ce-id": number, "x-goog-pubsub-message-id": number}
        first, second = (gateway.post(f"/{preset}", None, headers=ids) for _ in range(2))
        assert (first.body, second.body) == (body, body if runs_again else b""), number
        assert (second.status, upstream.count - before) == (status, 1 + runs_again), number
        if runs_again:  # nothing is kept, so whoever sends the id next has to get past the handler
            upstream.handler = lambda exchange: exchange.respond(401)
            assert gateway.post(f"/{preset}", None, headers=ids).essence() == (401, [], b"")


def test_observe_never_waits_refuses_or_stores_a_body(launch, upstream, own_redis):
    gateway = launch(
        store={"url": own_redis.url, "timeout": "1m"},
        defaults={"mode": "observe", "require_key": True, "max_request_size": "200KiB"},
    )
    with gateway.begin("/a?hold"):  # its client leaves, as one that times out does
        upstream.wait_for(1)
    with gateway.begin("/a?hold") as retry:
        upstream.wait_for(2)
        upstream.gate.set()
        name = retry.answer().json["id"]
    chunked = {"headers": {"Transfer-Encoding": "chunked"}, "body": f"{10**6:x}\r\n{'x' * 10**6}\r\n0\r\n\r\n"}
    for options in ({"key": None}, {"body": "x" * 10**6}, chunked):
        assert gateway.post(**options).status == 201
    assert [len(got.body) for got in upstream.requests[-2:]] == [10**6] * 2
    gateway.idle()
    assert gateway.outcomes() == {"would_execute": 1, "would_replay": 1, "would_reject": 3}
    assert [key.partition(":")[0] for key in own_redis.records()] == ["oncegate~observe"]
    assert not any(name.encode() in file.read_bytes() for file in own_redis.folder.rglob("*.aof"))
    own_redis.freeze()
    assert gateway.post(key="the store is frozen").status == 201


@pytest.mark.parametrize("workers", [1, 2])
def test_reload_reaches_every_worker_and_drops_no_request(launch, upstream, workers):
    gateway = launch(workers=workers)
    settings = json.loads(gateway.config.read_text())
    first = gateway.post("/strict")
    going = True

    def load():
        count = 0
        while going:
            count += 1
            assert gateway.post(key=uuid.uuid4()).status == 201
        return count

    def strict_everywhere():
        return {gateway.post("/strict", key=None).code for _ in range(20)} == {"key_missing"}

    with gateway.begin("/a?hold", key="held") as held, ThreadPoolExecutor() as pool:
        loads = [pool.submit(load) for _ in range(2)]
        try:
            settings["routes"] = [{"name": "strict", "path": "/strict", "require_key": True}]
            gateway.config.write_text(json.dumps(settings))
            gateway.signal(signal.SIGHUP)
            wait_for(lambda: gateway.events("reloaded"))
            assert strict_everywhere() and gateway.post("/strict").is_replay_of(first)

            gateway.config.write_text("upstream: http://a\ndefaults:\n  tll: 1h\n")
            answer = gateway.admin("POST", "/reload")
            assert (answer.status, answer.json["mistakes"]) == (
                400, [f"{gateway.config}:3: defaults.tll: is not a setting; did you mean 'ttl'?"],
            )  # fmt: skip
            assert strict_everywhere() and gateway.metric("config_last_reload_successful") == 0
            wait_for(lambda: gateway.events("reload_failed"))

            gateway.config.write_text(json.dumps({**settings, "workers": 9, "store": {"lease": "1m"}}))
            assert gateway.admin("POST", "/reload").json["restart_needed"] == ["workers", "store.lease"]
            assert gateway.metric("config_last_reload_successful") == gateway.metric("config_restart_needed") == 1
        finally:
            going = False
        upstream.gate.set()
        assert held.answer().status == 201 and all(load.result() for load in loads)


def test_placeholders_inside_a_segment_and_rules_for_each_method(launch, upstream):
    gateway = launch(
        routes=[
            {"path": "/v1/{name}:cancel", "require_key": True},
            {"path": "/Messages/{Sid}.json", "require_key": True},
            {"path": "/orders/{id}", "require_key": True},
            {"path": "/orders/{number}", "methods": ["DELETE"], "key": "content", "caller": "none"},
            {"path": "/orders/{id}", "methods": ["PUT"], "require_key": True},
        ]
    )
    targets = ["/v1/7:cancel", "/v1/7%3Acancel", "/Messages/SM1.json", "/v1/:cancel", "/v1/7:undo", "/Messages/SM1"]
    assert [gateway.post(target, None).code for target in targets] == ["key_missing"] * 3 + [None] * 3
    assert [gateway.request("DELETE", "/orders/7").replayed for _ in range(2)] == [False, True]
    assert [gateway.request(method, "/orders/7").status for method in ("POST", "PUT", "GET")] == [400, 400, 201]
    assert gateway.outcomes(route="PUT /orders/{id}") == {"key_missing": 1}


def test_another_spelling_of_a_routes_path_orders_nothing_more(launch, upstream):
    routes = [{"path": "/purchase", "key": "form:id"}, {"path": "/orders/{id}/pay", "key": "path:id"}]
    gateway = launch(routes=[*routes, {"path": "/carts/{id}", "key": "path:id"}], defaults={"max_request_size": "1KiB"})
    form = {"headers": {"Content-Type": "application/x-www-form-urlencoded"}, "body": "id=1"}
    for first, *others in [
        ("/Purchase", "/purchase", "/purchase;jsessionid=1"),
        ("/orders;v=1/7/PAY;x", "/orders/7/pay", "/;x/orders/7;y/pay"),
        ("/carts/7;jsessionid=1", "/carts/7", "/carts/7;jsessionid=2"),
    ]:
        answer = gateway.post(first, None, **form)
        assert gateway.post(first, None, **form).is_replay_of(answer)
        assert [gateway.post(other, None, **form).code for other in others] == ["key_reused"] * 2
    assert upstream.count == 3


def test_a_body_that_is_too_large_for_the_exact_route_reaches_the_respelt_one_whole(launch, upstream):
    gateway = launch(routes=[{"path": "/upload", "max_request_size": "1MiB"}], defaults={"max_request_size": "1KiB"})
    body = b"".join(b"%07d" % number for number in range(50_000))
    chunked = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    assert gateway.post("/Upload", headers={"Transfer-Encoding": "chunked"}, body=chunked).status == 201
    assert upstream.requests[0].body == body


def test_one_github_delivery_reaches_each_of_two_hooks_once(launch, upstream):
    gateway = launch(routes=[{"path": "/hook", "preset": "github"}])
    answers = [
        gateway.post("/hook", None, headers={"X-GitHub-Delivery": "d", "X-GitHub-Hook-ID": hook}) for hook in "1212"
    ]
    assert ([answer.replayed for answer in answers], upstream.count) == ([False, False, True, True], 2)


@pytest.mark.parametrize("rules", [{}, {"fingerprint": {"ignore": ["/data/at", "/at"]}}])
def test_cloudevents_with_one_id_and_other_data_all_arrive(launch, upstream, rules):
    gateway = launch(routes=[{"path": "/hook", "preset": "cloudevents", **rules}])

    def arrives(data, member="data"):
        at = {"at": uuid.uuid4().hex} if rules and isinstance(data, dict) else {}
        if member == "body":
            headers = {"ce-source": "shop", "ce-id": "1", "ce-time": uuid.uuid4()}
            answer = gateway.post("/hook", None, headers=headers, body=data | at if at else data)
        else:
            envelope = {"source": "shop", "id": "1", "time": uuid.uuid4().hex, member: data | at if at else data}
            answer = gateway.post("/hook", None, body=envelope)
        assert answer.status == 201
        return not answer.replayed

    assert all(arrives({"order": number, "of": "ann"}) for number in range(50))
    assert not arrives({"of": "ann", "order": 1.0}) and not arrives({"order": 2, "of": "ann"}, "body")
    assert arrives("text", "body") and not arrives("text") and not arrives("dGV4dA==", "data_base64")
    assert arrives("b3RoZXI=", "data_base64") and arrives(None) and not arrives(None)
    assert arrives("order-2", "subject") and not arrives("order-2", "subject")


def test_a_sender_with_no_preset_of_its_own(launch, upstream):
    gateway = launch(routes=[{"path": "/hook", "preset": "webhook", "key": "json:/event"}])
    answers = [gateway.post("/hook", None, headers={"X-Signature": n}, body={"event": "e", "try": n}) for n in range(2)]
    assert (answers[1].replayed, answers[1].body, upstream.count) == (True, b"", 1)
