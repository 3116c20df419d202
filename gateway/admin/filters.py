"""Which records a command for many keys means."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from gateway.admin.views import Declined, meta_of
from gateway.config.values import parse_duration
from gateway.core.life import State
from gateway.core.records import Record


@dataclass(frozen=True, kw_only=True)
class Filter:
    state: State | None = None  # None is any but released
    route: str | None = None
    statuses: range | None = None
    since: float | None = None  # first seen then or later, in milliseconds
    labels: frozenset[tuple[str, str]] = frozenset()
    caller: str | None = None

    def matches(self, record: Record) -> bool:
        wanted = record.state is self.state if self.state else record.state is not State.RELEASED
        if not wanted or (self.since is not None and record.created < self.since):
            return False
        if self.statuses and record.status not in self.statuses:
            return False
        meta = meta_of(record)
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
    since: str | None,
    labels: Sequence[str],
    caller: str | None,
) -> Filter:
    if not all("=" in label for label in labels):
        raise Declined("invalid", "Write a label as name=value")
    if caller is not None and not re.fullmatch(r"[0-9a-f]{12}", caller):
        raise Declined("invalid", "A caller is the 12 characters that `keys show` gives")
    return Filter(
        state=state,
        route=route,
        statuses=None if status is None else _statuses(status),
        since=None if since is None else _moment(since) * 1000,
        labels=frozenset(label.partition("=")[::2] for label in labels),
        caller=caller,
    )


def _statuses(text: str) -> range:
    if not re.fullmatch(r"[1-5]([0-9]{2}|[0-9]x|xx)", text := text.lower()):
        raise Declined("invalid", "Write a status as in 502, 52x or 5xx")
    return range(int(text.replace("x", "0")), int(text.replace("x", "9")) + 1)


def _moment(text: str) -> float:
    try:
        if not re.match(r"[0-9]{4}-", text):
            return time.time() - parse_duration(text)
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        raise Declined("invalid", "Write `since` as in 15m, or as in 2026-12-31T15:04, which is UTC") from None
