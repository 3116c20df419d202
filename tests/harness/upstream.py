"""An upstream that counts what it receives, and misbehaves on request."""

import contextlib
import json
import socket
import socketserver
import threading
import uuid
from urllib.parse import parse_qsl, urlsplit

from tests.harness.processes import free_port, wait_for


class Exchange:
    def __init__(self, connection, file, line):
        self.connection, self.file = connection, file
        self.method, self.target, _ = line.decode("latin-1").split(" ")
        self.raw_headers = [line[:-2] for line in iter(file.readline, b"\r\n") if line or _hang_up()]
        self.headers = [tuple(line.decode("latin-1").split(": ", 1)) for line in self.raw_headers]
        self.query = dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))
        self.body = None

    def header(self, name):
        return next((value for other, value in self.headers if other.lower() == name.lower()), None)

    def chunks(self):
        if self.header("Transfer-Encoding"):
            while size := int(self.file.readline() or _hang_up(), 16):
                yield self.file.read(size + 2)[:-2]
            self.file.readline()
        else:
            left = int(self.header("Content-Length") or 0)
            while left:
                chunk = self.file.read1(min(left, 1 << 20)) or _hang_up()
                left -= len(chunk)
                yield chunk

    def read(self):
        self.body = b"".join(self.chunks())
        return self.body

    def send(self, data):
        self.connection.sendall(data)

    def respond(self, status=201, body=b"", headers=()):
        lines = [f"HTTP/1.1 {status} X", *(f"{name}: {value}" for name, value in headers)]
        lines += [] if status in (204, 304) else [f"Content-Length: {len(body)}"]
        self.send("\r\n".join([*lines, "", ""]).encode("latin-1") + (b"" if self.method == "HEAD" else body))

    def hang_up(self):
        _hang_up()


def _hang_up():
    raise ConnectionAbortedError


class Upstream:
    """By default each response is unique, and the query chooses: `hold`, `drop`, `status=N`, `size=N`, `Name=value`."""

    def __init__(self, tls=None, address="127.0.0.1", port=None):
        self.address, self.port = address, port or free_port()
        self.url = f"https://localhost:{self.port}" if tls else f"http://{address}:{self.port}"
        self.requests = []
        self.connections = 0
        self.gate = threading.Event()  # what `hold` waits for
        self.handler = self.default
        self._tls = tls
        self._open = set()

    def default(self, exchange):
        exchange.read()
        query = exchange.query
        if "hold" in query:
            self.gate.wait(120)
        if "drop" in query:
            exchange.hang_up()
        status, name = int(query.get("status", 201)), uuid.uuid4().hex
        body = json.dumps({"id": name}).encode()
        if "size" in query:
            body = (name.encode() * (int(query["size"]) // 32 + 1))[: int(query["size"])]
        headers = [("Set-Cookie", f"_ga={name}"), ("X-Id", name), ("Set-Cookie", "_gid=2")]
        headers += [item for item in query.items() if item[0][0].isupper()]
        exchange.respond(status, b"" if status in (204, 304) else body, headers)

    @property
    def count(self):
        return len(self.requests)

    def wait_for(self, count):
        wait_for(lambda: self.count >= count)

    def start(self):
        class Server(socketserver.ThreadingTCPServer):
            allow_reuse_address = daemon_threads = True
            request_queue_size = 1024

        self._server = Server((self.address, self.port), lambda connection, *_: self._serve(connection))
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def _serve(self, connection):
        self.connections += 1
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            connection = self._tls.wrap_socket(connection, server_side=True) if self._tls else connection
            self._open.add(connection)
            with connection, connection.makefile("rb") as file:
                while line := file.readline():
                    exchange = Exchange(connection, file, line)
                    self.requests.append(exchange)
                    self.handler(exchange)
        self._open.discard(connection)

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._open):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
