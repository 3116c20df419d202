"""`preset: mcp` on the wire. test_agents.py has the real SDKs."""

import gzip
import json
import re
import time

import pytest

from tests.harness.calls import (
    ACCEPT,
    ANN,
    BOB,
    JSON,
    Server,
    call,
    cancellation,
    messages_in,
    refusal_in,
    result_of,
    texts,
    tool_call,
)
from tests.harness.gateway import oncegate
from tests.harness.processes import wait_for

TIMED_OUT = "McpError: MCP error -32001: Request timed out"
ONE, ANOTHER = ({"Mcp-Session-Id": name * 20} for name in "12")


def route(**rules):
    return {"path": "/mcp", "preset": "mcp", "tools": ["create_order", "send_*"], **rules}


@pytest.fixture
def server(upstream):
    return Server(upstream)


@pytest.fixture
def gateway(launch, server):
    return launch(routes=[route()])


def send(gateway, message, headers=ANN, key=None):
    return gateway.post("/mcp", key=key, headers=ACCEPT | headers, body=message)


def begin(gateway, message, headers=ANN):
    return gateway.begin("/mcp", key=None, headers=ACCEPT | headers, body=message)


def abandon(gateway, server, message, headers=ANN):
    """The client hangs up, and then the call ends."""
    runs = len(server.runs)
    server.upstream.gate.clear()
    with begin(gateway, message, headers):
        wait_for(lambda: len(server.runs) > runs)
    gateway.request("GET", "/mcp")  # by then it has seen the hang-up
    server.upstream.gate.set()
    gateway.idle()


@pytest.mark.parametrize("streams", [False, True])
def test_a_result_is_kept_until_it_has_been_delivered(streams, launch, store, upstream):
    server, gateway = Server(upstream, streams), launch(store=store, routes=[route()])
    abandon(gateway, server, tool_call(hold=True, meta={"progressToken": 1, "traceparent": "a"}))
    retry = send(gateway, tool_call(id="b", hold=True, meta={"progressToken": 2}))
    (message,), (notice, text) = messages_in(retry), texts(retry)
    assert (message["id"], text, retry.header("Mcp-Session-Id")) == ("b", "run 1", None)
    assert re.search(r"not run again.* ran at 20\d\d-.*that will run it again", notice) and b"id: " not in retry.body
    assert message["result"]["_meta"]["oncegate/replay"]["runsAgain"] is True
    assert [texts(send(gateway, tool_call(hold=True))) for _ in range(2)] == [["run 2"], ["run 3"]]


def test_a_hang_up_is_seen_through_a_proxy_that_keeps_no_connections(gateway, server):
    abandon(gateway, server, tool_call(hold=True), ANN | {"Connection": "close"})
    assert texts(send(gateway, tool_call(hold=True)))[1:] == ["run 1"]


def test_a_hang_up_says_nothing_of_another_clients_call_with_that_id(gateway, server):
    with begin(gateway, tool_call(id=1, hold=True)):
        wait_for(lambda: server.runs)
        time.sleep(2)  # after which no equal call asks whether its client still waits
        assert texts(send(gateway, tool_call(id=1))) == ["run 2"]
    gateway.keys("list")  # a moment passes
    assert texts(send(gateway, tool_call(id=2))) == ["run 3"]


@pytest.mark.parametrize("task", [{"resultType": "task", "taskId": "t-7"}, {"task": {"taskId": "t-7"}}])
def test_a_tasks_handle_is_not_its_result(task, gateway, upstream):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "result": task}).encode()
    upstream.handler = lambda exchange: exchange.read() and exchange.respond(200, body, JSON)
    send(gateway, first := tool_call(id=1), ANN | ONE)
    send(gateway, cancellation(first, TIMED_OUT), ANN | ONE)
    assert task.items() <= result_of(send(gateway, tool_call(id=2), ANN | ONE)).items()
    again = send(gateway, tool_call(id=3), ANN | ONE)  # its client has had the handle, and may have given up on it
    assert result_of(again)["isError"] and re.search("not run again.*t-7", texts(again)[0]) and upstream.count == 1
    send(gateway, tool_call(id=1), ANN | ONE)
    assert upstream.count == 2


def test_a_notice_is_not_hidden_behind_a_structured_result_that_was_most_likely_read(gateway, upstream):
    def slowly(exchange):
        result = {"content": [], "structuredContent": {"order": upstream.count}}
        answer = {"jsonrpc": "2.0", "id": json.loads(exchange.read())["id"], "result": result}
        time.sleep(4.6 if upstream.count == 1 else 0)  # many clients give up at 5 s, so this is too late already
        exchange.respond(200, json.dumps(answer).encode(), JSON)

    upstream.handler, modern = slowly, ANN | {"MCP-Protocol-Version": "2026-07-28"}
    _, second, third = (result_of(send(gateway, tool_call(), modern)) for _ in range(3))
    assert (second["isError"], second["structuredContent"], third["structuredContent"]) == (
        True,
        {"order": 1},
        {"order": 2},
    )
    assert "not run again" in second["content"][0]["text"]


def test_a_timeouts_cancellation_is_held_back_on_any_gateway(launch, store, server):
    first, second = (launch(store=store, routes=[route()]) for _ in range(2))
    with begin(first, message := tool_call(hold=True), ANN | ONE) as still_connected:
        wait_for(lambda: server.runs)
        assert send(second, cancellation(message, TIMED_OUT), ANN | ONE).status == 202
        with begin(second, tool_call(hold=True), ANN | ONE) as retry:
            wait_for(lambda: second.metric("waiting"))
            server.upstream.gate.set()
            assert texts(retry.answer())[1:] == ["run 1"]
        still_connected.answer()
    assert (server.notifications, second.outcomes()["held_back"]) == ([], 1)

    # Its cancellation may also cross its result on the way.
    message = tool_call(item="tea")
    assert texts(send(first, message, ANN | ONE)) == ["run 2"]
    send(second, cancellation(message, TIMED_OUT), ANN | ONE)
    assert texts(send(first, tool_call(item="tea"), ANN | ONE))[1:] == ["run 2"]


@pytest.mark.parametrize("session", [{}, ONE])
def test_a_client_whose_calls_all_have_one_id_can_still_mean_a_repeat(session, launch, store, server):
    gateway, message = launch(store=store, routes=[route()]), tool_call(id=1)
    send(gateway, message, ANN | session)
    send(gateway, cancellation(message, TIMED_OUT), ANN | session)
    gateway.keys("list")  # a moment passes
    assert [texts(send(gateway, message, ANN | session))[-1] for _ in range(3)] == ["run 1", "run 2", "run 3"]


def test_all_else_passes_untouched(gateway, server):
    others = [call("tools/list"), tool_call("look_up"), tool_call("look_up", id=1), tool_call("look_up", id=1)]
    for message in (*others, [call("ping"), tool_call("look_up")], stop := cancellation(others[0], "the user")):
        assert send(gateway, message, key="key-1").status < 300
    assert [gateway.request(method, "/mcp").status for method in ("GET", "DELETE")] == [202, 202]
    assert (server.runs[:4], server.notifications[0], gateway.outcomes()) == (others, stop, {"passed": 8})


def test_an_equal_call_at_once_is_never_merged(gateway, server):
    with begin(gateway, tool_call(hold=True)) as first:
        wait_for(lambda: server.runs)
        twin = send(gateway, tool_call(hold=True), ANN | {"MCP-Protocol-Version": "2026-07-28"})
        server.upstream.gate.set()
        assert texts(first.answer()) == ["run 1"]
    assert refusal_in(twin) == "repeated_at_once"
    assert (result_of(twin)["isError"], result_of(twin)["resultType"]) == (True, "complete")
    assert texts(send(gateway, tool_call(hold=True))) == ["run 2"]


def test_a_result_goes_to_nobody_else(gateway, server):
    abandon(gateway, server, tool_call(hold=True), ANN | ONE)
    assert texts(send(gateway, tool_call(hold=True), BOB | ONE)) == ["run 2"]
    assert refusal_in(elsewhere := send(gateway, tool_call(hold=True), ANN | ANOTHER)) == "caller_changed"
    assert refusal_in(send(gateway, tool_call(hold=True, meta={"callId": 2}), ANN | ONE)) == "key_reused"
    assert "refused until 20" in texts(elsewhere)[0]
    assert b"run 1" not in elsewhere.body and texts(send(gateway, tool_call(hold=True), ANN | ONE))[1:] == ["run 1"]

    # Only a session tells these from each other, and nothing tells those that follow.
    abandon(gateway, server, tool_call(hold=True), ONE)
    assert texts(send(gateway, tool_call(hold=True), ANOTHER)) == ["run 4"]
    assert texts(send(gateway, tool_call(hold=True), ONE))[1:] == ["run 3"]
    abandon(gateway, server, tool_call(hold=True), {})
    assert (refusal_in(send(gateway, tool_call(hold=True), {})), len(server.runs)) == ("caller_changed", 5)


def test_guests_share_results_only_under_caller_none(launch, server):
    gateway = launch(routes=[route(caller="none")])
    abandon(gateway, server, tool_call(hold=True), {})
    assert texts(send(gateway, tool_call(hold=True), {}))[1:] == ["run 1"]


def test_a_key_from_the_client_holds_after_delivery(launch, server):
    gateway = launch(routes=[route(key={"first_of": ["header:Idempotency-Key", "json:/params/arguments/order"]})])
    assert [texts(send(gateway, tool_call(), key="key-1")) for _ in range(2)] == [["run 1"]] * 2
    assert [texts(send(gateway, tool_call(order=7))) for _ in range(2)] == [["run 2"]] * 2
    assert refusal_in(send(gateway, tool_call(order=7, amount=9))) == "key_reused"
    assert texts(send(gateway, tool_call("send_receipt", order=7))) == ["run 3"]
    abandon(gateway, server, tool_call(hold=True))  # without that argument it is still protected
    assert texts(send(gateway, tool_call(hold=True)))[1:] == ["run 4"]


def test_what_shows_that_a_tool_did_not_run_releases_its_key(gateway, server, upstream):
    asking = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"resultType": "input_required"}}).encode()
    for status, body in [(200, asking), (400, b"bad"), (401, b"who"), (404, b"no such session"), (406, b"no")]:
        upstream.handler = lambda exchange, answer=(status, body, JSON): exchange.read() and exchange.respond(*answer)
        answer = send(gateway, tool_call(id=1), key="key-1")
        assert (answer.status, answer.body) == (status, body)
    upstream.handler = server
    for rounds in ({"inputResponses": {"a": 1}, "requestState": "x"}, {}):
        assert texts(send(gateway, call("tools/call", tool_call()["params"] | rounds), key="key-1")) == ["run 1"]


@pytest.mark.parametrize("streams", [False, True])
def test_an_unknown_call_is_held_for_ten_minutes(streams, gateway, server):
    server.streams = streams
    for _ in range(2):
        answer = send(gateway, tool_call(drop=True))
        until = result_of(answer)["_meta"]["oncegate/refusal"]["heldUntil"]
        assert refusal_in(answer) == "outcome_unknown" and f"refused until {until}" in texts(answer)[0]
    (key,) = gateway.admin("GET", "/keys?state=unknown").json["records"]
    assert (len(server.runs), key["labels"]) == (1, {"tool": "create_order"})
    assert "create_order" in gateway.keys("list").stdout


def test_a_call_that_servers_could_read_in_two_ways_is_refused(gateway, upstream):
    plain = json.dumps(tool_call(id=1))
    hidden = plain.replace('"name": "create_order"', "%s")
    bodies = [
        hidden % '"name": "look_up", "name": "create_order"',
        hidden % '"name": "create_order", "n\\u0061me": "look_up"',
        hidden % '"name": "look_up", "Name": "create_order"',
        plain.replace('"method"', '"method": "ping", "METHOD"'),
        plain.replace('"params"', '"params": {"name": "look_up"}, "param\u017f"'),
        plain.replace("{}", '{"a": 1, "a": 2}'),
        plain.replace("{}", "[" * 5000 + "]" * 5000),
        plain.replace('"id": 1, ', ""),
        plain + plain,
        plain.encode("utf-16"),
        f"[{json.dumps(call('ping'))}, {plain}]",
        json.dumps(call("tools/call", ["create_order", {}])),
        "name=create_order",
        "[]",
        "",
    ]
    for body in bodies:
        answer = send(gateway, body, ANN | dict(JSON))
        assert b"bad_request" in answer.body and b"othing was run" in answer.body, body
    assert send(gateway, plain, {"Content-Type": "application/json; charset=utf-7"}).code == "bad_request"
    assert send(gateway, b"", {"Content-Length": "99000000"}).status == 413
    assert upstream.count == 0


def test_no_other_spelling_gets_past_the_list_of_tools(gateway, server, upstream):
    answer = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {}}).encode()
    upstream.handler = lambda exchange: exchange.read() and exchange.respond(200, answer, JSON)
    plain = json.dumps(tool_call(id=1))
    for body, headers in [
        (plain.replace("create_", "cre\\u0061te_"), {}),
        (plain.replace("create_order", "CREATE_ORDER"), {}),
        (plain, {"Content-Type": "text/plain", "Mcp-Name": "look_up"}),
        (gzip.compress(plain.encode()), {"Content-Encoding": "gzip"}),
        (b"\xef\xbb\xbf" + plain.encode(), {}),
    ]:
        send(gateway, body, ANN | headers)
    assert gateway.outcomes().keys() <= {"executed", "bad_request"}


def test_tools_are_named_everywhere_and_their_labels_are_bounded(gateway, server, tmp_path):
    for name in ("create_order", "look_up", *(f"send_{number}\n\x1b" for number in range(120))):
        send(gateway, tool_call(name))
    assert gateway.metric("tool_calls_total", tool="create_order", outcome="executed") == 1
    tools = {one.labels["tool"] for one in gateway.samples() if one.name == "oncegate_tool_calls_total"}
    assert len(tools) == 101 and "look_up" not in tools
    assert [line.get("tool") for line in gateway.events("request")[:2]] == ["create_order", None]
    explain = ("explain", "--config", gateway.config, "POST", "/mcp", "-H", "Authorization: Bearer a", "--data")
    assert re.search(r"(?s)create_order.*delivered.* run", oncegate(*explain, json.dumps(tool_call())).stdout)
    assert "calls no protected tool" in oncegate(*explain, json.dumps(tool_call("look_up"))).stdout
    assert "a retry with a refreshed token" in oncegate("check", gateway.config).stdout


@pytest.mark.parametrize("streams", [False, True])
def test_observing_shows_which_tools_are_repeated(streams, launch, upstream):
    server, gateway = Server(upstream, streams), launch(routes=[route(mode="observe", tools=["*"])])
    for _ in range(2):
        send(gateway, tool_call("look_up"), ANN | ONE)
        send(gateway, message := tool_call(), ANN | ONE)
        gateway.idle()
        send(gateway, cancellation(message, TIMED_OUT), ANN | ONE)
        gateway.idle()
    abandon(gateway, server, tool_call("send_mail", hold=True))
    send(gateway, tool_call("send_mail", hold=True))
    gateway.idle()
    assert (len(server.runs), len(server.notifications)) == (6, 3)
    report = oncegate("report", "--admin", gateway.admin_url).stdout
    assert set(re.findall(r"1 of 2 calls of (\w+) repeated", report)) == {"create_order", "send_mail"}
    assert "look_up" not in report
