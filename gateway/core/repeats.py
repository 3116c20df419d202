"""What is noted about a request whose key is made from its content, so that a retry can be told from a meant repeat."""

from enum import IntEnum

from gateway.core.digest import digest
from gateway.core.records import Record


class Note(IntEnum):
    NONE = 0
    GAVE_UP = 1  # its client has timed out or hung up, so the result did not reach it
    STOPPED = 2  # its client has cancelled it, and the upstream has been told
    OVERLAPPED = 3  # an equal first try ran beside it, so a retry may be that one's


def note_in(found: Record | None, since: float) -> Note:
    """Of a note's record. One from before `since`, by the store's clock, is about an earlier call with the same id."""
    if not found or found.created < since:
        return Note.NONE
    return Note(found.status or Note.GAVE_UP)  # it has no status until it is fully written


def overlap_of(listener: bytes) -> bytes:
    """The name of that note. Those about its client have the listener's own."""
    return digest(listener, "overlap")
