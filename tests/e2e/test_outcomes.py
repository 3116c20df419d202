"""Did the API act? What its responses say, and those of a proxy in front of it."""

import gzip
import json
from urllib.parse import quote

import pytest

from tests.harness.processes import wait_for
from tests.harness.proxies import Nginx
from tests.harness.upstream import Upstream


def fate(gateway, upstream, target, **options):
    """What a key is after one request, going by its retry."""
    before = upstream.count
    first, retry = (gateway.post(target, target, **options) for _ in range(2))
    assert first.code is None and not [name for name, _ in first.headers + retry.headers if "oncegate" in name.lower()]
    if retry.code == "outcome_unknown":
        assert (retry.json["original_status"], upstream.count - before) == (first.status, 1)
        return "unknown"
    return {(1, True): "completed", (2, False): "released"}[upstream.count - before, retry.is_replay_of(first)]


def test_the_first_rule_that_applies_decides(launch, upstream, store):
    routes = [{"path": "/own", "release_on": ["402+Payment-Required", "502"], "unknown_on": ["5xx", "409+x-maybe"]}]
    gateway = launch(store=store, routes=routes)
    for target, expected in {
        **{f"/?status={status}": "unknown" for status in (408, 502, 503, "503&Retry-After=1", 504, 520, 529)},
        **{f"/?status={status}": "released" for status in (411, 414, 419, 426, 428, 431)},
        **{f"/?status={status}": "completed" for status in (412, 500, 501, 530)},
        "/?status=502&Oncegate-Outcome=acted": "completed",
        "/?status=429&Oncegate-Outcome=Acted": "completed",
        "/?status=201&Oncegate-Outcome=not-acted": "released",
        "/?status=429&Oncegate-Outcome=unknown": "unknown",
        "/?status=429&Oncegate-Outcome=misspelt": "unknown",
        "/?status=504&size=300000": "unknown",
        "/own?status=402&Payment-Required=1": "released",
        "/own?status=402": "completed",
        "/own?status=502": "released",
        "/own?status=500": "unknown",
        "/own?status=409&X-Maybe=": "unknown",
    }.items():
        assert fate(gateway, upstream, target) == expected, target

    (record,) = json.loads(gateway.keys("list", "--state", "unknown", "--status", "408", "--json").stdout)
    assert (record["key"], record["original_status"]) == ("/?status=408", 408)
    assert "Original status  408" in gateway.keys("show", record["key"]).stdout
    assert gateway.keys("resolve", record["key"], "--status", "201", "--yes").returncode == 0
    assert "original_status" not in gateway.post("/?status=502", "/?status=502", headers={"X-User-Id": "eve"}).json


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match", "If-Unmodified-Since"])
def test_a_412_frees_the_key_of_a_conditional_request(launch, upstream, header):
    upstream.handler = lambda exchange: exchange.respond(200 if exchange.header(header) == "fresh" else 412)
    gateway = launch()
    answers = [gateway.post(headers={header: value}) for value in ("stale", "fresh", "fresh")]
    assert [(answer.status, answer.replayed) for answer in answers] == [(412, False), (200, False), (200, True)]


def test_a_redirect_to_the_apis_own_login_page(launch, upstream):
    entries = [{"status": 302, "redirect_to": "/login"}, {"status": "3xx", "redirect_to": "/{language}/sso/**"}]
    prefixed = {"path": "/prefixed", "upstream": {"url": f"{upstream.url}/v1", "host_header": "inside.example"}}
    gateway = launch(defaults={"release_on": entries}, routes=[prefixed], trusted_proxies=["127.0.0.1"])
    headers = {"Host": "shop.example:8080", "X-Forwarded-Host": "www.example"}
    for path, status, location, expected in [
        ("/pay", 302, "/login", "released"),
        ("/pay", 302, "/login/?next=/caf\xe9#top", "released"),
        ("/pay", 302, "/a/../%6cogin", "released"),
        ("/a/pay", 302, "../login", "released"),
        ("/pay", 302, "https://SHOP.example/login", "released"),
        ("/pay", 302, "//www.example/login", "released"),
        ("/pay", 302, f"{upstream.url}/login", "released"),
        ("/pay", 303, "/de/sso/start", "released"),
        ("/prefixed", 302, "/v1/login", "released"),
        ("/prefixed", 302, "/login", "released"),
        ("/prefixed", 302, "http://inside.example/v1/login", "released"),
        ("/prefixed", 302, "/v2/login", "completed"),
        ("/pay", 302, "/v1/login", "completed"),
        ("/pay", 303, "/login", "completed"),
        ("/a/pay", 302, "login", "completed"),
        ("/pay", 302, "/login/done", "completed"),
        ("/pay", 302, "/receipt?next=/login", "completed"),
        ("/pay", 302, "https://bank.example/login", "completed"),
        ("/pay", 302, "//shop.example@bank.example/login", "completed"),
        ("/pay", 302, "bank-app:/login", "completed"),
        ("/pay", 302, "http://[/login", "completed"),
    ]:
        target = f"{path}?status={status}&Location={quote(location)}"
        assert fate(gateway, upstream, target, headers=headers) == expected, (path, location)
    assert fate(gateway, upstream, "/login?status=302") == "completed"


def test_our_headers_pass_in_neither_direction(launch, upstream):
    gateway = launch(trusted_proxies=["127.0.0.1"])
    for key in (None, "k"):
        answer = gateway.post("/?Oncegate-Anything=1", key, headers={"ONCEGATE-Attempt": "a", "Oncegate_Attempt": "b"})
        assert not [name for name, _ in answer.headers + upstream.requests[-1].headers if "oncegate" in name.lower()]


def test_a_419_and_then_a_new_csrf_token_runs(launch, upstream):
    upstream.handler = lambda exchange: exchange.respond(201 if exchange.header("X-CSRF-TOKEN") == "new" else 419)
    gateway = launch()
    sessions = [{"X-CSRF-TOKEN": token, "Cookie": f"laravel_session={token}"} for token in ("old", "new")]
    assert [gateway.post(headers=headers).status for headers in sessions] == [419, 201]


def test_a_value_that_has_no_single_form_matches_no_rule(launch, upstream):
    gateway = launch(defaults={"release_on": [{"status": 200, "json": "/errors", "in": ["DENIED"]}]})
    bodies = [b'{"errors":{"a":1,"a":2}}', rb'{"errors":["\ud800"]}', rb'{"errors":{"\udc00":1}}']
    upstream.handler = lambda exchange: exchange.respond(200, bodies[int(exchange.query["body"])])
    assert [fate(gateway, upstream, f"/?body={number}") for number in range(3)] == ["completed"] * 3


def test_rules_that_look_into_a_json_body(launch, upstream):
    code = {"status": 200, "json": "/errors/0/code"}
    gateway = launch(
        defaults={"release_on": [{**code, "in": ["DENIED", 7]}], "unknown_on": [{"status": "2xx", "json": "/timeout"}]},
        routes=[{"path": "/observed", "mode": "observe"}],
    )
    bodies = {
        "denied": ({"errors": [{"code": "DENIED"}]}, "released"),
        "number": ({"errors": [{"code": 7}]}, "released"),
        "other": ({"errors": [{"code": "BOOM"}]}, "completed"),
        "timeout": ({"timeout": True}, "unknown"),
        "null": ({"timeout": None}, "completed"),
        "fits": ({"errors": [{"code": "DENIED"}], "more": "x" * 65_000}, "released"),
        "huge": ({"errors": [{"code": "DENIED"}], "more": "x" * 66_000}, "completed"),
    }

    def api(exchange):
        body = json.dumps(bodies[exchange.query["body"]][0]).encode()
        if exchange.header("Accept-Encoding") == "gzip":
            return exchange.respond(200, gzip.compress(body, mtime=0), [("Content-Encoding", "gzip")])
        exchange.send(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n")
        return exchange.send(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body) - 1, body[1:]))

    upstream.handler = api
    for name, (_, expected) in bodies.items():
        assert fate(gateway, upstream, f"/?body={name}") == expected, name
        assert fate(gateway, upstream, f"/?body={name}&zip", headers={"Accept-Encoding": "br, gzip"}) == expected, name
    for _ in range(2):
        gateway.post("/observed?body=denied")
        gateway.idle()
    assert gateway.outcomes(route="/observed") == {"would_execute": 2}


@pytest.mark.parametrize("trouble", ["down", "slow", "dies after acting"])
def test_behind_nginx_no_key_is_wrongly_completed_or_run_twice(launch, upstream, start, tmp_path, store, trouble):
    nginx = start(Nginx(tmp_path, upstream, "proxy_read_timeout 300ms;"))
    gateway = launch("--upstream", nginx.url, store=store)
    target = {"down": "/", "slow": "/?hold", "dies after acting": "/?drop"}[trouble]
    if trouble == "down":
        upstream.stop()
    first = gateway.post(target)
    assert (first.status, first.code, first.header("Server")[:5]) == (504 if trouble == "slow" else 502, None, "nginx")
    if trouble == "down":
        upstream.start()
    upstream.gate.set()
    for retry in (gateway.post(target) for _ in range(3)):
        assert (retry.code, retry.json["original_status"]) == ("outcome_unknown", first.status)
    assert upstream.count == (trouble != "down")
    wait_for(lambda: gateway.events("outcome_unknown") and gateway.metric("unknown_keys") == 1)


OK = b"HTTP/1.1 200 OK\r\n"
SLOPPY = {
    "equal lengths": OK + b"Content-Length: 2\r\nContent-Length: 2\r\n\r\nhi",
    "a list of lengths": OK + b"Content-Length: 2, 2\r\n\r\nhi",
    "folded": OK + b"X-A: 1\r\n\t2\r\nContent-Length: 2\r\n\r\nhi",
    "bare-LF chunks": OK + b"Transfer-Encoding: chunked\r\n\r\n1\nh\n1;a\ni\n0\n\n",
    "identity": OK + b"Transfer-Encoding: identity\r\nContent-Length: 2\r\n\r\nhi",
    "identity to the end": OK + b"Transfer-Encoding: identity\r\n\r\nhi",
    "chunked twice": OK + b"Transfer-Encoding: chunked\r\n" * 2 + b"\r\n2\r\nhi\r\n0\r\n\r\n",
    "odd names": OK + b"X(a): 1\r\nNo colon\r\nX-B : 2\r\nContent-Length: 2\r\n\r\nhi",
    "a control character": OK + b"X-A: \x01\x7f\r\nContent-Length: 2\r\n\r\nhi",
    "a wide status line": b"HTTP/1.1  200  OK\r\nContent-Length: 2\r\n\r\nhi",
    "after hints": b"HTTP/1.1 103 X\r\nLink: </a>\r\n\r\n" + OK + b"Content-Length: 2\r\n" * 2 + b"\r\nhi",
}
AMBIGUOUS = {
    "two lengths": OK + b"Content-Length: 2\r\nContent-Length: 1\r\n\r\nhi",
    "a signed length": OK + b"Content-Length: +2\r\n\r\nhi",
    "a long chunk": OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nhi\r\n0\r\n\r\n",
    "another coding": OK + b"Transfer-Encoding: gzip, chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
}


def test_a_sloppy_response_is_stored_unless_its_framing_is_ambiguous(launch, upstream):
    def api(exchange):
        exchange.send((SLOPPY | AMBIGUOUS)[exchange.header("Idempotency-Key")])
        exchange.hang_up()

    upstream.handler = api
    gateway = launch()
    for name in SLOPPY:
        first, replay = gateway.post(key=name), gateway.post(key=name)
        assert (first.status, first.body, replay.is_replay_of(first)) == (200, b"hi", True), name
    assert gateway.post(key="folded").header("X-A") == "1 2"
    for name in AMBIGUOUS:
        gateway.begin(key=name).close()
        upstream.wait_for(len(SLOPPY) + list(AMBIGUOUS).index(name) + 1)
        assert gateway.post(key=name).code == "outcome_unknown", name


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("size", [100_000, 1_000_000, 20_000_000])
def test_an_api_that_accepts_early_still_gets_the_whole_body(launch, upstream, key, size):
    def early(exchange):
        exchange.respond(202, b"accepted")
        exchange.read()

    upstream.handler = early
    assert launch().post(key=key, body=b"x" * size).body == b"accepted"
    wait_for(lambda: len(upstream.requests[0].body or b"") == size, 10)


def test_interim_responses_and_max_forwards(launch, upstream):
    def hinting(exchange):
        exchange.send(b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>; rel=preload\r\nConnection: keep-alive\r\n\r\n")
        upstream.gate.wait(30)
        exchange.respond(200)

    upstream.handler = hinting
    gateway = launch()
    with gateway.begin(key=None) as wire:
        assert [wire.file.readline() for _ in range(3)] == [
            b"HTTP/1.1 103 Early Hints\r\n", b"Link: </a.css>; rel=preload\r\n", b"\r\n",
        ]  # fmt: skip
        upstream.gate.set()
        assert wire.answer().status == 200
    with gateway.wire() as wire:
        assert wire.send(b"GET / HTTP/1.0\r\n\r\n").file.readline() == b"HTTP/1.1 200 OK\r\n"
    for method, sent, got in (("OPTIONS", 3, "2"), ("TRACE", 1, "0"), ("GET", 3, "3"), ("OPTIONS", "x", "x")):
        gateway.request(method, "/", headers={"Max-Forwards": sent})
        assert upstream.requests[-1].header("Max-Forwards") == got
    before = upstream.count
    assert (gateway.request("OPTIONS", "/", headers={"Max-Forwards": 0}).status, upstream.count) == (200, before)


def test_a_path_prefix_that_no_target_climbs_out_of(launch, stack):
    api = Upstream().start()
    stack.callback(api.stop)
    gateway = launch(upstream=f"{api.url}/v1/")
    for target in ("/charges?a=/../..", "/a/../b", "/", "http://a/charges"):
        assert gateway.post(target, None).status == 201
    assert [got.target for got in api.requests] == ["/v1/charges?a=/../..", "/v1/a/../b", "/v1/", "/v1/charges"]
    for target in (
        "/..",
        "/a/../../x",
        "/%2e%2E/x",
        "/..%2fx",
        "/a%2fb/../..",
        "//..",
        "/..;/x",
        "/..\\x",
        "/%252e%252e",
    ):
        assert gateway.post(target).code == gateway.request("GET", target).code == "bad_request", target
    assert fate(gateway, api, "/pay?status=307&Location=/v1/pay/") == "released"


def test_an_empty_403_is_stored_and_one_with_a_body_frees_the_key(launch, upstream):
    gateway = launch()
    chunked = b"Transfer-Encoding: chunked\r\n\r\n"
    nothing = gzip.compress(b"")
    for key, (rest, runs) in enumerate([
        (b"Content-Length: 0\r\n\r\n", 1), (chunked + b"0\r\n\r\n", 1),
        (b"Content-Encoding: gzip\r\n%b%x\r\n%b\r\n0\r\n\r\n" % (chunked, len(nothing), nothing), 1),
        (b"Content-Length: 2\r\n\r\nno", 3), (chunked + b"2\r\nno\r\n0\r\n\r\n", 3),
    ]):  # fmt: skip
        before, upstream.handler = upstream.count, lambda got, rest=rest: got.send(b"HTTP/1.1 403 X\r\n" + rest)
        assert [gateway.post(key=key, headers={"Accept-Encoding": "br"}).status for _ in range(3)] == [403] * 3
        assert (upstream.count - before, upstream.requests[-1].header("Accept-Encoding")) == (runs, "br")
    upstream.handler = lambda got: got.respond(403, b"Forbidden")  # from Sinatra, once its handler has acted
    assert [gateway.post(headers={"Referer": "https://other.example"}).replayed for _ in range(2)] == [False, True]


def test_laravels_live_validation_is_never_taken_for_the_submit(launch, upstream):
    def laravel(exchange):
        if exchange.header("Precognition") and exchange.target == "/orders":
            exchange.read(), upstream.gate.wait(30)
            return exchange.respond(204, headers=[("Precognition", "true"), ("Precognition-Success", "true")])
        return upstream.default(exchange)

    gateway, upstream.handler = launch(defaults={"caller": "header:X-Api-Key"}), laravel
    ann, validating = {"X-Api-Key": "ann"}, {"X-Api-Key": "ann", "Precognition": "true"}
    with gateway.begin("/orders", headers=validating, body="a") as validation:
        upstream.wait_for(1)
        with gateway.begin("/orders", headers=ann, body="a") as submit:
            wait_for(lambda: gateway.metric("waiting"))
            upstream.gate.set()
            assert (validation.answer().status, submit.answer().status) == (204, 201)
    assert [gateway.post("/orders", "2", headers=one).status for one in (validating, validating, ann)] == [
        204,
        204,
        201,
    ]
    # A route without that middleware acts.
    assert [gateway.post("/plain", "3", headers=one).code for one in (validating, ann)] == [None, "key_reused"]


def test_nor_is_unpolys(launch, upstream):
    gateway = launch(defaults={"caller": "header:X-Api-Key"})
    ann, validating = {"X-Api-Key": "ann"}, {"X-Api-Key": "ann", "X-Up-Validate": "quantity"}
    answers = [gateway.post("/a?Vary=X-Up-Validate", headers=one) for one in (validating, ann, ann)]
    assert ([answer.replayed for answer in answers], upstream.count) == ([False, False, True], 2)
    assert [gateway.post("/b", "b", headers=one).code for one in (validating, ann)] == [None, "key_reused"]
    assert "only meant to validate" in gateway.admin("GET", "/report").body.decode()


@pytest.mark.parametrize("head", [b"200 OK\r\nContent-Type: text/event-stream", b"403 Forbidden"])
def test_a_response_that_never_ends_is_given_up_once_nobody_reads_it(launch, upstream, head):
    def for_ever(exchange):
        exchange.send(b"HTTP/1.1 %b\r\nTransfer-Encoding: chunked\r\n\r\n" % head)
        while not upstream.gate.wait(0.02):
            exchange.send(b"3\r\n:\n\n\r\n")
            beats.append(1)

    beats, upstream.handler = [], for_ever
    gateway = launch(defaults={"give_up_after": "1s", "wait": "0s"})
    with gateway.begin():
        wait_for(lambda: len(beats) > 75)
        assert gateway.post().code == "request_in_progress"
    wait_for(lambda: gateway.post().code == "outcome_unknown")
    assert upstream.count == 1
