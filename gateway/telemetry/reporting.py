"""Turns finished requests into counts and log lines. Many in a row cost less than one at a time."""

import asyncio
import logging
import time
from collections.abc import Callable

from gateway.core.advice.requests import about_dropped_forwarding
from gateway.telemetry.log import Log, event, timestamp
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.observed import Sighting
from gateway.telemetry.trace import Trace

_DELAY = 0.01
_OBSERVED = frozenset(("would_execute", "would_replay", "would_reject"))
_MAX_CLIENT = 160


class Reporter:
    def __init__(self, log: Log, metrics: Metrics, export: Callable[[Trace], None] | None) -> None:
        self._log = log
        self._metrics = metrics
        self.export = export
        self._finished: list[Trace] = []
        self._has_named_a_proxy = False

    def add(self, trace: Trace) -> None:
        if not self._finished:
            asyncio.get_running_loop().call_later(_DELAY, self.flush)
        self._finished.append(trace)

    def flush(self) -> None:
        traces, self._finished = self._finished, []
        for trace in traces:
            if trace.reason or trace.diagnosis or trace.untrusted_proxy or trace.outcome in _OBSERVED:
                trace.sighting = _sighting(trace)
                if trace.untrusted_proxy and not self._has_named_a_proxy:
                    self._has_named_a_proxy = True
                    advice, setting = about_dropped_forwarding([trace.untrusted_proxy.decode()])
                    message = f"Forwarding headers are dropped, since `trusted_proxies` is empty. {advice}: {setting}"
                    event("forwarding_dropped", message, logging.WARNING)
            self._metrics.count(trace)
            if self.export:
                self.export(trace)
        if traces:
            self._log.access(traces)


def _sighting(trace: Trace) -> Sighting:
    request, rules = trace.request, trace.rules
    assert request and rules
    seen = Sighting(
        route=trace.route, outcome=trace.outcome, status=trace.status, rules=rules.version,
        time=timestamp(int((time.time() - time.monotonic() + trace.started + trace.seconds) * 1000)),
        request_id=trace.request_id, method=trace.method, path=trace.shown_path, key=trace.key, tool=trace.tool,
        reason=trace.reason,
        first_status=trace.first_status, release_on=rules.release_on if trace.first_status >= 400 else (),
        untrusted_proxy=trace.untrusted_proxy.decode() or None,
    )  # fmt: skip
    if trace.reason or trace.diagnosis or trace.untrusted_proxy:
        address = request.fields.get(b"x-forwarded-for", [request.peer.address])[0].partition(b",")[0]
        program = request.fields.get(b"user-agent", [b""])[0]
        seen.client = b" ".join((address.strip(), program)).strip()[:_MAX_CLIENT].decode(errors="replace")
    if why := trace.diagnosis:
        seen.finding, seen.cause, seen.advice, seen.setting = why.finding, why.cause, why.advice, why.setting
        seen.differs, seen.callers = why.differs or None, why.callers or None
    return seen
