"""A record's life: its states, who may change it, and what the outcome of an attempt does to it.

"At most once" follows from this file and decide.py:

1. A request is sent only after `decide` has said RUN, and the store has granted the claim on the very records that
   `decide` saw.
2. `decide` says RUN only if no record stands in the request's way. The one exception is a takeover, which a route must
   ask for with `on_unknown: retry`.
3. The owner of a record releases it only if the request was not sent, if the upstream says that it did not act, or if
   the key is one that the gateway made for this request alone (EFFECTS). Otherwise the record stays until it expires,
   or until an operator, a fence or a look-up settles it (OPERATOR_MAY).
4. A request that has been sent is sent again only with a proof that this very attempt did not act.
"""

from enum import StrEnum, auto
from typing import NamedTuple

from gateway.core.http.forwarding import Delivery


class State(StrEnum):
    IN_FLIGHT = auto()
    UNKNOWN = auto()
    COMPLETED = auto()
    RELEASED = auto()  # it only keeps the key's history, and is in no request's way


# A store keeps a phase and a deadline, from which the state follows.
RUNNING = 1  # the lease ends at the deadline
LAPSED = 2  # the outcome is unknown from the deadline on
COMPLETED = 3  # the deadline is when it completed
RELEASED = 5  # the deadline is when it was released
UNFINISHED = (RUNNING, LAPSED)


def state_of(phase: int, deadline: float, now: float) -> State:
    if phase == COMPLETED:
        return State.COMPLETED
    if phase == RELEASED:
        return State.RELEASED
    return State.UNKNOWN if phase == LAPSED and now >= deadline else State.IN_FLIGHT


def has_just_lapsed(phase: int, deadline: int, *, lease: int, now: int) -> bool:
    """Whether whoever sees the record now must make it LAPSED, with a deadline half a lease ahead.

    That grace lets a living owner renew after a store outage, before anyone is told not to retry. A deadline that no
    lease could have set also starts it: the clock has stepped back.
    """
    return (phase == RUNNING and deadline <= now) or (phase in UNFINISHED and deadline > now + 2 * lease)


class Change(StrEnum):
    RENEW = auto()  # it is in flight, for one more lease
    COMPLETE = auto()
    ABANDON = auto()  # it is unknown at once
    RELEASE = auto()
    ERASE = auto()  # it stays in its state, without its response and its labels


# Whoever has a record's token owns it, and may make any change until it is completed or released. That holds for an
# unknown record too, since its owner may only have been frozen, or cut off from the store.
# Anyone else may make these, and only to a record that is still as they saw it.
OPERATOR_MAY: dict[State, set[Change]] = {
    State.IN_FLIGHT: set(),
    State.UNKNOWN: {Change.COMPLETE, Change.RELEASE, Change.ERASE},
    State.COMPLETED: {Change.RELEASE, Change.ERASE},  # and an operator may correct a response that an operator gave
    State.RELEASED: set(),
}


class Outcome(StrEnum):
    """How an attempt has ended."""

    NOT_SENT = auto()
    NOT_ACTED = auto()  # the response says so: `release_on`
    ACTED = auto()  # any other response, heard to its end
    AMBIGUOUS_RESPONSE = auto()  # it may be a proxy's or a timeout's, while the handler runs on: `unknown_on`
    NO_RESPONSE = auto()  # it may have been sent, and no whole response came


class Effect(NamedTuple):
    usual: Change
    after_takeover: Change  # never RELEASE: the attempt before this one may still have acted
    for_generated_key: Change  # never COMPLETE: nobody could ask for the response
    logged_as: str


EFFECTS = {
    # Outcome                          usual            after a takeover for a generated key
    Outcome.NOT_SENT:           Effect(Change.RELEASE,  Change.ABANDON,  Change.RELEASE, "upstream_unreachable"),
    Outcome.NOT_ACTED:          Effect(Change.RELEASE,  Change.ABANDON,  Change.RELEASE, "released"),
    Outcome.ACTED:              Effect(Change.COMPLETE, Change.COMPLETE, Change.RELEASE, "executed"),
    Outcome.AMBIGUOUS_RESPONSE: Effect(Change.ABANDON,  Change.ABANDON,  Change.ABANDON, "outcome_unknown"),
    Outcome.NO_RESPONSE:        Effect(Change.ABANDON,  Change.ABANDON,  Change.ABANDON, "outcome_unknown"),
}  # fmt: skip


def outcome_of(delivery: Delivery, response_says: Outcome | None) -> Outcome:
    """`response_says` is None until enough of a response has come to tell."""
    if delivery is Delivery.NOT_SENT:
        return Outcome.NOT_SENT
    return response_says or Outcome.NO_RESPONSE


def change_for(outcome: Outcome, *, takeover: bool, generated: bool) -> Change:
    effect = EFFECTS[outcome]
    if takeover:
        return effect.after_takeover
    return effect.for_generated_key if generated else effect.usual
