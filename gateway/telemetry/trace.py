"""What the log and the metrics learn about one request. The request's path writes to it, and never reads it."""

from collections.abc import Callable
from time import monotonic


class Trace:
    __slots__ = (
        "_report", "differs", "first_status", "key", "method", "outcome", "path", "reason", "request_id", "route",
        "started", "status", "steps", "store", "traceparent", "upstream", "upstream_status", "waited",
    )  # fmt: skip

    def __init__(self, route: str, request_id: str, report: Callable[["Trace"], None]) -> None:
        self._report: Callable[[Trace], None] | None = report
        self.route = route
        self.request_id = request_id
        self.method = "-"
        self.path = b""  # without the query
        self.key: str | None = None
        self.outcome = "client_closed"  # until there is an answer
        self.status = 0
        self.differs: list[str] | None = None  # the names of the fields behind a `caller_changed`
        self.upstream_status = 0
        self.reason: str | None = None  # what observe mode has found, as in observed.py
        self.first_status = 0  # in observe mode, that of the request which this one repeats
        self.traceparent: bytes | None = None
        self.steps: list[tuple[str, float, float, bool]] | None = None  # for spans: name, start, seconds and failure
        self.started = monotonic()
        # Seconds of the request's time that went to:
        self.upstream = 0.0
        self.store = 0.0
        self.waited = 0.0  # the client's own upload or download, or the request that it duplicates

    def upstream_ended(self, started: float, status: int) -> None:
        self.upstream, self.upstream_status = monotonic() - started, status
        if self.steps is not None:
            self.steps.append(("upstream", started, self.upstream, not 0 < status < 500))

    def finish(self) -> None:
        """Counts and logs the request, once."""
        if report := self._report:
            self._report = None
            report(self)
