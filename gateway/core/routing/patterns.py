"""Path patterns, and a tree that finds the first matching route at a cost that ignores their number."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import unquote_to_bytes

from gateway.core.http.request import without_parameters

T = TypeVar("T")

_PLACEHOLDER = re.compile(r"([^{}*<>]*)\{([\w-]+)\}([^{}*<>]*)")


class Wildcard(NamedTuple):
    """A segment with a placeholder, which stands for at least one byte."""

    before: bytes = b""
    after: bytes = b""


Segment = bytes | Wildcard


@dataclass(frozen=True)
class Pattern:
    segments: tuple[Segment, ...]
    rest: bool  # ends in /**
    host: bytes | None = None
    names: tuple[str, ...] = field(default=(), compare=False)  # of its placeholders

    def value(self, name: str, segments: list[bytes]) -> bytes | None:
        """What a placeholder stands for in a path that matches, whether exactly or in another spelling."""
        if any(b";" in segment for segment in segments) and not self.matches(segments):
            segments = without_parameters(segments)
        wild = [(place, part) for place, part in enumerate(self.segments) if isinstance(part, Wildcard)]
        for own, (place, part) in zip(self.names, wild, strict=True):
            if own == name:
                return segments[place][len(part.before) : len(segments[place]) - len(part.after)]
        return None

    @property
    def in_lower_case(self) -> "Pattern":
        lower = (
            part.lower() if isinstance(part, bytes) else Wildcard(*map(bytes.lower, part)) for part in self.segments
        )
        return replace(self, segments=tuple(lower))

    def matches(self, segments: list[bytes]) -> bool:
        return _router_of(self).match(self.host, segments)

    def covers(self, other: "Pattern") -> bool:
        """Whether it matches every request that `other` matches."""
        return _router_of(self).covering(other)


@lru_cache(maxsize=256)
def _router_of(pattern: Pattern) -> "Router[bool]":
    return Router([(pattern, True)], False)


def parse_pattern(path: str, host: str | None = None) -> Pattern:
    if not path.startswith("/"):
        raise ValueError(f"a path starts with '/', as in '/v1/charges'; got {path!r}")
    if "?" in path or "#" in path:
        raise ValueError("routes match by host and path alone: leave out the query and fragment")
    parts = [part for part in path.split("/") if part]
    rest = parts[-1:] == ["**"]
    segments: list[Segment] = []
    names = []
    for part in parts[:-1] if rest else parts:
        if match := _PLACEHOLDER.fullmatch(part):
            segments.append(Wildcard(unquote_to_bytes(match[1]), unquote_to_bytes(match[3])))
            names.append(match[2])
        elif set(part) & set("{}*<>") or part.startswith(":"):
            raise ValueError(
                f"{part!r} is not a pattern: write {{name}} for one whole segment or a part of it, once in each, "
                "or a final /** for any rest"
            )
        else:
            decoded = [piece for piece in unquote_to_bytes(part).split(b"/") if piece]
            if b"." in decoded or b".." in decoded:
                raise ValueError("requests are matched with '.' and '..' resolved, so this matches none")
            segments += decoded
    return Pattern(tuple(segments), rest, host.encode() if host else None, tuple(names))


@dataclass(slots=True)
class _Node:
    children: dict[Segment, "_Node"] = field(default_factory=dict)
    shapes: set[tuple[int, int]] = field(default_factory=set)  # the lengths around its wildcards' placeholders
    exact: int | None = None
    rest: int | None = None

    def fitting(self, segment: Segment) -> Iterator["_Node"]:
        """The children that match all that `segment` stands for."""
        if isinstance(segment, bytes):
            if segment in self.children:
                yield self.children[segment]
            start, end, room = segment, segment, len(segment) - 1
        else:
            start, end, room = *segment, len(segment.before) + len(segment.after)
        for before, after in self.shapes:
            fits = before <= len(start) and after <= len(end) and before + after <= room
            if fits and (child := self.children.get(Wildcard(start[:before], end[len(end) - after :]))):
                yield child


class Router(Generic[T]):
    def __init__(self, routes: list[tuple[Pattern, T]], fallback: T) -> None:
        self._targets: list[T] = []
        self._fallback = fallback
        self._roots: dict[bytes | None, _Node] = {}
        for pattern, target in routes:
            self.add(pattern, target)

    def add(self, pattern: Pattern, target: T) -> None:
        node = self._roots.setdefault(pattern.host, _Node())
        for segment in pattern.segments:
            if isinstance(segment, Wildcard):
                node.shapes.add((len(segment.before), len(segment.after)))
            node = node.children.setdefault(segment, _Node())
        if pattern.rest and node.rest is None:
            node.rest = len(self._targets)
        elif not pattern.rest and node.exact is None:
            node.exact = len(self._targets)
        self._targets.append(target)

    def covering(self, pattern: Pattern) -> T:
        """The first route that matches every request that `pattern` matches."""
        return self.match(pattern.host, pattern.segments, open_ended=pattern.rest)

    def match(self, host: bytes | None, segments: list[bytes] | tuple[Segment, ...], open_ended: bool = False) -> T:
        best = none = len(self._targets)
        roots = self._roots
        pending = [(roots[None], 0)] if None in roots else []
        if host is not None and host in roots:
            pending.append((roots[host], 0))
        while pending:
            node, depth = pending.pop()
            if node.rest is not None and node.rest < best:
                best = node.rest
            if depth == len(segments):
                if node.exact is not None and node.exact < best and not open_ended:
                    best = node.exact
            elif node.shapes:
                pending += [(child, depth + 1) for child in node.fitting(segments[depth])]
            elif child := node.children.get(segments[depth]):
                pending.append((child, depth + 1))
        return self._fallback if best == none else self._targets[best]
