"""One open connection to Redis. Commands go out without waiting for earlier replies, which come back in order."""

import asyncio
from collections import deque
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any, cast

import hiredis
from mypy_extensions import mypyc_attr

from gateway.aio.alarm import Alarm
from gateway.store.batching import StoreCall, fail
from gateway.store.contract import StoreUnavailable

# A packed command, and which of its replies mean a write that replicas must confirm.
RedisCommand = tuple[bytes, Callable[[Any], bool] | None]

pack_command = cast(Callable[[tuple[bytes, ...]], bytes], hiredis.pack_command)  # its stub allows one argument only

_PASSING = ("LOADING", "BUSY", "ERR max number of clients")


@mypyc_attr(native_class=False)
class ErrorReply(StoreUnavailable):
    """Redis answered with an error that waiting won't mend."""

    def __init__(self, message: str) -> None:
        super().__init__(f"Redis answered: {message}")
        self.code = message.partition(" ")[0]


class Pipeline(asyncio.Protocol):
    def __init__(
        self,
        transport: asyncio.Transport,
        timeout: float,
        on_reply: Callable[["Pipeline", StoreCall[RedisCommand], Any], None],
    ) -> None:
        """Takes `transport` over from redis-py, which has connected and logged in."""
        self._transport = transport
        self._stream = transport.get_protocol()
        transport.set_protocol(self)
        self._timeout = timeout
        self._on_reply = on_reply
        self._reader = hiredis.Reader()
        self._awaited: deque[StoreCall[RedisCommand]] = deque()
        self._alarm = Alarm(self._check)
        self.unconfirmed: list[StoreCall[RedisCommand]] = []  # sent, and with no WAIT behind them yet
        self.withheld: dict[asyncio.Future[Any], Any] = {}  # the replies of writes, until replicas confirm them
        self.changed = asyncio.Event()  # `unconfirmed` has grown, or the connection has closed
        self.usable = True  # for new calls
        self.closed = False

    def send(self, calls: list[StoreCall[RedisCommand]]) -> None:
        if self._transport.is_closing():
            self.close("the connection was lost")
            fail(calls, "the connection was lost")
            return
        now = monotonic()
        for call in calls:
            call.sent_at = now
        self._awaited += calls
        self._transport.write(b"".join([call.op[0] for call in calls]))
        if self._alarm.due == inf:
            self._alarm.set(now + self._timeout)

    async def ask(self, *arguments: bytes) -> Any:
        """A command that must run on this very connection. Raises TimeoutError."""
        call: StoreCall[RedisCommand] = StoreCall((pack_command(arguments), None), asyncio.Future(), inf)
        self.send([call])
        async with asyncio.timeout(self._timeout):
            return await call.future

    def retire(self) -> None:
        """Takes no new calls, and stays open until those that it has are past their deadlines."""
        if self.usable:
            self.usable = False
            self._alarm.set(monotonic() + self._timeout)

    def _check(self) -> None:
        if not self.usable:
            self.close("it stopped answering")
        elif self._awaited:
            due = (self._awaited[0].sent_at or 0) + self._timeout
            self.retire() if monotonic() >= due else self._alarm.set(due)

    def close(self, reason: str) -> None:
        self.usable, self.closed = False, True
        self._alarm.close()
        fail([*self._awaited, *self.unconfirmed], f"Redis: {reason}")
        self._awaited.clear()
        self.unconfirmed.clear()
        self.changed.set()

    def data_received(self, data: bytes) -> None:
        reader, awaited = self._reader, self._awaited
        reader.feed(data)
        try:
            while not self.closed and (reply := reader.gets()) is not False:
                if isinstance(reply, hiredis.ReplyError):
                    text = str(reply)
                    awaited.popleft().answer(StoreUnavailable(text) if text.startswith(_PASSING) else ErrorReply(text))
                else:
                    self._on_reply(self, awaited.popleft(), reply)
        except (hiredis.ProtocolError, IndexError):
            self.close("it sent something that is no reply")

    def connection_lost(self, error: Exception | None) -> None:
        self.close(f"the connection was {f'lost: {error}' if error else 'closed'}")
        self._stream.connection_lost(None)  # redis-py waits for this when it disconnects
