"""The response parser, with no socket."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

from gateway.core.http.forwarding import Delivery
from gateway.http.client.exchange import Exchange
from gateway.http.client.parser import MAX_HEAD, Malformed, ResponseParser
from tests.unit.test_transport import OK, WHOLE

EMPTY = b"Content-Length: 0\r\n\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
SWITCH = b"HTTP/1.1 101 X\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"


def parse(*pieces, method=b"GET", framing="length", parser=None):
    parser = parser or ResponseParser(keep_alive=10)
    exchange, interim = Exchange(method + b" / HTTP/1.1\r\n\r\n", b"", framing=framing), []
    exchange.on_interim = lambda *response: interim.append(response)
    try:
        for piece in pieces:
            parser.feed(piece, exchange)
        malformed = False
    except Malformed:
        malformed = True
    body = b"".join(exchange.chunks)
    assert exchange.buffered == exchange.received == len(body)
    assert (exchange.delivery is Delivery.ANSWERED) == bool(exchange.status)
    fields = {name: getattr(exchange, name) for name in ("status", "lines", "gateway_headers", "length", "done")}
    if not malformed:
        parser.feed_eof(exchange)
    return SimpleNamespace(
        **fields, body=body, interim=interim, malformed=malformed, done_at_eof=exchange.done,
        reusable=parser.reusable and not malformed, keep_alive=parser.keep_alive,
    )  # fmt: skip


def test_headers_are_sorted_into_the_clients_ours_and_the_connections():
    result = parse(
        OK + b"X-A: 1\r\nConnection: X-B\r\nX-B: 2\r\nKeep-Alive: timeout=4\r\nOncegate-Outcome: acted\r\n"
        b"ONCEGATE-outcome: not-acted\r\nContent-Length: 2\r\nx-a: caf\xe9\r\n\r\nhi"
    )
    assert result.lines == b"X-A: 1\r\nContent-Length: 2\r\nx-a: caf\xe9\r\n"
    assert result.gateway_headers == {b"oncegate-outcome": b"acted, not-acted"}
    assert (result.status, result.length, result.body, result.done, result.keep_alive) == (200, 2, b"hi", True, 2)


@pytest.mark.parametrize(
    ("data", "reusable"),
    [
        (OK + EMPTY, True),
        (OK + EMPTY + b"\r\n", True),
        (b"HTTP/1.1 200 OK\rX: 1\r\n" + EMPTY, False),
        (b"\r\n" + OK + b"X-A:1\n" + EMPTY, True),
        (OK + b"Transfer-Encoding: Chunked\r\n\r\n0\r\n\r\n", True),
        (b"HTTP/1.1 204\r\n\r\n", True),
        (b"HTTP/1.0 200 OK\r\nConnection: Keep-Alive\r\n" + EMPTY, True),
        (b"HTTP/1.0 200 OK\r\n" + EMPTY, False),
        (OK + b"Connection: x, Close\r\n" + EMPTY, False),
        (OK + b"Proxy-Connection: close\r\n" + EMPTY, False),
        (OK + EMPTY + OK + EMPTY, False),
        (CHUNKED + b"0\r\n\r\nmore", False),
        (b"HTTP/1.1 204 X\r\nContent-Length: 2\r\n\r\n", False),
        (OK + b"Bad Name: 1\r\n" + EMPTY, False),
        (OK + b"Content-Length: 0, 0\r\n\r\n", False),
        (OK + b"Transfer-Encoding: chunked, chunked\r\n\r\n0\r\n\r\n", False),
        (WHOLE["folded"], False),
        (WHOLE["equal lengths"], False),
        (WHOLE["both framings"], False),
    ],
)
def test_only_a_response_with_a_sure_end_leaves_its_connection_reusable(data, reusable):
    result = parse(data)
    assert (result.done, result.reusable) == (True, reusable)


def test_one_response_follows_another():
    parser = ResponseParser(keep_alive=10)
    for name in ("sized", "chunked", "204", "1xx first", "bare line feeds", "chunked", "sized"):
        assert parse(WHOLE[name], parser=parser) == parse(WHOLE[name])


def test_a_sloppy_head_is_passed_on_tidy():
    result = parse(b"HTTP/1.1  200\nA :1\r\n\t2\nBad Name: 1\nB: x\0y\rz\nContent-Length: 2, 2\n\nhi")
    assert (result.lines, result.body) == (b"A: 1 2\r\nB: x y z\r\nContent-Length: 2\r\n", b"hi")


@pytest.mark.parametrize(
    "data",
    [
        b"SSH-",
        b"HTTP/1.1 2000 OK\r\n\r\n",
        b"HTTP/1.1 099 X\r\n\r\n",
        SWITCH,
        OK + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n",
        OK + b"Content-Length: -1\r\n\r\n",
        OK + b"Content-Length: \r\n\r\n",
        OK + b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n",
        OK + b"Transfer-Encoding: gzip, chunked\r\n\r\n",
        OK + b"X: " + b"x" * MAX_HEAD,
        b"HTTP/1.1 100 Continue\r\n\r\n" * (MAX_HEAD // 20),
        OK + b"TE: x\r\n" * 1000 + EMPTY,
        CHUNKED + b"x\r\n",
        CHUNKED + b"1\r\nab\r\n",
        CHUNKED + b"1;" + b"x" * MAX_HEAD,
        CHUNKED + b"0\r\n" + b"X: 1\r\n" * (MAX_HEAD // 5),
    ],
    ids=lambda data: repr(data[:60]),
)
def test_what_has_no_single_reading_is_refused(data):
    result = parse(data)
    assert result.malformed and not result.done_at_eof


def test_many_small_chunks_are_not_a_large_head():
    assert parse(CHUNKED + b"1\r\nx\r\n" * (MAX_HEAD // 4) + b"0\r\n\r\n").done


def test_only_a_body_with_no_framing_ends_with_the_connection():
    assert [parse(WHOLE[name][:-1]).done_at_eof for name in ("until close", "sized", "chunked")] == [True, False, False]


def test_interim_responses_lose_the_headers_that_are_not_the_clients():
    hints = b"HTTP/1.1 103 X\r\nLink: </a>\r\nContent-Length: 5\r\nOncegate-Outcome: acted\r\nTE: x\r\n\r\n"
    result = parse(b"HTTP/1.1 100 Continue\r\n\r\n" + hints + OK + EMPTY)
    assert (result.interim, result.gateway_headers, result.done) == ([(103, [(b"Link", b"</a>")])], {}, True)


def test_all_that_follows_a_101_is_the_tunnels():
    result = parse(SWITCH + OK, b"more", framing="tunnel")
    assert (result.status, result.body, result.done, result.done_at_eof) == (101, OK + b"more", False, True)
    assert parse(b"HTTP/1.1 101 X\r\n\r\n", framing="tunnel").malformed


def test_a_head_request_gets_no_body():
    result = parse(WHOLE["sized"], method=b"HEAD")
    assert (result.done, result.body, result.length, result.reusable) == (True, b"", 0, False)


def test_however_the_bytes_are_split_the_result_is_the_same():
    rng = random.Random(1)
    samples = [*WHOLE.values(), SWITCH + b"frames", OK + b"Oncegate-A: 1\r\nKeep-Alive: timeout=3\r\n" + EMPTY]
    noise = [b"", b"\r", b"\n", b"\r\n", b" ", b"\t", b":", b"\0", b"0", b"\xff", b"Content-Length: 2\r\n", OK]
    kinds = set()
    for _ in range(5000):
        data = rng.choice(samples)
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(data))
            data = data[:at] + rng.choice(noise) + data[at + rng.randrange(2) :]
        options = {"method": rng.choice([b"GET", b"GET", b"HEAD"]), "framing": rng.choice(["length", "tunnel"])}
        whole = parse(data, **options)
        cuts = sorted(rng.sample(range(len(data)), rng.choice([1, 2, 5, len(data)])))
        assert parse(*(data[a:b] for a, b in pairwise([0, *cuts, len(data)])), **options) == whole, (data, cuts)
        kinds.add((whole.done, whole.malformed))
    assert kinds == {(True, False), (False, True), (False, False)}
