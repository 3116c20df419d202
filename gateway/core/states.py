"""The states of a record, and what a claim makes of the record that it finds.

A stored record is RUNNING, LAPSED or COMPLETED, and has a deadline:

    RUNNING    the lease ends at the deadline
    LAPSED     the outcome is unknown from the deadline on
    COMPLETED  the deadline is when it completed

Whoever first sees a RUNNING record past its deadline makes it LAPSED, with a deadline half a lease
ahead. So after a store outage a living owner renews before anyone is told not to retry.
The Lua scripts of the Redis store say the same, and one contract suite holds both to it.
"""

from enum import IntEnum, StrEnum

RUNNING, LAPSED, COMPLETED = 1, 2, 3


class State(StrEnum):
    IN_FLIGHT = "in_flight"
    UNKNOWN = "unknown"
    COMPLETED = "completed"


class Verdict(IntEnum):
    CLAIMED = 0  # from a peek: it could be claimed
    BUSY = 1
    COMPLETED = 2
    UNKNOWN = 3
    MISMATCH = 4  # the caller's record is of another request
    OTHER_COMPLETED = 5  # the caller guard: the same request, by another caller
    OTHER_UNKNOWN = 6
    WITHDRAWN = 7  # the claim's owner gave up on it before it landed


OWN = {State.IN_FLIGHT: Verdict.BUSY, State.COMPLETED: Verdict.COMPLETED, State.UNKNOWN: Verdict.UNKNOWN}
GUARD = {State.IN_FLIGHT: Verdict.BUSY, State.COMPLETED: Verdict.OTHER_COMPLETED, State.UNKNOWN: Verdict.OTHER_UNKNOWN}


def state_of(phase: int, deadline: float, now: float) -> State:
    if phase == COMPLETED:
        return State.COMPLETED
    return State.UNKNOWN if phase == LAPSED and now >= deadline else State.IN_FLIGHT
