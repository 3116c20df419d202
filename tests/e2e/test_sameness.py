"""Keys, fingerprints and callers, from outside."""

import gzip
import json

from tests.harness.client import encode
from tests.harness.processes import wait_for


def multipart(boundary, **fields):
    parts = (f'--{boundary}\r\nContent-Disposition: form-data; name="{n}"\r\n\r\n{v}\r\n' for n, v in fields.items())
    return {
        "headers": {"Content-Type": f"multipart/form-data; boundary={boundary}"},
        "body": "".join(parts) + f"--{boundary}--\r\n",
    }


def test_both_spellings_are_one_key_and_bad_keys_are_refused(launch, upstream):
    gateway = launch()
    first = gateway.post(key="8e03978e-40d5")
    assert gateway.post(key='"8e03978e-40d5"').is_replay_of(first)
    assert upstream.requests[0].header("Idempotency-Key") == "8e03978e-40d5"
    for key in ("", "x" * 256, '"open', '""', "caf\xe9", "a\tb"):
        assert gateway.post(key=key).code == "key_invalid", key
    assert gateway.post(key="a", headers={"Idempotency-Key": "b"}).code == "key_invalid"
    assert upstream.count == 1


def test_a_joined_header_and_the_other_spelling_are_the_same_key(launch, upstream):
    gateway = launch()
    for key in ("K", "a,b", "8e03978e-40d5", "123456789"):
        first = gateway.post(key=f"{key}, {key}")
        for same in (key, f"{key},{key},{key}", f'"{key}", "{key}"'):
            assert gateway.post(key=same).is_replay_of(first), same
        assert gateway.post(key=None, headers={"X-Idempotency-Key": key}).is_replay_of(first)
    assert not any(gateway.post(key=key).replayed for key in ("7", "7,7", "K, L", '"K,K"'))


def test_the_order_of_fields_and_the_time_of_zipping_do_not_count(launch, upstream):
    gateway = launch(defaults={"max_request_size": "1MiB"})
    form = {"Content-Type": "application/x-www-form-urlencoded"}

    def zipped(body, mtime):
        headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
        return {"headers": headers, "body": gzip.compress(json.dumps(body).encode(), mtime=mtime)}

    def urlencoded(*bodies):
        return [{"headers": form, "body": body} for body in bodies]

    for key, (one, same, other) in enumerate([
        [{"target": f"/a?{query}"} for query in ("a=1&b=2&a=3", "b=2&a=1&a=3", "a=3&b=2&a=1")],
        urlencoded("a=1&b=2&a=3", "b=2&a=1&a=3", "a=3&b=2&a=1"),
        urlencoded("z&i[][a]=1&i[][b]=2&i[][a]=3", "i[][a]=1&i[][b]=2&i[][a]=3&z", "z&i[][a]=1&i[][a]=3&i[][b]=2"),
        [multipart("x", a=1, b=2), multipart("y", b=2, a=1), multipart("x", a=2, b=1)],
        [zipped({"a": 1, "b": 2}, 1), zipped({"b": 2, "a": 1}, 2), zipped({"a": 2}, 1)],
        [zipped(["x" * 500_000], 1), zipped(["x" * 500_000], 2), zipped(["y" * 500_000], 1)],
        [zipped(["x" * 2_000_000], 1), zipped(["x" * 2_000_000], 1), zipped(["x" * 2_000_000], 2)],  # past the limit
    ]):  # fmt: skip
        first = gateway.post(key=key, **one)
        assert gateway.post(key=key, **same).is_replay_of(first), key
        assert gateway.post(key=key, **other).code == "key_reused", key


def test_fields_of_a_query_or_a_form_can_be_ignored(launch, upstream):
    ignoring = {"fingerprint": {"ignore": ["query:sig", "form:csrf"]}}
    gateway = launch(defaults=ignoring, routes=[{"path": "/content", "key": "content", "caller": "none"}])
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for path in ("/a", "/content"):
        first = gateway.post(f"{path}?sig=1", headers=form, body="a=1&csrf=1")
        assert gateway.post(f"{path}?%73ig=2", headers=form, body="csrf=2&a=1").is_replay_of(first)
        assert gateway.post(path, headers=form, body="a=1").is_replay_of(first)
        assert not gateway.post(f"{path}?csrf=1", headers=form, body="a=1").replayed
        first = gateway.post(path, "parts", **multipart("x", a=1, csrf=1))
        assert gateway.post(path, "parts", **multipart("x", a=1, csrf=2)).is_replay_of(first)


def test_without_a_key_or_a_protected_method_requests_pass(launch, upstream):
    gateway = launch(routes=[{"path": "/strict", "require_key": True}, {"path": "/off", "mode": "off"}])
    for _ in range(2):
        gateway.post(key=None), gateway.request("PUT", "/charges", key="k"), gateway.post("/off")
    for target in ("/strict", "//strict/", "/x/../%73trict?q"):
        assert gateway.post(target, key=None).code == "key_missing"
    assert gateway.request("GET", "/strict").status == 201
    assert (upstream.count, gateway.metric("store_duration_seconds_count")) == (7, 0)


def test_what_makes_another_request(launch, upstream):
    gateway = launch()
    as_json = {"Content-Type": "application/json"}
    first = gateway.post(headers=as_json, body='{"amount": 10.0, "to": "é"}')
    assert upstream.requests[0].body == '{"amount": 10.0, "to": "é"}'.encode()
    same = '{"to":"\\u00e9",\n"amount":10.0}'
    headers = {"Content-Type": "application/json; charset=utf-8", "X-Stainless-Retry-Count": 1, "Host": "localhost:9"}
    assert gateway.post(headers=headers, body=same).is_replay_of(first)
    for other in (
        gateway.post(headers=as_json, body=same.replace("10.0", "10.00")),
        gateway.post("/refunds", headers=as_json, body=same),
        gateway.post("/charges?x", headers=as_json, body=same),
        gateway.post(headers={**as_json, "Host": "other.example"}, body=same),
        gateway.post(headers={"Content-Type": "text/plain"}, body=same),
        gateway.request("PATCH", "/charges", key="key-1", headers=as_json, body=same),
    ):
        assert (other.status, other.code) == (422, "key_reused")

    first = gateway.post(key="form", **multipart("one", a="1"))
    assert gateway.post(key="form", **multipart("another", a="1")).is_replay_of(first)
    assert gateway.post(key="form", **multipart("one", a="2")).code == "key_reused"
    assert upstream.count == 2


def test_large_bodies_are_compared_like_small_ones(launch, upstream):
    gateway = launch(routes=[{"path": "/orders", "key": "json:/id"}, {"path": "/files", "key": "form:id"}])
    document = {"id": 7, "lines": list(range(100_000))}
    first = gateway.post("/orders", key=None, body=document)
    assert json.loads(upstream.requests[0].body) == document
    assert gateway.post("/orders", key=None, body=dict(reversed(document.items()))).is_replay_of(first)
    assert gateway.post("/orders", key=None, body={**document, "more": 1}).code == "key_reused"
    assert gateway.post("/orders", key=None, body={**document, "id": []}).code == "key_invalid"
    assert gateway.post("/orders", key=None, body={**document, "id": None}).status == 201
    assert json.loads(upstream.requests[1].body)["lines"] == document["lines"]

    first = gateway.post("/files", key=None, **multipart("one", file="x" * 500_000, id="f1"))
    assert gateway.post("/files", key=None, **multipart("two", file="x" * 500_000, id="f1")).is_replay_of(first)
    # The same value, on either side of the size at which a body moves to disk.
    as_json = {"Content-Type": "application/json"}
    first = gateway.post(headers=as_json, body="[1]")
    assert gateway.post(headers=as_json, body="[1" + " " * 500_000 + "]").is_replay_of(first)


def test_chunked_and_sized_bodies_are_the_same_request(launch, upstream):
    gateway = launch()
    first = gateway.post(headers={"Transfer-Encoding": "chunked"}, body="2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")
    assert gateway.post(body="abc").is_replay_of(first)
    assert upstream.requests[0].body == b"abc"


def test_the_caller_guard_neither_runs_nor_leaks(launch, upstream, store):
    gateway = launch(store=store)
    ann = {"Authorization": "Bearer ann", "Cookie": "sid=1; AWSALB=a; _ga=1"}
    first = gateway.post(headers=ann, body="pay")
    assert gateway.post(headers={**ann, "Cookie": "_ga=2; sid=1", "User-Agent": "x"}, body="pay").is_replay_of(first)
    for other in ({}, {**ann, "Authorization": "Bearer bob"}, {**ann, "Cookie": "sid=2"}, {**ann, "X-Api-Key": "1"}):
        answer = gateway.post(headers=other, body="pay")
        assert (answer.status, answer.code) == (422, "caller_changed")
        assert "`oncegate report`" in answer.json["detail"] and first.json["id"] not in str(answer)
    assert gateway.post(headers={"Authorization": "Bearer bob"}, body="pay more").code == "key_reused"
    assert gateway.post("/refunds", headers={"Authorization": "Bearer bob"}, body="pay").status == 201
    assert upstream.count == 2


def test_another_caller_waits_on_a_running_key_and_then_gets_nothing(launch, upstream, store):
    gateway = launch(store=store)
    with gateway.begin("/charges?hold", headers={"Authorization": "old"}):
        upstream.wait_for(1)
        with gateway.begin("/charges?hold", headers={"Authorization": "new"}) as second:
            wait_for(lambda: gateway.metric("waiting") == 1)
            upstream.gate.set()
            assert (second.answer().code, upstream.count) == ("caller_changed", 1)


def test_stated_callers_are_independent_and_a_new_rule_never_runs_a_key_again(launch, upstream, store):
    before = launch(store=store)
    before.post(key="old", headers={"X-User-Id": "ann", "Cookie": "t=1"})
    caller = {"fields": ["header:X-User-Id", "cookie:t"], "stable": True}
    gateway = launch(store=store, routes=[{"name": "new", "path": "/charges", "caller": caller}])
    assert gateway.post(key="old", headers={"X-User-Id": "ann", "Cookie": "t=1"}).replayed
    before.post(key="no cookie", headers={"X-User-Id": "ann"})  # its record can't tell who that was
    assert gateway.post(key="no cookie", headers={"X-User-Id": "bob", "Cookie": "t=1"}).code == "caller_changed"

    first = gateway.post(headers={"X-User-Id": "ann", "Cookie": "t=1", "Authorization": "1"})
    assert gateway.post(headers={"X-User-Id": "ann", "Cookie": "x=9; t=1", "Authorization": "2"}).is_replay_of(first)
    assert gateway.post(headers={"X-User-Id": "bob", "Cookie": "t=1"}).body != first.body
    for anonymous in ({"X-User-Id": "ann"}, {"X-User-Id": "", "Cookie": "t=1"}):
        assert gateway.post(headers=anonymous).code == "caller_unverified"
    assert upstream.count == 4


def test_keys_from_queries_lists_and_ignored_members(launch, upstream):
    gateway = launch(
        routes=[
            {"path": "/orders/{action}", "key": "query:order"},
            {"path": "/pairs", "key": ["header:X-A", "json:/b"], "fingerprint": {"ignore": ["/sent_at"]}},
        ]
    )
    paid = gateway.post("/orders/pay?order=7", key=None)
    assert gateway.post("/orders/pay?order=7", key=None).is_replay_of(paid)
    assert not gateway.post("/orders/ship?order=7", key=None).replayed
    first = gateway.post("/pairs", key=None, headers={"X-A": "1:2"}, body={"b": "3", "sent_at": 1})
    assert gateway.post("/pairs", key=None, headers={"X-A": "1:2"}, body={"b": "3", "sent_at": 2}).is_replay_of(first)
    assert gateway.post("/pairs", key=None, headers={"X-A": "1"}, body={"b": "2:3"}).status == 201
    assert upstream.count == 4


def test_a_key_that_the_upstream_could_read_is_never_overlooked(launch, upstream):
    gateway = launch(defaults={"key": "json:/id"})
    as_json = {"Content-Type": "application/json"}
    for headers, body in (
        (as_json, '{"id": "a", "id": "b"}'), (as_json, '{"id": 1.5}'), (as_json, '{"id": ""}'),
        (as_json, '{"id": "\\ud800"}'), (as_json, '{"id": "a"}'.encode("utf-16")),
        ({**as_json, "Content-Encoding": "gzip"}, gzip.compress(b'{"id": "a"}')),
    ):  # fmt: skip
        assert gateway.post(headers=headers, body=body).code == "key_invalid", body
    for keyless in (b"\xff\xd8 a picture", "[]", "{broken", ""):
        assert gateway.post(body=keyless).status == 201
    first = gateway.post(body='\ufeff{"id": 7}')
    assert (gateway.post(body='\ufeff{"id": 7}').is_replay_of(first), upstream.count) == (True, 5)


def test_the_gateways_own_answer(launch):
    gateway = launch(defaults={"require_key": True})
    with gateway.wire() as wire:
        answer = wire.send(encode("POST", "/charges", {"X-Request-Id": "r-<1>"})).answer()
    detail = answer.json["detail"]
    assert answer.header("Content-Type") == "application/problem+json"
    assert answer.header("Proxy-Status").startswith("oncegate; error=")
    assert answer.header("Stripe-Should-Retry") == "false" and answer.header("Retry-After") is None
    assert "Idempotency-Key" in detail
    assert answer.json == {
        "type": "urn:oncegate:problem:key_missing", "title": "Idempotency key missing", "status": 400, "detail": detail,
        "message": detail, "code": "key_missing", "request_id": "r-<1>",
        "error": {"type": "invalid_request_error", "code": "key_missing", "message": detail},
    }  # fmt: skip
