"""httpx on our connections, for the requests that the gateway makes of its own accord."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import NamedTuple, Protocol

import httpx

from gateway.core.http.forwarding import Delivery
from gateway.core.http.headers import Headers, serialize, values_of
from gateway.http.client.exchange import NOBODY, Exchange, ResponseCut, signs_in

_END_SIZE = 64 * 1024


class Sender(Protocol):
    def send(self, exchange: Exchange, timeout: float) -> Awaitable[Delivery]: ...
    def close(self) -> None: ...


class Transport(httpx.AsyncBaseTransport):
    """For bodies that are given whole. It raises ConnectError only for a request that was not sent."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        silence = request.extensions.get("timeout", {}).get("read") or 600.0
        head = serialize(b"%b %b HTTP/1.1" % (request.method.encode(), request.url.raw_path), request.headers.raw)
        exchange = Exchange(head, await request.aread())
        if signs_in(values_of(request.headers.raw, b"authorization")):
            exchange.sign_in_for(NOBODY)
        try:
            delivery = await self._sender.send(exchange, silence)
            if delivery is Delivery.NOT_SENT:
                raise httpx.ConnectError(exchange.failure)
            if delivery is Delivery.MAYBE_SENT:
                raise httpx.ReadError(exchange.failure or "no response in time")
        except BaseException:
            exchange.abort()
            raise
        return httpx.Response(exchange.status, headers=exchange.headers, stream=_Stream(exchange, silence))

    async def aclose(self) -> None:
        self._sender.close()


class _Stream(httpx.AsyncByteStream):
    def __init__(self, exchange: Exchange, silence: float) -> None:
        self._exchange = exchange
        self._silence = silence

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._exchange.read(self._silence):
                yield chunk
        except ResponseCut:
            raise httpx.ReadError(self._exchange.failure) from None

    async def aclose(self) -> None:
        self._exchange.abort()


class Fetched(NamedTuple):
    status: int
    headers: Headers
    body: bytes
    whole: bool = True


async def fetch(
    sender: Sender, request: httpx.Request, *, seconds: float, limit: int, or_ends: bool = False
) -> Fetched:
    """Raises httpx.HTTPError. With `or_ends`, a body over the limit is no error: its start and its end are kept.

    It uses no httpx client, whose cookie jar would carry one caller's to the next.
    """
    body, whole = bytearray(), True
    try:
        async with asyncio.timeout(seconds):
            response = await Transport(sender).handle_async_request(request)
            async with contextlib.aclosing(response):
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > limit and not or_ends:
                        raise httpx.ReadError(f"its answer has over {limit:,} bytes")
                    if len(body) > limit or not whole:
                        body[_END_SIZE:-_END_SIZE], whole = b"", False
    except TimeoutError:
        raise httpx.ReadTimeout(f"no answer within {seconds:g}s") from None
    return Fetched(response.status_code, response.headers.raw, bytes(body), whole)
