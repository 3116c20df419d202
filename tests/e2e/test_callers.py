"""Callers whose cookies, tokens and headers change, from outside."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest

from tests.harness.issuer import Issuer
from tests.harness.processes import wait_for

TOKEN = {"Authorization": "Bearer " + "t" * 24}
SESSION = "session=" + "s" * 24


def retry(gateway, first, second, key=None, target="/charges", **options):
    """What a second attempt with other headers gets."""
    key = key or uuid.uuid4()
    one = gateway.post(target, key, headers=first)
    assert (one.status, one.replayed) == (201, False)
    two = gateway.post(target, key, headers=second, **options)
    return "replay" if two.is_replay_of(one) else two.code or "runs"


def test_bob_never_gets_alices_response(launch, upstream, store):
    gateway = launch(store=store)
    named = ["ssl-client-subject-dn", "X-Customer-Id", "X-MS-Client-Principal-Name", "X-Workspace", "X-SSL-S-DN"]
    for name in [*named, "X-Branch"]:
        assert retry(gateway, {name: "alice"}, {name: "bob"}) == "caller_changed", name
        assert retry(gateway, {**TOKEN, name: "alice"}, {**TOKEN, name: "bob"}, key=name) == "caller_changed", name
        assert retry(gateway, {name: "alice"}, {}) == retry(gateway, {}, {name: "bob"}) == "caller_changed", name
    for name in named:
        assert retry(gateway, {**TOKEN, name: "alice"}, {**TOKEN, name: "bob"}) == "caller_changed", name


def test_no_credential_excuses_another_field(launch):
    gateway = launch(trusted_proxies=["127.0.0.1"])
    shared = {"Cookie": "authjs.callback-url=https%3A%2F%2Fshop.example"}
    mesh = {"X-Forwarded-Client-Cert": "By=spiffe://c/ns/a/sa/api;Hash=" + "f" * 64}
    for same in (TOKEN, {"Cookie": SESSION}, shared, mesh):
        for name, values in [("x-sub", ["ann", "bob"]), ("Cookie", ["cart=1", "cart=2"])]:
            assert retry(gateway, *([*same.items(), (name, value)] for value in values)) == "caller_changed", same
    for preview in ({"X-Dry-Run": 1}, {"Prefer": "tx=rollback"}):
        assert retry(gateway, {**TOKEN, **preview}, TOKEN) == "caller_changed"


def test_a_name_that_can_pick_a_user_a_tenant_or_an_operation_is_not_harmless(launch):
    gateway = launch()
    headers = """
        Origin Prefer HX-Trigger HX-Trigger-Name HX-Target Turbo-Frame Range Content-Language Purpose X-Unique-Id
        X-Refund-Request-Id X-Idempotency-Scope X-Envoy-Internal l5d-dst-override l5d-ctx-dtab uberctx-tenant
        sw8-correlation
    """.split()  # noqa: SIM905
    for name in headers:
        assert retry(gateway, {**TOKEN, name: "a"}, {**TOKEN, name: "b"}) == "caller_changed", name
    for name in ("_hjelp_session", "_pk_session", "serverId", "amp_session", "ajs_user_id", "ai_user"):
        assert retry(gateway, *({"Cookie": f"{name}={n}"} for n in range(2))) == "caller_changed", name
    baggage = ["tenant=a,sentry-trace_id=1,request.id=1", "request.id=2, sentry-trace_id=2, tenant=a", "tenant=b"]
    assert [retry(gateway, {"baggage": baggage[0]}, {"baggage": other}) for other in baggage[1:]] == [
        "replay",
        "caller_changed",
    ]


def test_a_harmless_cookie_hides_no_other(launch):
    """Some proxies join Cookie headers with a comma, and Python's parser ends a cookie at any space."""
    gateway = launch(defaults={"caller": {"ignore": ["cookie:ab"]}})
    hiding = [
        "_ga=1, session={}", "_ga=1,session={}", "_ga=1 session={}", "_ga=1\tuid = {}", "_ga_x session={}",
        "_ga=1, _gid=2, uid={}; a=b", "ab=1, uid={}", "uid=0; _ga=1, uid={}", "_ga=1, uid={}; _gid=1, uid=0",
    ]  # fmt: skip
    for line in hiding:
        ann, bob = ({"Cookie": line.format(name)} for name in ("ann", "bob"))
        assert (retry(gateway, ann, bob), retry(gateway, ann, ann)) == ("caller_changed", "replay"), line
    for line in ("_ga={}, uid=ann", "_ga=1, _gid={}", "_ga=1 ab={}", "cookieyes-consent=id:{},ads:no"):
        assert retry(gateway, *({"Cookie": line.format(n)} for n in range(2))) == "replay", line


@pytest.mark.parametrize("caller", ["credentials", {"fields": ["header:X-Forwarded-Client-Cert"], "stable": True}])
def test_a_workload_is_known_by_its_spiffe_name_whichever_pod_it_is(launch, caller):
    gateway = launch(trusted_proxies=["127.0.0.1"], defaults={"caller": caller})

    def pod(name, number):
        uri = f";URI=spiffe://c/ns/shop/sa/{name}" if name else ""
        return {"X-Forwarded-Client-Cert": f'By=spiffe://c/ns/a/sa/api;Hash={number};Subject="O=a;b,c"{uri}'}

    other = "caller_changed" if caller == "credentials" else "runs"
    assert retry(gateway, pod("web", 1), pod("web", 2)) == "replay"
    assert retry(gateway, pod("web", 1), pod("batch", 1)) == retry(gateway, pod("", 1), pod("", 2)) == other


@pytest.mark.parametrize("caller", ["credentials", "none", "header:X-User-Id"])
def test_what_picks_the_operation_is_part_of_the_request_under_every_rule(launch, caller):
    fingerprint = {"include": ["header:X-Dry-Run", "cookie:shop"]}
    gateway = launch(trusted_proxies=["127.0.0.1"], defaults={"caller": caller, "fingerprint": fingerprint})
    for name, one, same, other in [
        ("X-HTTP-Method-Override", "PUT", "put", "DELETE"),
        ("Forwarded", "for=1.1.1.1;host=a", 'for="[::1]:5";Host="A:443"', "for=1.1.1.1;host=b"),
        ("X-Forwarded-Host", "a", "a:8443", "b"),
        ("X-Original-URL", "/a/pay?t=1", "/a/pay?t=2", "/b/pay?t=1"),
        ("X-Envoy-Original-Path", "/a/pay", "/a/pay?", "/b/pay"),
        ("X-Forwarded-Prefix", "/a", "/a", "/b"),
        ("Content-Type", "application/soap+xml;action=Pay", 'application/soap+xml; charset=utf-8; action="Pay"',
         "application/soap+xml;action=Refund"),
        ("X-Dry-Run", "1", "1", "0"),
        ("Cookie", "shop=1", "shop=1; _ga=1", "shop=2"),
    ]:  # fmt: skip
        first = {"X-User-Id": "ann", name: one}
        answers = [
            retry(gateway, first, {"X-User-Id": "ann", **second}) for second in ({name: same}, {name: other}, {})
        ]
        assert answers == ["replay", "key_reused", "key_reused"], name
    direct = {"X-User-Id": "ann", "Host": "shop"}
    assert retry(gateway, direct, {**direct, "X-Forwarded-Host": "shop:443", "X-Original-URI": "/charges"}) == "replay"


def test_a_guest_never_gets_another_guests_session(launch, upstream):
    gateway = launch()

    def second_gets(headers, cookie="sessionid", key=None):
        """A bare nginx in front makes any two guests look alike."""
        key = key or f"cart-{upstream.count}"
        upstream.handler = lambda got: got.respond(201, got.read(), [("Set-Cookie", f"{cookie}={uuid.uuid4()}")])
        one, two = (gateway.post(key=key, headers=headers) for _ in range(2))
        return "replay" if two.is_replay_of(one) else two.code

    page = {"Origin": "https://shop.example", "X-Api-Key": "pk_" + "p" * 24}
    for guest in (
        {},
        {"Cookie": "authjs.callback-url=https%3A%2F%2Fshop.example"},
        {"Authorization": "Bearer null"},
        page,
    ):
        assert second_gets(guest) == "caller_changed"
        assert second_gets(guest, cookie="AWSALB") == "replay"
        assert second_gets(guest, key=uuid.uuid4()) == "replay"
    assert second_gets({}, key="01JGXK3Z8Q5V7T2M9N4B6C1D0E") == "replay"
    for key in (f"add-to-cart-{uuid.uuid4()}", "addToCart_SKU42_BlueM"):
        assert second_gets({}, key=key) == "caller_changed"
    assert second_gets(TOKEN) == "replay"


def test_a_client_can_follow_a_307_to_another_endpoint_once(launch, upstream, store):
    gateway = launch(store=store)
    hops = ["/v1?status=307&Location=/v2", "/v2?status=307&Location=/v3", "/v3"]
    firsts = [gateway.post(target, headers=TOKEN) for target in hops]
    assert [answer.status for answer in firsts] == [307, 307, 201]
    assert all(
        gateway.post(target, headers=TOKEN).is_replay_of(first) for target, first in zip(hops, firsts, strict=True)
    )
    assert [gateway.post(target, headers=TOKEN, body="other").code for target in ("/v1", "/v3")] == ["key_reused"] * 2
    (oldest,) = (one for one in gateway.admin("GET", "/keys/key-1").json["records"] if one["path"] == "/v1")
    assert gateway.admin("POST", f"/keys/key-1/release?id={oldest['id']}").status == 200
    assert gateway.post("/v3", headers=TOKEN).is_replay_of(firsts[2]) and upstream.count == 3


def test_a_replay_says_only_that_it_is_one(launch):
    gateway = launch()
    first, second = (gateway.post("/charges?IDEMPOTENT-Replayed=false") for _ in range(2))
    marks = [[value for name, value in one.headers if name.lower() == "idempotent-replayed"] for one in (first, second)]
    assert marks == [["false"], ["true"]]


@pytest.mark.parametrize("preset", ["github", "stripe"])
def test_an_event_arrives_at_each_url_that_it_is_sent_to(launch, upstream, preset):
    gateway = launch(trusted_proxies=["127.0.0.1"], routes=[{"path": "/hook", "preset": preset}])
    urls = [("", {}), ("?tenant=a&v=1", {}), ("?tenant=b", {}), ("", {"X-Forwarded-Host": "b.example"})]

    def deliver(query, headers):
        return gateway.post(f"/hook{query}", None, headers={"X-GitHub-Delivery": "1", **headers}, body={"id": "1"})

    assert [deliver(*url).replayed for url in [*urls, *urls, ("?v=1&tenant=a", {})]] == [False] * 4 + [True] * 5


def test_what_changes_with_each_attempt_needs_no_setting(launch):
    gateway = launch(routes=[{"path": "/by-id", "key": "query:id"}], trusted_proxies=["127.0.0.1"])
    headers = """
        X-CSRFToken X-XSRF-TOKEN Sec-Fetch-User Sec-CH-UA Referer Priority traceparent tracestate baggage sentry-trace
        X-Amzn-Trace-Id X-Amz-Cf-Id CloudFront-Viewer-Address CF-Ray CF-Connecting-IP CF-IPCountry True-Client-IP
        Fastly-Client-IP X-Timer X-Varnish X-Azure-Ref X-Azure-ClientIP X-Appgw-Trace-Id X-Cloud-Trace-Context
        X-Envoy-Attempt-Count X-Envoy-Expected-Rq-Timeout-Ms X-B3-SpanId l5d-dst-canonical X-Datadog-Parent-Id
        X-Forwarded-For X-Real-IP X-Request-Start Fly-Request-Id X-Vercel-Id X-Stainless-Retry-Count
        X-Stripe-Client-Telemetry amz-sdk-request x-ms-client-request-id X-Correlation-ID Request-Id
        X-Akamai-G2O-Auth-Data X-Akamai-G2O-Auth-Sign x-fapi-interaction-id
    """.split()  # noqa: SIM905
    cookies = "XSRF-TOKEN csrftoken _dd_s AWSALBAPP-0 _fbp _hjSession_1 __stripe_sid __cf_bm ARRAffinity ai_session"
    cookies += " rl_session SERVERID AMP_0123456789"
    attempts = [
        {**dict.fromkeys(headers, n), "Cookie": "; ".join([SESSION, *(f"{name}={n}" for name in cookies.split())])}
        for n in range(2)
    ]
    assert retry(gateway, *attempts, key="plain") == "replay"
    first = gateway.post("/by-id?id=7", key=uuid.uuid4())
    assert gateway.post("/by-id?id=7", key=uuid.uuid4()).is_replay_of(first)


def test_the_log_names_the_fields_and_ignore_mends_them_for_stored_records_too(launch, upstream):
    gateway = launch()
    attempts = [{"X-Nonce": f"hunter{n}", "Cookie": f"ab=hunter{n}; hunter{n}; same=1"} for n in range(2)]
    assert retry(gateway, *attempts, key="plain") == "caller_changed"
    wait_for(lambda: len(gateway.events("request")) == 2)
    assert gateway.events("request")[1]["differs"] == ["cookie:", "cookie:ab", "header:x-nonce"]
    assert "hunter" not in gateway.output()

    mended = launch(defaults={"caller": {"ignore": ["header:x-NONCE", "cookie:ab", "header:X-Session-Step"]}})
    again = {"X-Nonce": "2", "Cookie": "ab=2; hunter0; same=1", "X-Session-Step": "2"}
    assert (mended.post(key="plain", headers=again).replayed, upstream.count) == (True, 1)


def test_hundreds_of_fields_are_all_compared(launch):
    gateway = launch()
    jar = [f"name{n}{'x' * (n % 90)}=1" for n in range(600)]
    for changed in (0, 89, 599):
        other = [cookie + "1" * (n == changed) for n, cookie in enumerate(jar)]
        cookies = [{"Cookie": "; ".join(one)} for one in (jar, other, jar[::-1])]
        assert retry(gateway, cookies[0], cookies[1]) == "caller_changed"
        assert retry(gateway, cookies[0], cookies[2]) == "replay"


@pytest.mark.parametrize("size", [10, 200_000])
@pytest.mark.parametrize("caller", ["credentials", "cookie:session"])
def test_a_session_cookie_that_the_response_rewrote_stands_in(launch, store, caller, size):
    gateway = launch(store=store, defaults={"caller": caller})
    new = "session=" + "n" * 24

    def after(given, sent, key=None):
        target = f"/charges?size={size}&Set-Cookie={given};%20Path=/"
        return retry(gateway, {"Cookie": SESSION}, sent, key, target)

    assert after(new, {"Cookie": new}) == "replay"
    assert after(new, {"Cookie": SESSION}) == "replay"
    quoted = new.replace("=", '="') + '"'  # as aiohttp sends it, and then Java
    assert after(new, {"Cookie": quoted}) == after(new, {"Cookie": f'$Version="1"; {quoted};$Path="/"'}) == "replay"
    assert after(new, {"Cookie": new}, key="plain") == "caller_changed"
    assert after(new, {"Cookie": new + "x"}) == "caller_changed"
    assert after("session=deleted", {"Cookie": "session=deleted"}) == "caller_changed"
    assert after("other=" + "n" * 24, {"Cookie": new}) == "caller_changed"
    if caller == "credentials":
        assert after("session=", {}) == "caller_changed"
        assert after(new, {"Cookie": new, "X-Branch": "south"}) == "caller_changed"


@pytest.mark.parametrize(
    ("caller", "stable"),
    [
        ("credentials", False),
        ("header:Authorization", False),
        ("header:X-Session-Id", False),
        ("cookie:who", False),
        (["header:X-User-Id", "cookie:who"], False),
        ({"fields": ["header:X-User-Id"], "stable": False}, False),
        ("header:X-User-Id", True),
        ({"fields": ["header:Authorization"], "stable": True}, True),
    ],
    ids=str,
)
def test_the_table_of_other_callers(launch, store, caller, stable):
    gateway = launch(store=store, defaults={"caller": caller})
    ann, bob = (
        {"Authorization": name, "X-Session-Id": name, "X-User-Id": name, "Cookie": f"who={name}"}
        for name in ("ann", "bob")
    )

    def elsewhere():
        gateway.post("/charges", key := uuid.uuid4(), headers=ann)
        return gateway.post("/refunds", key, headers=bob).code or "runs"

    answers = [
        retry(gateway, ann, bob),
        retry(gateway, ann, bob, key="plain"),
        retry(gateway, ann, bob, body={"sent_at": 2}),
        retry(gateway, ann, bob, key="plain too", body={"sent_at": 2}),
        elsewhere(),
    ]
    assert answers == (
        ["runs"] * 5 if stable else ["caller_changed", "caller_changed", "key_reused", "key_reused", "runs"]
    )


@pytest.mark.parametrize("status", [201, 400, 500])
def test_a_retry_with_a_new_token_and_a_new_timestamp_is_told_both_causes(launch, upstream, store, status):
    gateway = launch(store=store)
    target = f"/charges?status={status}"
    for number in range(2):
        answer = gateway.post(target, "order-2", headers={"Authorization": number}, body={"ts": number})
    assert (answer.code, upstream.count) == ("key_reused", 1)
    assert "your own earlier attempt" in answer.json["detail"] and "another caller chose" in answer.json["detail"]
    assert "another caller" not in gateway.post(target, "order-2", headers={"Authorization": 0}).json["detail"]


def test_a_form_that_is_changed_after_its_session_was_rewritten_orders_once(launch, upstream):
    gateway = launch(defaults={"key": "form:cart_id"})
    for number in range(2):
        headers = {"Cookie": f"_shop_session={uuid.uuid4()}", "Content-Type": "application/x-www-form-urlencoded"}
        answer = gateway.post(key=None, headers=headers, body=f"cart_id=7&quantity={number}")
    assert (answer.code, upstream.count) == ("key_reused", 1)


def test_a_changed_body_with_a_new_analytics_cookie_is_a_reused_key(launch):
    attempts = [{"Cookie": f"{SESSION}; _fbp={n}; theme={n}"} for n in range(2)]
    gateway = launch()
    assert {retry(gateway, *attempts, key=key, body={"sent_at": 2}) for key in (None, "plain")} == {"key_reused"}


def test_an_unknown_key_is_taken_over_only_by_its_own_caller(launch, upstream):
    gateway = launch(defaults={"on_unknown": "retry"})
    gateway.post("/?drop", headers={"X-Branch": "alice"})
    answer = gateway.post("/?drop", headers={"X-Branch": "bob"})
    assert (answer.code, answer.header("X-Should-Retry"), upstream.count) == ("outcome_unknown", "false", 1)


def test_a_refusal_does_not_say_that_a_redirect_to_the_login_page_ran(launch):
    gateway = launch()
    gateway.post("/pay?status=302&Location=/login")
    detail = gateway.post("/pay?status=302&Location=/login", headers={"Cookie": SESSION}).json["detail"]
    assert "has already been answered" in detail and "run" not in detail


def test_jwt_clocks_audiences_and_algorithms(launch, upstream, stack):
    issuer = stack.enter_context(Issuer())
    gateway = launch(defaults={"caller": {"jwt": {"jwks_url": issuer.url}}})
    first = gateway.post(headers=issuer.bearer(nbf=time.time() + 2, aud=["pay", "us"]))
    assert first.status == 201 and gateway.post(headers=issuer.bearer(aud=["us", "pay"])).is_replay_of(first)
    assert gateway.post(headers=issuer.bearer(nbf=time.time() + 600)).code == "caller_unverified"
    assert gateway.post(headers=issuer.bearer(aud="another service")).code == "caller_changed"
    other_algorithm = jwt.encode({"sub": "ann"}, issuer.key, "PS512", {"kid": issuer.key_id})
    assert gateway.post(headers={"Authorization": f"Bearer {other_algorithm}"}).code == "caller_unverified"
    assert upstream.count == 1


@pytest.mark.parametrize("source", ["cookie:CF_Authorization", "header:X-Goog-IAP-JWT-Assertion"])
def test_a_jwt_in_another_field(launch, source):
    gateway = launch(defaults={"caller": {"jwt": {"secret": "s" * 32, "from": source}}})

    def token(name):
        value = jwt.encode({"sub": name, "jti": uuid.uuid4().hex}, "s" * 32)
        return {"Cookie": f"a=1; CF_Authorization={value}"} if "cookie" in source else {source[7:]: value}

    assert [retry(gateway, token("ann"), token(name)) for name in ("ann", "bob")] == ["replay", "runs"]
    assert source.lower() in gateway.post(headers=TOKEN).json["detail"].lower()


@pytest.fixture
def opaque(upstream):
    """An API with opaque tokens. It gives the table of tokens, and the questions that /me has had."""
    tokens, questions = {"Bearer a1": 1, "Bearer a2": 1, "Bearer b1": "bob"}, []

    def api(exchange):
        if not exchange.target.startswith("/me"):
            return upstream.default(exchange)
        questions.append(exchange)
        upstream.gate.wait(30)
        user = tokens.get(exchange.header("Authorization"), (401, b""))
        if isinstance(user, tuple):
            return exchange.respond(*user) if user else exchange.hang_up()
        headers = [("X-User-Id", user), ("Set-Cookie", "leak=1")]
        return exchange.respond(200, json.dumps({"user": {"id": user}}).encode(), headers)

    upstream.handler = api
    upstream.gate.set()
    return tokens, questions


@pytest.mark.parametrize("source", ["json:/user/id", "header:X-User-Id"])
def test_the_api_says_who_the_caller_is(launch, upstream, opaque, source):
    tokens, questions = opaque
    gateway = launch(defaults={"caller": {"auth": {"url": "/me", "id": source, "cache": "1s"}}})

    def pay(token, key="key-1"):
        return gateway.post(key=key, headers={"Authorization": f"Bearer {token}"})

    first = pay("a1")
    assert first.status == 201 and pay("a2").is_replay_of(first)
    assert (pay("b1").status, upstream.count - len(questions)) == (201, 2)
    del tokens["Bearer a1"]
    wait_for(lambda: pay("a1").code == "caller_unverified")
    for trouble, code in [
        ((403, b""), "caller_unverified"), ((302, b"", [("Location", "/login")]), "caller_unverified"),
        ((500, b""), "auth_unavailable"), ((404, b""), "auth_unavailable"), ((), "auth_unavailable"),
        ((200, b"<html>"), "auth_unavailable"), ((200, b'{"user": null}'), "auth_unavailable"),
        ((200, b'{"user": {"id": ""}}', [("X-User-Id", "")]), "auth_unavailable"),
        ((200, b'{"user": {"id": true}}'), "auth_unavailable"), ((200, b" " * 2_000_000), "auth_unavailable"),
    ]:  # fmt: skip
        tokens["Bearer c1"] = trouble
        answer = pay("c1", "new")
        assert (answer.code, answer.header("X-Should-Retry")) == (code, str(code == "auth_unavailable").lower())
    assert upstream.count - len(questions) == 2
    assert not any(question.header("Cookie") for question in questions)


def test_a_hundred_equal_questions_make_one_call(launch, upstream, opaque):
    _, questions = opaque
    upstream.gate.clear()
    auth = {"url": f"{upstream.url}/me?full", "id": "json:/user/id", "cache": "1m"}  # stated, since they have cookies
    gateway = launch(defaults={"caller": {"auth": auth}})

    def pay(number):
        varying = {"traceparent": number, "Cookie": f"_ga={number}; sid=1", "X-HTTP-Method-Override": "DELETE"}
        return gateway.post("/pay?x", number, headers={"Authorization": "Bearer a1", "Host": "shop", **varying})

    with ThreadPoolExecutor(100) as pool:
        answers = pool.map(pay, range(100))
        wait_for(lambda: gateway.metric("in_flight") == 100)
        upstream.gate.set()
        assert {answer.status for answer in [*answers, pay(100)]} == {201}
    (question,) = questions
    assert (question.method, question.target, dict(question.headers)) == (
        "GET",
        "/me?full",
        {
            "host": f"127.0.0.1:{upstream.port}", "authorization": "Bearer a1", "cookie": "sid=1",
            "accept": "application/json", "x-forwarded-proto": "http", "x-forwarded-host": "shop",
            "x-forwarded-method": "POST", "x-forwarded-uri": "/pay?x",
        },
    )  # fmt: skip


def test_what_tools_and_platforms_add_to_each_attempt_is_harmless(launch):
    gateway = launch()
    for name in (
        "Postman-Token", "X-Turbo-Request-Id", "Request-Start-Time", "X-DD-Proxy-Request-Time-Ms", "Cf-Warp-Tag-Id",
        "X-CF-InstanceID", "X-MS-ContainerApp-Revision-Name", "X-K8se-App-Name", "X-Firebase-AppCheck", "Cookie",
    ):  # fmt: skip
        assert retry(gateway, {**TOKEN, name: "GAESA=1"}, {**TOKEN, name: "GAESA=2"}) == "replay", name


@pytest.mark.parametrize(
    "rules", [{"key": {"first_of": ["header:Idempotency-Key", "content"]}}, {"fingerprint": "none"}]
)
def test_no_other_setting_makes_a_token_stable(launch, rules):
    gateway = launch(defaults={"caller": "header:Authorization", **rules})
    assert retry(gateway, {"Authorization": "old"}, {"Authorization": "new"}) == "caller_changed"


def test_a_dry_run_is_not_the_real_request_even_if_all_callers_are_one(launch):
    gateway = launch(defaults={"caller": "none"})
    for preview in ({"X-Dry-Run": "true"}, {"Prefer": "tx=rollback"}):
        assert (retry(gateway, preview, {}), retry(gateway, preview, preview)) == ("caller_changed", "replay")
    assert retry(gateway, {"X-User-Id": "ann", "Origin": "a"}, {"X-User-Id": "bob"}) == "replay"


def test_a_stated_caller_who_acts_for_another_tenant_gets_no_replay(launch):
    gateway = launch(defaults={"caller": "header:X-Api-Key"})

    def second_gets(name):
        return retry(gateway, {"X-Api-Key": "app", name: "acme"}, {"X-Api-Key": "app", name: "globex"})

    for name in (
        "Stripe-Account", "OpenAI-Organization", "X-Tenant-Key", "X-Org-Slug", "X-User-Id", "OpenAI-Project", "As-User",
        "X-On-Behalf-Of", "Sudo", "PayPal-Auth-Assertion", "Content-Profile", "X-Company-Id", "Store", "X-Dry-Run",
    ):  # fmt: skip
        assert second_gets(name) == "caller_changed", name
    for name in ("X-Account-Token", "X-ForgeRock-TransactionId", "X-Tenant-Request-Time", "Authorization"):
        assert second_gets(name) == "replay", name
    for name, answer in (("tenant_id", "caller_changed"), ("shop_session", "replay")):
        assert retry(gateway, *({"X-Api-Key": "app", "Cookie": f"{name}={value}"} for value in "ab")) == answer
