"""`protocol: json-rpc`: a call's id may change between attempts, and every answer carries the id that was asked."""

import gzip
import json

import pytest

from tests.harness.calls import ANN, JSON, STREAM, Server, call, chunk, event, messages_in, texts


@pytest.fixture
def gateway(launch):
    return launch(defaults={"protocol": "json-rpc"})


def send(gateway, message, key="key-1", headers=ANN):
    return gateway.post("/rpc", key=key, headers=headers, body=message)


@pytest.mark.parametrize("streams", [False, True])
def test_a_replay_has_the_retrys_own_id(streams, gateway, upstream):
    server = Server(upstream, streams)
    assert texts(send(gateway, call(id=1))) == ["run 1"]
    for id in (2, 0, "1", 'ü"\n', 2**70, 1.5):
        retry = send(gateway, call(id=id))
        assert (retry.replayed, texts(retry), [one["id"] for one in messages_in(retry)]) == (True, ["run 1"], [id])
    error = send(gateway, call("refund", id=7))
    assert (error.status, error.json["id"], error.json["error"]["data"]["code"]) == (200, 7, "key_reused")
    assert not -32768 <= error.json["error"]["code"] <= -32000
    assert len(server.runs) == 1


def test_a_batch_is_replayed_with_each_of_its_ids(gateway, upstream):
    server, notification = Server(upstream), {"jsonrpc": "2.0", "method": "log"}
    send(gateway, [call("pay", id=1), notification, call("ship", id=2)])
    retry = send(gateway, [call("pay", id=2), notification, call("ship", id="x")])
    assert {one["id"]: one["result"] for one in retry.json} == {2: "pay", "x": "ship"}
    refused = send(gateway, [call("ship", id=5), call("pay", id=6)])
    assert [(one["id"], one["error"]["data"]["code"]) for one in refused.json] == [(5, "key_reused"), (6, "key_reused")]
    assert len(server.runs) == 1


def test_only_a_response_with_the_calls_id_completes_a_key(gateway, upstream):
    another = {"jsonrpc": "2.0", "id": 99, "result": 1}
    answers = [
        lambda exchange: exchange.respond(202),
        lambda exchange: exchange.respond(200, b"<p>OK</p>"),
        lambda exchange: exchange.respond(200, json.dumps(another).encode(), JSON),
        lambda exchange: exchange.send(STREAM + chunk(event(call("sampling", id=1)) + event(another)) + chunk(b"")),
        lambda exchange: exchange.send(STREAM + chunk(event(another | {"id": 1})[:-9]) + chunk(b"")),
    ]
    for number, answer in enumerate(answers, 1):
        upstream.handler = lambda exchange, answer=answer: exchange.read() and answer(exchange)
        for id in (1, 2):
            last = messages_in(send(gateway, call(id=id), key=f"key-{number}"))[-1]
            assert (last["id"], last["error"]["data"]["code"], upstream.count) == (id, "outcome_unknown", number)


def test_no_error_code_releases_a_key_but_an_http_status_may(gateway, upstream):
    error = {"code": -32602, "message": "Invalid params"}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "error": error}).encode()
    upstream.handler = lambda exchange: exchange.read() and exchange.respond(200, body, JSON)
    send(gateway, call(id=1))
    assert (send(gateway, call(id=2)).json, upstream.count) == ({"jsonrpc": "2.0", "id": 2, "error": error}, 1)
    upstream.handler = lambda exchange: exchange.read() and exchange.respond(429, b"slow down")
    answers = [send(gateway, call(), key="key-2") for _ in range(2)]
    assert ([(one.status, one.body) for one in answers], upstream.count) == ([(429, b"slow down")] * 2, 3)


def test_a_server_that_compresses_unasked_is_still_understood(gateway, upstream):
    body = gzip.compress(b'{"jsonrpc": "2.0", "id": 1, "result": 0.10}')
    headers = [*JSON, ("Content-Encoding", "gzip")]
    upstream.handler = lambda exchange: exchange.read() and exchange.respond(200, body, headers)
    assert send(gateway, call(id=1), headers=ANN | {"Accept-Encoding": "br, gzip"}).body == body
    assert upstream.requests[0].header("Accept-Encoding") == "identity"
    retry = send(gateway, call(id=2))
    assert (retry.body, retry.header("Content-Encoding")) == (b'{"jsonrpc":"2.0","id":2,"result":0.10}', None)


def test_a_caller_who_must_sign_in_gets_a_401(launch, upstream):
    gateway = launch(defaults={"protocol": "json-rpc", "caller": "header:Authorization"})
    refused = send(gateway, call(), headers={})
    assert (refused.status, refused.header("WWW-Authenticate")[:6], upstream.count) == (401, "Bearer", 0)
