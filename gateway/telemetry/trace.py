"""What the log and the metrics learn about one request. The request's path writes to it, and never reads it."""

from collections.abc import Callable
from copy import copy
from time import monotonic

from mypy_extensions import mypyc_attr

from gateway.core.http.request import Request
from gateway.core.problems import Diagnosis
from gateway.core.rules import Rules
from gateway.telemetry.observed import Sighting

MAX_PATH = 1024


@mypyc_attr(serializable=True)
class Trace:
    method: str = "-"
    path: bytes = b""  # without the query
    traceparent: bytes | None = None
    # Only for spans, observe mode and advice: holding every request until it is logged would cost CPU.
    request: Request | None = None
    rules: Rules | None = None
    key: str | None = None
    tool: str = ""  # if it calls a protected one
    outcome: str = "client_closed"  # until there is an answer
    status: int = 0
    decision: str | None = None  # why it was run, replayed or refused, in the words of core/decide.py
    diagnosis: Diagnosis | None = None  # if there is advice about its refusal
    untrusted_proxy: bytes = b""  # its peer, if its forwarding headers were dropped since no proxy is trusted
    upstream_status: int = 0
    attempts: int = 0  # how often it was sent, at least where that took a wait or a second try
    attempts_spent: bool = False  # it has used up `settle.attempts`
    reason: str | None = None  # what observe mode has found, as in observed.py
    first_status: int = 0  # in observe mode, that of the request which this one repeats
    sighting: Sighting | None = None  # made once it has finished, if `oncegate report` counts it
    trace_id: str | None = None  # of its span, if one has been made
    server: str = ""  # the instance of the upstream that it went to
    # For spans: name, start and seconds; then the upstream's status and address, or whether the store failed.
    steps: list[tuple[str, float, float, int, str]] | None = None
    seconds: float = 0.0  # in all, once it has finished
    # Those that went to:
    upstream: float = 0.0
    store: float = 0.0
    waited: float = 0.0  # the client's own upload or download, or the request that it duplicates
    held: float = 0.0  # the part of `waited` in which the upstream accepted no connections

    def __init__(self, route: str, request_id: str, report: Callable[["Trace"], None] | None, started: float) -> None:
        self.route, self.request_id, self.report, self.started = route, request_id, report, started

    @property
    def shown_path(self) -> str:
        return self.path[:MAX_PATH].decode("latin-1")

    def upstream_ended(self, started: float, status: int, server: str) -> None:
        self.upstream, self.upstream_status, self.server = monotonic() - started, status, server
        if self.steps is not None:
            self.steps.append(("upstream", started, self.upstream, status, server))

    def finish(self, early: bool = False, at: float | None = None) -> None:
        """Reports the request, once. With `early`, its work goes on, and so the report gets a copy."""
        if report := self.report:
            self.report, self.seconds = None, (at or monotonic()) - self.started
            report(copy(self) if early else self)
