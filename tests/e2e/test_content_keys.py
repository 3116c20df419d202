"""Keys that are made from a request's content, outside MCP. test_sdks.py has real clients."""

import pytest

from tests.harness.calls import ANN, BOB, STREAM, chunk
from tests.harness.processes import wait_for

COUNTED = {"key": "content", "caller": "header:Authorization", "keep_delivered": "0s", "retry_count": "header:X-Try"}


def send(gateway, body="on", headers=ANN, target="/switch", key=None):
    return gateway.post(target, key=key, headers=headers, body=body)


def abandon(gateway, upstream, headers=ANN):
    before = upstream.count
    upstream.gate.clear()
    with gateway.begin("/switch?hold", None, headers=headers, body="on"):
        upstream.wait_for(before + 1)
    gateway.request("GET", "/")  # by then it has seen the hang-up
    upstream.gate.set()
    gateway.idle()


def again(gateway, headers=ANN):
    return send(gateway, headers=headers, target="/switch?hold")


def test_a_switch_that_is_set_on_off_and_on_runs_three_times(launch, store, upstream):
    key = {"first_of": ["header:Idempotency-Key", "content"]}
    gateway = launch(store=store, defaults={"key": key, "keep_delivered": "0s"})
    assert [send(gateway, state).replayed for state in ("on", "off", "on")] == [False] * 3
    assert [send(gateway, key="key-1").replayed for _ in range(2)] == [False, True]
    abandon(gateway, upstream)
    assert [again(gateway).replayed for _ in range(2)] == [True, False]


def test_a_delivered_result_is_a_retrys_for_keep_delivered(launch, store):
    gateway = launch(store=store, defaults={"key": "content", "keep_delivered": "1s"})
    first = send(gateway)
    assert send(gateway).is_replay_of(first)
    wait_for(lambda: not send(gateway).replayed)


def test_a_failure_is_never_delivered(launch, upstream):
    gateway = launch(defaults={"key": "content", "keep_delivered": "0s"})
    assert [send(gateway, target="/switch?status=500").replayed for _ in range(3)] == [False, True, True]


def test_a_client_that_hangs_up_on_done_has_had_its_result(launch, upstream):
    def stream(exchange):
        exchange.read()
        exchange.send(STREAM + chunk(b"data: 1\n\n") + chunk(b"data: [DONE]\n\n"))
        exchange.send(chunk(b""))

    upstream.handler, gateway = stream, launch(defaults={"key": "content", "keep_delivered": "0s"})
    for _ in range(20):
        with gateway.begin("/switch", None, headers=ANN, body="on") as wire:
            next(line for line in wire.file if b"[DONE]" in line)
    assert upstream.count == 20


@pytest.mark.parametrize(
    ("caller", "for_bob"),
    [
        ("credentials", None),
        ("header:Authorization", "caller_changed"),
        ({"fields": ["header:Authorization"], "stable": True}, None),
    ],
)
def test_equal_content_from_another_caller_runs_or_is_refused(caller, for_bob, launch, upstream):
    gateway = launch(defaults={"key": "content", "caller": caller})
    first, bobs = send(gateway), send(gateway, headers=BOB)
    assert (bobs.code, bobs.replayed, upstream.count) == (for_bob, False, 1 if for_bob else 2)
    assert send(gateway, headers=ANN | {"User-Agent": "newer"}).is_replay_of(first)


def test_a_guests_request_runs_once_and_its_result_goes_to_nobody(launch, upstream):
    gateway = launch(defaults={"key": "content"})
    assert [send(gateway, headers={}, target="/switch?status=401").status for _ in range(2)] == [401, 401]
    assert ([send(gateway, headers={}).code for _ in range(2)], upstream.count) == ([None, "caller_changed"], 3)


def test_a_first_try_always_runs_and_no_retry_gets_anothers_result(launch, store, upstream):
    gateway, first, retry = launch(store=store, defaults=COUNTED), ANN | {"X-Try": 0}, ANN | {"X-Try": 1}
    abandon(gateway, upstream, first)
    assert [again(gateway, headers).replayed for headers in (first, retry)] == [False, False]

    abandon(gateway, upstream, first)
    abandon(gateway, upstream, first)
    assert again(gateway, retry).code == "caller_changed"

    assert not again(gateway, first).replayed
    upstream.gate.clear()
    before = upstream.count
    with gateway.begin("/switch?hold", None, headers=first, body="on"):
        upstream.wait_for(before + 1)
        with gateway.begin("/switch?hold", None, headers=first, body="on"):
            upstream.wait_for(before + 2)
    gateway.request("GET", "/")
    upstream.gate.set()
    gateway.idle()
    assert again(gateway, retry).code == "caller_changed"
