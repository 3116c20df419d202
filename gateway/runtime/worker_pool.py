"""Several worker processes behind the interface of one Worker."""

import asyncio
import itertools
import logging
import pickle
import signal
import socket
import subprocess
import sys
from typing import Any

from gateway.aio.tasks import Tasks
from gateway.config.schema import Settings
from gateway.runtime.child import Channel
from gateway.runtime.listening import StartError
from gateway.telemetry.log import event
from gateway.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

_RESTART_PAUSE = 0.25
_SCRAPE_TIMEOUT = 2.0
_RELOAD_TIMEOUT = 120.0


class _Child:
    def __init__(self, process: subprocess.Popen[bytes], channel: Channel) -> None:
        self.process = process
        self.serving = False
        self.metrics = Metrics()  # as last heard
        self._channel = channel
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}

    def ask(self, *message: object) -> asyncio.Future[Any]:
        """The answer is None if the worker dies first."""
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.get_running_loop().create_future()
        self._channel.send(number, *message)
        return answer

    async def listen(self) -> int:
        """Until the process ends; returns its exit status."""
        try:
            while message := await self._channel.receive():
                number, answer = message
                self.serving = True
                if isinstance(answer, Metrics):
                    self.metrics = answer
                self._asked.pop(number).set_result(answer)
        except Exception:  # closing the channel makes the worker drain, and another takes its place
            log.exception("A worker's message could not be read")
        self.serving = False
        self._channel.close()
        status = await asyncio.to_thread(self.process.wait)
        for answer in self._asked.values():
            answer.set_result(None)
        return status


class WorkerPool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._children: set[_Child] = set()
        self._departed = Metrics()  # counters must not fall when a worker dies
        self._tasks = Tasks()
        self._draining = False
        self.restarts = 0
        self.silent: tuple[
            int, ...
        ] = ()  # the process ids of those that did not answer the last time that they were asked

    @property
    def serving(self) -> int:
        return sum(child.serving for child in self._children)

    async def start(self, listener: socket.socket) -> None:
        self._listener = listener
        for _ in range(self._settings.workers):
            self._tasks.keep(self._keep_one)
        while self.serving < self._settings.workers:
            if self.restarts:
                await self.drain()
                raise StartError("a worker failed to start")
            await asyncio.sleep(0.01)

    async def _keep_one(self) -> None:
        while not self._draining:
            try:
                child = await self._spawn()
            except OSError as error:
                reason = f"Can't start a worker: {error}"
            else:
                self._children.add(child)
                child.ask("start", self._settings)
                if self._draining:
                    child.ask("drain")
                status = await child.listen()
                self._children.remove(child)
                self._departed.add(child.metrics, gauges=False)
                reason = f"Worker {child.process.pid} ended with status {status}; starting another"
            if not self._draining:
                self.restarts += 1
                event("worker_died", reason, logging.ERROR)
                await asyncio.sleep(_RESTART_PAUSE)

    async def _spawn(self) -> _Child:
        ours, theirs = socket.socketpair()
        descriptors = [theirs.fileno(), self._listener.fileno()]
        command = [sys.executable, "-P", "-m", "gateway.runtime.child", *map(str, descriptors)]
        # The child inherits the mask, so no signal can kill it before its handlers are in place.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
        try:
            with theirs:
                process = subprocess.Popen(command, pass_fds=descriptors, stdin=subprocess.DEVNULL)  # noqa: ASYNC220
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return _Child(process, await Channel.over(ours))

    async def _ask_all(self, seconds: float, *message: object) -> list[asyncio.Future[Any]]:
        answers = [child.ask(*message) for child in self._children]
        if answers:
            await asyncio.wait(answers, timeout=seconds)
        return answers

    async def reload(self, settings: Settings, compiled: object = None) -> None:
        """Each worker compiles the routes for itself."""
        before, self._settings = self._settings, settings
        for answer in await self._ask_all(_RELOAD_TIMEOUT, "reload", pickle.dumps(settings)):
            if failure := answer.result() if answer.done() else "a worker did not answer":
                self._settings = before
                await self._ask_all(0, "reload", pickle.dumps(before))  # all run the same rules, or none
                raise ValueError(failure)

    async def metrics(self, probe: bool) -> Metrics:
        serving = [child.serving and child.process.pid for child in self._children]
        answers = await self._ask_all(_SCRAPE_TIMEOUT, "metrics", probe)
        self.silent = tuple(pid for pid, answer in zip(serving, answers, strict=True) if pid and not answer.done())
        total = Metrics()
        total.add(self._departed)
        for child in self._children:
            total.add(child.metrics, gauges=child.process.pid not in self.silent)
        return total

    def hurry(self) -> None:
        for child in self._children:
            child.ask("hurry")

    async def drain(self) -> None:
        self._draining = True
        self._listener.close()
        for child in self._children:
            child.ask("drain")
        await self._tasks.wait(self._settings.limits.drain + 2)
        for child in self._children:
            child.process.kill()
        await self._tasks.wait(5)
