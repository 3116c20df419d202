"""Path patterns, and a tree that finds the first matching route at a cost that ignores their number."""

import re
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from urllib.parse import unquote_to_bytes

T = TypeVar("T")

_PLACEHOLDER = re.compile(r"\{[\w-]+\}")


@dataclass(frozen=True)
class Pattern:
    segments: tuple[bytes | None, ...]  # None is any one segment
    rest: bool  # ends in /**
    host: bytes | None = None

    def covers(self, other: "Pattern") -> bool:
        """Whether this matches every request that `other` matches."""
        if self.host not in (None, other.host) or len(self.segments) > len(other.segments):
            return False
        if not self.rest and (other.rest or len(self.segments) != len(other.segments)):
            return False
        return all(ours in (None, theirs) for ours, theirs in zip(self.segments, other.segments, strict=False))


def parse_pattern(path: str, host: str | None = None) -> Pattern:
    if not path.startswith("/"):
        raise ValueError(f"a path starts with '/', as in '/v1/charges'; got {path!r}")
    if "?" in path or "#" in path:
        raise ValueError("routes match by host and path alone: leave out the query and fragment")
    parts = [part for part in path.split("/") if part]
    rest = parts[-1:] == ["**"]
    segments: list[bytes | None] = []
    for part in parts[:-1] if rest else parts:
        if _PLACEHOLDER.fullmatch(part):
            segments.append(None)
        elif set(part) & set("{}*<>") or part.startswith(":"):
            raise ValueError(
                f"{part!r} is not a pattern: write {{name}} for one whole segment, or a final /** for any rest"
            )
        else:
            decoded = [piece for piece in unquote_to_bytes(part).split(b"/") if piece]
            if b"." in decoded or b".." in decoded:
                raise ValueError("requests are matched with '.' and '..' resolved, so this matches none")
            segments += decoded
    return Pattern(tuple(segments), rest, host.encode() if host else None)


@dataclass(slots=True)
class _Node:
    children: dict[bytes | None, "_Node"] = field(default_factory=dict)
    exact: int | None = None
    rest: int | None = None


class Router(Generic[T]):
    def __init__(self, routes: list[tuple[Pattern, T]], fallback: T) -> None:
        self._targets = [target for _, target in routes] + [fallback]
        self._roots: dict[bytes | None, _Node] = {}
        # Backwards, so that the first of two equal patterns stays.
        for index, (pattern, _) in reversed(list(enumerate(routes))):
            node = self._roots.setdefault(pattern.host, _Node())
            for segment in pattern.segments:
                node = node.children.setdefault(segment, _Node())
            if pattern.rest:
                node.rest = index
            else:
                node.exact = index

    def match(self, host: bytes, segments: list[bytes]) -> T:
        best = len(self._targets) - 1
        roots = self._roots
        pending = [(roots[None], 0)] if None in roots else []
        if host in roots:
            pending.append((roots[host], 0))
        while pending:
            node, depth = pending.pop()
            if node.rest is not None and node.rest < best:
                best = node.rest
            if depth < len(segments):
                if child := node.children.get(segments[depth]):
                    pending.append((child, depth + 1))
                if child := node.children.get(None):
                    pending.append((child, depth + 1))
            elif node.exact is not None and node.exact < best:
                best = node.exact
        return self._targets[best]
