"""A worker process, and its channel. It does what the main process says, and drains when that has gone."""

import asyncio
import contextlib
import logging
import pickle
import signal
import socket
import sys
from functools import partial
from typing import Any

import uvloop

from gateway.aio.tasks import Tasks
from gateway.aio.threads import beside_the_loop
from gateway.runtime.worker import Worker
from gateway.telemetry.log import Log


class Channel:
    """Messages between the main process and a worker, over a socket pair that only they hold."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> "Channel":
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, *message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(4) + data)

    async def receive(self) -> tuple[Any, ...] | None:
        """None once the other side has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            message: tuple[Any, ...] = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError):
            return None
        return message

    def close(self) -> None:
        self._writer.close()


async def _obey(channel: Channel, worker: Worker, stop: asyncio.Event) -> None:
    tasks, reloading = Tasks(), asyncio.Lock()

    async def answer(number: int, command: str, *arguments: Any) -> None:
        try:
            # Reloads keep their order. A long one must not make the worker look silent.
            async with reloading if command == "reload" else contextlib.nullcontext():
                result = await _carry_out(command, arguments, worker, stop)
        except Exception as error:
            logging.getLogger("gateway").exception("A worker failed at %r", command)
            result = repr(error)  # a reload takes any text for a failure
        channel.send(number, result)

    try:
        while message := await channel.receive():
            tasks.spawn(answer(*message))
    finally:
        stop.set()  # the main process replaces a worker that can't hear it


async def _carry_out(command: str, arguments: tuple[Any, ...], worker: Worker, stop: asyncio.Event) -> object:
    if command == "metrics":
        return await worker.metrics(*arguments)
    if command == "reload":
        try:
            await worker.reload(await beside_the_loop(partial(pickle.loads, *arguments)))
        except ValueError as error:
            return str(error)
    elif command == "hurry":
        worker.hurry()
    elif command == "drain":
        stop.set()
    return None


async def _work(control: socket.socket, listener: socket.socket, log: Log) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    channel = await Channel.over(control)
    if first := await channel.receive():
        number, _, settings = first
        worker = Worker(settings, log)
        await worker.start(listener)
        channel.send(number, None)
        tasks = Tasks()
        tasks.spawn(_obey(channel, worker, stop))
        await stop.wait()
        await worker.drain()
        await tasks.cancel()
    channel.close()


def main() -> None:
    # A terminal sends these to the whole group. The main process acts on them, once.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    log = Log()
    try:
        uvloop.run(_work(socket.socket(fileno=int(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])), log))
    finally:
        log.close()


if __name__ == "__main__":
    main()
