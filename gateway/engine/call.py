"""One client's request, from its head to its line in the log."""

from collections.abc import Awaitable, Callable
from email.utils import formatdate
from typing import Any, Protocol

from gateway.core.forwarding import forwarded_headers, with_host
from gateway.core.headers import Headers, serialize
from gateway.core.problems import Problem
from gateway.core.request import Request
from gateway.core.rules import Rules
from gateway.telemetry.trace import Trace
from gateway.upstream.origin import Origin

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]
Receive = Callable[[], Awaitable[Message]]


class Client(Protocol):
    """What the front door tells beyond ASGI, as `scope["oncegate.client"]`."""

    target: bytes  # as sent
    refusal: Problem | None  # the head was malformed, too large or too slow
    websocket: bool
    gone: bool
    on_leave: Callable[[], None] | None  # ASGI's own way would cost each request a second task


class Call(Trace):
    __slots__ = ("_report", "_scope", "_send", "client", "origin", "request", "rules")

    # Set once the head is parsed and matched.
    request: Request
    rules: Rules
    origin: Origin

    def __init__(
        self, scope: Message, send: Send, route: str, request_id: str, report: Callable[[Trace], None]
    ) -> None:
        Trace.__init__(self, route, scope["method"], request_id)
        self.client: Client = scope["oncegate.client"]
        self._scope = scope
        self._send = send
        self._report: Callable[[Trace], None] | None = report

    def upstream_head(self, extra: Headers | None = None) -> bytes:
        scope, request, origin = self._scope, self.request, self.origin
        headers = forwarded_headers(
            request, scope["client"][0].encode(), scope["scheme"].encode(), scope["http_version"].encode(),
            self.request_id.encode("latin-1"),
        )  # fmt: skip
        if origin.host or b"host" not in request.fields:
            headers = with_host(headers, origin.host or origin.authority)
        if extra:
            headers += extra
        return serialize(b"%b %b HTTP/1.1" % (request.method.encode(), request.target), headers)

    def start(self, status: int, headers: Headers) -> Awaitable[None]:
        """The head goes out with the first `write`."""
        self.status = status
        return self._send({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, body: bytes | memoryview, more: bool = False) -> Awaitable[None]:
        """Waits for a slow client only if there is `more`."""
        return self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def refuse(self, problem: Problem) -> None:
        """Once a response has begun there is nothing to say: it stays unfinished, which cuts the connection."""
        self.outcome = problem.code
        if not self.status:
            status, headers, body = problem.render(self.request_id)
            await self.start(status, [*headers, (b"Date", formatdate(usegmt=True).encode())])
            await self.write(body)

    def finish(self) -> None:
        if report := self._report:
            self._report = None
            report(self)
