"""Real proxies behind the gateway: which of them send a request again, and what stops that."""

import base64
import json
import re
import uuid

import pytest

from tests.harness.processes import ROOT, wait_for
from tests.harness.proxies import Apache, Caddy, HAProxy, Nginx, NginxWithKeepalive, Varnish

METHODS = ["POST", "PATCH", "PUT", "DELETE"]
FORMS = ["hide_key", "chunked", "as_sent"]
BODIES = ["", "amount=5"]

# Whether it sends a request again, with stock settings, when the API dies on a connection that was reused.
RESENDS = {
    Nginx: lambda method, body, form: False,
    NginxWithKeepalive: lambda method, body, form: method in ("PUT", "DELETE"),
    HAProxy: lambda method, body, form: False,
    Caddy: lambda method, body, form: not body and form == "as_sent",
    Varnish: lambda method, body, form: not body and form != "chunked",
    Apache: lambda method, body, form: False,
}
# Its answers when the API dies on new connections, dies on reused ones, and is slow. None is a hang-up.
ANSWERS = {
    Nginx: (502, 502, 504),
    NginxWithKeepalive: (502, 502, 504),
    HAProxy: (502, None, 504),
    Caddy: (502, 502, 504),
    Varnish: (503, 503, 503),
    Apache: (502, None, 502),
}
DROPS_A_HIDDEN_KEY = (Caddy, Varnish, Apache)
ROWS = {NginxWithKeepalive: "nginx with `keepalive`", Caddy: "Caddy", Varnish: "Varnish"}


def documented_line(kind):
    row = re.search(rf"^\| {ROWS[kind]}.*", (ROOT / "docs/proxies.md").read_text(), re.MULTILINE)[0]
    return row.split("|")[-2].split("`")[1]


class Chain:
    """A gateway, a proxy and the API."""

    def __init__(self, gateway, api):
        self.gateway, self.api = gateway, api

    def warm_up(self, target="/"):
        """Leaves the proxy with an idle connection to the API, if it keeps any."""
        assert self.gateway.post(target, None, body="warm").status == 201

    def attempt(self, method, target, body):
        """The proxy's answer, and each copy that the API got of the request and of two retries."""
        key, before = str(uuid.uuid4()), self.api.count
        first, *retries = (self.gateway.request(method, target, key=key, body=body) for _ in range(3))
        assert [retry.code for retry in retries] == ["outcome_unknown"] * 2
        assert first.code in (None, "outcome_unknown")
        return None if first.code else first.status, self.api.requests[before:]

    def was_reused(self, got):
        return any(other.connection is got.connection for other in self.api.requests[: self.api.requests.index(got)])


@pytest.fixture
def chain(launch, start, upstream, tmp_path):
    def chain(kind, line=""):
        proxy = start(kind(tmp_path, upstream, line))
        impatient = start(kind(tmp_path, upstream, line, timeout=1))
        routes = [{"path": f"/{form}", "empty_body": form} for form in FORMS]
        routes.append({"path": "/slow", "upstream": impatient.url})
        return Chain(launch(upstream=proxy.url, defaults={"methods": METHODS}, routes=routes), upstream)

    return chain


def each_request():
    return [(method, body, form) for method in METHODS for body in BODIES for form in FORMS]


@pytest.mark.parametrize("kind", RESENDS, ids=lambda kind: kind.__name__)
def test_what_a_proxy_does_with_stock_settings(chain, kind):
    chain = chain(kind)
    on_new, on_reused, on_slow = ANSWERS[kind]
    status, (got,) = chain.attempt("POST", "/as_sent?drop", "")
    assert (status, chain.was_reused(got)) == (on_new, False)
    for case in each_request():
        method, body, form = case
        chain.warm_up()
        status, copies = chain.attempt(method, f"/{form}?drop", body)
        assert chain.was_reused(copies[0]) == (kind is not Nginx), case
        assert (status, len(copies)) == (on_reused, 1 + RESENDS[kind](*case)), case
        dropped = form == "hide_key" and not body and kind in DROPS_A_HIDDEN_KEY
        assert (copies[0].header("Idempotency-Key") is None) == dropped, case
    for body in BODIES:
        chain.warm_up("/slow")
        status, copies = chain.attempt("POST", "/slow?hold", body)
        assert (status, len(copies)) == (on_slow, 1)


@pytest.mark.parametrize("kind", ROWS, ids=lambda kind: kind.__name__)
def test_with_the_documented_line_nothing_runs_twice(chain, kind):
    chain = chain(kind, documented_line(kind))
    for method, body, form in each_request():
        chain.warm_up()
        assert len(chain.attempt(method, f"/{form}?drop", body)[1]) == 1, (method, body, form)
    for method, body in (("POST", "amount=5"), ("DELETE", "")):
        chain.warm_up("/slow")
        assert len(chain.attempt(method, "/slow?hold", body)[1]) == 1


def test_caddy_does_not_resend_for_a_key_header_that_the_route_does_not_read(launch, start, upstream, tmp_path):
    gateway = launch(upstream=start(Caddy(tmp_path, upstream)).url, defaults={"key": "query:id"})
    for name in ("Idempotency-Key", "x-idempotency-key"):
        gateway.post("/", None, body="warm")
        before = upstream.count
        assert gateway.post(f"/?drop&id={name}", None, headers={name: "k"}).status == 502
        assert upstream.count == before + 1


def hidden(gateway, upstream, target="/", **options):
    """The headers that the API is told not to pass on. It still gets them itself."""
    key = str(uuid.uuid4())
    assert gateway.post(target, key, **options).status == 201
    assert upstream.requests[-1].header("Idempotency-Key") == key
    return upstream.requests[-1].header("Connection")


def test_the_key_is_hidden_only_where_the_api_can_do_without_it(launch, upstream):
    needing = {
        "/fence": {"settle": {"fence": "/settle", "token": "t"}},
        "/by-key": {"settle": {"lookup": "/orders?key={key}"}},
        "/by-header": {"settle": {"lookup": "/orders?key={header:Idempotency-Key}"}},
        "/retry": {"on_unknown": "retry"},
        "/as-sent": {"empty_body": "as_sent"},
        "/observed": {"mode": "observe"},
    }
    others = [{"path": "/orders/{id}", "settle": {"lookup": "/orders/{path:id}", "match": "none"}}]
    gateway = launch(routes=[*({"path": path, **rules} for path, rules in needing.items()), *others])
    assert hidden(gateway, upstream) == hidden(gateway, upstream, "/orders/7") == "idempotency-key"
    assert hidden(gateway, upstream, headers={"Transfer-Encoding": "chunked"}, body="0\r\n\r\n") == "idempotency-key"
    assert upstream.requests[-1].header("Content-Length") == "0"
    assert upstream.connections == 1
    assert hidden(gateway, upstream, body="x") is None
    for path in needing:
        assert hidden(gateway, upstream, path) is None, path
    gateway.post(headers={"X-Idempotency-Key": "key-1"})
    assert upstream.requests[-1].header("Connection") == "idempotency-key, x-idempotency-key"


def test_a_key_that_a_signature_lists_is_not_hidden(launch, upstream):
    def jws(name):
        protected = json.dumps({"alg": "ES512", "kid": "???>>>", "tl_headers": f"Host,{name}"}).encode()
        return base64.urlsafe_b64encode(protected).decode().rstrip("=") + "..c2lnbmF0dXJl"

    def signed(name):
        return [
            ("/", {"Signature-Input": f'sig1=("@method" "{name}");created=1', "Signature": "sig1=:YQ==:"}),
            ("/", {"Signature": f'keyId="a",headers="(request-target) {name}",signature="YQ=="'}),
            ("/", {"Authorization": f'Signature keyId="a",headers="{name} date",signature="YQ=="'}),
            ("/", {"Authorization": f"AWS4-HMAC-SHA256 Credential=a, SignedHeaders=host;{name}, Signature=0"}),
            (f"/?X-Amz-SignedHeaders=host%3B{name}&X-Amz-Signature=0", {}),
            ("/", {"Tl-Signature": jws(name.title())}),
        ]

    gateway = launch()
    for target, headers in signed("idempotency-key"):
        assert hidden(gateway, upstream, target, headers=headers) is None, (target, headers)
    unsigned = [("/?note=idempotency-key", {}), ("/", {"Tl-Signature": "eyJhb..\xe9"})]
    for target, headers in (*signed("x-idempotency-key"), *signed("digest"), *unsigned):
        assert hidden(gateway, upstream, target, headers=headers) == "idempotency-key", (target, headers)


def test_an_empty_body_can_go_out_chunked(launch, upstream):
    gateway = launch(defaults={"empty_body": "chunked", "on_unknown": "retry"})
    for options in ({}, {"headers": {"Transfer-Encoding": "chunked"}, "body": "0\r\n\r\n"}):
        assert hidden(gateway, upstream, **options) is None
        got = upstream.requests[-1]
        assert (got.header("Transfer-Encoding"), got.header("Content-Length"), got.body) == ("chunked", None, b"")
    gateway.post(body="x")
    assert (upstream.requests[-1].header("Content-Length"), upstream.connections) == ("1", 1)


@pytest.mark.parametrize(
    ("kind", "rules"), [(Varnish, {}), (Caddy, {"settle": {"lookup": "/orders?key={key}"}, "wait": "0s"})]
)
def test_a_proxy_that_shows_itself_resends_nothing_under_default_settings(
    launch, start, upstream, tmp_path, kind, rules
):
    gateway = launch(upstream=start(kind(tmp_path, upstream)).url, defaults=rules)
    for key in range(2):
        gateway.post("/", None, body="warm")
        assert gateway.post("/capture?drop", key).status >= 500
        assert [got.target for got in upstream.requests].count("/capture?drop") == key + 1
        gateway.admin("POST", "/reload")
    (event,) = wait_for(lambda: gateway.events("proxy_resends"))
    (note,) = [one for one in gateway.admin("GET", "/status").json["conditions"] if one["cause"] == "resender"]
    assert documented_line(kind) in event["message"] and note["detail"] == event["message"]
