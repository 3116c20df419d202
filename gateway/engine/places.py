"""How many requests a worker has taken on. An open stream may be idle for hours, so streams are counted apart."""

from dataclasses import dataclass


@dataclass(slots=True)
class Places:
    max_requests: int
    max_streams: int
    requests: int = 0
    streams: int = 0

    def move_to_streams(self) -> bool:
        """For a request whose response has turned out to be one. False if there is no room."""
        if self.streams >= self.max_streams:
            return False
        self.requests, self.streams = self.requests - 1, self.streams + 1
        return True
