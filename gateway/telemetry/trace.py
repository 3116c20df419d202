"""What the log and the metrics learn about one request. The request's path writes to it, and never reads it."""

from collections.abc import Callable
from time import monotonic


class Trace:
    __slots__ = (
        "_report", "differs", "key", "method", "outcome", "path", "request_id", "route", "started", "status",
        "store", "upstream", "waited",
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
        self.started = monotonic()
        # Seconds of the request's time that went to:
        self.upstream = 0.0
        self.store = 0.0
        self.waited = 0.0  # the client's own upload or download, or the request that it duplicates

    def finish(self) -> None:
        """Counts and logs the request, once."""
        if report := self._report:
            self._report = None
            report(self)
