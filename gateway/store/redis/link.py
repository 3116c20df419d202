"""One connection to one Redis server, with calls pipelined in batches."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, cast

import hiredis
from redis.asyncio.connection import Connection, SSLConnection
from redis.exceptions import AuthenticationError, RedisError, ResponseError

from gateway.config.store_url import Address, Login
from gateway.store.batching import CLOSING, Batcher, Call
from gateway.store.contract import StoreRefused, StoreUnavailable

# A packed command, and which of its replies mean a write that replicas must confirm.
Op = tuple[bytes, Callable[[Any], bool] | None]

pack_command = cast(Callable[[tuple[bytes, ...]], bytes], hiredis.pack_command)  # its stub allows one argument only


class Refusal(StoreUnavailable):
    """Redis answered with an error."""

    def __init__(self, error: ResponseError) -> None:
        super().__init__(f"Redis answered {type(error).__name__}: {error}")
        self.error = error


class Link(Batcher[Op]):
    """Uses redis-py's connection directly: its clients retry by default, and WAIT counts one connection's writes."""

    def __init__(self, address: Address, login: Login, timeout: float) -> None:
        super().__init__(timeout)
        self.address = address
        self.where = f"{address[0]}:{address[1]}"
        options: dict[str, Any] = {
            "host": address[0], "port": address[1], "db": login.db, "username": login.username,
            "password": login.password, "protocol": 2, "driver_info": None,
            "socket_timeout": None, "socket_connect_timeout": None,  # each batch has a deadline instead
        }  # fmt: skip
        options.update(login.tls or {})
        self._connection = Connection(**options) if login.tls is None else SSLConnection(**options)
        self._ready = False
        self._stale = False
        self.refusal: StoreRefused | None = None  # why the last connection was given up, if for good

    async def command(self, *arguments: bytes) -> Any:
        return await self.submit((pack_command(arguments), None))

    def reconnect(self) -> None:
        self._stale = True

    async def close(self) -> None:
        await self._stop()
        self._fail(self._queue, "the connection was closed")
        with contextlib.suppress(RedisError, OSError):
            async with asyncio.timeout(CLOSING):  # TLS waits for the server's goodbye
                await self._connection.disconnect()

    async def _greet(self) -> None:
        """Runs on each new connection, before any call."""

    async def _confirm(self) -> bool:
        """Whether enough replicas have this connection's writes."""
        return True

    async def _ask(self, *arguments: bytes) -> Any:
        await self._connection.send_packed_command(pack_command(arguments), check_health=False)
        return await self._connection.read_response()

    async def _execute(self, batch: list[Call[Op]]) -> None:
        try:
            if not self._ready or self._stale or await self._gone():
                await self._connect()
            self._ready = False  # until every reply has been read
            await self._exchange(batch)
            self._ready = True
        except (RedisError, OSError) as error:
            raise StoreUnavailable(f"Redis at {self.where}: {error}") from error

    async def _gone(self) -> bool:
        try:
            return bool(await self._connection.can_read())
        except RedisError:
            return True

    async def _connect(self) -> None:
        self._ready, self._stale, self.refusal = False, False, None
        await self._connection.disconnect(nowait=True)
        try:
            await self._connection.connect()  # type: ignore[no-untyped-call]
            await self._greet()
        except (AuthenticationError, ResponseError) as error:
            self.refusal = StoreRefused(f"Redis at {self.where} refused the gateway: {error}")
            raise self.refusal from None
        except StoreRefused as refusal:
            self.refusal = refusal
            raise

    async def _exchange(self, batch: list[Call[Op]]) -> None:
        connection = self._connection
        for call in batch:
            call.sent = True
        await connection.send_packed_command(b"".join([call.op[0] for call in batch]), check_health=False)
        written = []
        for call in batch:
            try:
                reply = await connection.read_response()
            except ResponseError as error:
                call.answer(Refusal(error))
                continue
            wrote = call.op[1]
            if wrote and wrote(reply):
                written.append((call, reply))
            else:
                call.answer(reply)
        if written:
            confirmed = await self._confirm()
            for call, reply in written:
                call.answer(reply if confirmed else StoreUnavailable("too few replicas confirmed the write"))
