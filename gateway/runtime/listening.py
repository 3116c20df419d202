"""The ports, and how much a worker may take on, given the files that it may open."""

import asyncio
import contextlib
import errno
import resource
import socket
from typing import Any, NamedTuple

import uvicorn

from gateway.config.schema import Limits
from gateway.config.values import Listen

_BACKLOG = 4096


class StartError(Exception):
    """The gateway can't start. The message is for the operator."""


def bind(address: Listen, setting: str, flag: str) -> socket.socket:
    try:
        options = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, *_, where = min(options, key=lambda option: option[0] != socket.AF_INET)
        return socket.create_server(where, family=family, backlog=_BACKLOG, dualstack_ipv6=address.host == "::")
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            reason = "the port is already in use"
        else:
            reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0].lower()
        raise StartError(f"can't listen on {address}: {reason}. Choose another with {flag} or `{setting}`.") from None


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    return f"{scheme}://{Listen(*listener.getsockname()[:2])}"


class Server:
    """Uvicorn without its signal handling and shutdown, which know nothing of leases and pending writes."""

    def __init__(self, app: Any, **options: Any) -> None:
        config = uvicorn.Config(
            app, interface="asgi3", lifespan="off", ws="none", log_config=None, access_log=False, workers=1,
            proxy_headers=False, server_header=False, date_header=False, backlog=_BACKLOG, **options,
        )  # fmt: skip
        config.load()
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)

    async def start(self, listener: socket.socket) -> None:
        await self._server.startup([listener])

    def stop_accepting(self) -> None:
        for server in self._server.servers:
            server.close()

    async def stop(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._server.shutdown()


# For the store, the log, the body worker and the like.
_RESERVED = 96
# Two client connections, one to the upstream, a request's body and a response's.
_FILES_PER_REQUEST = 5
# A client's connection, the upstream's, and a recording.
_FILES_PER_STREAM = 3


class Capacity(NamedTuple):
    requests: int
    streams: int
    connections: int  # two for each request, so that a full worker can still say `overloaded`


def raise_file_limit() -> None:
    """The usual soft limit of 1,024 is less than 200 requests."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = hard if hard != resource.RLIM_INFINITY else max(soft, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def capacity(limits: Limits) -> Capacity:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    room = 2**40 if files == resource.RLIM_INFINITY else files - _RESERVED
    for_streams = max(room - limits.max_in_flight * _FILES_PER_REQUEST, room // 4)
    streams = max(min(limits.max_streams, for_streams // _FILES_PER_STREAM), 1)
    room -= streams * _FILES_PER_STREAM
    requests = max(min(limits.max_in_flight, room // _FILES_PER_REQUEST), 1)
    return Capacity(requests, streams, streams + max(min(max(2 * requests, 1000), room - 3 * requests), 8))
