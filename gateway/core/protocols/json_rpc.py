"""JSON-RPC over HTTP. A call's `id` only pairs it with its response, so a retry has another, and needs it back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from gateway.core.calls import Call, Compared, Protocol, Reader, Retold
from gateway.core.http.headers import from_lines, to_lines, values_of, without
from gateway.core.http.request import Request
from gateway.core.identity import documents
from gateway.core.identity.content import unzip
from gateway.core.life import Outcome
from gateway.core.problems import KINDS, Problem
from gateway.core.protocols import event_streams
from gateway.core.records import StoredResponse

# A message's members, each as it was written.
Members = dict[str, Raw]

_MEMBERS = frozenset(("jsonrpc", "id", "method", "params"))
_MAX_BATCH = 1000
_MAX_UNZIPPED = 64 * 1024 * 1024
_OF_THE_OLD_BODY = {b"content-length", b"content-encoding", b"content-digest", b"content-md5", b"etag"}
_decode_members = msgspec.json.Decoder(Members | list[Members]).decode
_encode = msgspec.json.encode


@dataclass(frozen=True)
class JsonRpc(Protocol):
    def read(self, request: Request, message: Any, client: Callable[[], object]) -> Call:
        return JsonRpcCall(messages_in(message), is_batch=isinstance(message, list))

    def compared(self, message: Any) -> Compared:
        for one in message if isinstance(message, list) else (message,):
            if "id" in one:
                one["id"] = None  # that it has one still counts, since a notification gets no answer
        return Compared(message, message)


def messages_in(message: Any) -> list[dict[str, Any]]:
    """Raises ValueError unless every server would read the same methods in it."""
    messages = message if isinstance(message, list) else [message]
    if not 0 < len(messages) <= _MAX_BATCH:
        raise ValueError(f"a batch has 1 to {_MAX_BATCH:,} messages")
    for one in messages:
        if not isinstance(one, dict):
            raise ValueError("a message is a JSON object")
        refuse_other_readings(one, _MEMBERS)
        if not isinstance(one.get("method"), str) and ("method" in one or not one.keys() & {"result", "error"}):
            raise ValueError("a message has a method, a result or an error")
        if isinstance(one.get("id"), dict | list | bool):
            raise ValueError("an id is a string or a number")
    return messages


def refuse_other_readings(members: dict[str, Any], names: frozenset[str]) -> None:
    """Servers differ in which of two equal names counts, and Go's take `Name` for `name`."""
    for name, value in members.items():
        if value is documents.AMBIGUOUS or (name not in names and name.casefold() in names):
            raise ValueError(f"the member {name[:40]!a} is repeated or misspelt, so servers could read it in two ways")


class JsonRpcCall(Call):
    def __init__(self, messages: list[dict[str, Any]], *, is_batch: bool) -> None:
        self.is_batch = is_batch
        self.ids = tuple([documents.encode(one["id"]) for one in messages if "id" in one and "method" in one])
        if is_batch and len(set(self.ids)) < len(self.ids):
            raise ValueError("each call of a batch has an id of its own")

    def reader(self, status: int, lines: bytes) -> Reader:
        return _Responses(self, status, lines)

    def outcome_of(self, response: Members) -> Outcome:
        """No error code shows that nothing happened, since handlers raise them too."""
        return Outcome.ACTED

    def retell(self, response: StoredResponse, about: Retold, *, as_event: bool) -> StoredResponse:
        responses = list(responses_in(response.lines, response.body or b""))
        if not responses or not self.ids:
            return response
        if self.is_batch:
            first_ids = about.first_ids or [one["id"] for one in responses]  # none are kept for a batch of one
            own = dict(zip(map(_id_of, first_ids), self.ids, strict=False))
            responses = [one | {"id": Raw(own.get(_id_of(one["id"]), one["id"]))} for one in responses]
            body = _encode(responses)
        else:
            body = _encode(self.retold(responses[-1] | {"id": Raw(self.ids[0])}, about))
        if as_event or event_streams.is_a_stream(response.lines):
            body = event_streams.event(body)
        headers = [*without(response.headers, self.not_replayed), (b"Content-Length", b"%d" % len(body))]
        return StoredResponse(response.status, to_lines(headers), body)

    not_replayed = _OF_THE_OLD_BODY

    def retold(self, response: Members, about: Retold) -> dict[str, Any]:
        return response

    def refusal(self, problem: Problem, request_id: str, *, as_event: bool) -> bytes | None:
        if not self.ids or (problem.code == "caller_unverified" and not as_event):  # a 401 starts a client's sign-in
            return None
        answers = [{"jsonrpc": "2.0", "id": Raw(one), **self.refused(problem, request_id)} for one in self.ids]
        body = documents.encode(answers if self.is_batch else answers[0])
        return event_streams.event(body) if as_event else body

    def refused(self, problem: Problem, request_id: str) -> dict[str, Any]:
        """The error's code is the HTTP status that it would have had, which is outside the reserved ones."""
        data = {"code": problem.code, "retry": problem.retry, "request_id": request_id}
        return {"error": {"code": KINDS[problem.code].status, "message": problem.detail, "data": data}}


class _Responses(Reader):
    def __init__(self, call: JsonRpcCall, status: int, lines: bytes) -> None:
        self._call, self._status, self._lines = call, status, lines
        self._awaited = set(map(_id_of, call.ids))
        self._outcome = Outcome.ACTED
        self._chunks: list[bytes] = []
        self._can_resume = False
        self.streams = event_streams.is_a_stream(lines)
        self._splitter = event_streams.Splitter() if self.streams else None

    def feed(self, chunk: bytes) -> None:
        if not self._splitter:
            self._chunks.append(chunk)
            return
        for event in self._splitter.feed(chunk):
            if not self.is_whole:
                self._can_resume |= event.has_id
                self._take(event.data)
                self.passable = self.passable if self.is_whole else event.end

    def _take(self, data: bytes) -> None:
        for response in _responses(data):
            if (found := _id_of(response["id"])) in self._awaited:
                self._awaited.remove(found)
                self._outcome, self.is_whole = self._call.outcome_of(response), not self._awaited

    def says(self) -> Outcome | None:
        if self._chunks:
            self._take(_unzipped(self._lines, b"".join(self._chunks)))
        if not self._awaited:
            return self._outcome
        # The server's own HTTP error passes as it is. So does a stream that it has closed for its client to resume.
        return Outcome.AMBIGUOUS_RESPONSE if self._status >= 300 or self._can_resume else None


def _responses(data: bytes) -> Iterator[Members]:
    """A server's own requests to its client have ids too, but also a method."""
    try:
        found = _decode_members(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return
    for one in found if isinstance(found, list) else (found,):
        if "id" in one and "method" not in one and ("result" in one or "error" in one):
            yield one


def responses_in(lines: bytes, body: bytes) -> Iterator[Members]:
    if not event_streams.is_a_stream(lines):
        return _responses(_unzipped(lines, body))
    return (one for event in event_streams.Splitter().feed(body) for one in _responses(event.data))


def _unzipped(lines: bytes, body: bytes) -> bytes:
    if body[:1] != b"{" and values_of(from_lines(lines), b"content-encoding"):
        return unzip(body, _MAX_UNZIPPED) or body
    return body


def _id_of(written: bytes | Raw) -> object:
    """By value, since a server may write it another way."""
    try:
        value = msgspec.json.decode(written)
    except (msgspec.DecodeError, UnicodeError):
        return bytes(written)
    return bytes(written) if isinstance(value, dict | list) else value
