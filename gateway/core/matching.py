"""From a request to its route. The proxy and `explain` both come here."""

import re
from typing import Generic, Protocol, TypeVar
from urllib.parse import unquote_to_bytes

from gateway.core.problems import Problem
from gateway.core.request import Request
from gateway.core.routes import Pattern, Router
from gateway.core.rules import Rules


class Routed(Protocol):
    @property
    def rules(self) -> Rules: ...


R = TypeVar("R", bound=Routed)

_SEPARATORS = re.compile(rb"[/\\]")


class Matcher(Generic[R]):
    def __init__(self, routes: list[tuple[Pattern, R]], fallback: R) -> None:
        twins: dict[Pattern, list[R]] = {}
        for pattern, route in routes:
            twins.setdefault(pattern, []).append(route)
        self._router = Router(list(twins.items()), [fallback])

    def match(self, request: Request) -> R:
        """The first route for the path. Of several with the very same path, the first that has the method."""
        twins = self._router.match(request.host, request.segments)
        if len(twins) == 1:
            return twins[0]
        method = preflighted_method(request) or request.method
        return next((route for route in twins if method in route.rules.methods), twins[0])


def preflighted_method(request: Request) -> str | None:
    asked = request.fields.get(b"access-control-request-method") if request.method == "OPTIONS" else None
    return asked[0].strip().decode("latin-1") if asked and b"origin" in request.fields else None


def refuse_climbing(request: Request) -> None:
    """For an upstream with a path prefix. Servers differ in what they decode, so this takes the worst reading."""
    depth = 0
    for segment in request.path.split(b"/"):
        pieces = _SEPARATORS.split(unquote_to_bytes(unquote_to_bytes(segment)))
        names = [piece.partition(b";")[0].strip(b" \t\0") for piece in pieces]
        depth -= names.count(b"..")
        if depth < 0:
            raise Problem("bad_request", "The path may not climb above its root with '..'.")
        depth += b".." not in names and any(name not in (b"", b".") for name in names)
