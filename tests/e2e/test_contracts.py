"""Three published contracts, each held to its rules on keys, and the settings that make that possible."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import pytest

from gateway.config.loading import Sources
from gateway.config.routing import plans
from gateway.core.errors import messages
from gateway.core.errors.rendering import render
from gateway.core.http.request import Head
from gateway.core.problems import KINDS, Problem
from tests.e2e.test_fence import SAVED, Api
from tests.harness.gateway import oncegate
from tests.harness.processes import ROOT, wait_for


@pytest.fixture
def recipe(launch, upstream):
    return lambda name: launch("--upstream", upstream.url, file=file_of(name), env={"SETTLE_TOKEN": "fence-token"})


def file_of(name):
    return ROOT / f"config/examples/{name}.yaml"


def rules_of(name):
    return plans(Sources(file_of(name), {}, {"SETTLE_TOKEN": "t"}).load())[0].rules


def every_error(name):
    """With the longest detail that the gateway has, and to a client that would like anything else."""
    head = Head(method="POST", target=b"/", headers=[(b"Accept", b"text/html, application/problem+json")])
    for code in KINDS:
        problem = Problem(code, messages.key_collision().detail)
        status, headers, body = render(problem, head, request_id="r", rules=rules_of(name))
        assert dict(headers)[b"Content-Type"] == b"application/json"
        yield code, status, json.loads(body)


def while_running(gateway, upstream, send):
    """What a duplicate gets while its first request is held up."""
    handle, before = upstream.handler, upstream.count
    upstream.handler = lambda exchange: (exchange.method == "GET" or upstream.gate.wait(60), handle(exchange))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(send)
        wait_for(lambda: any(request.method != "GET" for request in upstream.requests[before:]))
        duplicate = send()
        upstream.gate.set()
        assert first.result().status == 201
    return duplicate


def test_the_agentic_commerce_protocol(recipe, upstream):
    api, gateway = Api(upstream), recipe("agentic-commerce")

    def post(key, body='{"a": 1, "b": [1, 2]}', path="", agent="one", **more):
        headers = {"Authorization": f"Bearer {agent}", "Content-Type": "application/json", "Request-Id": "r-1", **more}
        return gateway.post(f"/checkout_sessions{path}", key, headers=headers, body=body)

    def refusal(answer):
        assert answer.json.keys() == {"type", "code", "message"} and answer.header("Request-Id") == "r-1"
        return answer.status, answer.json["type"], answer.json["code"]

    assert refusal(post(None)) == (400, "invalid_request", "idempotency_key_required")
    assert post("k" * 255).status == 201 and refusal(post("k" * 256))[0] == 400
    first, charges = post("k"), api.charges
    for same in '{"b":[1,2],"a":1}', '{"a": 1.0, "b": [1e0, 2.00]}':
        assert post("k", same, Signature="another", Timestamp="later", **{"API-Version": "x"}).is_replay_of(first)
    for other in (
        '{"a": 1, "b": [2, 1]}',
        '{"a": 1, "b": [1, 2], "c": null}',
        '{"a": 1, "b": [1, 2], "an.extension": 1}',
    ):
        assert refusal(answer := post("k", other)) == (422, "invalid_request", "idempotency_conflict")
        assert answer.header("Idempotency-Key") == "k" and not answer.header("Retry-After")
    assert api.charges == charges
    for elsewhere in {"path": "/s1"}, {"path": "/s1/complete"}:
        ran, again = post("k", **elsewhere), post("k", **elsewhere)
        assert ran.status == 201 and not ran.replayed and again.is_replay_of(ran)

    assert refusal(post("k", agent="two"))[0] == 422 and post("its own", agent="two").status == 201

    api.plans = [(None, 500), (SAVED, 201)]
    assert [(answer.status, answer.replayed) for answer in (post("5xx"), post("5xx"))] == [(500, False), (201, False)]
    waiting = while_running(gateway, upstream, lambda: post("slow"))
    assert refusal(waiting) == (409, "invalid_request", "idempotency_in_flight") and waiting.header("Retry-After")

    assert rules_of("agentic-commerce").ttl >= 86400
    for _, status, body in every_error("agentic-commerce"):
        assert body.keys() == {"type", "code", "message"}
        assert body["type"] == ("invalid_request" if status < 500 else "service_unavailable")


def test_the_universal_commerce_protocol(recipe, upstream):
    gateway = recipe("universal-commerce")

    def send(method, path, key, quantity=1, platform="one"):
        headers = {"UCP-Agent": f'profile="https://{platform}.example"', "Request-Id": uuid.uuid4()}
        return gateway.request(method, f"/checkout-sessions{path}", key=key, headers=headers, body={"n": quantity})

    for operation in ("POST", "", "a"), ("PUT", "/c1", "a"), ("POST", "/c1/complete", "a"):
        first = send(*operation)
        assert first.status == 201 and send(*operation).is_replay_of(first)
        reused = send(*operation, quantity=2)
        assert (reused.status, reused.json.keys()) == (409, {"code", "content"})
    assert upstream.count == 3
    assert send("POST", "", "a", platform="two").status == send("POST", "", None).status == 400

    assert rules_of("universal-commerce").ttl >= 86400
    for _, status, body in every_error("universal-commerce"):
        assert status in (400, 401, 403, 409, 429, 500, 503) and body.keys() == {"code", "content"}


def is_open_bankings(body):
    errors = body["Errors"]
    return (
        body.keys() <= {"Id", "Code", "Message", "Errors"}
        and 0 < len(body["Code"]) <= 40
        and 0 < len(body["Message"]) <= 500
        and errors
        and all(one.keys() <= {"ErrorCode", "Message", "Path", "Url"} for one in errors)
        and all(len(one["ErrorCode"]) == 4 and 0 < len(one["Message"]) <= 500 for one in errors)
    )


def test_uk_open_banking(recipe, upstream):
    def bank(exchange):
        if exchange.method == "POST":
            return upstream.default(exchange)
        provider = exchange.header("Authorization").split()[1].partition(".")[0]
        return exchange.respond(401 if provider == "nobody" else 200, json.dumps({"client_id": provider}).encode())

    gateway, upstream.handler = recipe("open-banking"), bank

    def pay(key, amount="1.00", token="tpp-1.a", interaction="93bac548-d2de-4546-b106-880a5018460d"):
        headers = {"Authorization": f"Bearer {token}", "x-fapi-interaction-id": interaction}
        headers |= {"x-idempotency-key": key} if key else {}
        answer = gateway.post("/open-banking/v4.0/pisp/domestic-payments", None, headers=headers, body={"A": amount})
        if answer.status >= 400:
            assert is_open_bankings(answer.json) and answer.header("x-fapi-interaction-id") == interaction
        return answer

    first = pay("k" * 40)
    assert first.status == 201 and pay("k" * 40, token="tpp-1.refreshed", interaction="another").is_replay_of(first)
    refused = [pay("k" * 41), pay(None), pay("k" * 40, amount="2.00"), pay("k", token="nobody")]
    codes = [(answer.status, answer.json["Errors"][0]["ErrorCode"]) for answer in refused]
    assert codes == [(400, "U006"), (400, "U007"), (400, "U006"), (401, "U006")]
    assert sum(request.method == "POST" for request in upstream.requests) == 1
    assert not pay("k" * 40, token="tpp-2").replayed

    assert rules_of("open-banking").ttl == 86400
    for _, status, body in every_error("open-banking"):
        assert status in (400, 401, 403, 429, 500) and is_open_bankings(body)


# Templates


class Read(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, data):
        self.text += data


SCRIPT = "<script>function f(){code}</script><style>p{color:red}</style>"


@pytest.mark.parametrize(
    "text",
    [
        '"><script>alert(1)</script>',
        "'\" onx=y \\",
        "{code} {detail} {header:Cookie} }{",
        "a\\r\\nb%0d%0a\tc",
        "é\u2028\x85",
    ],
)
def test_a_header_stays_text_in_json_a_page_and_a_header(launch, tmp_path, text):
    (tmp_path / "page.html").write_text(f'\ufeff<p title="{{header:X-Note}}">{{header:X-Note}}</p>{SCRIPT}')
    shown = {"json": {"note": ["{header:X-Note}"]}, "html_file": "page.html", "headers": {"X-Echo": "{header:X-Note}"}}
    gateway = launch(defaults={"require_key": True, "errors": {"default": shown}})
    sent = {"X-Note": text.encode().decode("latin-1"), "Cookie": "secret=1"}
    as_json, page = (gateway.post(key=None, headers={**sent, "Accept": kind}) for kind in ("*/*", "text/html"))
    assert as_json.json == {"note": [text]}
    read = Read(page.body.decode())
    assert read.tags == [("p", [("title", text)]), ("script", []), ("style", [])]
    assert read.text == text + "function f(){code}p{color:red}"
    assert as_json.header("X-Echo").encode("latin-1").decode() == text


def test_a_line_break_never_ends_a_header(tmp_path):
    errors = {"default": {"headers": {"X-Why": "{detail} {header:X-Note}"}, "json": ["{detail}"]}}
    (file := tmp_path / "c.yaml").write_text(json.dumps({"upstream": "http://a", "defaults": {"errors": errors}}))
    head = Head(method="POST", target=b"/", headers=[(b"X-Note", b"c\r\nX: 1\0")])  # another ASGI server may let it in
    rules = plans(Sources(file, {}, {}).load())[0].rules
    _, headers, body = render(Problem("key_reused", "a\r\nb"), head, request_id="r", rules=rules)
    assert dict(headers)[b"X-Why"] == b"a  b c  X: 1" and json.loads(body) == ["a\r\nb"]


def test_the_gateways_own_code_and_retry_headers_stay(launch, tmp_path, upstream):
    (file := tmp_path / "c.yaml").write_text(f"""
        upstream: {upstream.url}
        defaults:
          reconnect_for: 0s
          errors:
            default:
              json: {{code: "{{code}}", status: "{{status}}", n: 7, text: "7", final: false, none: null}}
              headers: {{Content-Type: application/vnd.api+json, X-Absent: "{{header:X-Absent}}"}}
        routes:
          - path: /charges
            errors: {{upstream_unreachable: {{status: 503, code: try_later}}}}
    """)
    gateway = launch(file=file)
    upstream.stop()
    answer = gateway.post()
    upstream.start()
    assert answer.json == {"code": "try_later", "status": "503", "n": 7, "text": "7", "final": False, "none": None}
    named = ("Content-Type", "Retry-After", "X-Should-Retry", "X-Absent")
    assert (answer.status, *map(answer.header, named)) == (503, "application/vnd.api+json", "1", "true", None)
    assert 'details="upstream_unreachable"' in answer.header("Proxy-Status")
    assert gateway.outcomes() == {"upstream_unreachable": 1}
    with gateway.wire() as wire:  # it matches no route
        assert wire.send(b"POST / HTTP/1.1\r\nno colon\r\n\r\n").answer().json["n"] == 7
    shown = oncegate("explain", "--config", file, "POST", "/charges", "--error", "upstream_unreachable").stdout
    assert shown.startswith("HTTP/1.1 503\n") and json.loads(shown.partition("\n\n")[2]) == answer.json


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("errors: {key_resued: {status: 409}}", "did you mean 'key_reused'"),
        ("errors: {key_reused: {staus: 409}}", "did you mean 'status'"),
        ('errors: {default: {json: {a: "{detial}"}}}', "did you mean 'detail'"),
        ('errors: {default: {headers: {A: "{heder:B}"}}}', "is not a placeholder"),
        ("errors: {default: {json: {a: {code}}}}", "put it in quotes"),
        ('errors: {default: {json: {a: "{header:cookie}"}}}', "is a credential"),
        ("errors: {default: {headers: {Retry-After: 5}}}", "the gateway's own"),
        ("errors: {default: {html_file: none.html}}", "can't read"),
        ("errors: {key_reused: {status: 200}}", "from 400 to 599"),
        ("errors: {outcome_unknown: {status: 422}}", "may have run"),
        ("errors: {default: {status: 400}}", "asks for a retry"),
        ("errors: {key_reused: {code: mine, json: {a: b}}}", "has no effect"),
        ('errors: {key_reused: {json: ["{original_status}"]}}', "never has"),
        ("errors: {key_missing: {status: 428}}", "needs `require_key`"),
        ("errors: {key_reused: {}}", "no effect"),
        ("key: json:/id, key_scope: endpoint", "no effect"),
        ("preset: github, max_key_length: 40", "no effect"),
        ("max_key_length: 1025", "from 1 to 1024"),
        ("key: content, caller: none, fingerprint: {numbers: value}", "no effect"),
        ('settle: {lookup: "/a/{key}", attempts: 3}', "no effect"),
        ("key: path:txn", "has no {txn}"),
    ],
)
def test_check_names_what_is_wrong(tmp_path, rules, message):
    (file := tmp_path / "c.yaml").write_text(f"upstream: http://a\nroutes:\n  - {{path: /a, {rules}}}\n")
    with pytest.raises(Exception, match=r"c.yaml:3: routes\[0\]") as raised:
        Sources(file, {}, {}).load()
    assert message in str(raised.value)


# Keys


def test_a_key_in_the_path_and_one_of_1024_characters(launch, store, upstream):
    matrix = {"path": "/rooms/{room}/send/{txn}", "methods": ["PUT"], "key": "path:txn"}
    gateway = launch(store=store, defaults={"max_key_length": 1024}, routes=[matrix])
    first, again, other = (
        gateway.request("PUT", f"/rooms/a/send/{txn}", body={}) for txn in ("m%C3%A9", "m%C3%A9", "n")
    )
    assert again.is_replay_of(first) and not other.replayed
    assert gateway.request("PUT", "/rooms/a/send/n", body={"a": 1}).code == "key_reused"
    long = gateway.post(key="k" * 1024)
    assert gateway.post(key="k" * 1024).is_replay_of(long) and gateway.post(key="k" * 1025).code == "key_invalid"
    assert upstream.count == 3 and "k" * 1024 in gateway.keys("show", "k" * 1024).stdout


def test_a_star_ignores_a_member_of_each_item(launch):
    gateway = launch(defaults={"fingerprint": {"ignore": ["/*/event_id", "/*/tags/*/at"]}})

    def batch(stamp, last=2):
        return gateway.post(
            body=[{"event_id": stamp, "n": 1, "tags": {"a": {"at": stamp}}}, {"event_id": stamp, "n": last}]
        )

    assert batch("a").status == 201 and batch("b").replayed and batch("a", last=3).code == "key_reused"


@pytest.mark.parametrize("caller", ["credentials", "header:X-User-Id", "none"])
def test_no_change_of_these_settings_runs_a_stored_key_again(launch, store, upstream, caller):
    changed = {"key_scope": "endpoint", "fingerprint": {"numbers": "value"}}
    included = {"key_scope": "endpoint", "fingerprint": {"include": ["header:X-Dry-Run"]}}
    routes = [
        {"path": "/charges", "host": "a", "caller": caller, **rules} for rules in ({}, changed, included)
    ]  # fmt: skip
    gateways = [launch(store=store, routes=[route]) for route in routes]
    headers = {"X-User-Id": "ann", "Host": "a", "Content-Type": "application/json"}
    for number, one in enumerate(gateways):
        for body in '{"n": 1}', '{"n": 1.0}':
            key = f"key-{number}-{len(body)}"
            first = one.post(key=key, headers=headers, body=body)
            answers = [gateway.post(key=key, headers=headers, body=body) for gateway in gateways]
            assert all(answer.is_replay_of(first) or answer.code == "key_reused" for answer in answers)
            assert number == 2 or "." in body or (answers[0].replayed and answers[1].replayed)
    assert upstream.count == 6


def test_a_browser_gets_the_redirect_of_caller_auth_and_guests_share_no_cookie(launch, upstream):
    def to_login(exchange):
        upstream.gate.wait(60)
        exchange.respond(307, b"", [("Location", "login?next=%2F"), ("Set-Cookie", f"session={upstream.count}")])

    gateway, upstream.handler = (
        launch(defaults={"caller": {"auth": {"url": "/account/me", "id": "json:/id"}}}),
        to_login,
    )
    browser = {"headers": {"Accept": "text/html"}}
    with gateway.begin(**browser) as one, gateway.begin(**browser) as two:
        wait_for(lambda: gateway.metric("in_flight") == 2)
        upstream.gate.set()
        answers = [one.answer(), two.answer()]
    assert {(answer.status, answer.header("Location")) for answer in answers} == {(303, "/account/login?next=%2F")}
    assert answers[0].header("Set-Cookie") != answers[1].header("Set-Cookie")
    assert (gateway.post().status, gateway.post().code) == (401, "caller_unverified")


def test_a_session_cookie_that_changes_hands_is_asked_about_anew(launch, upstream):
    user = ["ann"]
    upstream.handler = lambda one: (
        one.respond(200, b"", [("X-User-Id", *user)]) if one.method == "GET" else upstream.default(one)
    )
    gateway = launch(defaults={"caller": {"auth": {"url": "/me", "id": "header:X-User-Id"}}})
    anns = gateway.post(headers={"Cookie": "sid=1"})
    user[0] = "bob"
    bobs, again = (gateway.post(headers={"Cookie": "sid=1"}) for _ in range(2))
    assert bobs.body != anns.body and again.is_replay_of(bobs)


def test_renaming_a_placeholder_runs_nothing_again(launch):
    first, again = (launch(routes=[{"path": f"/x/{{{name}}}", "key": f"path:{name}"}]).post("/x/7") for name in "ab")
    assert again.is_replay_of(first)


def test_a_newly_stated_caller_applies_to_keys_that_are_scoped_by_endpoint(launch):
    stated = {"caller": {"fields": ["header:X-Api-Key"], "stable": True}}
    before, after = (launch(defaults={"key_scope": "endpoint", **rules}) for rules in ({}, stated))
    first = before.post(headers={"X-Api-Key": "one"})
    again, other = (after.post(headers={"X-Api-Key": tenant}) for tenant in ("one", "two"))
    assert again.is_replay_of(first) and (other.status, other.replayed) == (201, False)
