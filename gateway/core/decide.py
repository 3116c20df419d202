"""Every reason to run a keyed request, to make it wait, to replay a response to it, or to refuse it.

`decide` is pure. The engine carries out the step that it names, and then asks again, until the request has its answer.
A step can also fail, as when the store is down. That ends the request with an error, and never leads to a run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from gateway.core.advice.callers import about_callers
from gateway.core.advice.requests import about_a_guests_content, about_an_unclear_status, about_another_request
from gateway.core.callers.matching import GUEST, CallerMatch, may_give_a_session, rewritten_cookies
from gateway.core.digest import digest, key_digest
from gateway.core.errors import messages
from gateway.core.facts import Facts, compare
from gateway.core.identity.fingerprint import Comparison
from gateway.core.identity.keys import is_only_random
from gateway.core.identity.older.callers import guest_digest
from gateway.core.life import State
from gateway.core.problems import Problem
from gateway.core.records import FORMAT, MOST_READ, DecodedRecord, Meta, failures_in
from gateway.core.repeats import Note, overlap_of
from gateway.core.settling import LookupRule

# Whether any route still has the fence that a record was sent under.
HasFence = Callable[[Meta], object]


class Step(Enum):
    RUN = auto()  # claim the key, and send the request if the store finds the key's records unchanged
    WAIT = auto()  # for the record that is in flight
    HOLD = auto()  # with no claim, until the upstream accepts connections
    SETTLE = auto()  # ask a fence or a look-up whether an attempt acted
    READ_OLDER = auto()  # work out what older formats made of the request, and read the key again
    LOAD = auto()  # the record's response
    READ_NOTE = auto()  # about the client of the record's request
    # The rest end the request.
    REPLAY = auto()
    PASS = auto()  # send it with no record, once the note is written
    OWN_ANSWER = auto()  # what its last attempt got, or else `outcome_unknown`
    GIVE_UP = auto()  # it has used up `settle.attempts`
    REFUSE = auto()
    STOP = auto()  # with no answer, since nobody is there to take it


class LastAttempt(Enum):
    """What became of this request's own last attempt."""

    NONE_SENT = auto()
    MAY_HAVE_ACTED = auto()
    NOT_ACTED = auto()  # a fence or a look-up has proven that; a missing record proves nothing
    NOT_ACTED_WITH_ERROR = auto()  # likewise, and the API answered it with an error of its own


@dataclass(slots=True)
class Progress:
    """What the request has done so far, and what it is still able to do."""

    last_attempt: LastAttempt = LastAttempt.NONE_SENT
    attempts: int = 0  # those that have been sent
    token: bytes = b""  # of the last one
    client_left: bool = False
    can_wait: bool = True  # its client is there, and its `wait` is not over
    upstream_down: bool = False
    over_quota: bool = False
    # The tokens of the attempt that it has last asked about, and of one that only a person can settle.
    asked_about: bytes = b""
    needs_a_person: bytes = b""
    has_waited: bool = False  # for another request
    can_run: bool = True  # nothing has been sent to its client yet
    notes: dict[bytes, Note] = field(default_factory=dict)  # those that it has read since the key's records, by name


@dataclass(slots=True)
class Decision:
    step: Step
    reason: str
    record: DecodedRecord | None = None  # the one that it rests on
    problem: Problem | None = None  # the client's answer, under GIVE_UP and REFUSE
    takes_over: DecodedRecord | None = None  # under RUN, an unknown record
    history: Sequence[DecodedRecord] = ()  # under RUN, the released records that the new one carries on from
    overlaps: bool = False  # under RUN, it ends a result that a retry may still come for
    note: bytes = b""  # the name of the one to read or to write
    note_since: int = 0  # as in a Receiver


# A request begins with this as a guess, unless one of the reasons in `_run` may hold. The store grants its claim only
# if the key has no record in its way.
NEW_KEY = Decision(Step.RUN, "no record of the key is in its way")


def decide(facts: Facts, progress: Progress, records: Sequence[DecodedRecord], *, has_fence: HasFence) -> Decision:
    """`records` is what the request's searches have found. Each has the state that it had by the store's clock."""
    rules, last_attempt = facts.rules, progress.last_attempt
    for one in records:
        if one.record.version < FORMAT and not facts.older:
            return Decision(Step.READ_OLDER, "the key has a record of an older format")
    found, match, history = _closest(facts, records)
    state = found.record.state if found else None
    held_until = found.record.expires or 0 if found and facts.identity.from_content else 0

    # With no key from its client, an equal request may be a retry, or may be meant.
    may_be_meant = facts.meta.listener and last_attempt is LastAttempt.NONE_SENT
    if may_be_meant and found and (decision := _unless_a_retry(facts, progress, records, found, history)):
        return decision

    # There is a response. Even a request whose own attempt is in doubt gets it.
    if found and match and state is State.COMPLETED and match.same_request and _may_be_the_caller(facts, match.caller):
        if found.response is None:
            return Decision(Step.LOAD, "the key has a response", found)
        its_own = last_attempt is LastAttempt.MAY_HAVE_ACTED and found.meta.request_id == facts.meta.request_id
        if facts.identity.from_content and facts.caller.guest and not its_own:
            problem = messages.not_for_guests().because(about_a_guests_content())
            problem.held_until = held_until
            return Decision(
                Step.REFUSE, "an equal request has been answered, and neither has a credential", found, problem
            )
        if match.caller.differs or ((facts.caller.guest or found.meta.guest_digest) and not its_own):
            match = replace(match, caller=_after_cookie_rules(facts, found, match.caller))
        if not match.caller.differs:
            if found.response.body is None and not rules.webhook:  # a 410 can end a webhook
                problem = messages.not_stored(found.response.status)
                return Decision(Step.REFUSE, "it has been answered, but that response is not stored", found, problem)
            return Decision(Step.REPLAY, "the same caller has had an answer to the same request", found)

    # The request has been sent. Only a proof lets it be sent again.
    if last_attempt is LastAttempt.MAY_HAVE_ACTED:
        if progress.token != progress.needs_a_person:
            if progress.can_wait or progress.token != progress.asked_about:  # one question is always put
                return Decision(Step.SETTLE, "its attempt got no clear answer, and the API can be asked")
            # A fence or a look-up may have released it just now. An operator's word is no reason to invite a retry.
            if state in (State.IN_FLIGHT, State.UNKNOWN) or any(failures_in(one.meta) for one in history):
                return Decision(Step.REFUSE, "the API has not yet said whether it acted", found, messages.pending())
        return Decision(Step.OWN_ANSWER, "its attempt got no clear answer, and nothing proves that it did not act")
    if last_attempt is LastAttempt.NOT_ACTED_WITH_ERROR:
        return Decision(Step.OWN_ANSWER, "the API has answered it with an error, and did not act")
    if last_attempt is LastAttempt.NOT_ACTED:
        failures = max([progress.attempts, *(failures_in(one.meta) for one in history)])
        if failures >= rules.attempts:
            problem = messages.gave_up() if facts.identity.generated else messages.pending()
            return Decision(Step.GIVE_UP, "the key has used up settle.attempts", problem=problem)
        if progress.client_left:
            return Decision(Step.STOP, "it did not act, and its client has left")

    # Nothing is in its way.
    if not found or not match:
        if len(records) > MOST_READ:
            reason = "too many records of other rules have the key here to tell whether one is this request's"
            return Decision(Step.REFUSE, reason, problem=messages.key_collision())
        run = Decision(Step.RUN, "the key has been released", history=history) if history else NEW_KEY
        return _run(progress, records, run)

    # Another attempt has the key.
    if not match.same_request:
        if state is State.IN_FLIGHT and found.meta.only_validates:
            return _wait(progress, found, "a form with the key is being validated")
        if match.caller.same:
            problem = messages.key_reused().because(about_another_request(facts.request, found.meta))
            return Decision(Step.REFUSE, "the caller has used the key for another request", found, problem)
        reason = "the key has been used here for another request, by a caller who may be the same person"
        return Decision(
            Step.REFUSE, reason, found, messages.key_collision().because(about_callers(facts, found, match))
        )
    if state is State.IN_FLIGHT:
        return _wait(progress, found, "the same request is running")
    if state is State.COMPLETED:
        reason = "the same request has been answered for a caller with other credentials, cookies or headers"
        problem = messages.caller_changed().because(about_callers(facts, found, match))
        problem.held_until = held_until
        return Decision(Step.REFUSE, reason, found, problem)

    # Nobody knows whether that attempt acted.
    token, same_caller = found.record.token, match.caller.same
    if token != progress.needs_a_person and _can_be_settled(facts, found.meta, has_fence, same_caller=same_caller):
        if progress.can_wait or token != progress.asked_about:
            return Decision(Step.SETTLE, "an earlier attempt got no clear answer, and the API can be asked", found)
        return Decision(Step.REFUSE, "the API has not yet said whether it acted", found, messages.pending())
    # Nothing but its fence can make a fenced key safe to send again, and an erased key stays used.
    if same_caller and rules.retry_unknown and not found.meta.fenced and not found.meta.erased:
        reason = "an earlier attempt may have acted, but the route has on_unknown: retry"
        return _run(progress, records, Decision(Step.RUN, reason, takes_over=found, history=history))
    problem = messages.unknown(
        will_retry=False, status=found.record.status if same_caller else 0, held_until=held_until
    )
    problem.diagnosis = about_an_unclear_status(found.record.status)
    return Decision(Step.REFUSE, "an earlier attempt may have acted, and a person must decide", found, problem)


def without_retry(progress: Progress, problem: Problem) -> Problem:
    """For a generated key. A client's own retry would get a new one, and so nothing would hold it back."""
    unclear = problem.code in ("upstream_timeout", "outcome_unknown", "outcome_pending")
    if progress.last_attempt is LastAttempt.NOT_ACTED and not unclear:
        return messages.gave_up()
    if unclear or (progress.last_attempt is LastAttempt.MAY_HAVE_ACTED and problem.retry):
        return messages.keyless_unknown(timed_out=problem.code == "upstream_timeout")
    return problem


def _run(progress: Progress, records: Sequence[DecodedRecord], run: Decision) -> Decision:
    """`run`, unless the request can't be sent just now."""
    for one in records:
        # A new record would hide the key from the older gateway, which could then not store its response.
        if one.record.version < FORMAT and one.record.state is State.IN_FLIGHT:
            return _wait(progress, one, "a gateway of an older version is working on the key")
    if not progress.can_run:
        return Decision(Step.REFUSE, "its answer began while it waited", None, messages.first_did_not_act())
    if progress.over_quota:
        return Decision(Step.REFUSE, "the store is nearly full, and this caller adds most", None, messages.over_quota())
    if progress.upstream_down:
        return Decision(Step.HOLD, "the upstream accepts no connections")
    return run


def _unless_a_retry(
    facts: Facts,
    progress: Progress,
    records: Sequence[DecodedRecord],
    found: DecodedRecord,
    history: list[DecodedRecord],
) -> Decision | None:
    """None if the request is to be taken for a retry of `found`. Only a key that is made from content comes here."""
    record, identity, notes, listener = found.record, facts.identity, progress.notes, found.meta.listener
    if record.state is State.IN_FLIGHT:
        if identity.first_try:
            return Decision(Step.PASS, "it is a first try, beside an equal one", found, note=overlap_of(listener))
        if not identity.call or progress.has_waited or record.age > identity.call.twin_window * 1000:
            return None
        if listener not in notes:
            return Decision(Step.READ_NOTE, "an equal call has just begun", found, note=listener)
        if notes[listener]:
            return None
        return Decision(
            Step.REFUSE, "an equal call has just begun, and its client waits", found, messages.repeated_at_once()
        )

    # A result is delivered if its client was there when it was ready, and has not said since that it had given up.
    if record.state is State.COMPLETED and found.response is None:
        return Decision(Step.LOAD, "the key has a response", found)
    if (receiver := found.response.delivered_to if found.response else None) and receiver.listener not in notes:
        reason = "the result of an equal request may have been delivered"
        return Decision(Step.READ_NOTE, reason, found, note=receiver.listener, note_since=receiver.since)
    delivered = receiver is not None and receiver.is_sure and not notes[receiver.listener]
    if identity.first_try:
        run = Decision(Step.RUN, "it is a first try", history=[*history, found], overlaps=not delivered)
        return _run(progress, records, run)
    keep = (facts.rules.keep_delivered or 0) * 1000
    # One that has waited for it is a duplicate. But where retries say so, it is another's, whose own try has failed.
    is_over = (not keep or record.age >= keep) and (not progress.has_waited or facts.rules.identity.retry_count)
    if delivered and is_over:
        if progress.client_left:  # it may be an old retry, which a later one has overtaken
            return Decision(Step.STOP, "the result of an equal request has been delivered, and its own client has left")
        reason = "the result of an equal request has been delivered, so this one is meant"
        return _run(progress, records, Decision(Step.RUN, reason, history=[*history, found]))
    if facts.rules.identity.retry_count and record.state is State.COMPLETED:
        if not found.meta.overlapped and overlap_of(listener) not in notes:
            return Decision(Step.READ_NOTE, "equal requests may have overlapped", found, note=overlap_of(listener))
        if found.meta.overlapped or notes[overlap_of(listener)]:
            return Decision(Step.REFUSE, "it may be the retry of another equal request", found, messages.overlapped())
    return None


def _wait(progress: Progress, running: DecodedRecord, reason: str) -> Decision:
    if progress.can_wait:
        return Decision(Step.WAIT, reason, running)
    return Decision(Step.REFUSE, f"{reason}, and it can wait no longer", running, messages.in_progress())


def _closest(
    facts: Facts, records: Sequence[DecodedRecord]
) -> tuple[DecodedRecord | None, Comparison | None, list[DecodedRecord]]:
    """Of the records in the request's way, the one most like it. Also the released ones that would have been."""
    found, best, history = None, None, []
    for one in records:
        match = compare(facts, one)
        if not _is_in_the_way(facts, one, match):
            continue
        if one.record.state is State.RELEASED:
            history.append(one)
        elif best is None or _closeness(match) > _closeness(best):
            found, best = one, match
    return found, best, history


def _closeness(match: Comparison) -> tuple[bool, ...]:
    return match.same_request and match.caller.same, match.same_address, match.same_id, match.same_request


def _is_in_the_way(facts: Facts, stored: DecodedRecord, match: Comparison) -> bool:
    if not match.same_id:
        # It may be the same person's, with a new token. So a key runs once on its endpoint, whoever sends it.
        return match.same_endpoint and match.same_qualifiers and not match.caller.independent
    # A 307 tells a client to send its request, key and all, to another endpoint. Stable callers are found by their id
    # alone, so theirs would not be found there once this record had expired.
    redirected = stored.record.status == 307 and stored.record.state is State.COMPLETED and stored.record.version > 2
    return match.same_endpoint or not redirected or facts.rules.caller.stable


def _may_be_the_caller(facts: Facts, caller: CallerMatch) -> bool:
    """Many frameworks give the session cookie a new value in each response. Only one person has a random key."""
    if not caller.comparable or not caller.differs:
        return caller.comparable
    return all(field.place == "cookie" for field in caller.differs) and facts.identity.random


def _after_cookie_rules(facts: Facts, found: DecodedRecord, caller: CallerMatch) -> CallerMatch:
    """The cookies that the stored response sets can show that two callers are one, or that they must be kept apart."""
    assert found.response
    rule = facts.rules.caller
    if caller.differs:
        rewritten = rewritten_cookies(facts.caller, found.response.headers, observed=facts.rules.mode == "observe")
        return replace(caller, differs=[field for field in caller.differs if field not in rewritten])
    # Two guests may pick the same key, and must not share a session.
    if rule.kind == "credentials" and _may_be_another_guest(facts, found):
        return replace(caller, differs=[GUEST]) if may_give_a_session(found.response.headers, rule) else caller
    return caller


def _may_be_another_guest(facts: Facts, found: DecodedRecord) -> bool:
    identity, address = facts.identity, found.meta.guest_digest
    if found.record.version < FORMAT:
        return bool(address) and address != guest_digest(facts.request, key_digest(identity.key))
    return not is_only_random(identity.key)


def _can_be_settled(facts: Facts, unknown: Meta, has_fence: HasFence, *, same_caller: bool) -> bool:
    """A fence settles for anyone. A look-up runs only for a request that would get the replay."""
    if unknown.fenced:
        return bool(has_fence(unknown))
    rule, identity = facts.rules.settle, facts.identity
    if not (same_caller and isinstance(rule, LookupRule) and identity.lookup):
        return False
    return unknown.lookup_digest == digest(identity.lookup_values) or (unknown.lookup_digest is None and rule.covered)
