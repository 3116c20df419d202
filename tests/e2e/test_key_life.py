"""The table of a key's life, from outside, on both stores."""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import client
from tests.harness.processes import wait_for


def test_fifty_duplicates_over_two_gateways_run_once_and_survive_kill_9(launch, upstream, store):
    gateways = [launch(store=store), launch(store=store)]
    with ThreadPoolExecutor(50) as pool:
        pending = [pool.submit(gateways[n % 2].post, "/charges?hold", body={"amount": 5}) for n in range(50)]
        wait_for(lambda: sum(gateway.metric("waiting") for gateway in gateways) == 49)
        upstream.gate.set()
        answers = [future.result() for future in pending]
    (first,) = [answer for answer in answers if not answer.replayed]
    assert first.status == 201
    assert sum(answer.is_replay_of(first) for answer in answers) == 49

    for gateway in gateways:
        gateway.kill()
    assert gateways[0].start().post("/charges?hold", body={"amount": 5}).is_replay_of(first)
    assert upstream.count == 1


def test_requests_that_arrive_together_each_get_their_own_answer(launch, upstream, store):
    """They take their steps together, and each connection's task serves all its requests."""
    gateway = launch(store=store)
    upstream.handler = lambda exchange: exchange.respond(201, exchange.read())
    wires = [gateway.wire() for _ in range(40)]
    for turn in range(3):
        gateway.freeze()
        for number, wire in enumerate(wires):
            keyed = client.encode("POST", "/", {"Authorization": number}, f"{number} pays", key=f"{number}-{turn // 2}")
            wire.send(client.encode("POST", "/", body=f"{number} looks") + keyed + keyed)
        gateway.thaw()
        for number, wire in enumerate(wires):
            answers = [(answer.body.decode(), answer.replayed) for answer in (wire.answer() for _ in range(3))]
            assert answers == [(f"{number} looks", False), (f"{number} pays", turn == 1), (f"{number} pays", True)]
    for wire in wires:
        wire.close()
    assert (upstream.count, gateway.outcomes()) == (200, {"passed": 120, "executed": 80, "replayed": 160})
    assert gateway.terminate() == 0 and len(gateway.events("request")) == 360


def test_workers_share_keys_and_their_counts_add_up(launch, upstream, store):
    gateway = launch(store=store, workers=3)
    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda n: gateway.post(key=f"key-{n % 10}"), range(200)))
    assert len({answer.body for answer in answers}) == upstream.count == 10
    assert gateway.outcomes() == {"executed": 10, "replayed": 190}


def test_which_statuses_release_the_key(launch, upstream, store):
    gateway = launch(store=store)
    released = ["401", "403", "413", "415", "421", "425", "429", "308", "307&Location=/charges/"]
    kept = ["200", "204", "303", "304", "400", "404", "405", "409", "422", "500", "307&Location=/receipt", "799"]
    kept.append("307&Location=/charges?added")
    for status in released + kept:
        before = upstream.count
        first, second = (gateway.post(f"/charges?status={status}", key=status) for _ in range(2))
        assert first.status == second.status == int(status[:3])
        assert (upstream.count - before, second.is_replay_of(first)) == (
            (2, False) if status in released else (1, True)
        )
    assert gateway.outcomes() == {"released": 2 * len(released), "executed": len(kept), "replayed": len(kept)}


def test_after_a_release_one_waiter_runs_and_the_rest_replay(launch, upstream, store):
    def busy_at_first(exchange):
        exchange.query["status"] = 429 if upstream.count == 1 else 201
        upstream.default(exchange)

    upstream.handler = busy_at_first
    gateway = launch(store=store)
    with ThreadPoolExecutor(8) as pool:
        pending = [pool.submit(gateway.post, "/charges?hold") for _ in range(8)]
        wait_for(lambda: gateway.metric("waiting") == 7)
        upstream.gate.set()
        answers = [future.result() for future in pending]
    assert sorted((a.status, a.replayed) for a in answers) == [(201, False), *[(201, True)] * 6, (429, False)]
    assert upstream.count == 2


def test_waiters_share_one_watch_while_one_of_them_runs_the_released_key(launch, upstream, store):
    second_may_end = threading.Event()

    def busy_at_first(exchange):
        (upstream.gate if upstream.count == 1 else second_may_end).wait(60)
        exchange.respond(429 if upstream.count == 1 else 201)

    def calls(operation):
        return gateway.metric("store_duration_seconds_count", operation=operation)

    upstream.handler = busy_at_first
    gateway = launch(store=store)
    with ThreadPoolExecutor(4) as pool:
        pending = [pool.submit(gateway.post) for _ in range(4)]
        wait_for(lambda: gateway.metric("waiting") == 3)
        upstream.gate.set()
        upstream.wait_for(2)
        peeks = calls("peek")
        wait_for(lambda: calls("peek") >= peeks + 6)
        second_may_end.set()
    assert sorted(answer.result().status for answer in pending) == [201, 201, 201, 429]
    assert calls("claim") <= 6  # one each, the one that won, and at most one that raced it


@pytest.mark.parametrize("wait", ["0s", "100ms"])
def test_a_duplicate_that_cannot_wait_gets_409(launch, upstream, wait):
    gateway = launch(defaults={"wait": wait})
    with gateway.begin("/charges?hold"):
        upstream.wait_for(1)
        answer = gateway.post("/charges?hold")
        assert (answer.status, answer.code, answer.header("Retry-After")) == (409, "request_in_progress", "1")
        assert gateway.post("/charges?hold", body="other").code == "key_reused"


def test_the_exchange_runs_on_when_the_client_leaves(launch, upstream, store):
    gateway = launch(store=store)
    with gateway.begin("/charges?hold&size=3000000"):
        upstream.wait_for(1)
    upstream.gate.set()
    answer = gateway.post("/charges?hold&size=3000000")
    assert (answer.replayed, len(answer.body), upstream.count) == (True, 3_000_000, 1)


def test_a_client_that_stops_reading_holds_up_no_duplicate(launch, upstream):
    gateway = launch(defaults={"max_response_size": "64MiB"})
    with gateway.begin("/charges?size=30000000") as stalled:
        upstream.wait_for(1)
        replay = gateway.post("/charges?size=30000000")
        assert replay.is_replay_of(stalled.answer())


def test_a_client_that_leaves_mid_upload_claims_nothing(launch, upstream):
    gateway = launch()
    gateway.begin(headers={"Content-Length": 10}, body="half").close()
    wait_for(lambda: gateway.outcomes() == {"client_closed": 1})
    assert (gateway.post(body="whole").status, upstream.count) == (201, 1)


def test_the_lease_is_renewed_for_as_long_as_the_upstream_takes(launch, upstream, store):
    gateway = launch(store={**store, "lease": "1s"}, defaults={"wait": "0s"})
    with gateway.begin("/charges?hold") as first:
        wait_for(lambda: gateway.metric("store_duration_seconds_count", operation="renew") >= 5)
        assert gateway.post("/charges?hold").code == "request_in_progress"
        upstream.gate.set()
        assert first.answer().status == 201


def test_an_unreachable_upstream_frees_the_key(launch, upstream, store):
    gateway = launch(store=store)
    upstream.stop()
    answer = gateway.post()
    assert (answer.status, answer.code, answer.header("Stripe-Should-Retry")) == (502, "upstream_unreachable", "true")
    assert str(upstream.port).encode() not in answer.body.replace(answer.json["request_id"].encode(), b"")
    upstream.start()
    assert (gateway.post().status, upstream.count) == (201, 1)


def test_a_lost_connection_is_unknown_and_never_resent(launch, upstream, store):
    gateway = launch(store=store)
    for _ in range(3):
        answer = gateway.post("/charges?drop")
        assert (answer.status, answer.code, answer.header("X-Should-Retry")) == (502, "outcome_unknown", "false")
    assert gateway.post("/charges?drop", headers={"Authorization": "new"}).code == "outcome_unknown"
    assert upstream.count == 1


def test_on_unknown_retry_and_unknown_ttl(launch, upstream, store):
    routes = [{"path": "/retry", "on_unknown": "retry"}, {"path": "/brief", "unknown_ttl": "200ms"}]
    gateway = launch(store=store, routes=routes)
    upstream.handler = lambda exchange: exchange.hang_up()
    assert gateway.post("/retry", key="a").header("X-Should-Retry") == "true"
    assert gateway.post("/brief", key="b").code == "outcome_unknown"
    upstream.handler = upstream.default
    assert gateway.post("/retry", key="a").status == 201
    wait_for(lambda: gateway.post("/brief", key="b").status == 201)
    assert upstream.count == 4


def test_a_takeover_that_does_not_act_leaves_the_key_unknown(launch, upstream, store):
    gateway = launch(store=store, defaults={"on_unknown": "retry"})

    def record():
        (only,) = gateway.admin("GET", "/keys/key-1").json["records"]
        return only["state"], only["request_id"]

    upstream.handler = lambda exchange: exchange.hang_up()
    assert gateway.post(headers={"X-Request-Id": "first"}).code == "outcome_unknown"
    upstream.stop()
    assert (gateway.post().code, record()) == ("upstream_unreachable", ("unknown", "first"))
    upstream.start().handler = lambda exchange: exchange.respond(429)
    assert (gateway.post().status, record()) == (429, ("unknown", "first"))
    upstream.handler = upstream.default
    assert (gateway.post().status, record()[0]) == (201, "completed")


def test_a_response_cut_half_way_cuts_the_client_and_is_unknown(launch, upstream, store):
    def cut(exchange):
        exchange.send(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
        upstream.gate.wait()
        exchange.hang_up()

    upstream.handler = cut
    gateway = launch(store=store)
    with gateway.begin() as wire:
        response = wire.begin()
        assert response.read(4) == b"half"
        upstream.gate.set()
        with pytest.raises(http.client.IncompleteRead):
            response.read()
    assert (gateway.post().code, upstream.count) == ("outcome_unknown", 1)


def test_a_late_answer_is_stored_for_the_retry(launch, upstream, store):
    gateway = launch(store=store, defaults={"timeout": "100ms"})
    answer = gateway.post("/charges?hold")
    assert (answer.status, answer.code, answer.header("Stripe-Should-Retry")) == (504, "upstream_timeout", "true")
    upstream.gate.set()
    retry = gateway.post("/charges?hold")
    assert (retry.status, retry.replayed, upstream.count) == (201, True, 1)
    assert gateway.outcomes() == {"upstream_timeout": 1, "replayed": 1}


def test_an_upstream_silent_for_give_up_after_is_unknown(launch, upstream):
    gateway = launch(defaults={"timeout": "100ms", "give_up_after": "500ms"})
    assert [gateway.post("/charges?hold").code for _ in range(2)] == ["upstream_timeout", "outcome_unknown"]
    assert upstream.count == 1


def test_a_key_runs_again_after_its_ttl(launch, upstream, store):
    gateway = launch(store=store, defaults={"ttl": "300ms"})
    first = gateway.post()
    wait_for(lambda: gateway.post().body != first.body)
    assert upstream.count == 2


def test_events_stream_while_they_are_recorded(launch, upstream, store):
    seen = threading.Semaphore(0)

    def events(exchange):
        exchange.send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        for n in range(3):
            assert seen.acquire(timeout=30)
            exchange.send(b"9\r\ndata: %d\n\n\r\n" % n)
        exchange.send(b"0\r\n\r\n")

    upstream.handler = events
    gateway = launch(store=store)
    with gateway.begin() as wire:
        response = wire.begin()
        for n in range(3):
            seen.release()
            assert response.read(9) == b"data: %d\n\n" % n
        assert response.read() == b""
    assert gateway.post().body == b"data: 0\n\ndata: 1\n\ndata: 2\n\n"


@pytest.mark.parametrize("limit", [1000, 1_000_000])
def test_a_response_over_the_limit_is_delivered_once_and_then_gone(launch, upstream, limit):
    gateway = launch(defaults={"max_response_size": limit})
    first = gateway.post(f"/charges?size={limit}", key="fits")
    assert gateway.post(f"/charges?size={limit}", key="fits").is_replay_of(first)
    for size in (limit + 1, limit * 5):
        whole = gateway.post(f"/charges?size={size}", key=size)
        assert whole.body == (whole.header("X-Id").encode() * size)[:size]
        retry = gateway.post(f"/charges?size={size}", key=size)
        assert (retry.status, retry.code, retry.json["original_status"]) == (410, "response_not_stored", 201)
    assert upstream.count == 3


@pytest.mark.parametrize("query", ["status=204", "size=10", "size=500000", "status=429"])
def test_the_last_byte_waits_for_the_write(launch, upstream, own_redis, query):
    gateway = launch(store={"url": own_redis.url, "timeout": "30s"})
    with gateway.begin(f"/charges?hold&{query}") as wire, ThreadPoolExecutor() as pool:
        upstream.wait_for(1)
        own_redis("CLIENT", "PAUSE", 60_000, "WRITE")
        answer = pool.submit(wire.answer)
        upstream.gate.set()
        wait_for(lambda: own_redis("INFO", "clients")["blocked_clients"] >= 2)  # the write, and the sweep
        assert not answer.done()
        own_redis("CLIENT", "UNPAUSE")
        assert answer.result().code is None
