"""Our transport beside httpx's own, on the same bytes, split at every boundary."""

import asyncio
import contextlib

import httpx
import pytest
import uvloop

from gateway.core.http.forwarding import Delivery
from gateway.core.http.headers import HOP_BY_HOP
from gateway.http.client import connection, parser
from gateway.http.client.exchange import Exchange
from gateway.http.client.pool import Address, Pool
from gateway.http.client.transport import Transport
from tests.harness.processes import free_port

OK = b"HTTP/1.1 200 OK\r\n"
WHOLE = {
    "sized": OK + b"Content-Length: 5\r\nX-A: 1\r\nx-a: caf\xe9\r\nX-Empty:\r\n\r\nhello",
    "chunked": OK + b"Transfer-Encoding: chunked\r\n\r\n2;ext=1\r\nhe\r\n3\r\nllo\r\n0\r\nX-Trailer: 1\r\n\r\n",
    "until close": OK + b"Connection: close\r\n\r\nhello",
    "1.0": b"HTTP/1.0 200 OK\r\n\r\nhello",
    "1xx first": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: </a>\r\n\r\n"
    + OK
    + b"Content-Length: 2\r\n\r\nhi",
    "204": b"HTTP/1.1 204 No Content\r\n\r\n",
    "304": b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n",
    "no reason": b"HTTP/1.1 799 \r\nContent-Length: 0\r\n\r\n",
    "bare line feeds": b"HTTP/1.1 200 OK\nContent-Length: 2\n\nhi",
    "both framings": OK + b"Content-Length: 99\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
    "offers h2": OK + b"Upgrade: h2,h2c\r\nConnection: Upgrade\r\nContent-Length: 2\r\n\r\nhi",
    "padded": OK + b"Content-Length: 2 \r\nX-A:  1  \r\n\r\nhi",
    "padded chunks": OK + b"Transfer-Encoding: chunked \r\n\r\n2 \r\nhi\r\n0\r\n\r\n",
    "folded": OK + b"Content-Length: 2\r\nX-A: 1\r\n 2\r\n\r\nhi",
    "equal lengths": b"HTTP/1.1 100 Continue\r\n\r\n" + OK + b"Content-Length: 2\r\n" * 2 + b"\r\nhi",
    "folded and chunked": OK + b"X-A: 1\r\n 2\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
    "HEAD": OK + b"Content-Length: 5\r\n\r\n",
}


@contextlib.asynccontextmanager
async def serving(pieces):
    """Writes each piece only once the other side has had the chance to read the one before."""

    async def answer(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            for piece in pieces:
                writer.write(piece)
                for _ in range(4):
                    await asyncio.sleep(0)

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]


async def fetch(transport, port, method="GET"):
    response = await transport.handle_async_request(httpx.Request(method, f"http://127.0.0.1:{port}/"))
    body = b"".join([chunk async for chunk in response.aiter_raw()])
    await transport.aclose()
    ignored = HOP_BY_HOP | {b"content-length"}
    return response.status_code, [(n, v.strip()) for n, v in response.headers.raw if n.lower() not in ignored], body


@pytest.mark.parametrize("name", WHOLE)
def test_it_reads_what_httpx_reads(name):
    data, method = WHOLE[name], "HEAD" if name == "HEAD" else "GET"

    async def compare():
        async with serving([data]) as port:
            expected = await fetch(httpx.AsyncHTTPTransport(), port, method)
        splits = [[data[:cut], data[cut:]] for cut in range(len(data))] + [[bytes([byte]) for byte in data]]
        for pieces in splits:
            async with serving(pieces) as port:
                assert await fetch(Transport(Pool(Address("127.0.0.1", port))), port, method) == expected, pieces

    uvloop.run(compare())


def test_a_response_cut_anywhere_may_have_been_sent():
    async def check():
        cut_short = [WHOLE[name][:cut] for name in ("sized", "chunked", "1xx first") for cut in range(len(WHOLE[name]))]
        broken = [
            b"SSH-2.0-OpenSSH\r\n", OK + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nhi", b"HTTP/1.1 101 X\r\n\r\n",
            OK + b"X: " + b"x" * (parser.MAX_HEAD + 1) + b"\r\n\r\n",
        ]  # fmt: skip
        for data in cut_short + broken:
            async with serving([data]) as port:
                with pytest.raises(httpx.ReadError):
                    await fetch(Transport(Pool(Address("127.0.0.1", port))), port)

    uvloop.run(check())


def test_a_refused_connection_was_not_sent():
    port = free_port()
    with pytest.raises(httpx.ConnectError):
        uvloop.run(fetch(Transport(Pool(Address("127.0.0.1", port))), port))


def test_a_name_is_resolved_again_once_its_connections_are_old(upstream, monkeypatch):
    async def check():
        lookups, loop = [], asyncio.get_running_loop()
        resolve = loop.getaddrinfo
        loop.getaddrinfo = lambda host, *args, **options: lookups.append(host) or resolve(host, *args, **options)
        transport = Transport(Pool(Address("localhost", upstream.port), keep_alive=60))
        async with httpx.AsyncClient(transport=transport) as client:
            for _ in range(3):
                await client.get(upstream.url)
        return len(lookups)

    assert asyncio.run(check()) == 1
    monkeypatch.setattr(connection, "MAX_AGE", 0)
    assert asyncio.run(check()) == 3


def test_a_peek_reads_as_much_as_it_asks_for(upstream):
    async def check():
        size, pool = 40 * connection.HIGH_WATER, Pool(Address("127.0.0.1", upstream.port))
        exchange = Exchange(b"GET /?size=%d HTTP/1.1\r\n\r\n" % size, b"")
        await pool.send(exchange, 5)
        assert await exchange.peek(size // 2, 5) is None
        assert len(await exchange.peek(size, 5)) == len(exchange.take()) == exchange.received == size
        pool.close()

    uvloop.run(check())


def test_a_request_that_has_been_sent_is_never_written_again(upstream):
    async def check():
        pool, exchange = Pool(Address("127.0.0.1", upstream.port)), Exchange(b"POST /?drop HTTP/1.1\r\n\r\n", b"")
        assert await pool.send(exchange, 5) is Delivery.MAYBE_SENT
        with pytest.raises(AssertionError, match="twice"):
            await pool.send(exchange, 5)
        exchange.abort()

    uvloop.run(check())
    assert upstream.count == 1
