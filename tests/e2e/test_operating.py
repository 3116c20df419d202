"""Streams, passwords, readiness and someone else's API."""

import gzip
import itertools
import uuid

import httpx
import pytest

from gateway.core.callers.names import picks_an_operation
from tests.harness import client
from tests.harness.calls import STREAM, chunk
from tests.harness.gateway import oncegate, recipe_file
from tests.harness.postgres import Postgres
from tests.harness.processes import free_port, keep_doing, wait_for
from tests.harness.redis import Redis

WEBSOCKET = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Key": "A" * 22 + "=="}


def test_idle_streams_keep_no_payment_out(launch, upstream, stack):
    def handler(got):
        if got.target == "/charges":
            return upstream.default(got)
        got.send(
            b"HTTP/1.1 101 X\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n" if got.header("Upgrade") else STREAM
        )
        upstream.gate.wait(60)
        return got.send(chunk(b"")) or got.hang_up()

    def opened(method="GET", headers=(), key=None):
        wire = stack.enter_context(gateway.wire()).send(client.encode(method, "/events", headers, key=key))
        return int(wire.file.readline().split()[1])

    upstream.handler, gateway = handler, launch(limits={"max_in_flight": 2, "max_streams": 1200})
    assert (opened(headers=WEBSOCKET), opened("POST", key="streamed")) == (101, 200)
    assert {opened() for _ in range(1198)} == {200}
    assert (gateway.metric("streams"), gateway.metric("in_flight")) == (1200, 0)
    assert (opened(), opened(headers=WEBSOCKET), opened("POST", key="one more")) == (503, 503, 200)
    assert (gateway.post().status, gateway.admin("GET", "/readyz").status) == (201, 200)
    upstream.gate.set()
    wait_for(lambda: gateway.metric("streams") == gateway.metric("in_flight") == 0)


def redis_with_a_user(start, tmp_path):
    server = start(Redis(tmp_path, "user shop on >first ~* &* +@all"))

    def rotate(password):
        server("ACL", "SETUSER", "shop", "resetpass", f">{password}")

    return f"redis://shop@127.0.0.1:{server.port}", rotate, lambda: server("CLIENT", "KILL", "USER", "shop")


def postgres_with_a_user(start, tmp_path):
    server = start(Postgres(tmp_path))
    server("CREATE ROLE shop SUPERUSER LOGIN PASSWORD 'first'")
    (server.data / "pg_hba.conf").write_text(
        "host all test 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
    )
    server("SELECT pg_reload_conf()")

    def disconnect():
        server("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'shop'")

    return server.url.replace("test@", "shop@"), lambda new: server(f"ALTER ROLE shop PASSWORD '{new}'"), disconnect


@pytest.mark.parametrize("make", [redis_with_a_user, postgres_with_a_user])
def test_a_password_is_rotated_under_load(make, launch, start, tmp_path):
    (url, rotate, disconnect), file = make(start, tmp_path), tmp_path / "password"
    file.write_text("first\n")
    gateway, statuses = launch(store={"url": url, "password_file": "password"}, workers=2), []
    with keep_doing(lambda: statuses.append(gateway.post(key=uuid.uuid4()).status), pause=0):
        for password in ("second: p@ss/wörd ", "third"):
            rotate(password)
            (new := tmp_path / "new").write_bytes(b"\xef\xbb\xbf" + password.encode() + b"\r\n")
            new.replace(file)
            enough = len(statuses) + 200
            wait_for(lambda: len(statuses) > enough)  # noqa: B023
            assert gateway.post("/charges?size=500000", uuid.uuid4()).status == 201  # which takes a new connection
            assert gateway.keys("list", "--limit", "1").returncode == 0
    assert set(statuses) == {201}
    disconnect()
    keys = itertools.count()
    wait_for(lambda: gateway.post(key=next(keys)).status == 201)
    assert "third" not in gateway.output()


@pytest.mark.parametrize(
    ("url", "content", "words"),
    [
        ("redis://:secret@a", "x", "has a password too"),
        ("sqlite:///a.db", "x", "names a SQLite file"),
        ("redis://a", "\n", "password alone"),
    ],
)
def test_a_password_file_that_makes_no_sense_is_refused(url, content, words, tmp_path):
    (tmp_path / "password").write_text(content)
    (file := tmp_path / "c.yaml").write_text(f"upstream: http://a\nstore: {{url: '{url}', password_file: password}}")
    assert words in oncegate("check", file).stderr


@pytest.mark.parametrize(
    ("rules", "status"),
    [
        ({"defaults": {"mode": "observe"}, "routes": [{"path": "/a", "mode": "off"}]}, 200),
        ({"routes": [{"path": "/**", "mode": "observe"}]}, 200),
        ({"defaults": {"mode": "observe"}, "routes": [{"path": "/a", "mode": "enforce"}]}, 503),
    ],
)
def test_a_gateway_that_only_watches_is_ready_with_no_store(rules, status, launch):
    gateway = launch(store={"url": f"redis://127.0.0.1:{free_port()}"}, **rules)
    assert (gateway.admin("GET", "/readyz").status, gateway.post().status) == (status, 201)


def test_someone_elses_api_learns_nothing_of_our_network(launch, upstream, tmp_path):
    env = {"ONCEGATE_TRUSTED_PROXIES": "127.0.0.1"}
    gateway = launch("--upstream", upstream.url, file=recipe_file("outbound", tmp_path), env=env)
    inner = dict.fromkeys(
        ("X-Forwarded-For", "x-forwarded-user", "X_Forwarded_Host", "Forwarded", "VIA", "X-Real-IP"), "10.0.0.7"
    )
    headers = inner | {"Authorization": "Bearer a", "X-Viable": "Via: 1"}
    first = gateway.post(headers=headers, body="\r\nVia: body")
    assert gateway.post(headers=headers, body="\r\nVia: body").is_replay_of(first)
    gateway.request("GET", "/", headers=headers)
    sent = [
        {name.lower() for name, _ in got.headers} - {"content-length", "idempotency-key"} for got in upstream.requests
    ]
    assert sent == [{"host", "authorization", "x-viable", "x-request-id"}] * 2
    assert (upstream.requests[0].body, gateway.post(key=None).code) == (b"\r\nVia: body", "key_missing")


def test_someone_elses_api_gets_each_method_once(launch, upstream, tmp_path):
    gateway = launch("--upstream", upstream.url, file=recipe_file("outbound", tmp_path))
    for method in ("POST", "PUT", "PATCH", "DELETE"):
        first, again = (gateway.request(method, "/parcels/1", key=method, body={}) for _ in range(2))
        assert again.is_replay_of(first), method
    assert upstream.count == 4


def test_a_client_that_follows_a_redirect_stays_behind_the_gateway(launch, upstream):
    def add_a_slash(got):
        if got.target.endswith("/"):
            return upstream.default(got)
        got.read()
        return got.respond(307, b"", [("Location", f"http://{got.header('Host')}{got.target}/")])

    upstream.handler = add_a_slash
    gateway = launch(upstream={"url": f"{upstream.url}/v1", "host_header": "upstream"})
    with httpx.Client(base_url=gateway.url, follow_redirects=True, trust_env=False) as service:
        paths = "/parcels", "/parcels", "/parcels/"
        first, again, exact = (service.post(path, json={}, headers={"Idempotency-Key": "k"}) for path in paths)
    assert (first.status_code, again.json()["code"], exact.content) == (201, "key_reused", first.content)
    assert [got.target for got in upstream.requests].count("/v1/parcels/") == 1


@pytest.mark.parametrize(
    ("method", "status", "location", "ours", "theirs"),
    [
        ("POST", 308, "{api}/v1/a/?b=1", "/a/?b=1", "/a/?b=1"),
        ("POST", 307, "{api}/v1?b", "/?b", "/?b"),
        ("PATCH", 302, "{api}/v1/a", "/a", "/a"),
        ("POST", 307, "{api}/v10/a", None, None),
        ("POST", 307, "{api}/v1//elsewhere.example/a", None, None),
        ("POST", 307, "https://eu.api.example/a", "same", None),
        ("POST", 307, "//eu.api.example/a", "same", None),
        ("POST", 307, "http://[", "same", None),
        ("POST", 307, "{gateway}/a", "same", "same"),
        ("POST", 307, "/v1/a", "same", "same"),
        ("POST", 302, "{api}/v1/a", "same", "same"),
        ("PATCH", 303, "https://bank.example/pay", "same", "same"),
    ],
)
def test_no_redirect_sends_a_keyed_request_round_the_gateway(launch, upstream, method, status, location, ours, theirs):
    def redirect(got):
        got.read()
        got.respond(status, b"", [("Location", place)])

    upstream.handler, url = redirect, f"{upstream.url}/v1"
    routes = [{"path": "/theirs", "upstream": {"url": url, "forwarded_headers": False}}]
    gateway = launch(upstream=url, routes=routes)
    place = location.format(api=upstream.url, gateway="http://gateway.test")
    for path, expected in ("/ours", ours), ("/theirs", theirs):
        for _ in range(2):
            answer = gateway.request(method, path, headers={"Host": "gateway.test"}, key=path, body={})
            assert (answer.status, answer.header("Location")) == (status, place if expected == "same" else expected)
            assert answer.header("Oncegate-Withheld-Location") == (None if expected else place)
    if theirs is None:
        wait_for(lambda: gateway.events("redirect_withheld"))


@pytest.mark.parametrize(
    ("host", "authority"), [("api.test:99999", "api.test:99999"), ("[1.2]", None), ("API.test", "u@api.test:80")]
)
def test_any_fixed_host_is_sent_and_known_in_a_redirect(launch, upstream, host, authority):
    def redirect(got):
        got.read()
        got.respond(307, b"", [("Location", f"http://{authority}/a" if authority else "/a")])

    upstream.handler = redirect
    answer = launch(upstream={"url": upstream.url, "host_header": host}).post()
    assert (upstream.requests[0].header("Host"), answer.header("Location")) == (host, "/a")


def test_a_resolved_body_must_be_compressed_as_it_says(launch, tmp_path):
    gateway, file = launch(), tmp_path / "body"
    gateway.post("/?drop")
    whole = gzip.compress(b"{}")
    for coding, body in [("gzip", b"{}"), ("br", b"{}"), ("GZIP", whole[:-2]), ("gzip", whole)]:
        file.write_bytes(body)
        options = "--status", 201, "--body", file, "-H", f"Content-Encoding: {coding}", "--yes"
        assert ("no client could read it" in gateway.keys("resolve", "key-1", *options).stderr) == (body != whole)
    assert gzip.decompress(gateway.post("/?drop").body) == b"{}"


def test_a_transaction_is_no_action():
    names = [b"x-action", b"action-type", b"next-action", b"x-transaction", b"x-interaction", b"x-actionable"]
    assert [picks_an_operation(name) for name in names] == [True] * 3 + [False] * 3
