"""The calls to one Redis server, and the connection that carries them."""

import asyncio
import contextlib
from typing import Any, cast

from redis.asyncio.connection import Connection, SSLConnection
from redis.exceptions import AuthenticationError, RedisError, ResponseError

from gateway.aio.tasks import Tasks
from gateway.config.store_url import Login, RedisAddress, password_in
from gateway.store.batching import CLOSING, Batcher, StoreCall, fail, fail_unexpectedly
from gateway.store.contract import StoreRefused, StoreUnavailable
from gateway.store.redis.pipeline import ErrorReply, Pipeline, RedisCommand, pack_command

# TCP, TLS, the login and the choice of database each take a round trip, on a link that may be slow.
_CONNECT_TIMEOUTS = 3
_UNCONFIRMED = "too few replicas confirmed the write"


class _TlsConnection(SSLConnection):
    def __init__(self, ssl_server_name: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._server_name = ssl_server_name

    def _connection_arguments(self) -> dict[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._server_name or self.host}


class Link(Batcher[RedisCommand]):
    """redis-py only connects. Its clients retry by default, and WAIT counts one connection's writes."""

    def __init__(self, address: RedisAddress, login: Login, timeout: float) -> None:
        super().__init__(timeout)
        self.address = address
        self.where = f"{address[0]}:{address[1]}"
        self._login = login
        self._pipeline: Pipeline | None = None
        self._connecting = False
        self._tasks = Tasks()
        self.refusal: StoreRefused | None = None  # why the last connection was given up, if for good

    async def command(self, *arguments: bytes) -> Any:
        return await self.submit((pack_command(arguments), None))

    def reconnect(self) -> None:
        if self._pipeline:
            self._pipeline.retire()

    async def close(self) -> None:
        await self._stop()
        await self._tasks.cancel()

    # For a link to a primary

    async def _greet(self, pipeline: Pipeline) -> None:
        """Runs on each new connection, before any call."""

    def _needs_replicas(self) -> bool:
        return False

    async def _confirm(self, pipeline: Pipeline) -> bool:
        """Whether enough replicas have this connection's writes."""
        return True

    # The calls

    def _dispatch(self) -> None:
        self._forget_answered()
        if self._pipeline and self._pipeline.usable:
            if batch := self._take():
                if self._needs_replicas() and (writes := [call for call in batch if call.op[1]]):
                    self._pipeline.unconfirmed += writes
                    self._pipeline.withheld |= dict.fromkeys(call.future for call in writes)
                    self._pipeline.changed.set()
                self._pipeline.send(batch)
        elif not self._connecting:
            self._queue = self._take()
            if self._queue:
                self._connecting = True
                self._tasks.spawn(self._run_connection())

    def _on_reply(self, pipeline: Pipeline, call: StoreCall[RedisCommand], reply: Any) -> None:
        wrote = call.op[1]
        if wrote and call.future in pipeline.withheld and wrote(reply):
            pipeline.withheld[call.future] = reply
        elif wrote and self._needs_replicas() and wrote(reply):  # it has got its first replica just now
            call.answer(StoreUnavailable(_UNCONFIRMED))
        else:
            call.answer(reply)

    def _why_late(self) -> str:
        return f"Redis at {self.where} gave {super()._why_late()}"

    # A connection's life

    async def _run_connection(self) -> None:
        connection = None
        try:
            try:
                connection = self._new_connection()
                self._pipeline = pipeline = await self._open(connection)
            except TimeoutError:
                return  # calls that still have time get a new connection
            except (StoreUnavailable, RedisError, OSError) as error:
                self.refusal = _refusal(error, self.where)
                fail(self._take(), str(self.refusal or f"Redis at {self.where}: {error}"))
                return
            except Exception as error:
                fail_unexpectedly(self._take(), error)
                return
            finally:
                self._connecting = False
                self._loop.call_soon(self._dispatch)
            await self._confirm_writes(pipeline)
        finally:
            if connection:
                await _disconnect(connection)

    def _new_connection(self) -> Connection:
        login = self._login
        options: dict[str, Any] = {
            "host": self.address[0],
            "port": self.address[1],
            "db": login.db,
            "username": login.username,
            "password": password_in(login.password_file) if login.password_file else login.password,
            "protocol": 2,
            "driver_info": None,
            "socket_timeout": None,
            "socket_connect_timeout": None,
            **(login.tls or {}),
        }
        return Connection(**options) if login.tls is None else _TlsConnection(**options)

    async def _open(self, connection: Connection) -> Pipeline:
        self.refusal = None
        async with asyncio.timeout(_CONNECT_TIMEOUTS * self.timeout):
            await connection.connect()  # type: ignore[no-untyped-call]
        assert connection._writer
        pipeline = Pipeline(cast(asyncio.Transport, connection._writer.transport), self.timeout, self._on_reply)
        await self._greet(pipeline)
        return pipeline

    async def _confirm_writes(self, pipeline: Pipeline) -> None:
        """Until the connection closes. A WAIT follows writes without waiting for their replies, and covers them all."""
        while not pipeline.closed:
            await pipeline.changed.wait()
            pipeline.changed.clear()
            writes, pipeline.unconfirmed = pipeline.unconfirmed, []
            try:
                confirmed = bool(writes) and await self._confirm(pipeline)
            except (StoreUnavailable, TimeoutError):
                confirmed = False
            except Exception as error:
                fail_unexpectedly(writes, error)
                confirmed = False
            for call in writes:
                reply = pipeline.withheld.pop(call.future)
                call.answer(reply if confirmed else StoreUnavailable(_UNCONFIRMED))


def _refusal(error: Exception, where: str) -> StoreRefused | None:
    if isinstance(error, AuthenticationError | ResponseError | ErrorReply):
        return StoreRefused(f"Redis at {where} refused the gateway: {error}")
    return error if isinstance(error, StoreRefused) else None


async def _disconnect(connection: Connection) -> None:
    writer = connection._writer
    try:
        with contextlib.suppress(RedisError, OSError):
            async with asyncio.timeout(CLOSING):  # TLS waits for the server's goodbye
                await connection.disconnect()
    finally:
        if writer:
            writer.transport.abort()
