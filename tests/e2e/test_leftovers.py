"""However a request ends, it leaves nothing behind."""

import contextlib
import http.client
import os
import random
import socket
from pathlib import Path

import jwt

from tests.harness.client import encode
from tests.harness.processes import free_port, wait_for

LARGE = "x" * 300_000


def spool_files(gateway):
    links = []
    for descriptor in Path(f"/proc/{gateway.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(descriptor))
    return [link for link in links if link.endswith("(deleted)")]


def test_spool_files_go_at_once_without_waiting_for_the_collector(launch, upstream, own_redis):
    def cut_late(exchange):
        exchange.read()
        exchange.send(b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n" + LARGE.encode())
        exchange.hang_up()

    upstream.handler = lambda exchange: (cut_late if "cut" in exchange.query else upstream.default)(exchange)
    gateway = launch(
        store={"url": own_redis.url},
        defaults={"max_request_size": 400_000},
        routes=[
            {"path": "/down", "upstream": f"http://127.0.0.1:{free_port()}"},
            {"path": "/json", "key": "json:/id"},
            {"path": "/observed", "mode": "observe"},
            {"path": "/slow", "timeout": "50ms", "give_up_after": "100ms"},
        ],
    )

    def leaves_nothing(target, key, body=LARGE, **options):
        with contextlib.suppress(http.client.IncompleteRead):
            gateway.post(target, key, body=body, **options)
        wait_for(lambda: not spool_files(gateway) and gateway.metric("in_flight") == 0, 5)

    for target in ("/a?size=300000", "/a?drop", "/a?cut", "/down", "/observed?drop", "/slow?hold", "/a?size=9000000"):
        for body in (LARGE, LARGE, LARGE + "changed"):
            leaves_nothing(target, target, body)
    leaves_nothing("/json", None, {"id": [], "padding": LARGE})
    leaves_nothing("/json?drop", None, {"padding": LARGE})
    leaves_nothing("/a", "long", f"{len(LARGE) * 2:x}\r\n{LARGE * 2}", headers={"Transfer-Encoding": "chunked"})
    leaves_nothing("/a", "bad", f"{len(LARGE):x}\r\n{LARGE}\r\nzz\r\n", headers={"Transfer-Encoding": "chunked"})
    with gateway.begin(headers={"Content-Length": 400_000}, body=LARGE):
        wait_for(lambda: spool_files(gateway))
    with gateway.begin("/a?hold&size=300000", "unwritten") as wire:
        wait_for(lambda: upstream.requests[-1].header("Idempotency-Key") == "unwritten")
        own_redis.kill()
        upstream.gate.set()
        assert wire.answer().status == 201
    assert gateway.post(key="outage", body=LARGE).code == "store_unavailable"
    own_redis.start()
    gateway.idle()
    wait_for(lambda: not spool_files(gateway), 5)


def test_mangled_requests_cause_no_fault_and_leave_no_task(launch):
    gateway = launch(
        routes=[
            {"path": "/form", "key": ["form:id", "query:q"], "caller": "cookie:s"},
            {"path": "/hook", "preset": "cloudevents", "mode": "observe"},
            {"path": "/jwt", "caller": {"jwt": {"secret": "s" * 32}}, "fingerprint": {"ignore": ["/a/0"]}},
        ]
    )
    form = '--b\r\nContent-Disposition: form-data; name="id"; filename*=x\r\n\r\n1\r\n--b--'
    samples = [
        encode("POST", "/a?b", {"Expect": "100-continue"}, {"a": [1.5, "\ud800"]}, '"k";a=1'),
        encode(
            "POST", "http://h:1/form?q=%41", {"Content-Type": "multipart/form-data; boundary=b", "Cookie": "s=1"}, form
        ),
        encode("POST", "/hook", {"Transfer-Encoding": "chunked"}, '17\r\n{"source":"s","id":"1"}\r\n0\r\nA: b\r\n\r\n'),
        encode("POST", "/jwt", {"Authorization": "Bearer " + jwt.encode({"sub": "a"}, "s" * 32)}, {"a": [1]}, "j"),
        encode("POST", "/a?status=307&Location=/a/", {"Connection": "upgrade", "Upgrade": "h2c"}, "body", "u"),
        encode("GET", "/a", {"Connection": "upgrade", "Upgrade": "websocket", "Content-Length": 0}),
        b"OPTIONS * HTTP/1.0\r\nConnection: keep-alive\r\n\r\n",
    ]
    rng = random.Random(1)
    for _ in range(1500):
        data = bytearray(b"".join(rng.choices(samples, k=rng.randint(1, 3))))
        for _ in range(rng.randint(0, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 4])] = bytes([rng.choice(b'\0\t\r\n "%*,/09:;=[\\\xff')])
        with gateway.wire() as wire, contextlib.suppress(OSError):
            cut = rng.randrange(len(data))
            wire.send(data[:cut]).send(data[cut:]).socket.settimeout(0.01)
            if rng.random() < 0.2:
                wire.socket.shutdown(socket.SHUT_WR)
            wire.socket.recv(1)
    gateway.idle()
    assert "internal_error" not in gateway.outcomes() and gateway.outcomes()["executed"] > 5
    assert gateway.terminate() == 0
