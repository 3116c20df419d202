"""Turns a client's bytes into requests, with httptools' parser."""

from abc import ABC, abstractmethod

import httptools

from gateway.core.http.headers import Headers, serialize, tokens, values_of, without
from gateway.core.http.request import Head
from gateway.core.problems import Problem

# A tiny header takes twenty times its size in memory.
MAX_HEADERS = 500


class RequestReader(ABC):
    def __init__(self, max_header_size: int) -> None:
        self._max_header_size = max_header_size
        self._surely_small = max_header_size // 2  # a header counts as "a: b\r\n", though it may have come as "a:b\r\n"
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._tunnel = False
        self._again: bytes | None = None  # a head to parse once more, without its Upgrade
        self._target = b""
        self._headers: Headers = []
        self._fed = 0  # the size of the reads that this head came in
        self._unparsed = 0
        self.in_head = False
        self.partial_headers: Headers = []  # of a head that was refused

    @abstractmethod
    def on_request(self, head: Head, keep_alive: bool) -> None: ...

    @abstractmethod
    def on_data(self, data: bytes) -> None: ...

    @abstractmethod
    def on_request_complete(self) -> None: ...

    @abstractmethod
    def on_malformed(self, problem: Problem) -> None: ...

    def stop_reading(self) -> None:
        """Whatever comes now is dropped."""
        self._parser = None
        self._tunnel = self.in_head = False

    def feed(self, data: bytes) -> None:
        while parser := self._parser:
            self._unparsed += len(data)
            self._fed = self._fed + len(data) if self.in_head else len(data)
            try:
                parser.feed_data(data)
                if self._unparsed > self._max_header_size or len(self._headers) > MAX_HEADERS:  # and it has not ended
                    self._refuse(self._too_large())
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = (self._again or b"") + data[upgrade.args[0] :]
                self._parser = httptools.HttpRequestParser(self) if self._again else None
                self._again = None
            except httptools.HttpParserCallbackError as error:
                if not isinstance(error.__context__, Problem):
                    raise
                self._refuse(error.__context__)
            except httptools.HttpParserError as error:
                self._refuse(Problem("bad_request", f"The request is not valid HTTP/1.1: {error}."))
        if self._tunnel and data:
            self.on_data(data)

    def _refuse(self, problem: Problem) -> None:
        self.partial_headers = self._headers[:MAX_HEADERS] if self.in_head else []
        self._headers = []
        self.stop_reading()
        self.on_malformed(problem)

    def _is_too_large(self) -> bool:
        return (
            len(self._target) + sum(len(name) + len(value) + 4 for name, value in self._headers) > self._max_header_size
        )

    def _too_large(self) -> Problem:
        return Problem(
            "headers_too_large",
            f"A request's head may have at most {self._max_header_size:,} bytes and {MAX_HEADERS} headers.",
        )

    # The parser's callbacks

    def on_message_begin(self) -> None:
        self.in_head = True
        self._target = b""
        self._headers = []

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        parser, target, headers = self._parser, self._target, self._headers
        if parser is None:
            raise Problem("bad_request", "The connection is closing.")
        self._unparsed = 0
        if len(headers) > MAX_HEADERS or (self._fed > self._surely_small and self._is_too_large()):
            raise self._too_large()
        method, version = parser.get_method().decode(), parser.get_http_version()
        if version not in ("1.1", "1.0") or method == "CONNECT":
            raise Problem("bad_request", "Only HTTP/1.1 and HTTP/1.0 are served, and no CONNECT.")
        if parser.should_upgrade():
            self._tunnel = method == "GET" and version == "1.1" and _asks_for_websocket(headers)
            if not self._tunnel:
                # After any Upgrade, such as curl's h2c, the parser would skip the body.
                self._again = serialize(
                    f"{method} ".encode() + target + f" HTTP/{version}".encode(), without(headers, {b"upgrade"})
                )
                return
        self.in_head = False
        self._headers = []  # trailers go here, and must never pass for headers
        self.on_request(
            Head(method, target, headers, version, self._tunnel),
            parser.should_keep_alive() and not self._tunnel,
        )

    def on_body(self, data: bytes) -> None:
        self._unparsed = 0
        self.on_data(data)

    def on_message_complete(self) -> None:
        self._unparsed = 0
        if not self._again and not self._tunnel:
            self.on_request_complete()


def _asks_for_websocket(headers: Headers) -> bool:
    has_body = values_of(headers, b"transfer-encoding") or any(map(int, values_of(headers, b"content-length")))
    return b"websocket" in tokens(values_of(headers, b"upgrade")) and not has_body
