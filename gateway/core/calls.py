"""All that the engine knows of a protocol whose requests carry ids of their own. Those are in core/protocols/."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from gateway.core.http.request import Request
from gateway.core.life import Outcome
from gateway.core.problems import Problem
from gateway.core.records import StoredResponse

_DONE = re.compile(rb"data: ?\[DONE\]\s*$")


class Reader(ABC):
    """Follows a response's body as it arrives, to find its last message."""

    streams = False  # its client may have the start of it before the end is known
    passable = 0  # how many bytes that client may have before the key's record is finished
    is_whole = False  # the last message has come, though the body may go on

    @abstractmethod
    def feed(self, chunk: bytes) -> None: ...

    @abstractmethod
    def says(self) -> Outcome | None:
        """Once it is whole, or the body has ended. None if the client has had no answer, and needs one of ours."""


class UntilDone(Reader):
    """A response in no protocol. OpenAI's clients hang up on `[DONE]`, so that waits until the record is finished."""

    streams = True

    def __init__(self) -> None:
        self._size, self._tail = 0, b""

    def feed(self, chunk: bytes) -> None:
        self._size, self._tail = self._size + len(chunk), (self._tail + chunk[-32:])[-32:]
        done = _DONE.search(self._tail)
        self.passable = max(self.passable, self._size - (len(done[0]) if done else 0))

    def says(self) -> Outcome:
        return Outcome.ACTED


class Cancellation(NamedTuple):
    listener: bytes  # of the call that it cancels
    timed_out: bool  # its client will call again, so it is not passed on
    is_certain: bool  # no other client's call can have that listener


class Retold(NamedTuple):
    """What a replay can say about itself."""

    ran_at: float  # in milliseconds
    from_content: bool
    runs_again_in: float | None  # the seconds until an equal request would run; None if that is when the key expires
    was_likely_read: bool  # by a client that was there, though it did not count as delivered
    first_ids: tuple[bytes, ...]


class Call(ABC):
    """One request of such a protocol. It is small, since it may be made in another process."""

    is_protected = True
    tool = ""
    ids: tuple[bytes, ...] = ()  # as JSON
    listener = b""  # names the call among its client's, as a cancellation does
    has_a_new_id = False  # its protocol lets no earlier call have had that listener
    cancels: Cancellation | None = None
    problem: Problem | None = None  # why it can't be passed on
    # Its clients give up without a word. So only a result that is ready this many seconds after the call is delivered.
    patience = inf
    # For this long, an equal call whose client still waits is taken for one that was meant twice.
    twin_window = 0.0
    takes_a_stream = False  # it can be kept waiting with comments in an event stream

    @abstractmethod
    def reader(self, status: int, lines: bytes) -> Reader: ...

    def is_a_promise(self, lines: bytes, body: bytes) -> bool:
        """Whether that response only tells its client where to ask for the result."""
        return False

    @abstractmethod
    def retell(self, response: StoredResponse, about: Retold, *, as_event: bool) -> StoredResponse:
        """Another call's response, as the answer to this one. `as_event` if its event stream has begun."""

    @abstractmethod
    def refusal(self, problem: Problem, request_id: str, *, as_event: bool) -> bytes | None:
        """The body of the gateway's own answer, under status 200. None if it has to be an HTTP error."""


class Compared(NamedTuple):
    """A call as two values of JSON, without what may change between attempts."""

    in_key: Any
    in_fingerprint: Any  # it holds more only where that can't be known to change, or to stay


class Protocol(ABC):
    # It protects some calls whatever their key, so no request that it can't read may pass.
    reads_everything = False

    @abstractmethod
    def read(self, request: Request, message: Any, client: Callable[[], object]) -> Call:
        """`client` gives what tells this request's client from others. Raises ValueError if it is no call."""

    @abstractmethod
    def compared(self, message: Any) -> Compared:
        """It may change `message`."""
