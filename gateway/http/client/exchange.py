"""One request to an upstream, and its response as it arrives."""

import asyncio
import re
from collections.abc import AsyncIterable, Callable, Iterable
from math import inf
from time import monotonic
from typing import Literal, Protocol

from gateway.aio.alarm import Alarm
from gateway.core.http.forwarding import Delivery
from gateway.core.http.headers import Headers, from_lines

Body = bytes | AsyncIterable[bytes]
Framing = Literal["length", "chunked", "tunnel"]  # with a tunnel, the body is what follows a 101


class ResponseCut(Exception):
    """The response's body ended early. `Exchange.failure` says why."""


_SCHEMES = re.compile(rb"\s*(?:ntlm|nego|kerberos)", re.IGNORECASE)  # "nego" is Negotiate and Nego2


def signs_in(authorizations: Iterable[bytes]) -> bool:
    return any(map(_SCHEMES.match, authorizations))


class _Closable(Protocol):
    def close(self) -> None: ...


class Owner:
    """Stands for one client's connection. An address and a port could be another client's a moment later.

    NTLM and Negotiate sign in a connection, not a request. So an upstream connection that carries them gets an owner.
    """

    def __init__(self, *, gone: bool = False) -> None:
        self.gone = gone
        self.reserved: set[_Closable] = set()  # its idle upstream connections, which enter and leave by themselves

    def leave(self) -> None:
        self.gone = True
        for connection in list(self.reserved):
            connection.close()


# A connection of this owner is closed after its response.
NOBODY = Owner(gone=True)


class Wire(Protocol):
    """What an exchange needs of its connection."""

    alarm: Alarm
    loop: asyncio.AbstractEventLoop

    def resume(self) -> None: ...
    def fail(self, reason: str) -> None: ...


class Routed(Protocol):
    """What the console says of an exchange that gets no answer."""

    @property
    def route(self) -> str: ...
    @property
    def timeout(self) -> float: ...


def _always() -> bool:
    return True


class Exchange:
    """`delivery` is true at every moment, after a cancellation too. It only ever moves forwards."""

    owner: Owner | None = None  # whose reserved connection it takes, if there is one
    signs_in: bool = False  # whichever connection carries it is `owner`'s from then on

    server: str = ""  # the address that it was last given to
    failure: str = ""  # why there is no whole response, for the log
    waiter: asyncio.Future[None] | None = None

    heard: bool = False  # bytes have come that are no final response's whole head
    status: int = 0
    lines: bytes = b""  # its end-to-end headers
    length: int | None = None  # of the body, if the head tells
    buffered: int = 0  # bytes in `chunks`
    received: int = 0  # bytes of the body so far, taken or not
    keep_up_to: int = 0  # for `rewind`: what is taken of a body up to this size is also kept
    kept: bytes = b""
    done: bool = False  # the last byte has arrived; the next `take` or `read` ends the body
    on_interim: Callable[[int, Headers], None] | None = None  # gets responses such as 103 Early Hints
    still_sending: asyncio.Task[None] | None = None  # if the upstream accepted the request before its end

    def __init__(
        self,
        head: bytes,
        body: Body,
        *,
        framing: Framing = "length",
        may_send: Callable[[], bool] = _always,
        rules: Routed | None = None,
    ) -> None:
        self.head, self.body, self.framing = head, body, framing
        self.may_send = may_send  # asked in the instant before the first byte is written
        self.rules = rules  # unless it is the gateway's own
        self.gateway_headers: dict[bytes, bytes] = {}  # its Oncegate-* headers, in lower case, which go no further
        self.delivery = Delivery.NOT_SENT
        self.wire: Wire | None = None  # while it has a connection
        self.chunks: list[bytes] = []
        self.quiet_since = inf  # while the upstream is not the one who is awaited

    @property
    def headers(self) -> Headers:
        return from_lines(self.lines)

    def sign_in_for(self, owner: Owner) -> None:
        self.owner, self.signs_in = owner, True

    async def wait_for_head(self, silence: float) -> Delivery:
        """Gives up `silence` seconds after the request's last byte. If `wire` is still set, a head may yet come."""
        while not self.status and (waiter := self.next_event(silence)):
            await waiter
        return self.delivery

    async def read(self, silence: float) -> bytes:
        """The next bytes of the body. They are the last if `done` is now set."""
        await self._fill(0, silence)
        return self.take()

    async def peek(self, limit: int, silence: float) -> bytes | None:
        """The whole body, unless it has over `limit` bytes. Nothing is taken."""
        await self._fill(limit, silence)
        return b"".join(self.chunks) if self.received <= limit else None

    async def _fill(self, size: int, silence: float) -> None:
        seen = -1
        while self.buffered <= size and not self.done:
            if self.buffered > seen and self.quiet_since != inf:
                seen, self.quiet_since = self.buffered, monotonic()
            if not (waiter := self.next_event(silence)):
                self.abort("the response stalled")
                raise ResponseCut
            if self.wire:
                self.wire.resume()  # it pauses at a limit of its own, which may be less than `size`
            await waiter

    def take(self) -> bytes:
        data = b"".join(self.chunks)
        self.chunks.clear()
        self.buffered = 0
        if self.received <= self.keep_up_to:
            self.kept += data
        if self.wire:
            self.wire.resume()
        return data

    def rewind(self) -> None:
        """Lets a second reader have what was kept."""
        self.chunks.insert(0, self.kept)
        self.buffered, self.kept, self.keep_up_to = self.buffered + len(self.kept), b"", 0

    async def finish_sending(self) -> None:
        if self.still_sending:
            await asyncio.wait([self.still_sending])

    def abort(self, reason: str = "the gateway hung up") -> None:
        """After this, a request that has not been sent stays so."""
        if self.wire:
            self.wire.fail(reason)
        if self.still_sending:
            self.still_sending.cancel()

    def abort_if_sent(self) -> None:
        """For a client that has left. One that sends a request and hangs up at once still wants it delivered."""
        if self.delivery is not Delivery.NOT_SENT:
            self.abort()

    def next_event(self, silence: float) -> asyncio.Future[None] | None:
        """What to wait for, unless the exchange is over or has been silent for `silence` seconds."""
        now, wire, quiet_since = monotonic(), self.wire, self.quiet_since
        if wire is None or now >= quiet_since + silence:
            return None
        wire.alarm.set((now if now < quiet_since else quiet_since) + silence)
        self.waiter = wire.loop.create_future()
        return self.waiter
