"""A worker process. It does what the main process says, and drains when that has gone."""

import asyncio
import signal
import socket
import sys

import uvloop

from gateway.runtime.channel import Channel
from gateway.runtime.worker import Worker
from gateway.telemetry.log import Log


async def _obey(channel: Channel, worker: Worker, stop: asyncio.Event) -> None:
    while message := await channel.receive():
        number, command, *arguments = message
        answer: object = None
        if command == "metrics":
            answer = await worker.metrics()
        elif command == "reload":
            try:
                await worker.reload(*arguments)
            except ValueError as error:
                answer = str(error)
        elif command == "hurry":
            worker.hurry()
        elif command == "drain":
            stop.set()
        channel.send(number, answer)
    stop.set()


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
        obeying = asyncio.create_task(_obey(channel, worker, stop))
        await stop.wait()
        await worker.drain()
        obeying.cancel()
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
