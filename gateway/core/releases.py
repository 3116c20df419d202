"""The statuses by which an upstream says that it did not act."""

import re
from collections.abc import Iterable
from urllib.parse import urljoin, urlsplit

from gateway.core.headers import Headers, values_of
from gateway.core.request import Request, split_path

_ENTRY = re.compile(r"([2-5](?:[0-9][0-9]|xx))(?:\+(same-path|retry-after))?")


def parse_entry(entry: str) -> tuple[range, str]:
    match = _ENTRY.fullmatch(entry)
    if not match:
        raise ValueError(f"{entry!r} is not a status: write 429, a class such as 4xx, 307+same-path or 503+retry-after")
    first = int(match[1].replace("x", "0"))
    return range(first, first + (100 if match[1].endswith("x") else 1)), match[2] or "always"


class ReleaseRule:
    def __init__(self, entries: Iterable[str]) -> None:
        self._conditions: dict[int, set[str]] = {}
        for entry in entries:
            statuses, condition = parse_entry(entry)
            for status in statuses:
                self._conditions.setdefault(status, set()).add(condition)

    def matches(self, request: Request, status: int, headers: Headers) -> bool:
        conditions = self._conditions.get(status)
        if not conditions:
            return False
        return (
            "always" in conditions
            or ("retry-after" in conditions and bool(values_of(headers, b"retry-after")))
            or ("same-path" in conditions and _redirects_to_same_path(request, headers))
        )


def _redirects_to_same_path(request: Request, headers: Headers) -> bool:
    """As frameworks do to add a slash or to move to https, before any handler runs."""
    locations = values_of(headers, b"location")
    if len(locations) != 1:
        return False
    try:
        path = urlsplit(urljoin(b"http://host" + request.path, locations[0])).path
    except ValueError:
        return False
    return split_path(path) == request.segments
