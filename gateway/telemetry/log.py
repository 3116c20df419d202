"""The log: JSON lines, or readable ones on a terminal. It never holds a credential, a query or a body."""

import asyncio
import logging
import os
import re
import select
import sys
import threading
import time
from collections import deque
from functools import lru_cache
from typing import Any

import msgspec

from gateway.config.showing import printable
from gateway.core.identity import documents
from gateway.telemetry.trace import Trace

_STDOUT = 1
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_encode = msgspec.json.Encoder(enc_hook=str).encode


class _Access(msgspec.Struct, gc=False, kw_only=True, omit_defaults=True):
    time: str
    level: str
    event: str
    request_id: str
    method: str
    path: str
    route: str
    key: str | None
    outcome: str
    status: int
    duration_ms: float
    upstream_ms: float
    store_ms: float
    waited_ms: float
    tool: str = ""
    decision: str | None = None
    held_ms: float = 0.0
    attempts: int = 0
    finding: str | None = None
    cause: str | None = None
    differs: list[str] | None = None
    callers: list[str] | None = None
    advice: str | None = None
    setting: str | None = None
    reason: str | None = None
    first_status: int = 0
    release_on: tuple[str, ...] = ()
    rules: str | None = None
    client: str | None = None
    untrusted_proxy: str | None = None
    trace_id: str | None = None


_OF_A_SIGHTING = (
    "time", "finding", "cause", "differs", "callers", "advice", "setting", "reason", "first_status", "release_on",
    "rules", "client", "untrusted_proxy",
)  # fmt: skip


def event(name: str, message: str, level: int = logging.INFO, **fields: object) -> None:
    logging.getLogger("gateway").log(level, "%s", message, extra={"event": name, "fields": fields})


class Throttled:
    """For an event that may come with every request: at most one line in five seconds."""

    def __init__(self) -> None:
        self._quiet_until = 0.0

    def event(self, name: str, message: str, level: int, **fields: object) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + 5
            event(name, message, level, **fields)


@lru_cache(maxsize=1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


@lru_cache(maxsize=1)
def timestamp(milliseconds: int) -> str:
    return f"{_second(milliseconds // 1000)}.{milliseconds % 1000:03}Z"


def now() -> str:
    return timestamp(time.time_ns() // 1_000_000)


def _readable_line(trace: Trace, ended: str, trace_id: str | None) -> bytes:
    key = "" if trace.key is None else f" key={trace.key!r}"
    line = (
        f"{ended[11:-1]} {trace.status or '---'} {trace.outcome:<9} {trace.method} {trace.shown_path} "
        f"{trace.seconds * 1000:.1f}ms route={trace.route}{key} id={trace.request_id}"
    )
    line += f" tool={trace.tool}" if trace.tool else ""
    line += f" held={trace.held * 1000:.0f}ms" if trace.held else ""
    line += f" attempts={trace.attempts}" if trace.attempts > 1 else ""
    line += f" reason={trace.reason}" if trace.reason else ""
    line += f" trace={trace_id}" if trace_id else ""
    line += f" because {trace.decision}" if trace.decision else ""
    below = []
    if why := trace.diagnosis:
        line += f" callers={','.join(why.callers)}" if why.callers else ""
        below = [f"For the operator: {why.cause}. {why.advice}{':' if why.setting else '.'}"]
        below += [f"  {part}" for part in (why.setting or "").splitlines()]
    return "\n    ".join(map(printable, [line, *below])).encode()


def _json_line(trace: Trace, ended: str, trace_id: str | None) -> bytes:
    entry = _Access(
        time=ended,
        level="info",
        event="request",
        request_id=trace.request_id,
        method=trace.method,
        path=trace.shown_path,
        route=trace.route,
        key=trace.key,
        outcome=trace.outcome,
        status=trace.status,
        duration_ms=round(trace.seconds * 1e5) / 100,
        upstream_ms=round(trace.upstream * 1e5) / 100,
        store_ms=round(trace.store * 1e5) / 100,
        waited_ms=round(trace.waited * 1e5) / 100,
        tool=trace.tool,
        decision=trace.decision,
        trace_id=trace_id,
    )
    if trace.held or trace.attempts > 1:
        entry.held_ms, entry.attempts = round(trace.held * 1e5) / 100, trace.attempts
    if trace.sighting:
        for name in _OF_A_SIGHTING:
            setattr(entry, name, getattr(trace.sighting, name))
    return _encode(entry)


class Log(logging.Handler):
    """Takes over the process's logging, or only the gateway's. Access lines go round it, which saves 30 µs each."""

    def __init__(self, readable: bool | None = None, whole_process: bool = True) -> None:
        super().__init__()
        self._output = Output(_STDOUT)
        self._readable = os.isatty(_STDOUT) if readable is None else readable
        if whole_process:
            logging.basicConfig(handlers=[self], level=logging.WARNING, force=True)
            logging.captureWarnings(True)
        else:
            logging.getLogger("gateway").handlers, logging.getLogger("gateway").propagate = [self], False
        logging.getLogger("gateway").setLevel(logging.INFO)

    def access(self, traces: list[Trace]) -> None:
        epoch, write = time.time() - time.monotonic(), self._output.write
        line = _readable_line if self._readable else _json_line
        for trace in traces:
            traced = trace.traceparent and _TRACEPARENT.match(trace.traceparent)
            ended = timestamp(int((epoch + trace.started + trace.seconds) * 1000))
            write(line(trace, ended, traced[1].decode() if traced else trace.trace_id))
        self._output.wake()

    def emit(self, record: logging.LogRecord) -> None:
        fields: dict[str, Any] = getattr(record, "fields", {})
        message = logging.Formatter().format(record).encode(errors="backslashreplace").decode()
        level = record.levelname.lower()
        if self._readable:
            details = "".join(f" {name}={value!r}" for name, value in fields.items() if str(value) not in message)
            text = f"{now()[11:-1]} {'' if level == 'info' else level + ': '}{message}{details}"
            self._output.write("\n    ".join(map(printable, text.split("\n"))).encode())
        else:
            name = getattr(record, "event", "log")
            entry = {"time": now(), "level": level, "event": name, "message": message, **fields}
            self._output.write(documents.encode(entry, _encode))
        self._output.wake()

    async def write_out(self) -> None:
        """For a line that must outlast a crash."""
        await asyncio.to_thread(self._output.flush)

    def close(self) -> None:
        self._output.close()
        super().close()


_FLUSH_EVERY = 0.05
# About 30 MB. Past it the oldest lines go.
_MAX_LINES = 100_000


class Output:
    """Writes lines from a thread, so that a reader who stalls can't stall a payment."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # Workers share their output, and on a pipe only small writes stay in one piece.
        self._piece = 1 << 20 if os.path.isfile(descriptor) else select.PIPE_BUF
        self._lines: deque[bytes] = deque(maxlen=_MAX_LINES)
        self.write = self._lines.append  # a line, without its line break; call `wake` after the last
        self._written, self._closing = threading.Event(), threading.Event()
        self._writing = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        if not self._written.is_set():
            self._written.set()

    def close(self) -> None:
        self._closing.set()
        self._written.set()
        self._thread.join(2)

    def _run(self) -> None:
        while not self._closing.is_set() and self._written.wait() and not self._closing.wait(_FLUSH_EVERY):
            self._written.clear()
            try:
                self.flush()
            except Exception:
                sys.excepthook(*sys.exc_info())  # to stderr, since the log itself has failed
        self.flush()

    def flush(self) -> None:
        with self._writing:
            self._flush()

    def _flush(self) -> None:
        take = self._lines.popleft
        text = b"\n".join([*(take() for _ in range(len(self._lines))), b""])
        start = 0
        while start < len(text):
            end = text.rfind(b"\n", start, start + self._piece) + 1 or text.index(b"\n", start) + 1
            try:
                start += os.write(self._descriptor, text[start:end])
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                return  # nobody is reading, and requests matter more
