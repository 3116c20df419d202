"""What the engine and the operators' tools may ask of a store. A store keeps records, and knows no rule.

Every operation is atomic and reads the store's clock. Whichever finds a lease that has run out starts its grace.
Times are in milliseconds.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from enum import StrEnum, auto
from typing import NamedTuple

import msgspec

from gateway.core.life import State
from gateway.core.records import Claim, Record, Ref, Search, Update

# A read may bring back a response up to this size. Larger ones are loaded a few at a time.
INLINE = 64 * 1024
# A call that may carry a large response gets this many times store.timeout, on a connection of its own.
LARGE_TIMEOUTS = 5
# Longer than TCP goes on retransmitting a claim whose connection was given up.
WITHDRAWN_FOR = 20 * 60 * 1000


def observed(namespace: str) -> str:
    """Where `mode: observe` keeps its records. No configured namespace can have this name."""
    return f"{namespace}~observe"


def notes_of(namespace: str) -> str:
    """Where engine/notes.py keeps its records."""
    return f"{namespace}~notes"


class StoreUnavailable(Exception):
    """The operation failed. Unless `maybe_applied` is false, it may have taken effect, or still may."""

    def __init__(self, reason: str, maybe_applied: bool = True) -> None:
        super().__init__(reason)
        self.maybe_applied = maybe_applied


class Unreadable(StoreUnavailable):
    """A record that exists but can't be read. It is never taken for absent."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, maybe_applied=False)


class StoreRefused(StoreUnavailable):
    """The store can't keep the promise as it is set up. Waiting won't mend it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, maybe_applied=False)


class Result(StrEnum):
    """What became of a change to a record."""

    DONE = auto()
    REFUSED = auto()  # it has had no effect, and never will
    IN_DOUBT = auto()  # it may have been written, or may still be


async def result_of(change: Awaitable[bool]) -> tuple[Result, StoreUnavailable | None]:
    """Of `overrule`, with the store's failure if there was one."""
    try:
        return Result.DONE if await change else Result.REFUSED, None
    except StoreUnavailable as error:
        return Result.IN_DOUBT if error.maybe_applied else Result.REFUSED, error


class ClaimResult(msgspec.Struct, frozen=True, gc=False):
    granted: bool
    records: list[Record] = []  # if it was not: what its searches find now


GRANTED = ClaimResult(granted=True)


def unreadable_record(ref: Ref) -> Record:
    """Stands for one that is damaged or of a newer format. `overrule` can remove it."""
    return Record(
        ref=ref, version=0, state=State.UNKNOWN, fingerprint=b"", id_scheme=b"", token=b"", created=0, since=0,
        status=0, meta=b"",
    )  # fmt: skip


class Census(NamedTuple):
    unknown: int
    oldest: float  # the age of the oldest unknown record


class Vitals(msgspec.Struct, frozen=True):
    refusal: str | None = None  # why it takes no new keys, though it answers
    beats: dict[int, int] = {}  # a counter in each of its parts, which only goes back if records are lost
    evicted: dict[str, int] = {}  # how many keys each server has evicted


MaySkip = Callable[[Record], bool]


class Store(ABC):
    @property
    def fullness(self) -> float | None:
        """From 0 to 1, as of a few seconds ago. None where the store can't tell."""
        return None

    @property
    def missing_replicas(self) -> int:
        """Of the primary that has lost the most, as of a few seconds ago."""
        return 0

    @property
    def lost_connections(self) -> int:
        """Only after losing one can it have come back older."""
        return 0

    @property
    def unchecked(self) -> list[str]:
        """What it could not find out about its server, once it is open, with what the operator should see to."""
        return []

    def part_of(self, ref: Ref) -> Hashable:
        """Equal for keys that are on one server, and so fail together."""
        return None

    @abstractmethod
    async def open(self) -> None:
        """Raises StoreRefused for a store that is unfit. After StoreUnavailable, it may still be used."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def read(self, ref: Ref, searches: tuple[Search, ...]) -> Awaitable[list[Record]]:
        """The living records of `ref`'s key that the searches find, and some of its older formats if it has any.

        A released record is found only by its id, or as its key's first. No search walks its own id scheme.
        """

    @abstractmethod
    def claim(self, claim: Claim) -> Awaitable[ClaimResult]:
        """Repeats the read, and writes the new record only if that finds what the claim has seen."""

    @abstractmethod
    def update(self, ref: Ref, token: bytes, update: Update) -> Awaitable[bool]:
        """Changes a record that has this token, and is in flight or unknown. A repeated completion is also True."""

    @abstractmethod
    def withdraw(self, claim: Claim, update: Update) -> Awaitable[bool]:
        """Like `update`, for a claim that got no answer. It also refuses that claim if it lands after this."""

    @abstractmethod
    def overrule(self, seen: Record, update: Update) -> Awaitable[bool]:
        """Changes a record without its token, unless it is in flight or has changed. Read this with `result_of`."""

    @abstractmethod
    def load(self, ref: Ref) -> Awaitable[Record | None]:
        """A record with its payload, however large."""

    @abstractmethod
    async def find(self, namespace: str, key: bytes) -> list[Record]:
        """Every record of a key."""

    @abstractmethod
    def scan(self, namespace: str, state: State | None, may_skip: MaySkip | None = None) -> AsyncIterator[Record]:
        """Records in no order: at least those in `state`. Running and unknown ones cost no full scan.

        A store may show `may_skip` a completed record that lacks `expires`, and leave it out if that says so.
        """

    async def scrub(self) -> None:  # noqa: B027
        """Removes what the store's own files still have of erased records, where it can."""

    @abstractmethod
    async def sweep(self, namespace: str) -> Census:
        """Notices lapsed leases and drops what has expired."""

    async def has_beats(self, namespace: str) -> bool:
        """Whether `vitals` has lately been called for it, by any gateway."""
        return False

    @abstractmethod
    async def vitals(self, namespace: str) -> Vitals:
        """Raises each beat by one."""
