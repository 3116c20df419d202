"""The `Client` of a request that comes through a standard ASGI server."""

import asyncio
import logging
from collections.abc import Callable
from urllib.parse import quote

from gateway.core.http.headers import Headers
from gateway.core.http.request import Head
from gateway.core.problems import Problem
from gateway.http.asgi import Message, Receive, Scope, Send
from gateway.http.client.exchange import NOBODY


class AsgiClient:
    failure: Problem | None = None
    batched = False
    owner = NOBODY  # ASGI doesn't tell which requests share a connection

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.head = _head(scope)
        # The server may listen on a Unix socket.
        self.origin: tuple[str, str] = (scope.get("client") or [""])[0], scope.get("scheme", "http")
        self.gone = False
        self.on_leave: Callable[[], None] | None = None
        self._send = send
        self._finished = False
        self._messages: asyncio.Queue[Message] = asyncio.Queue(1)
        self._listening = asyncio.create_task(self._listen(receive))

    async def receive(self) -> Message:
        return await self._messages.get()

    async def _listen(self, receive: Receive) -> None:
        try:
            while (message := await receive())["type"] == "http.request":
                await self._messages.put(message)
        except Exception:  # or the request would wait for its body for ever
            logging.getLogger(__name__).exception("The ASGI server failed to give a request's next message")
            message = {"type": "http.disconnect"}
        self._leave()
        await self._messages.put(message)

    def _leave(self) -> None:
        self.gone = True
        if self.on_leave:
            self.on_leave()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [(name.lower(), value) for name, value in message["headers"]]
        else:
            message["body"] = bytes(message["body"])
            self._finished = not message["more_body"]
        try:
            await self._send(message)
        except OSError:
            self._leave()

    def take_half_closing_for_leaving(self) -> None:
        """That is up to the ASGI server."""

    def interrupt(self, problem: Problem) -> None:
        self.failure = problem
        self._listening.cancel()
        if self._messages.full():
            self._messages.get_nowait()
        self._messages.put_nowait({"type": "http.disconnect"})

    def inform(self, status: int, headers: Headers) -> None:
        """ASGI has no standard way."""

    def small_body(self) -> bytes | None:
        return None

    def respond(self, status: int, lines: bytes, body: bytes) -> bool:
        return False

    def close(self) -> None:
        self._listening.cancel()

    def raise_if_cut(self) -> None:
        """An error is ASGI's only way to say that a response is not whole."""
        if not self._finished and not self.gone:
            raise ConnectionAbortedError("the upstream's response was cut")


def _head(scope: Scope) -> Head:
    target = scope.get("raw_path") or quote(scope["path"]).encode()
    if query := scope["query_string"]:
        target += b"?" + query
    headers = [(name, value) for name, value in scope["headers"]]
    method, version = scope["method"], scope["http_version"]
    sized = any(name == b"content-length" for name, _ in headers)
    if not version.startswith("1") and not sized and method not in ("GET", "HEAD"):
        headers.append((b"transfer-encoding", b"chunked"))  # from HTTP/2 on, a body needs no header
    return Head(method=method, target=target, version=version, headers=headers)
