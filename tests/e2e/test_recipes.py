"""Each recipe of docs/recipes.md, run from its file under config/examples/."""

import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.harness.gateway import recipe_file
from tests.harness.issuer import Issuer
from tests.harness.processes import ROOT, free_port, wait_for


@pytest.fixture
def recipe(launch, upstream, tmp_path):
    return lambda name, *on, **env: launch("--upstream", upstream.url, file=recipe_file(name, tmp_path, *on), env=env)


def test_payments_with_tokens_that_refresh(recipe, upstream, stack):
    issuer = stack.enter_context(Issuer())
    gateway = recipe("payments-oauth", JWKS_URL=issuer.url)

    def pay(key="key-1", **claims):
        headers = issuer.bearer(**{"sub": "ann", "iss": "https://auth.example.com/", "aud": "payments", **claims})
        return gateway.post("/v1/charges", key, headers=headers, body={"amount": 5})

    assert pay(key=None).code == "key_missing"
    first = pay()
    assert first.status == 201 and pay().is_replay_of(first)
    for wrong in ({"exp": time.time() - 1}, {"aud": "other"}, {"iss": "https://evil.example/"}, {"sub": ""}):
        assert pay(**wrong).code == "caller_unverified"
    assert upstream.count == 1
    assert not pay(sub="bob").replayed


def test_a_purchase_form_clicked_five_times(recipe, upstream):
    def order(exchange):
        exchange.read()
        if exchange.target == "/whoami":
            return exchange.respond(200, headers=[("X-User-Id", "ann")])
        upstream.gate.wait()
        return exchange.respond(
            303, headers=[("Location", f"/orders/{sum(one.method == 'POST' for one in upstream.requests)}")]
        )

    upstream.handler = order
    gateway = recipe("purchase-form")
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Cookie": "theme=dark; session=s3cret"}
    with ThreadPoolExecutor(5) as pool:
        clicks = [
            pool.submit(gateway.post, "/purchase", None, headers=headers, body="item=7&request_id=r+1")
            for _ in range(5)
        ]
        wait_for(lambda: gateway.metric("waiting") == 4)
        upstream.gate.set()
        assert [(click.result().status, click.result().header("Location")) for click in clicks] == [
            (303, "/orders/1")
        ] * 5
    assert [request.target for request in upstream.requests].count("/purchase") == 1


def test_the_rules_in_the_readme(launch, upstream, tmp_path):
    text = (ROOT / "README.md").read_text().partition("## Rules")[2].split("```")[1].removeprefix("yaml")
    (tmp_path / "oncegate.yaml").write_text(text)
    gateway = launch("--upstream", upstream.url, file=tmp_path / "oncegate.yaml")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for target, key, options in [
        ("/purchase", "k1", {"headers": form, "body": "item=7"}),
        ("/purchase", "k2", {"body": {"item": 7}}),
        ("/purchase", "k3", {}),
        ("/purchase", None, {"headers": form, "body": "item=7&request_id=r1"}),
        ("/v1/charges", "k4", {}),
        ("/hooks/github", None, {"headers": {"X-GitHub-Delivery": "d1"}}),
    ]:
        before = upstream.count
        assert [gateway.post(target, key, **options).replayed for _ in range(2)] == [False, True], (target, key)
        assert upstream.count == before + 1
    assert gateway.post("/v1/charges", None).code == "key_missing"


def test_a_create_user_message_delivered_three_times(recipe, upstream):
    rows, emails = [], []

    def create_user(exchange):
        envelope = json.loads(exchange.read())
        user = json.loads(envelope.get("Message") or base64.b64decode(envelope["message"]["data"]))
        rows.append(user["name"])
        emails.append(f"Welcome, {user['name']}")
        exchange.respond(200, b"created")

    upstream.handler = create_user
    gateway = recipe("create-user-message")
    for attempt in range(3):
        sns = {"Content-Type": "text/plain; charset=UTF-8", "x-amz-sns-message-id": "22b80b92"}
        body = {"Type": "Notification", "Message": '{"name": "ann"}', "Signature": str(attempt)}
        assert gateway.post("/events/sns", None, headers=sns, body=body).status == 200
        message = {"data": base64.b64encode(b'{"name": "bob"}').decode(), "message_id": "2070443601311540"}
        body = {"message": message, "deliveryAttempt": attempt}
        assert (
            gateway.post("/events/pubsub", None, headers={"Authorization": f"Bearer {attempt}"}, body=body).status
            == 200
        )
    assert (rows, emails) == (["ann", "bob"], ["Welcome, ann", "Welcome, bob"])


def test_a_sender_with_no_id(recipe, upstream):
    gateway = recipe("no-id")

    def send(text, sender="a"):
        return gateway.post(
            "/messages", None, headers={"X-Api-Key": sender}, body={"text": text, "sent_at": time.time()}
        )

    first = send("hello")
    assert send("hello").is_replay_of(first)
    assert not send("hello again").replayed and not send("hello", sender="b").replayed
    assert upstream.count == 3


def test_first_write_wins_and_a_repeated_delete_gets_the_first_answer(recipe, upstream):
    orders = {"/orders/7", "/orders/8"}

    def api(exchange):
        if exchange.method == "DELETE":
            exchange.respond(200 if exchange.target in orders else 404, exchange.target.encode())
            orders.discard(exchange.target)
        else:
            name = json.loads(exchange.read())["name"]
            exchange.respond(201 if name else 400, name.encode())

    upstream.handler = api
    gateway = recipe("natural-key", "release_on", "fingerprint")
    auth = {"X-Api-Key": "shop"}
    signups = [
        gateway.post("/users", None, headers=auth, body={"email": "zoë@example.com", "name": n})
        for n in ("", "Zoe", "Z")
    ]
    assert [(answer.status, answer.body) for answer in signups] == [(400, b""), (201, b"Zoe"), (201, b"Zoe")]
    deletes = [gateway.request("DELETE", f"/orders/{number}", headers=auth) for number in (7, 7, 8)]
    assert [(answer.status, answer.body) for answer in deletes] == [(200, b"/orders/7")] * 2 + [(200, b"/orders/8")]
    assert upstream.count == 4


def test_a_batch_job_run_again_from_the_top(recipe, upstream):
    gateway = recipe("batch-job")

    def job():
        for row in range(10):
            if (
                gateway.post("/payouts", None, headers={"X-Api-Key": "a"}, body={"batch": "2026-12", "row": row}).status
                != 201
            ):
                return f"failed at row {row}"
            if upstream.count == 5 and row == 4 and not restarted:
                upstream.stop()
        return "done"

    restarted = False
    assert job() == "failed at row 5"
    restarted = upstream.start()
    assert job() == "done"
    assert [json.loads(got.body)["row"] for got in upstream.requests] == list(range(10))


def test_a_webhook_whose_first_delivery_fails(recipe, upstream):
    webhook, handled = Webhook(base64.b64encode(b"s" * 24).decode()), []
    database_up = False

    def receiver(exchange):
        try:
            event = webhook.verify(exchange.read(), dict(exchange.headers))
        except WebhookVerificationError:
            return exchange.respond(400)
        handled.extend([event] * database_up)
        return exchange.respond(200 if database_up else 500, b"private details")

    def deliver(attempt, signer=webhook):
        body, now = '{"type":  "invoice.paid"}', datetime.now(UTC) + timedelta(seconds=attempt)
        headers = {"webhook-id": "msg_1", "webhook-timestamp": int(now.timestamp()), "Content-Type": "application/json"}
        return gateway.post(
            "/hooks/billing", None, headers={**headers, "webhook-signature": signer.sign("msg_1", now, body)}, body=body
        )

    upstream.handler = receiver
    gateway = recipe("webhook")
    assert deliver(0, Webhook(base64.b64encode(b"f" * 24).decode())).status == 400  # a forgery can't use up the id
    assert deliver(1).status == 500
    database_up = True
    assert deliver(2).status == 200
    again = deliver(3)
    assert (again.status, again.replayed, again.body, handled) == (200, True, b"", [{"type": "invoice.paid"}])


def test_observe_before_enforcing(recipe, upstream):
    gateway = recipe("observe")
    answers = [
        gateway.post(body="a"),
        gateway.post(body="a"),
        gateway.post(body="b"),
        gateway.post(key=""),
        gateway.post(key=None),
    ]
    assert ({answer.status for answer in answers}, upstream.count) == ({201}, 5)
    wait_for(lambda: gateway.outcomes() == {"would_execute": 1, "would_replay": 1, "would_reject": 2, "passed": 1})
    first = gateway.post("/v1/refunds")  # the same key: what was observed binds nothing
    assert first.status == 201 and gateway.post("/v1/refunds").is_replay_of(first)


def test_opaque_tokens(recipe, upstream):
    def api(exchange):
        user = json.dumps({"user": {"id": exchange.header("Authorization")[:3]}}).encode()
        exchange.respond(200, user) if exchange.target == "/me" else upstream.default(exchange)

    upstream.handler = api
    gateway = recipe("opaque-tokens")
    first, refreshed, other = (gateway.post("/v1/pay", headers={"Authorization": t}) for t in ("ann1", "ann2", "bob1"))
    assert refreshed.is_replay_of(first) and (other.status, other.replayed) == (201, False)


def test_keys_under_other_names(recipe, upstream):
    gateway = recipe("other-key-names")
    for target, options in [
        ("/v2/checkout/orders", {"headers": {"PayPal-Request-Id": "p1"}}),
        ("/v2/payments", {"body": {"idempotency_key": "s1"}}),
        ("/communication/emails", {"headers": {"Repeatability-Request-ID": "a1", "Repeatability-First-Sent": "now"}}),
    ]:
        first = gateway.post(target, None, **options)
        assert gateway.post(target, None, **options).is_replay_of(first)


def test_graphql_with_persisted_queries(recipe, upstream):
    def api(exchange):
        missing = {"errors": [{"extensions": {"code": "PERSISTED_QUERY_NOT_FOUND"}}]}
        exchange.respond(200, json.dumps({"data": 1} if b"mutation" in exchange.read() else missing).encode())

    upstream.handler = api
    gateway = recipe("graphql", "fingerprint")
    hashed = {"extensions": {"persistedQuery": {"version": 1, "sha256Hash": "ab"}}, "variables": {"amount": 5}}
    answers = [
        gateway.post("/graphql", body=body) for body in (hashed, {**hashed, "query": "mutation { pay }"}, hashed)
    ]
    assert [("data" in answer.json, answer.replayed) for answer in answers] == [
        (False, False),
        (True, False),
        (True, True),
    ]


def test_a_batch_of_persisted_queries_that_are_not_known(recipe, upstream):
    def api(exchange):
        missing = {"errors": [{"extensions": {"code": "PERSISTED_QUERY_NOT_FOUND"}}]}
        exchange.respond(
            200,
            json.dumps([{"data": 1} if "query" in one else missing for one in json.loads(exchange.read())]).encode(),
        )

    gateway, upstream.handler = recipe("graphql"), api
    hashed, whole = [{"hash": "ab"}] * 2, [{"hash": "ab", "query": "mutation { pay }"}] * 2
    answers = [gateway.post("/graphql", body=body) for body in (hashed, whole, whole)]
    assert [("data" in one.json[0], one.replayed) for one in answers] == [(False, False), (True, False), (True, True)]


@pytest.mark.parametrize("name", ["honest-503", "behind-a-balancer"])
def test_a_proxys_503_is_not_the_apis_own(recipe, upstream, name):
    gateway = recipe(name)
    own = "X-Maintenance=1" if name == "honest-503" else "Oncegate-Outcome=not-acted"
    assert [gateway.post(f"/v1/pay?status=503&{own}").code for _ in range(2)] == [None, None]
    assert [gateway.post("/v1/pay?status=503").code for _ in range(2)] == [None, "outcome_unknown"]
    assert upstream.count == 3


def test_instances_of_which_one_is_up(launch, upstream, tmp_path):
    text = (ROOT / "config/examples/instances.yaml").read_text().replace("/run/", f"{tmp_path}/"[:50])
    (tmp_path / "c.yaml").write_text(text.replace("3001", str(free_port())).replace("3002", str(upstream.port)))
    gateway = launch(file=tmp_path / "c.yaml")
    assert [gateway.post("/v1/pay", key).status for key in range(4)] == [201] * 4


def test_an_apis_own_409_that_means_still_running(recipe):
    gateway = recipe("own-409", "release_on")
    for target, replayed in ("/v1/a?status=409&Retry-After=1", False), ("/v1/a?status=409", True):
        assert [gateway.post(target, target).replayed for _ in range(2)] == [False, replayed]


def test_a_dry_run_and_then_the_real_one(recipe, upstream):
    def preview_or_pay(exchange):
        exchange.read()
        exchange.respond(200, b"%d" % upstream.count, [("X-Dry-Run", "1")] * bool(exchange.header("X-Dry-Run")))

    gateway, upstream.handler = recipe("dry-run", "release_on"), preview_or_pay
    preview, real, again, late = (
        gateway.post("/v1/a", headers=more) for more in ({"X-Dry-Run": 1}, {}, {}, {"X-Dry-Run": 1})
    )
    assert (preview.body, real.body, again.replayed, late.code) == (b"1", b"2", True, "key_reused")


def test_a_client_that_comes_back_with_a_new_token(recipe, upstream):
    upstream.handler = lambda one: one.respond(200, b'{"id": 7}') if one.method == "GET" else upstream.default(one)
    gateway = recipe("offline-clients")
    first, later = (gateway.post("/sync/notes", headers={"Authorization": token}) for token in ("old", "new"))
    (record,) = json.loads(gateway.keys("list", "--json").stdout)
    assert later.is_replay_of(first)
    assert datetime.fromisoformat(record["expires"]) > datetime.now(UTC) + timedelta(days=29)
