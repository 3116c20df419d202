"""What a response says about whether the upstream acted."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

from mypy_extensions import mypyc_attr

from gateway.core.http.headers import TOKEN, Headers, from_lines, tokens, values_of
from gateway.core.http.request import Request, split_path
from gateway.core.identity import documents
from gateway.core.identity.content import unzip
from gateway.core.identity.documents import Pointer
from gateway.core.life import Outcome
from gateway.core.routing.patterns import Pattern, Router

# The most of a response's body that a rule looks into.
MAX_JUDGED = 64 * 1024

_STATUS = re.compile(r"[2-5](?:[0-9][0-9x]|xx)")
_PORT = re.compile(rb":[0-9]*$")
_CONDITIONS = (b"if-match", b"if-none-match", b"if-unmodified-since")
_ONLY_VALIDATED = re.compile(rb"^precognition: true\s", re.IGNORECASE | re.MULTILINE)
# An empty body takes this much once it is compressed, at most.
_EMPTY_WHEN_ZIPPED = 20
_STATED = {b"acted": Outcome.ACTED, b"not-acted": Outcome.NOT_ACTED}


@dataclass(frozen=True)
class Entry:
    """One entry of `release_on` or `unknown_on`."""

    statuses: range
    header: bytes | None = None  # that the response must have
    has_body: bool = False
    same_path: bool = False
    conditional: bool = False  # the request must have had a precondition
    redirect_to: Pattern | None = None
    content_type: bytes | None = None  # in lower case, and it may end in *
    pointer: Pointer | None = None  # where its JSON body must have a value
    values: frozenset[str] = frozenset()  # and which, if any are given


def parse_statuses(text: str) -> range:
    if not _STATUS.fullmatch(text):
        raise ValueError(f"{text!r} is not a status: write 429, a class such as 4xx or 52x, or 409+retry-after")
    return range(int(text.replace("x", "0")), int(text.replace("x", "9")) + 1)


def parse_entry(text: str) -> Entry:
    status, plus, condition = text.lower().partition("+")
    if plus and not TOKEN.fullmatch(condition):
        raise ValueError(
            f"{text!r} needs a header's name, body, same-path or conditional after the '+', as in 409+retry-after"
        )
    if condition == "body":
        return Entry(parse_statuses(status), has_body=True)
    if condition == "same-path":
        return Entry(parse_statuses(status), same_path=True)
    if condition == "conditional":
        return Entry(parse_statuses(status), conditional=True)
    return Entry(parse_statuses(status), header=condition.encode() or None)


@dataclass(slots=True)
class ResponseToJudge:
    status: int
    lines: bytes
    stated: bytes | None  # its Oncegate-Outcome
    body: bytes | None  # None if it is too large, or no rule asks for it

    @property
    def headers(self) -> Headers:
        return from_lines(self.lines)


@mypyc_attr(serializable=True)
class OutcomeRules:
    def __init__(
        self,
        *,
        release_on: Iterable[Entry],
        unknown_on: Iterable[Entry],
        prefix: list[bytes],
        hosts: frozenset[bytes],
        fenced: bool,
    ) -> None:
        """`prefix` is the path of the upstream's URL, and `hosts` are the names that the gateway has for it."""
        self._fenced = fenced
        self._prefix = prefix
        self._hosts = hosts
        self._by_status: dict[int, list[tuple[Entry, Outcome]]] = {}
        for entries, outcome in ((release_on, Outcome.NOT_ACTED), (unknown_on, Outcome.AMBIGUOUS_RESPONSE)):
            for entry in entries:
                for status in entry.statuses:
                    self._by_status.setdefault(status, []).append((entry, outcome))
        entries_of = [(status, entry) for status, rules in self._by_status.items() for entry, _ in rules]
        self.body_statuses = {status for status, entry in entries_of if entry.pointer or entry.has_body}
        self.reads_json = any(entry.pointer for _, entry in entries_of)

    def judge(self, request: Request, response: ResponseToJudge) -> Outcome:
        """The first that applies: the API's word, a fence's 5xx, a validation, `release_on`, `unknown_on`."""
        if response.stated is not None:
            return _STATED.get(response.stated.lower(), Outcome.AMBIGUOUS_RESPONSE)
        if self._fenced and response.status >= 500:
            return Outcome.AMBIGUOUS_RESPONSE
        if b"recognition" in response.lines and _ONLY_VALIDATED.search(response.lines):
            return Outcome.NOT_ACTED
        # Unpoly's header is a wish. Only an API that varies by it is known to have read it.
        if b"x-up-validate" in request.fields and b"x-up-validate" in tokens(values_of(response.headers, b"vary")):
            return Outcome.NOT_ACTED
        for entry, outcome in self._by_status.get(response.status, ()):
            if self._matches(entry, request, response):
                return outcome
        return Outcome.ACTED

    def _matches(self, entry: Entry, request: Request, response: ResponseToJudge) -> bool:
        if entry.header:
            return bool(values_of(response.headers, entry.header))
        if entry.has_body:
            # Sinatra's json_csrf turns a handler's answer to such a request into this.
            if response.body == b"Forbidden" and b"referer" in request.fields and b"origin" not in request.fields:
                return False
            empty = _EMPTY_WHEN_ZIPPED if values_of(response.headers, b"content-encoding") else 0
            return response.body is None or len(response.body) > empty
        if entry.conditional:
            return any(name in request.fields for name in _CONDITIONS)
        if entry.same_path:
            # Frameworks redirect to the same path to add a slash or to move to https, before any handler runs.
            place = _location(request, response.headers)
            if place is None or place.query not in (b"", unquote_to_bytes(request.query)):  # ?added=7 is a handler's
                return False
            return request.segments in self._readings(place.segments)
        if entry.redirect_to:
            return self._redirects_to(entry.redirect_to, request, response)
        if entry.content_type:
            kinds = (value.partition(b";")[0].strip().lower() for value in values_of(response.headers, b"content-type"))
            return any(fnmatchcase(kind, entry.content_type) for kind in kinds)
        return entry.pointer is None or _has_value(response, entry.pointer, entry.values)

    def _redirects_to(self, pattern: Pattern, request: Request, response: ResponseToJudge) -> bool:
        """Another host's page never counts: a handler that has acted may send its client on to a bank's /login."""
        place = _location(request, response.headers)
        if place is None or (place.host not in self._hosts and place.host not in _hosts_of(request)):
            return False
        router = Router([(pattern, True)], False)
        return any(router.match(None, segments) for segments in self._readings(place.segments))

    def _readings(self, segments: list[bytes]) -> list[list[bytes]]:
        """An API writes its own paths with the upstream's prefix, unless it knows how its clients see them."""
        length = len(self._prefix)
        return [segments, segments[length:]] if length and segments[:length] == self._prefix else [segments]


class _Place(NamedTuple):
    host: bytes
    segments: list[bytes]
    query: bytes


def _location(request: Request, headers: Headers) -> _Place | None:
    locations = values_of(headers, b"location")
    if len(locations) != 1:
        return None
    try:
        base = b"http://%b%b" % (request.host or b"localhost", request.path)
        url = urlsplit(urljoin(base.decode("latin-1"), locations[0].decode("latin-1")))
    except ValueError:
        return None
    if url.scheme not in ("http", "https"):
        return None
    host, path, query = (part.encode("latin-1") for part in (url.netloc.rpartition("@")[2], url.path, url.query))
    return _Place(bare_host(host), split_path(path), unquote_to_bytes(query))


def _hosts_of(request: Request) -> set[bytes]:
    """The names under which the client asked. Only a trusted proxy's X-Forwarded-Host gets this far."""
    return {request.host or b"localhost", *map(bare_host, tokens(request.fields.get(b"x-forwarded-host", ())))}


def bare_host(authority: bytes) -> bytes:
    return _PORT.sub(b"", authority).lower().rstrip(b".")


def _has_value(response: ResponseToJudge, pointer: Pointer, values: frozenset[str]) -> bool:
    body = response.body
    if body and values_of(response.headers, b"content-encoding"):
        body = unzip(body, MAX_JUDGED) or body
    try:
        return all(_counts(value, values) for value in _at(documents.parse(body or b"")[0], pointer))
    except ValueError:
        return False


def _at(value: object, pointer: Pointer) -> list[object]:
    """A `*` stands for every item of a list, as in the answer to a batch."""
    if "*" not in pointer:
        return [documents.lookup(value, pointer)]
    items, rest = documents.lookup(value, pointer[: pointer.index("*")]), pointer[pointer.index("*") + 1 :]
    return [one for item in items for one in _at(item, rest)] if isinstance(items, list) and items else [None]


def _counts(value: object, values: frozenset[str]) -> bool:
    if value is None or value is documents.AMBIGUOUS:
        return False
    return not values or (value if isinstance(value, str) else documents.canonical(value, ()).decode()) in values
