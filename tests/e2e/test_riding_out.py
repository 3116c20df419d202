"""What clients see of an API that dies or restarts: held requests, further attempts, generated keys and reads."""

import json
import signal
import time
from uuid import UUID

import pytest

from tests.e2e.test_fence import FENCE, SAVED, Api, fenced
from tests.harness import client
from tests.harness.apps import Node
from tests.harness.gateway import oncegate
from tests.harness.processes import wait_for
from tests.harness.upstream import Upstream

PATIENT = {"reconnect_for": "1m"}
GENERATED = {"first_of": ["header:Idempotency-Key", "generated"]}


@pytest.fixture
def api(upstream):
    return Api(upstream)


def records(gateway):
    return json.loads(gateway.keys("list", "--json").stdout)


def lines(gateway, count):
    return wait_for(lambda: len(found := gateway.events("request")) >= count and found)


def asks_for_no_retry(answer):
    said = [answer.header(name) for name in ("X-Should-Retry", "Stripe-Should-Retry", "Retry-After")]
    return said == ["false", "false", None] and "etry with" not in answer.json["detail"]


# Held requests


def test_requests_wait_with_no_claim_and_replays_do_not_wait(launch, store, upstream, stack):
    gateway = launch(store=store, defaults=PATIENT)
    first = gateway.post(key="old")
    upstream.stop()
    chunked = client.encode("PUT", "/files", {"Transfer-Encoding": "chunked"}, b"3\r\nabc\r\n0\r\n\r\n")
    wires = [gateway.begin(key="new"), gateway.begin(key="new"), gateway.begin(key=None), gateway.wire().send(chunked)]
    wires = [stack.enter_context(wire) for wire in wires]
    wait_for(lambda: gateway.metric("holding") == 4)
    assert gateway.post(key="old").is_replay_of(first)
    assert [record["key"] for record in records(gateway)] == ["old"]

    upstream.start()
    answers = [wire.answer() for wire in wires]
    assert [answer.status for answer in answers] == [201] * 4 and answers[0].body == answers[1].body
    assert upstream.count == 4 and b"abc" in [request.body for request in upstream.requests]
    assert sum("held_ms" in line for line in lines(gateway, 6)) == gateway.metric("held_total") == 4
    assert gateway.metric("holding") == gateway.metric("resent_total") == 0


@pytest.mark.parametrize("key", ["key-1", None])
def test_the_wait_counts_from_the_start_of_each_outage(launch, upstream, key):
    gateway = launch(defaults={"reconnect_for": "300ms"})
    upstream.stop()
    assert [gateway.post(key=key).code for _ in range(5)] == ["upstream_unreachable"] * 5
    assert ["held_ms" in line for line in lines(gateway, 5)] == [True, False, False, False, False]
    upstream.start()
    assert gateway.post(key=key).status == 201  # the very first request finds that it is back
    upstream.stop()
    assert gateway.post(key=key and "key-2").code == "upstream_unreachable"
    assert "held_ms" in lines(gateway, 7)[-1]


def test_an_outage_that_ends_with_no_traffic_is_not_taken_for_the_next(launch, upstream):
    gateway = launch(defaults={"reconnect_for": "200ms"})
    upstream.stop()
    assert gateway.post().code == "upstream_unreachable"
    upstream.start()
    wait_for(lambda: gateway.metric("peer_up"))
    upstream.stop()
    assert gateway.post().code == "upstream_unreachable" and "held_ms" in lines(gateway, 2)[-1]


def test_a_request_whose_client_leaves_is_dropped(launch, upstream):
    gateway = launch(defaults=PATIENT)
    upstream.stop()
    with gateway.begin(), gateway.begin(key=None):
        wait_for(lambda: gateway.metric("holding") == 2)
    wait_for(lambda: gateway.outcomes() == {"client_closed": 2})
    upstream.start()
    assert not gateway.post().replayed and upstream.count == 1


def test_a_drain_sends_held_requests_elsewhere(launch, upstream):
    gateway = launch(defaults=PATIENT)
    upstream.stop()
    with gateway.begin() as keyed, gateway.begin(key=None) as keyless:
        wait_for(lambda: gateway.metric("holding") == 2)
        gateway.signal(signal.SIGTERM)
        assert [keyed.answer().code, keyless.answer().code] == ["overloaded"] * 2
    assert gateway.popen.wait(30) == 0 and records(gateway) == []


def test_held_requests_leave_room_for_others(launch, upstream, stack):
    gateway = launch(defaults=PATIENT, limits={"max_in_flight": 8})
    first = gateway.post()
    upstream.stop()
    for number in range(4):
        stack.enter_context(gateway.begin(key=f"k{number}"))
    wait_for(lambda: gateway.metric("holding") == 4)
    assert gateway.post(key="more").code == "upstream_unreachable" and gateway.post().is_replay_of(first)


def test_nobody_waits_while_one_instance_is_left(launch, upstream):
    gateway = launch(upstream=[Upstream().url, upstream.url], defaults=PATIENT)
    assert [gateway.post(key=f"k{number}").status for number in range(4)] == [201] * 4
    assert gateway.metric("held_total") == 0


def test_they_are_let_go_oldest_first_and_not_all_at_once(launch, upstream, stack):
    gateway, arrivals = launch(defaults=PATIENT), []
    upstream.handler = lambda exchange: (arrivals.append(time.monotonic()), upstream.default(exchange))
    upstream.stop()
    wires = []
    for number in range(40):
        wires.append(stack.enter_context(gateway.begin(f"/{number}", key=None)))
        wait_for(lambda: gateway.metric("holding") == len(wires))
    upstream.start()
    assert [wire.answer().status for wire in wires] == [201] * 40
    order = [int(request.target[1:]) for request in upstream.requests]
    assert sum(order[:20]) < sum(order[20:]) and arrivals[-1] - arrivals[0] > 0.1  # a slow machine only adds to it


def test_a_takeover_that_was_never_sent_waits_and_runs_once_more(launch, upstream):
    gateway = launch(defaults={**PATIENT, "on_unknown": "retry"})
    upstream.handler = lambda exchange: exchange.hang_up()
    assert gateway.post().code == "outcome_unknown"
    upstream.stop()
    with gateway.begin() as wire:
        wait_for(lambda: gateway.metric("holding") == 1)
        assert [record["state"] for record in records(gateway)] == ["unknown"]
        upstream.handler = upstream.default
        upstream.start()
        assert (wire.answer().status, upstream.count) == (201, 2)


# Further attempts


@pytest.mark.parametrize(("attempts", "drops", "status"), [(1, 1, 503), (4, 3, 201), (4, 4, 503)])
def test_a_request_is_sent_up_to_its_attempts_and_then_named(launch, api, upstream, attempts, drops, status):
    gateway = launch(routes=fenced(settle={**FENCE, "attempts": attempts}))
    api.plans = [(None, "drop")] * drops
    assert gateway.post(headers={"X-Request-Id": "the-one"}).status == status
    sent = [request.header("Oncegate-Attempt") for request in upstream.requests if request.target == "/charges"]
    assert len(sent) == len(set(sent)) == attempts and api.charges == (status == 201)
    assert lines(gateway, 1)[0].get("attempts", 1) == attempts
    assert attempts < 4 or lines(gateway, 1)[0]["waited_ms"] > 500  # its pauses
    assert [line["request_id"] for line in gateway.events("attempts_spent")] == ["the-one"] * (status == 503)
    assert (gateway.metric("resent_total"), gateway.metric("attempts_spent_total")) == (attempts > 1, status == 503)


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("status", [502, 503])
def test_such_an_error_is_the_apis_own_only_if_it_came_through_the_fence(launch, api, upstream, echo, status):
    def bad_gateway(exchange):
        upstream.handler = api.handle
        exchange.read()
        exchange.respond(status, b"", [("Oncegate-Attempt", exchange.header("Oncegate-Attempt"))] * echo)

    gateway, upstream.handler = launch(routes=fenced()), bad_gateway
    assert (gateway.post().status, api.charges) == (status if echo else 201, not echo)


def test_an_api_that_dies_between_a_responses_head_and_its_body_is_not_seen_to(launch, api, upstream):
    def only_the_head(exchange):
        upstream.handler, attempt = api.handle, exchange.header("Oncegate-Attempt")
        api.rows[attempt] = {"acted": True, **SAVED}
        exchange.read()
        exchange.send(f"HTTP/1.1 201 X\r\nOncegate-Attempt: {attempt}\r\nContent-Length: 9\r\n\r\n".encode())
        exchange.hang_up()

    gateway, upstream.handler = launch(routes=fenced()), only_the_head
    assert gateway.post().json == {"id": 1}


# Generated keys


@pytest.mark.parametrize(
    ("plans", "body"), [([], b"from the handler"), ([(None, "drop")], b"from the handler"), ([(SAVED, "drop")], None)]
)
def test_a_client_with_no_key_gets_its_response_and_nothing_is_kept(launch, store, api, upstream, plans, body):
    gateway = launch(store=store, routes=fenced(key=GENERATED, caller="header:X-Tenant-Id"))
    api.plans = list(plans)
    answer = gateway.post(key=None, body={"n": 1})
    assert (answer.status, answer.body, answer.replayed) == (201, body or SAVED["body"].encode(), False)
    (key,) = {request.header("Idempotency-Key") for request in upstream.requests if request.target == "/charges"}
    gateway.idle()
    assert api.charges == 1 and UUID(key).version == 4 and records(gateway) == []
    assert not gateway.post(key=None, body={"n": 1}).replayed and api.charges == 2


@pytest.mark.parametrize(
    ("trouble", "code"),
    [("fence down", "outcome_unknown"), ("spent", "upstream_unreachable"), ("slow", "upstream_timeout")],
)
def test_once_it_may_have_been_sent_no_error_asks_for_a_retry(launch, api, upstream, trouble, code):
    rules = {"fence down": {"wait": "200ms"}, "spent": {}, "slow": {"timeout": "100ms"}}[trouble]
    gateway = launch(routes=fenced(key=GENERATED, **rules))
    api.plans = [(None, "drop")] * 2
    api.fence = api.down if trouble == "fence down" else api.honest
    upstream.handler = upstream.default if trouble == "slow" else api.handle
    answer = gateway.post("/charges?hold", key=None)
    assert answer.code == code and asks_for_no_retry(answer)


def test_until_then_it_may_be_retried(launch, api, upstream):
    gateway = launch(routes=fenced(key=GENERATED, reconnect_for="0s"))
    upstream.stop()
    answer = gateway.post(key=None)
    assert (answer.code, answer.header("X-Should-Retry")) == ("upstream_unreachable", "true")
    upstream.start()


def test_generating_keys_changes_nothing_for_clients_that_send_their_own(launch, api):
    first = launch(routes=fenced()).post(body={"n": 1})
    gateway = launch(routes=fenced(key=GENERATED))
    assert gateway.post(body={"n": 1}).is_replay_of(first) and gateway.post(body={"n": 2}).code == "key_reused"
    assert gateway.post(key="").code == "key_invalid" and api.charges == 1


def test_a_body_too_large_for_a_generated_key_passes_through_as_before(launch, api, upstream):
    gateway = launch(routes=fenced(key=GENERATED, max_request_size="4B"))
    chunked = {"headers": {"Transfer-Encoding": "chunked"}, "body": b"5\r\nlarge\r\n0\r\n\r\n"}
    assert [gateway.post(key=None, **how).status for how in ({"body": b"large"}, chunked)] == [201, 201]
    assert [(one.body, one.header("Idempotency-Key")) for one in upstream.requests] == [(b"large", None)] * 2
    assert gateway.post(body=b"large").code == "request_too_large"


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"key": GENERATED}, "needs a fence"),
        ({"key": GENERATED, "settle": {"lookup": "/found/{key}"}}, "needs a fence"),
        ({"key": GENERATED, "settle": FENCE, "require_key": True}, "has no effect"),
        ({"key": "generated", "settle": FENCE}, "goes last"),
        ({"key": {"first_of": ["generated"]}, "settle": FENCE}, "goes last"),
        ({"key": {"first_of": ["generated", "header:A"]}, "settle": FENCE}, "goes last"),
        ({"key": {"first_of": [["header:A", "generated"]]}, "settle": FENCE}, "goes last"),
    ],
)
def test_check_refuses_a_generated_key_that_would_not_be_safe(tmp_path, rules, message):
    (file := tmp_path / "c.yaml").write_text(json.dumps({"upstream": "http://api", "defaults": rules}))
    result = oncegate("check", "--config", file)
    assert result.returncode and message in result.stderr


# Reads


def losing(upstream, count, after=b""):
    def handle(exchange):
        if upstream.count > count:
            return upstream.default(exchange)
        exchange.read()
        exchange.send(after)
        return exchange.hang_up()

    upstream.handler = handle


@pytest.mark.parametrize("method", ["GET", "HEAD", "OPTIONS"])
def test_a_lost_read_is_sent_once_more(launch, upstream, method):
    gateway = launch(defaults={"resend_reads": True})
    losing(upstream, 1)
    assert (gateway.request(method, "/").status, upstream.count, lines(gateway, 1)[0]["attempts"]) == (201, 2, 2)
    losing(upstream, 9)
    assert (gateway.request(method, "/").status, upstream.count) == (502, 4)


def test_no_other_unprotected_request_is(launch, upstream):
    routes = [{"path": "/off", "resend_reads": False}, {"path": "/acts", "methods": ["GET"]}]
    gateway = launch(defaults={"resend_reads": True}, routes=routes)
    requests = [
        ("GET", "/off", {}),
        ("GET", "/acts", {}),
        ("DELETE", "/", {}),
        ("POST", "/", {}),
        ("GET", "/", {"body": b"x"}),
        ("GET", "/", {"headers": {"X-HTTP-Method-Override": "POST"}}),
    ]
    losing(upstream, 99)
    for count, (method, target, options) in enumerate(requests, 1):
        assert (gateway.request(method, target, **options).code, upstream.count) == ("outcome_unknown", count)
    for count, begun in enumerate([b"HTTP/1.1 20", b"nonsense\r\n\r\n"], len(requests) + 1):
        losing(upstream, 99, after=begun)
        assert (gateway.request("GET", "/").code, upstream.count) == ("outcome_unknown", count)
    losing(upstream, 99)
    assert (launch().request("GET", "/").code, upstream.count) == ("outcome_unknown", len(requests) + 3)


def test_a_read_outlasts_a_real_server_that_is_killed(launch, start, tmp_path):
    (tmp_path / "slow.mjs").write_text("""
        import { createServer } from "node:http";
        import { existsSync } from "node:fs";
        const answer = (request, response) => existsSync("back") ? response.end("ok") : console.log("got it");
        createServer(answer).listen(process.env.PORT, "127.0.0.1");
    """)
    app = start(Node(tmp_path / "slow.mjs", tmp_path, {}))
    gateway = launch(upstream=app.url, defaults={**PATIENT, "resend_reads": True})
    for _ in range(5):
        (tmp_path / "back").unlink(missing_ok=True)
        with gateway.wire().send(client.encode("GET", "/")) as wire:
            wait_for(lambda: "got it" in app.output())
            app.kill()
            (tmp_path / "back").touch()
            app.start()
            assert wire.answer().body == b"ok"


def test_a_lost_read_that_cannot_be_sent_again_is_not_called_unsent(launch, upstream):
    gateway = launch(defaults={"resend_reads": True, "reconnect_for": "0s"})
    with gateway.wire().send(client.encode("GET", "/?hold")) as wire:
        upstream.wait_for(1)
        upstream.stop()
        answer = wire.answer()
    upstream.start()
    assert (answer.code, answer.header("X-Should-Retry")) == ("outcome_unknown", "true")
