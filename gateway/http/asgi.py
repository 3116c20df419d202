"""ASGI's types, and a request's client as the proxy sees it."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, Protocol

from gateway.core.http.headers import Headers
from gateway.core.http.request import Head
from gateway.core.problems import Problem
from gateway.http.client.exchange import Owner

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
Receive = Callable[[], Awaitable[Message]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]


class Client(Protocol):
    """ASGI's `receive` and `send`, and what ASGI loses or tells only at the cost of a task.

    Our server makes one for each request. Under any other, proxy/asgi_adapter.py does.
    """

    origin: tuple[str, str]  # its address, and the scheme
    head: Head  # as it was sent
    batched: bool  # several requests began in the same turn of the event loop
    gone: bool
    on_leave: Callable[[], None] | None
    failure: Problem | None  # why `receive` said "disconnect" of a client that is still there to be told

    @property
    def owner(self) -> Owner:
        """The same for all requests of one connection, and for no others."""

    def take_half_closing_for_leaving(self) -> None:
        """After `Connection: close`, as nginx sends it, a hang-up looks the same as that."""

    def interrupt(self, problem: Problem) -> None:
        """Stops reading the request's body: `receive` says "disconnect", and `failure` is `problem`."""

    def inform(self, status: int, headers: Headers) -> None:
        """Sends an interim response, if the client can take one."""

    def receive(self) -> Awaitable[Message]: ...

    def send(self, message: Message) -> Awaitable[None]:
        """It also takes header names in any case, and a memoryview as a body."""

    def small_body(self) -> bytes | None:
        """Takes a small body that has arrived whole, if it can."""

    def respond(self, status: int, lines: bytes, body: bytes) -> bool:
        """Writes a whole response with no messages and no waiting, if it can."""
