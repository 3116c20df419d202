"""What a record holds, and what the engine hands to a store. Times are in milliseconds."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gateway.core.http.headers import Headers, from_lines
from gateway.core.life import Change, State

FORMAT = 4
# A fingerprint is a digest of the endpoint, and then one of the request.
ENDPOINT_SIZE = 8
NO_ID_SCHEME = bytes(8)
# A read gives all the records that it finds, or else more than this many.
MOST_READ = 32

# No owner has one of these tokens. They say who has given a record its response, or that it has been released.
TOKEN_OF = {"operator": bytes(12), "fence": b"\1" * 12, "lookup": b"\2" * 12}
SETTLED_BY = {token: name for name, token in TOKEN_OF.items()}
NO_TOKEN = b"\xff" * 12

_HISTORY_KEPT = 5


class Ref(msgspec.Struct, frozen=True, gc=False):
    """Where a record is."""

    namespace: str
    key: bytes  # the key's digest
    id: bytes  # which of that key's records


class Record(msgspec.Struct, frozen=True, gc=False, kw_only=True):
    """As a store has read it, at one moment of its own clock."""

    ref: Ref
    version: int  # its format; 0 if it can't be read
    state: State
    fingerprint: bytes
    id_scheme: bytes  # how its id was made; records of one scheme that have different ids are independent
    token: bytes  # proves who owns it
    created: float
    since: float  # when it got its state
    status: int
    meta: bytes  # an encoded Meta
    payload: bytes | None = None  # its sealed response, if that was asked for or is small
    expires: float | None = None
    age: float = 0  # how long ago `since` was
    grace: float = 0  # how long until a lapsed lease counts as unknown; 0 if it has not lapsed

    @property
    def revision(self) -> bytes:
        """It stays the same while a lease is renewed, and changes with anything else."""
        since = 0 if self.state is State.IN_FLIGHT else self.since
        return b"%b%b%b %d %b" % (self.ref.id, self.token, self.state.encode(), since, self.meta)


class FenceContext(msgspec.Struct, array_like=True, gc=False):
    """The fence that a request was sent under, and what the API saw of its host."""

    id: bytes
    host: bytes
    forwarded_host: bytes
    scheme: bytes
    upstream: tuple[bytes, ...] = ()  # some of FenceRule.upstream; format 2 has none


class HistoryEntry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """An earlier attempt, in a key's history."""

    at: int
    by: str  # operator, fence or lookup
    was: State
    status: int
    request_id: str
    failures: int  # how many attempts in a row a fence or a look-up has released, with this one


class Meta(msgspec.Struct, array_like=True, gc=False, omit_defaults=True):
    """What a record says of its request. A store never looks inside."""

    key: str
    route: str
    method: str
    path: str
    request_id: str
    ttl: int
    # Format 1 ends here.
    caller: bytes = b""  # a short digest, by which an operator finds one caller's keys
    fields: dict[bytes, bytes] = {}  # a digest of each of the caller's fields
    labels: dict[str, str] = {}
    fenced: FenceContext | None = None
    lookup_digest: bytes | None = None  # a digest of the values of its look-up
    erased: bool = False
    # Format 2 ends here.
    guest_digest: bytes = b""  # only in format 3, which told guests apart by their address and program
    # Format 3 ends here.
    caller_rule: bytes = b""  # the digest of the rule that was in force
    qualifiers: dict[bytes, bytes] = {}  # as in Identity
    address: bytes = b""  # its host, if that is an address which its route names
    leeway: tuple[bytes, ...] = ()  # as in IdentityRule
    as_sent: bytes = b""
    history: tuple[HistoryEntry, ...] = ()
    erased_token: bytes = b""  # the token that it had until it was erased, by which a fence knows the attempt
    only_validates: bool = False  # so it will most likely release the key
    listener: bytes = b""  # names its client in notes, where a delivered result ends the key (core/repeats.py)
    overlapped: bool = False  # it has ended another's kept result, whose retry must not get this one
    call_ids: tuple[bytes, ...] = ()  # of a batch


class Receiver(NamedTuple):
    """The client that was there when a result was ready."""

    listener: bytes
    since: int  # notes about it count from this many milliseconds after the record was created
    is_sure: bool = True  # or else it may have given up without a word, and the result is not delivered


class StoredResponse(msgspec.Struct, array_like=True, gc=False, omit_defaults=True):
    status: int
    lines: bytes  # its headers
    body: bytes | None  # None if it was too large to keep, or has been erased
    delivered_to: Receiver | None = None

    @property
    def headers(self) -> Headers:
        return from_lines(self.lines)


class DecodedRecord(msgspec.Struct, gc=False):
    """A record, decoded."""

    record: Record
    meta: Meta
    response: StoredResponse | None = None  # None until it has been opened


class Search(msgspec.Struct, frozen=True, gc=False):
    """Which of a key's records matter to a request, among those of one format.

    They are the one with this id, and those on this fingerprint's endpoint that have another id scheme.
    """

    version: int
    record_id: bytes
    fingerprint: bytes
    id_scheme: bytes


class Update(msgspec.Struct, frozen=True, gc=False):
    """A change to a record. What is left empty stays as it is."""

    change: Change
    status: int = 0
    payload: bytes = b""
    ttl: int = 0  # of a completed record
    keep_until: int = 0  # a completed record lives at least this long, and a released one just this long
    token: bytes = b""
    meta: bytes = b""


REMOVE = Update(Change.RELEASE)


class Claim(msgspec.Struct, frozen=True, gc=False, kw_only=True):
    """A new record, to be written if its searches still find just what is `expected`."""

    ref: Ref
    fingerprint: bytes
    id_scheme: bytes
    token: bytes
    lease: int
    unknown_ttl: int
    meta: bytes
    searches: tuple[Search, ...]
    expected: Sequence[Record] = ()
    replaces: Sequence[Record] = ()  # those of them that go
    takes_over: Record | None = None  # the unknown one among these, whose status and time of creation it keeps
    release_update: Update = REMOVE  # how to release it, so that the history which it has taken on stays
    needs_age: bool = False  # otherwise a completed record in its way may come without one


encode = msgspec.msgpack.Encoder().encode


def leaving_history(meta: Meta, keep_until: float) -> Update:
    """Releases a record, and leaves what `keys show` and the next attempt need of it."""
    rest = replace(meta, labels={}, fenced=None, lookup_digest=None, erased=False, erased_token=b"")
    return Update(Change.RELEASE, keep_until=int(keep_until), token=NO_TOKEN, meta=encode(rest))


def release_update(record: Record, meta: Meta, *, by: str, at: int) -> Update:
    """How an operator, a fence or a look-up releases a record."""
    failures = 0 if by == "operator" else failures_in(meta) + 1
    entry = HistoryEntry(at, by, record.state, record.status, meta.request_id, failures)
    return leaving_history(replace(meta, history=(*meta.history, entry)[-_HISTORY_KEPT:]), record.expires or 0)


def failures_in(meta: Meta) -> int:
    return meta.history[-1].failures if meta.history else 0
