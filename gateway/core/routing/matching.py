"""From a request to its route. The proxy and `explain` both come here."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from gateway.core.http.request import Request, split_path, without_parameters
from gateway.core.routing.patterns import Pattern, Router


class _Rules(Protocol):
    @property
    def methods(self) -> frozenset[str]: ...
    @property
    def mode(self) -> str: ...


class Routed(Protocol):
    @property
    def rules(self) -> _Rules: ...


R = TypeVar("R", bound=Routed)


class _Twins(NamedTuple, Generic[R]):
    """The routes that have the very same path."""

    place: int  # of the first among all routes
    loose: Pattern  # in lower case
    routes: list[R]


class Matcher(Generic[R]):
    def __init__(
        self, routes: list[tuple[Pattern, R]], fallback: R, respelt: Callable[[R], R] = lambda route: route
    ) -> None:
        """`respelt` gives what stands for a route that a request matches only in another spelling."""
        exact: dict[Pattern, _Twins[R]] = {}
        for place, (pattern, route) in enumerate(routes):
            exact.setdefault(pattern, _Twins(place, pattern.in_lower_case, [])).routes.append(route)
        self._fallback: _Twins[R] = _Twins(len(routes), Pattern((), rest=True), [fallback])
        self._exact = Router(list(exact.items()), self._fallback)
        # Another spelling may only gain protection.
        enforced = (
            one._replace(routes=[respelt(route) for route in one.routes if route.rules.mode == "enforce"])
            for one in exact.values()
        )
        self._loose = Router([(one.loose, one) for one in enforced if one.routes], self._fallback)
        self._all_in_lower_case = all(pattern == one.loose for pattern, one in exact.items())
        self._by_path: dict[bytes, list[R]] = {}  # a short cut for the paths that are written out
        if not any(pattern.host for pattern in exact):
            for pattern in exact:
                path = b"/" + b"/".join(segment for segment in pattern.segments if isinstance(segment, bytes))
                self._by_path[path] = self._find(None, split_path(path))

    def match(self, request: Request) -> R:
        """The first route for the path. Of several with the very same path, the first that has the method."""
        twins = self._by_path.get(request.path) or self._find(request.host, request.segments)
        return twins[0] if len(twins) == 1 else _by_method(twins, request)

    def match_exactly(self, request: Request) -> R:
        return _by_method(self._exact.match(request.host, request.segments).routes, request)

    def _find(self, host: bytes | None, segments: list[bytes]) -> list[R]:
        """ASP.NET and Express ignore a path's letter case, and Java its ;parameters, so a route does too."""
        exact, path = self._exact.match(host, segments), b"/".join(segments)
        if not exact.place or (self._all_in_lower_case and path == path.lower() and b";" not in path):
            return exact.routes
        loose = self._loose.match(host, [segment.lower() for segment in without_parameters(segments)])
        # A later route that spells out some of an earlier one's paths keeps them.
        keeps_them = exact is not self._fallback and loose.loose.covers(exact.loose)
        return loose.routes if loose.place < exact.place and not keeps_them else exact.routes


def _by_method(twins: list[R], request: Request) -> R:
    method = preflighted_method(request) or request.method
    return next((route for route in twins if method in route.rules.methods), twins[0])


def preflighted_method(request: Request) -> str | None:
    asked = request.fields.get(b"access-control-request-method") if request.method == "OPTIONS" else None
    return asked[0].strip().decode("latin-1") if asked and b"origin" in request.fields else None
