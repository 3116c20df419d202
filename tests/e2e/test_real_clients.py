"""Other people's servers and SDKs."""

import contextlib
import gzip
import json
import os
import sys
import threading
import uuid

import pytest
import stripe
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.harness import client
from tests.harness.processes import Process, accepts, free_port, wait_for


def test_httpbin_answers_the_same_through_the_gateway(launch, start, tmp_path):
    port = free_port()
    start(
        Process([sys.executable, "-m", "gunicorn", "-b", f"127.0.0.1:{port}", "httpbin:app"], tmp_path / "httpbin.log")
    )
    wait_for(lambda: accepts(port))
    gateway = launch("--upstream", f"http://127.0.0.1:{port}", defaults={"methods": ["GET", "HEAD", "POST"]})

    def comparable(answer):
        status, headers, body = answer.essence()
        return status, [header for header in headers if header[0] != "Date"], body

    # /gzip echoes the request's headers and the time, so its bytes can only be compared with their replay.
    for method, target in [
        ("GET", "/gzip"), ("GET", "/image/png"), ("GET", "/bytes/70000?seed=1"), ("GET", "/stream-bytes/90000?seed=1"),
        ("GET", "/drip?numbytes=3&duration=0.1&delay=0"), ("POST", "/redirect-to?url=/get&status_code=303"),
        ("POST", "/response-headers?X-A=1&X-A=2&Set-Cookie=a%3D1&Set-Cookie=b%3D2"), ("HEAD", "/image/png"),
        ("POST", "/status/204"), ("POST", "/status/418"),
    ]:  # fmt: skip
        direct, passed = (client.request(to, method, target) for to in (port, gateway.port))
        first, replay = (gateway.request(method, target, key=key) for key in [uuid.uuid4()] * 2)
        assert replay.is_replay_of(first) and replay.header("Date"), target
        for answer in (passed, first):
            if target == "/gzip":
                assert comparable(answer)[:2] == comparable(direct)[:2]
                assert json.loads(gzip.decompress(answer.body))["gzipped"]
            else:
                assert comparable(answer) == comparable(direct), target
                assert answer.header("Content-Length") == direct.header("Content-Length"), target


def test_stripes_sdk_with_a_short_timeout_ends_with_one_charge(launch, upstream):
    gateway = launch()

    def slower_than_the_sdk(exchange):
        exchange.read()
        wait_for(lambda: gateway.metric("waiting"))  # the SDK has timed out, and retried
        charge = {"id": f"ch_{upstream.count}", "object": "charge", "amount": 500}
        exchange.respond(200, json.dumps(charge).encode(), [("Content-Type", "application/json")])

    upstream.handler = slower_than_the_sdk
    http = stripe.HTTPXClient(timeout=1, allow_sync_methods=True)
    sdk = stripe.StripeClient("sk_test_1", base_addresses={"api": gateway.url}, http_client=http, max_network_retries=2)
    try:
        charge = sdk.v1.charges.create({"amount": 500, "currency": "eur"})
        assert (charge.id, charge.amount, upstream.count) == ("ch_1", 500, 1)
        assert charge.last_response.headers["Idempotent-Replayed"] == "true"
        with pytest.raises(stripe.StripeError) as refusal:
            sdk.v1.charges.create({"amount": 9}, {"idempotency_key": upstream.requests[0].header("Idempotency-Key")})
        assert refusal.value.error.code == "key_reused"
    finally:
        http.close()


def test_websockets_pass_through_and_end_with_a_drain(launch, stack):
    def echo(socket):
        with contextlib.suppress(ConnectionClosed):
            for message in socket:
                socket.send(message)

    def guard(connection, request):
        return connection.respond(403, "no") if request.path == "/private" else None

    server = stack.enter_context(
        serve(echo, "127.0.0.1", 0, subprotocols=["chat"], process_request=guard, max_size=None)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    gateway = launch("--upstream", f"http://127.0.0.1:{server.socket.getsockname()[1]}")
    url = gateway.url.replace("http", "ws")
    with pytest.raises(InvalidStatus, match="403"), connect(f"{url}/private", subprotocols=["chat"], proxy=None):
        pass
    with connect(url, subprotocols=["chat"], proxy=None, max_size=None) as socket:
        assert socket.subprotocol == "chat"
        for message in ("héllo", os.urandom(5_000_000), ""):
            socket.send(message)
            assert socket.recv(30) == message
        assert gateway.terminate() == 0
        with pytest.raises(ConnectionClosed):
            socket.recv(30)
