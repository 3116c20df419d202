"""What `decide` may never say, whatever it is told."""

import itertools

import pytest

from gateway.config.routing import plans
from gateway.config.schema import Settings
from gateway.core.admission import admit
from gateway.core.decide import LastAttempt, Progress, Step, decide
from gateway.core.facts import facts_of
from gateway.core.http.request import Head, Peer, parse_request
from gateway.core.life import State
from gateway.core.records import FORMAT, MOST_READ, DecodedRecord, HistoryEntry, Record, Ref, StoredResponse

FENCE = {"settle": {"fence": "/settle", "token": "t"}}


def facts(user="ann", body=b"pay", **rules):
    rules = plans(Settings(upstream="http://api", defaults=rules))[-1].rules
    headers = [(b"Host", b"a"), (b"Idempotency-Key", b"k"), (b"X-User-Id", user.encode())]
    request = parse_request(Head(method="POST", target=b"/", headers=headers), Peer(b"", b"http", False), "id")
    return facts_of(request, rules, admit(rules, request, body).identity, rules.caller.identify(request))


def record_of(first, state):
    search = first.search
    record = Record(
        ref=Ref("", first.key_digest, search.record_id), version=FORMAT, state=state, fingerprint=search.fingerprint,
        id_scheme=search.id_scheme, token=b"first", created=0, since=0, status=201, meta=b"",
    )  # fmt: skip
    return DecodedRecord(record, first.meta, StoredResponse(201, b"", b"paid"))


@pytest.mark.parametrize("rules", [{}, {"on_unknown": "retry"}, FENCE], ids=str)
def test_it_runs_only_a_free_key_and_replays_only_to_the_same_caller(rules):
    ours, steps = facts(**rules), set()
    firsts = {"the same": ours, "another caller": facts("bob", **rules), "another body": facts(body=b"x", **rules)}
    for name, state, last, can_wait, down in itertools.product(firsts, State, LastAttempt, *[[False, True]] * 2):
        progress = Progress(last, token=b"ours", can_wait=can_wait, upstream_down=down)
        step = decide(ours, progress, [record_of(firsts[name], state)], has_fence=bool).step
        takeover = (name, state) == ("the same", State.UNKNOWN) and "on_unknown" in rules
        assert step is not Step.RUN or state is State.RELEASED or takeover
        assert step is not Step.RUN or last in (LastAttempt.NONE_SENT, LastAttempt.NOT_ACTED)
        assert (step is Step.REPLAY) == ((name, state) == ("the same", State.COMPLETED))
        steps.add(step)
    assert {Step.RUN, Step.WAIT, Step.HOLD, Step.REFUSE} <= steps


def test_a_request_whose_key_a_fence_released_just_as_its_wait_ended_is_asked_to_retry():
    ours = facts(**FENCE)
    progress = Progress(LastAttempt.MAY_HAVE_ACTED, attempts=1, token=b"ours", asked_about=b"ours", can_wait=False)
    for by, failures, step in (("fence", 1, Step.REFUSE), ("operator", 0, Step.OWN_ANSWER)):
        released = record_of(facts(**FENCE), State.RELEASED)
        released.meta.history = (HistoryEntry(0, by, State.UNKNOWN, 0, "id", failures),)
        decision = decide(ours, progress, [released], has_fence=bool)
        assert decision.step is step and (by == "operator" or decision.problem.code == "outcome_pending")
    assert decide(ours, progress, [], has_fence=bool).step is Step.OWN_ANSWER


def test_a_read_that_may_have_left_records_out_never_leads_to_a_run():
    stable = {"caller": "header:X-User-Id"}
    others = [record_of(facts(str(n), **stable, key_scope="endpoint"), State.COMPLETED) for n in range(MOST_READ + 1)]
    steps = [decide(facts(**stable), Progress(), some, has_fence=bool).step for some in (others[1:], others)]
    assert steps == [Step.RUN, Step.REFUSE]
