"""`preset: mcp` between the official SDKs: each as a client of each as a server. test_calls.py has the finer points."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.issuer import Issuer
from tests.harness.mcp import ELICITED, SAMPLED, SDKS, ConformanceServer, McpClient, McpServer, conformance
from tests.harness.processes import free_port, wait_for
from tests.harness.proxies import Balancer

ANN, BOB = ({"Authorization": f"Bearer the-token-of-{name}"} for name in ("ann", "bob"))
EACH_SERVER = pytest.mark.parametrize("sdk", SDKS)


@pytest.fixture
def protect(launch, shared_redis):
    """Starts a gateway. All those of one test share a store."""
    store = {"url": shared_redis.url, "namespace": uuid.uuid4().hex}

    def protect(server, *flags, tools=("create_order", "send_*"), **rules):
        route = {"path": "/mcp", "preset": "mcp", "tools": tools, **rules}
        return launch("--upstream", server.url, *flags, store=store, routes=[route])

    return protect


@pytest.fixture
def connect(stack, tmp_path):
    """A client of each SDK. One that can do without a session also comes with one."""

    def connect(url, server, **options):
        kinds = [(sdk, "legacy") for sdk in SDKS]
        kinds += [(sdk, "modern") for sdk in SDKS if sdk.endswith("-2") and server.sdk.endswith("-2")]
        clients = [McpClient(sdk, url, tmp_path, revision=revision, **options) for sdk, revision in kinds]
        return each(clients, stack.enter_context)

    return connect


def each(clients, action):
    with ThreadPoolExecutor(len(clients)) as pool:
        return list(pool.map(action, clients))


def item_of(client):
    return f"{client.sdk} {client.revision}"


def order(client, **options):
    return client.begin("create_order", {"item": item_of(client), "hold": True}, **options)


def starts(server, clients):
    return {server.journal().count(f"start {item_of(client)}") for client in clients}


def is_replay(result, client):
    notice, text = result["texts"]
    assert text.endswith(item_of(client)) and result["structured"]["item"] == item_of(client)
    return "was not run again" in notice and "oncegate/replay" in result["meta"] and not result["is_error"]


def refusal(result):
    assert result["is_error"], result
    return result["meta"]["oncegate/refusal"]["code"]


@EACH_SERVER
@pytest.mark.parametrize("json", [False, True], ids=["stream", "json"])
def test_a_call_that_times_out_runs_once_across_gateways_and_a_restart(sdk, json, start, protect, connect, tmp_path):
    server = start(McpServer(sdk, tmp_path, json=json))
    first, second = protect(server, "--listen", str(free_port())), protect(server)
    balancer = start(Balancer(tmp_path, [first, second]))
    clients = connect(balancer.url, server, headers=ANN)

    # Python 1 gives up without a word, which counts only after some seconds. The others cancel or hang up.
    def time_out(client, seconds):
        assert order(client, timeout=seconds).result()["timed_out"]

    each(clients, lambda client: time_out(client, 5.2 if client.sdk == "python-1" else 0.5))
    each(clients, lambda client: time_out(client, 5.2 if client.sdk == "python-1" else 0.5))
    assert starts(server, clients) == {1}
    server.release()
    wait_for(lambda: sum(line.startswith("done") for line in server.journal()) == len(clients))
    wait_for(lambda: first.metric("waiting") + second.metric("waiting") == 0)
    wait_for(lambda: first.metric("tool_calls_total") + second.metric("tool_calls_total") == 2 * len(clients))
    first.kill()
    first.start()

    assert all(each(clients, lambda client: is_replay(order(client).result(), client)))
    assert starts(server, clients) == {1}
    # That result has arrived, so the next equal call is meant.
    assert all(len(result["texts"]) == 1 for result in each(clients, lambda client: order(client).result()))
    assert starts(server, clients) == {2}


@EACH_SERVER
def test_a_retry_waits_for_the_result_and_no_refusal_ends_a_session(sdk, start, protect, connect, tmp_path):
    server = start(McpServer(sdk, tmp_path))
    gateway = protect(server)
    clients = connect(gateway.url, server, headers=ANN)

    def ask_twice_then_again(client):
        first = order(client)
        wait_for(lambda: starts(server, [client]) == {1})
        assert refusal(order(client).result()) == "repeated_at_once"
        time.sleep(2)  # the rule is one of time
        return first, order(client, progress=True)

    calls = each(clients, ask_twice_then_again)
    wait_for(lambda: gateway.metric("waiting") == len(clients))
    time.sleep(3.2)  # until the retries have had a keep-alive comment
    server.release()
    for client, (first, retry) in zip(clients, calls, strict=True):
        assert len(first.result()["texts"]) == 1
        assert is_replay(retry.result(), client) and retry.result()["progress"] == []
    assert starts(server, clients) == {1}
    assert all("look_up" in client.tools() for client in clients)


@EACH_SERVER
def test_the_rest_of_the_protocol_works_as_it_does_directly(sdk, start, protect, connect, tmp_path):
    server = start(McpServer(sdk, tmp_path, resumable=True, token="sesame-and-a-longer-token"))
    gateway = protect(server)
    clients = connect(gateway.url, server, sign_in=True)
    server.release()
    for client in clients:
        assert order(client, progress=True).result()["progress"] == [1, 2]
        assert client.call("send_survey", {"question": "Colour?"})["texts"] == [ELICITED]
        assert client.call("send_summary", {"text": "At length"})["texts"] == [SAMPLED]
        assert client.call("look_up", {"item": "tea"})["texts"] == ["found tea"]
    assert [server.journal().count(line) for line in ("start survey", "start summary", "look tea")] == [
        len(clients)
    ] * 3

    # The server closes the call's stream, and the client resumes it with a GET.
    in_sessions = clients[:4]
    server.hold()
    calls = [client.begin("send_slowly", {"item": f"slow {item_of(client)}"}) for client in in_sessions]
    wait_for(lambda: gateway.outcomes().get("outcome_unknown") == len(calls))
    server.release()
    assert all(" slow " in call.result()["texts"][0] for call in calls)


@pytest.mark.parametrize("sdk", ["python-2", "typescript-1"])
def test_stop_ends_a_call_in_a_session_and_the_next_one_is_warned(sdk, start, protect, tmp_path):
    server = start(McpServer(sdk, tmp_path))
    with McpClient("typescript-2", protect(server).url, tmp_path, headers=ANN, revision="legacy") as client:
        call = order(client)
        wait_for(server.journal)
        call.stop()
        wait_for(lambda: server.journal()[-1].startswith("cancelled"))
        again = order(client).result()
        assert again.get("is_error") or "was not run again" in again["error"]
    assert starts(server, [client]) == {1}


@pytest.mark.parametrize("json", [False, True], ids=["stream", "json"])
def test_a_server_that_dies_mid_call_leaves_the_model_told_to_assume_nothing(json, start, protect, connect, tmp_path):
    server = start(McpServer("typescript-2", tmp_path, json=json))
    clients = connect(protect(server).url, server, headers=ANN)
    calls = [order(client) for client in clients]
    wait_for(lambda: starts(server, clients) == {1})
    server.kill()
    server.start()
    for result in [*(call.result() for call in calls), *(order(client).result() for client in clients)]:
        assert refusal(result) == "outcome_unknown"
        assert "Don't assume that it did, or that it didn't" in result["texts"][0]
    assert starts(server, clients) == {1}


def test_a_user_is_known_behind_a_new_token_and_shares_no_result(start, protect, stack, tmp_path):
    server, issuer = start(McpServer("typescript-2", tmp_path)), stack.enter_context(Issuer())
    gateway = protect(server, caller={"jwt": {"jwks_url": issuer.url}})
    ann, ann_later, bob = (
        stack.enter_context(McpClient("typescript-2", gateway.url, tmp_path, headers=issuer.bearer(sub=name)))
        for name in ("ann", "ann", "bob")
    )
    assert order(ann, timeout=0.3).result()["timed_out"]
    server.release()
    wait_for(lambda: len(server.journal()) == 2)
    assert order(bob).result()["structured"]["number"] == 2
    assert (retry := order(ann_later).result())["structured"]["number"] == 1 and is_replay(retry, ann)
    assert starts(server, [ann]) == {2}


@pytest.mark.parametrize("caller", ["credentials", "none"])
def test_the_conformance_suite_gives_the_same_result(caller, start, protect, tmp_path):
    server = start(ConformanceServer(tmp_path))
    gateway = protect(server, tools=["*"], caller=caller)
    direct = conformance(server.url, tmp_path)
    assert len(direct) >= 32 and not any(failed for _, failed in direct.values())
    assert conformance(gateway.url, tmp_path) == direct
    assert gateway.metric("tool_calls_total", outcome="executed") >= 10
