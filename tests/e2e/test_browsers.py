"""Pages on another origin, and errors that fit their reader."""

import contextlib
import sys
import uuid

import pytest

from gateway.core.problems import KINDS
from tests.harness.browser import chromium
from tests.harness.gateway import environment
from tests.harness.processes import Process, accepts, free_port, wait_for
from tests.harness.relay import Relay
from tests.harness.upstream import Upstream

FETCH = """
const [url, headers, size, done] = arguments;
fetch(url, {method: "POST", credentials: "include", headers, body: "x".repeat(size)}).then(
  async (answer) => done({
    code: (await answer.json()).code ?? null,
    retryAfter: answer.headers.get("Retry-After"),
    replayed: answer.headers.get("Idempotent-Replayed"),
  }),
  (error) => done(error.message),
);
"""


@pytest.fixture
def pages(stack):
    """Two origins: the API allows the first."""
    sites = [Upstream().start() for _ in range(2)]
    for site in sites:
        site.handler = lambda exchange: exchange.respond(200, b"<p>shop", [("Content-Type", "text/html")])
        stack.callback(site.stop)
    return [site.url for site in sites]


def test_a_page_on_another_origin_reads_every_error(launch, start, stack, tmp_path, pages, own_redis):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "tests.apps.cors_api:app", "--port", port]
    api = start(Process(command, tmp_path / "api.log", environment({"ORIGIN": pages[0]})))
    wait_for(lambda: accepts(port))
    gateway = launch(
        upstream=f"http://127.0.0.1:{port}/v1",
        store={"url": own_redis.url},
        limits={"max_header_size": "8KiB", "max_in_flight": 3, "body_timeout": "1s"},
        defaults={"wait": "0s", "max_request_size": 1000},
        routes=[
            {"path": "/strict", "require_key": True},
            {"path": "/user", "caller": "header:X-User-Id"},
            {"path": "/asks", "caller": {"auth": {"url": "/me", "id": "json:/id"}}},
            {"path": "/small", "max_response_size": 1},
            {"path": "/slow", "timeout": "500ms"},
            {"path": "/settles", "settle": {"lookup": "/find/{key}"}},
        ],
    )
    # Only a faulty network between them can make a browser's request malformed or slow.
    network = stack.enter_context(contextlib.closing(Relay(gateway.port)))
    network.rewrite = lambda data: data.replace(b"X-User-Id: mangled", b"Host: second").replace(b"x" * 999, b"")
    browser = stack.enter_context(chromium(tmp_path / "profile"))
    browser.get(pages[0])
    seen = set()

    def fetch(target, key=None, size=1, port=gateway.port, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= (
            {"Content-Type": "application/json"} if key is False else {"Idempotency-Key": key or str(uuid.uuid4())}
        )
        return browser.execute_async_script(FETCH, f"http://127.0.0.1:{port}{target}", headers, size)

    def reads(code, *arguments, **options):
        answer = fetch(*arguments, **options)
        assert answer == {"code": code, "retryAfter": "1" if KINDS[code].retry else None, "replayed": None}
        seen.add(code)

    assert [fetch("/pay", "a") for _ in range(2)] == [
        {"code": None, "retryAfter": None, "replayed": replayed} for replayed in (None, "true")
    ]
    reads("key_reused", "/pay", "a", size=2)
    reads("caller_changed", "/pay", "a", X_User_Id="bob")
    reads("key_missing", "/strict", False)
    reads("key_invalid", "/pay", "x" * 300)
    reads("caller_unverified", "/user")
    reads("auth_unavailable", "/asks")
    reads("request_too_large", "/pay", size=2_000_000)
    reads("headers_too_large", "/pay", X_Padding="x" * 9000)
    reads("bad_request", "/pay", port=network.port, X_User_Id="mangled")
    reads("request_timeout", "/pay", size=999, port=network.port)
    reads("outcome_pending", "/settles?status=502")
    fetch("/small", "b"), reads("response_not_stored", "/small", "b")
    fetch("/pay?status=502", "c"), reads("outcome_unknown", "/pay?status=502", "c")
    reads("upstream_timeout", "/slow?sleep=600", "d"), reads("request_in_progress", "/slow?sleep=600", "d")

    own_redis("SETRANGE", "ballast", 0, bytes(40_000_000))
    own_redis("CONFIG", "SET", "maxmemory", int(own_redis("INFO", "memory")["used_memory"] / 0.95))
    wait_for(lambda: "store_quota" in {gateway.post("/pay", uuid.uuid4()).code for _ in range(20)})
    reads("store_quota", "/pay")
    own_redis("CONFIG", "SET", "maxmemory", 0)
    wait_for(lambda: not gateway.post("/pay", uuid.uuid4()).code)

    browser.get(pages[1])
    assert {fetch("/pay", "a"), fetch("/pay", "a", size=2), fetch("/strict", False)} == {"Failed to fetch"}
    browser.get(pages[0])

    # From here on the browser goes by the preflight that it has kept.
    own_redis.kill(), reads("store_unavailable", "/pay"), own_redis.start()
    with gateway.begin("/?sleep=600", None), gateway.begin("/?sleep=600", None):
        wait_for(lambda: gateway.metric("in_flight") == 3)
        reads("overloaded", "/pay")
    api.kill()
    gateway.idle(), reads("upstream_unreachable", "/pay")
    # A bug, a path whose preflight is refused too, and one that only a tool's result can hold.
    assert set(KINDS) - seen == {"internal_error", "path_reserved", "repeated_at_once"}


def test_only_a_request_that_needed_a_preflight_gets_cors_headers(launch, upstream):
    gateway = launch(
        routes=[{"path": "/form", "key": "form:id", "require_key": True}, {"path": "/status", "replay": "status"}],
        limits={"body_timeout": "200ms"},
    )
    page = {"Origin": "https://shop.example"}

    def allowed(target, key=None, **headers):
        answer = gateway.post(target, key, headers={**page, **headers})
        assert answer.code or answer.replayed
        return answer.header("Access-Control-Allow-Origin") == page["Origin"]

    for simple in (
        {},
        {"Content-Type": "text/plain"},
        {"Authorization": "Basic YTpi"},
        {"X-Requested-With": "com.app"},
    ):
        assert not allowed("/form", **simple), simple
    assert not allowed("/form", **{"Content-Type": "application/json", "Sec-Fetch-Mode": "no-cors"})
    assert allowed("/form", **{"Content-Type": "application/json"}) and allowed("/form", Authorization="Bearer a")
    assert allowed("/a#b", "k") and allowed("/", "k", **{"Content-Length": 9})  # bad_request, request_timeout
    gateway.post("/status", "k", headers=page), gateway.post("/private", "p", headers=page)
    assert allowed("/status", "k") and not allowed("/private", "p")  # the API's own response had no CORS header


def test_a_preflight_allows_the_key_only_where_the_api_approves(launch, upstream):
    gateway = launch(routes=[{"path": "/off", "mode": "off"}])

    def preflight(query, method="POST", path="/"):
        asking = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": "idempotency-key,x-a"}
        answer = gateway.request("OPTIONS", f"{path}?{query}", headers={"Origin": "http://shop", **asking})
        return upstream.requests[-1].header("Access-Control-Request-Headers"), answer.header(
            "Access-Control-Allow-Headers"
        )

    allow = "Access-Control-Allow-Origin="
    assert preflight(f"{allow}http://shop") == preflight(f"{allow}*") == ("x-a", "idempotency-key")
    assert preflight("") == preflight(f"{allow}http://other") == preflight(f"{allow}*&status=403") == ("x-a", None)
    assert preflight(f"{allow}*", "PUT") == preflight(f"{allow}*", path="/off") == ("idempotency-key,x-a", None)


def test_errors_fit_their_reader(launch):
    gateway = launch()
    gateway.post()
    for accept, media_type in {
        "application/json": "application/json",
        "application/json, text/plain, */*": "application/problem+json",
        "application/json;q=0.5, application/problem+json;q=0": "application/json",
        "*/*": "application/problem+json",
        "application/xml": "application/problem+json",
        "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2": "application/problem+json",
        "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,*/*;q=0.8": "text/html; charset=utf-8",
        "text/vnd.turbo-stream.html, text/html, application/xhtml+xml": "text/html; charset=utf-8",
    }.items():
        answer = gateway.post(body="other", headers={"Accept": accept, "X-Request-Id": "<script>"})
        assert (answer.status, answer.header("Content-Type")) == (422, media_type), accept
        if "html" in media_type:
            assert b"<h1>This form can't be sent again</h1>" in answer.body and b"<script>" not in answer.body
        else:
            assert answer.json["message"] == answer.json["detail"]
