"""Which records a command for many keys means."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf

from gateway.admin.views import Declined, meta_of
from gateway.config.values import parse_duration
from gateway.core.http.request import split_path, without_parameters
from gateway.core.life import State
from gateway.core.records import Record
from gateway.core.routing.patterns import Pattern, parse_pattern


@dataclass(frozen=True, kw_only=True)
class Filter:
    state: State | None = None  # None is any but released
    route: str | None = None
    statuses: range | None = None
    since: float | None = None  # first seen then or later, in milliseconds
    until: float | None = None
    path: Pattern | None = None  # in lower case
    labels: frozenset[tuple[str, str]] = frozenset()
    caller: str | None = None

    def matches(self, record: Record) -> bool:
        wanted = record.state is self.state if self.state else record.state is not State.RELEASED
        if not wanted or not (self.since or 0) <= record.created <= (self.until or inf):
            return False
        if self.statuses and record.status not in self.statuses:
            return False
        meta = meta_of(record)
        if self.path and not self.path.matches(_segments(meta.path)):
            return False
        return (
            self.route in (None, meta.route)
            and self.caller in (None, meta.caller.hex())
            and self.labels <= meta.labels.items()
        )


def parse_filter(
    *,
    state: State | None,
    route: str | None,
    status: str | None,
    path: str | None,
    since: str | None,
    until: str | None,
    labels: Sequence[str],
    caller: str | None,
) -> Filter:
    if not all("=" in label for label in labels):
        raise Declined("invalid", "Write a label as name=value")
    if caller is not None and not re.fullmatch(r"[0-9a-f]{12}", caller):
        raise Declined("invalid", "A caller is the 12 characters that `keys show` gives")
    start, end = _moment("since", since), _moment("until", until)
    if start and end and end < start:
        raise Declined("invalid", "`until` is earlier than `since`. A time such as 15m counts back from now")
    return Filter(
        state=state,
        route=route,
        statuses=None if status is None else _statuses(status),
        path=None if path is None else _pattern(path),
        since=start,
        until=end,
        labels=frozenset(label.partition("=")[::2] for label in labels),
        caller=caller,
    )


def _statuses(text: str) -> range:
    if not re.fullmatch(r"[1-5]([0-9]{2}|[0-9]x|xx)", text := text.lower()):
        raise Declined("invalid", "Write a status as in 502, 52x or 5xx")
    return range(int(text.replace("x", "0")), int(text.replace("x", "9")) + 1)


def _segments(path: str) -> list[bytes]:
    """As a route takes them."""
    return [segment.lower() for segment in without_parameters(split_path(path.encode("latin-1", "replace")))]


def _pattern(text: str) -> Pattern:
    try:
        return parse_pattern(text).in_lower_case
    except ValueError as error:
        raise Declined(
            "invalid", f"Write the path as a route has it, such as /orders/7/** or /orders/{{id}}: {error}"
        ) from None


def _moment(name: str, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        if not re.match(r"[0-9]{4}-", text):
            return max(time.time() - parse_duration(text), 0.001) * 1000
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        return max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), 0.001) * 1000
    except ValueError:
        raise Declined("invalid", f"Write `{name}` as in 15m, or as in 2026-12-31T15:04, which is UTC") from None
