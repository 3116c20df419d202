"""One client's stalled uploads, idle connections and costly bodies leave room for another's requests."""

import contextlib
import json
import os
import resource
import select
import signal
import socket
import ssl
import threading
import time

import pytest
import trustme

from tests.harness.gateway import Gateway, oncegate
from tests.harness.processes import children_of, wait_for

MIB = 2**20
EMPTY_PARTS = {"headers": {"Content-Type": "multipart/form-data; boundary=b"}, "body": b"\r\n--b" * (6 * MIB)}


@pytest.fixture(autouse=True)
def many_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)


def runs_and_replays(gateway, key, **options):
    first, replay = (gateway.post("/?size=2000000", key, body={"text": "y" * 2_000_000}, **options) for _ in range(2))
    return (first.status, len(first.body), replay.is_replay_of(first)) == (201, 2_000_000, True)


def closed_by_the_gateway(sockets):
    poll = select.poll()
    for one in sockets:
        poll.register(one, select.POLLIN)
    return len(poll.poll(0))


@contextlib.contextmanager
def no_files_left(gateway):
    limits = resource.prlimit(gateway.pid, resource.RLIMIT_NOFILE)
    used = set(map(int, os.listdir(f"/proc/{gateway.pid}/fd")))
    resource.prlimit(gateway.pid, resource.RLIMIT_NOFILE, (min(set(range(len(used) + 1)) - used), limits[1]))
    yield
    resource.prlimit(gateway.pid, resource.RLIMIT_NOFILE, limits)


def test_all_three_at_once_under_a_cap_on_files_and_disk(start, stack, upstream, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text(json.dumps({"upstream": upstream.url, "limits": {"max_upload_disk": "64MiB"}}))
    gateway = Gateway(config, tmp_path / "log", "--listen", 0, "--admin-listen", 0)
    gateway.command = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *gateway.command]
    start(gateway)
    for lap in range(3):
        idle = [stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port))) for _ in range(300)]
        for number in range(40):
            with contextlib.suppress(OSError):
                wire = stack.enter_context(gateway.begin(key=f"{lap}-{number}", headers={"Content-Length": 30 * MIB}))
                wire.send(b"x" * (4 * MIB))
        with contextlib.suppress(OSError):
            gateway.begin(key=f"costly-{lap}", **EMPTY_PARTS).close()
        wait_for(lambda: runs_and_replays(gateway, f"wanted-{lap}"), 10)  # noqa: B023 - stalled uploads give way in 1 s
        assert closed_by_the_gateway(idle) > 100
    assert sum(got.header("Idempotency-Key").startswith("wanted") for got in upstream.requests) == 3
    assert gateway.events("few_files") and not gateway.events("spool_error") and gateway.faults() == []


def trickle(wires, stop):
    while not stop.wait(0.1):
        for wire in wires:
            with contextlib.suppress(OSError):
                wire.send(b"x")


@pytest.mark.parametrize("key", ["k", None])
def test_trickling_uploads_give_way_and_are_dropped(launch, stack, key):
    gateway = launch(limits={"max_in_flight": 20, "body_timeout": "4s"})
    wires = [stack.enter_context(gateway.begin(key=key, headers={"Content-Length": 10_000})) for _ in range(20)]
    wait_for(lambda: gateway.metric("in_flight") == 20)
    stack.callback((stop := threading.Event()).set)
    threading.Thread(target=trickle, args=[wires, stop]).start()
    wait_for(lambda: gateway.post(key="wanted").status == 201)
    assert gateway.outcomes()["request_timeout"] < 20
    assert {wire.answer().code for wire in wires} == {"request_timeout"}


def test_a_slow_upload_that_keeps_the_least_rate_arrives(launch, upstream):
    gateway = launch(limits={"body_timeout": "1s", "min_body_rate": "100B"})
    with gateway.begin(headers={"Content-Length": 1500}) as wire:
        for _ in range(15):
            time.sleep(0.1)
            wire.send(b"x" * 100)
        assert wire.answer().status == 201


def test_handshakes_that_never_end_are_capped(launch, stack, tmp_path):
    ca = trustme.CA()
    ca.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    gateway = launch(tls={"cert_file": "tls.pem"}, limits={"header_timeout": "5m"})
    silent = [stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port))) for _ in range(700)]
    assert runs_and_replays(gateway, "k", tls=ssl.create_default_context(cadata=ca.cert_pem.bytes().decode()))
    wait_for(lambda: closed_by_the_gateway(silent) >= 700 - 512)
    assert gateway.terminate() == 0


def test_with_no_files_left_a_tls_client_waits_its_turn(launch, stack, tmp_path):
    ca = trustme.CA()
    ca.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    gateway = launch(tls={"cert_file": "tls.pem"})
    with no_files_left(gateway):
        waiting = stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port), timeout=30))
        assert "Too many open files" in wait_for(lambda: gateway.events("accept_error"))[0]["message"]
    context = ssl.create_default_context(cadata=ca.cert_pem.bytes().decode())
    secure = stack.enter_context(context.wrap_socket(waiting, server_hostname="localhost"))
    secure.sendall(b"GET / HTTP/1.0\r\n\r\n")
    assert secure.recv(12) == b"HTTP/1.1 201"


def test_with_no_files_left_a_plain_client_is_turned_away(launch, stack):
    """The event loop does it, with a file that it keeps for that. So no client stays in the queue to spin it."""
    gateway = launch()
    with no_files_left(gateway):
        for _ in range(3):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
            wait_for(lambda: closed_by_the_gateway([client]))  # noqa: B023
    assert gateway.post().status == 201


def test_a_cheap_body_overtakes_costly_ones_and_one_whose_client_has_left_still_runs(launch, upstream, stack):
    gateway = launch()
    assert runs_and_replays(gateway, "starts the helper")
    (helper,) = children_of(gateway.pid)
    os.kill(helper, signal.SIGSTOP)
    costly = {"body": [0] * 900_000}
    wires = {}
    for key, options in [("first", costly), ("costly", costly), ("left", costly), ("cheap", {"body": "x" * 200_000})]:
        wires[key] = stack.enter_context(gateway.begin(key=key, **options))
        wait_for(lambda: gateway.metric("examining") == len(wires))
    (left := wires.pop("left")).socket.shutdown(socket.SHUT_WR)
    assert left.file.read() == b""
    os.kill(helper, signal.SIGCONT)
    assert {wire.answer().status for wire in wires.values()} == {201}
    gateway.idle()
    order = [got.header("Idempotency-Key") for got in upstream.requests[1:]]
    assert sorted(order[:2]) == ["cheap", "first"] and sorted(order[2:]) == ["costly", "left"]


def test_a_frozen_helper_has_a_deadline_and_does_not_outlast_the_drain(launch):
    gateway = launch(limits={"drain": "1s"})

    def freeze_helper(key):
        assert runs_and_replays(gateway, key)
        os.kill(children_of(gateway.pid)[0], signal.SIGSTOP)

    freeze_helper("a")
    assert gateway.post(body="x" * 200_000).code == "overloaded"
    freeze_helper("b")
    with gateway.begin(body="x" * 200_000) as wire:
        wait_for(lambda: gateway.metric("examining"))
        assert (gateway.terminate(8), wire.answer().code) == (0, "overloaded")


def test_a_form_with_too_many_fields_is_compared_as_bytes_or_refused(launch):
    gateway = launch(
        routes=[{"path": "/form", "key": "form:id"}, {"path": "/content", "key": "content", "caller": "none"}]
    )
    for target in ("/", "/content"):
        assert gateway.post(target, **EMPTY_PARTS).status == 201 and gateway.post(target, **EMPTY_PARTS).replayed
    form = {"headers": {"Content-Type": "application/x-www-form-urlencoded"}, "body": "id=1" + "&" * 5_000_000}
    for options in (EMPTY_PARTS, form):
        assert "more than 10,000 fields" in gateway.post("/form", **options).json["detail"]


def test_ten_thousand_routes(launch):
    gateway = launch(routes=[{"path": f"/v1/things{n}/{{id}}"} for n in range(10_000)])
    assert len(gateway.admin("GET", "/metrics").body) < 10_000_000
    gateway.post("/v1/things9999/7")
    assert gateway.outcomes(route="/v1/things9999/{id}") == {"executed": 1}
    assert "10000 routes" in oncegate("check", "--config", gateway.config).stdout
