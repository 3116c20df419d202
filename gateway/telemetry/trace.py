"""What the log and the metrics learn about one request."""

from time import monotonic


class Trace:
    __slots__ = (
        "key",
        "method",
        "outcome",
        "path",
        "request_id",
        "route",
        "started",
        "status",
        "store",
        "upstream",
        "waited",
    )

    def __init__(self, route: str, method: str, request_id: str) -> None:
        self.route = route
        self.method = method
        self.request_id = request_id
        self.path = b""  # without the query
        self.key: str | None = None
        self.outcome = "client_closed"  # until there is an answer
        self.status = 0
        self.started = monotonic()
        # Seconds of the request's time that went to:
        self.upstream = 0.0
        self.store = 0.0
        self.waited = 0.0  # the client's own upload or download, or the request that it duplicates
