"""The engine through every outcome of core/life.py, and each kind of duplicate."""

import asyncio
import os
import time
from collections import Counter

import pytest
import uvloop
from msgspec.structs import replace

from gateway.admin.records import update_to_erase
from gateway.core import life
from gateway.core.digest import key_digest
from gateway.core.life import Change, Outcome, State
from gateway.core.records import REMOVE, Update
from gateway.store.contract import ClaimResult, StoreUnavailable, Unreadable
from gateway.store.encoding import Sealer
from tests.engine.rig import CLOSE, KEY, REFUSE, Rig, response, told, until
from tests.harness.bugs import patches_the_source


def never():
    return asyncio.Event().wait()


# What the upstream does, the outcome that it makes, and what the first client is told.
EXCHANGES = {
    "refused": ({"before": [REFUSE]}, [], Outcome.NOT_SENT, "upstream_unreachable"),
    "429": ({}, [response(429)], Outcome.NOT_ACTED, 429),
    "429, cut": ({}, [response(429, length=9), CLOSE], Outcome.NOT_ACTED, "cut"),
    "201": ({}, [response(201)], Outcome.ACTED, 201),
    "500": ({}, [response(500)], Outcome.ACTED, 500),
    "502": ({}, [response(502)], Outcome.AMBIGUOUS_RESPONSE, 502),
    "large": ({}, [response(200, b"x" * 500_000)], Outcome.ACTED, 200),
    "closed": ({}, [CLOSE], Outcome.NO_RESPONSE, "outcome_unknown"),
    "not HTTP": ({}, [b"SSH-2.0\r\n"], Outcome.NO_RESPONSE, "outcome_unknown"),
    "201, cut": ({}, [response(201, length=9), CLOSE], Outcome.NO_RESPONSE, "cut"),
}
# Stated again, so that a change to the table has to be made twice.
LEAVES = {
    Outcome.NOT_SENT: None,
    Outcome.NOT_ACTED: None,
    Outcome.ACTED: "completed",
    Outcome.AMBIGUOUS_RESPONSE: "unknown",
    Outcome.NO_RESPONSE: "unknown",
}


def test_the_cases_cover_the_tables():
    assert {outcome for _, _, outcome, _ in EXCHANGES.values()} == set(life.EFFECTS) == set(Outcome)


@pytest.mark.parametrize("takeover", [False, True])
@pytest.mark.parametrize("name", EXCHANGES)
def test_each_outcome(tmp_path, name, takeover):
    options, steps, outcome, answer = EXCHANGES[name]

    async def run():
        async with Rig(tmp_path, on_unknown="retry" if takeover else "hold") as rig:
            if takeover:
                rig.api.will(CLOSE)
                await rig.post()
            rig.api.will(*steps, **options)
            # A head and a cut that come together may leave room for a whole error.
            assert await rig.post() in ({answer, "outcome_unknown"} if name == "201, cut" else {answer})
            assert await rig.state() == (LEAVES[outcome] or ("unknown" if takeover else None))
            assert rig.api.received == takeover + (outcome is not Outcome.NOT_SENT)

    uvloop.run(run())


# A second request, and its answer while the first is in flight, unknown and completed.
DUPLICATES = {
    "the same": ({}, ["request_in_progress", "outcome_unknown", 201]),
    "another request": ({"body": b"other"}, ["key_reused"] * 3),
    "another caller": ({"caller": "bob"}, ["request_in_progress", "outcome_unknown", "caller_changed"]),
    "both": ({"caller": "bob", "body": b"other"}, ["key_reused"] * 3),
    "unrelated": ({"caller": "bob", "target": b"/other"}, [202] * 3),
}


@pytest.mark.parametrize("state", list(State)[:3])
@pytest.mark.parametrize("relation", DUPLICATES)
def test_each_duplicate(tmp_path, relation, state):
    second, answers = DUPLICATES[relation]

    async def run():
        async with Rig(tmp_path, wait="0s") as rig:
            rig.api.will({State.IN_FLIGHT: never, State.UNKNOWN: CLOSE, State.COMPLETED: response(201)}[state])
            rig.api.will(response(202))
            first = asyncio.create_task(rig.post())
            await (until(lambda: rig.api.received) if state is State.IN_FLIGHT else first)
            assert await rig.post(**second) == answers[list(State).index(state)]
            assert rig.api.received == 1 + (relation == "unrelated")
            first.cancel()
            await asyncio.wait([first])

    uvloop.run(run())


@pytest.mark.parametrize(
    ("moment", "answer", "state"),
    [
        ("connecting", "overloaded", None),
        ("sent", "outcome_unknown", "unknown"),
        ("mid-response", "cut", "unknown"),
        ("writing the record", 201, "completed"),
    ],
)
def test_a_cancellation_ends_by_the_same_table(tmp_path, moment, answer, state):
    async def run():
        async with Rig(tmp_path) as rig:
            messages, complete = [], rig.store.update

            async def cancel():
                task.cancel()
                await never()

            async def cancel_once_the_client_has_a_part():
                await until(lambda: messages)
                await cancel()

            if moment == "connecting":
                rig.api.will(before=[cancel])
            elif moment == "sent":
                rig.api.will(cancel)
            elif moment == "mid-response":
                rig.api.will(response(201, length=9), cancel_once_the_client_has_a_part)
            else:
                rig.api.will(response(201))
                rig.store.update = lambda *arguments: (task.cancel(), complete(*arguments))[1]
            task = asyncio.create_task(rig.post(messages=messages))
            await asyncio.wait([task])
            assert (task.cancelled(), told(messages), await rig.state()) == (True, answer, state)

    uvloop.run(run())


@pytest.mark.parametrize("released", [False, True])
def test_an_owner_whose_lease_ran_out_sends_only_if_the_key_is_still_its_own(tmp_path, released):
    async def run():
        async with Rig(tmp_path, lease="500ms") as rig:

            async def stall():
                if released:  # by an operator, who saw it unknown
                    (record,) = await rig.records()
                    lease = next(iter(rig.engine.leases.to_renew))
                    rig.engine.leases.to_renew.pop(lease)
                    await rig.store.update(record.ref, record.token, Update(Change.ABANDON))
                    assert await rig.store.overrule(await rig.store.load(record.ref), REMOVE)
                rig.engine.leases.to_renew.clear()
                time.sleep(0.5)  # noqa: ASYNC251 - the whole process stands still, as a frozen one does

            rig.api.will(response(200), before=[stall])
            rig.api.will(response(201))
            assert (await rig.post(), rig.api.received) == (("request_in_progress", 0) if released else (201, 1))

    uvloop.run(run())


def test_waiters_take_over_an_unknown_key_one_at_a_time(tmp_path):
    async def run():
        async with Rig(tmp_path, on_unknown="retry") as rig:
            rig.api.will(lambda: until(lambda: rig.engine.duplicates.count == 9), CLOSE)
            rig.api.will(response(201))
            answers = await asyncio.gather(*(rig.post() for _ in range(10)))
            assert (answers.count(201), answers.count("outcome_unknown"), rig.api.received) == (9, 1, 2)

    uvloop.run(run())


def bug(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("where", "steps", "answer", "state"),
    [
        ("head_for", [], ZeroDivisionError, None),
        ("complete", [response(201)], 201, "unknown"),
        ("release", [response(429)], 429, "unknown"),
        ("abandon", [CLOSE], ZeroDivisionError, "unknown"),
    ],
)
def test_a_bug_leaves_no_key_in_flight(tmp_path, where, steps, answer, state):
    async def run():
        async with Rig(tmp_path, lease="300ms") as rig:
            update = rig.store.update
            rig.store.update = lambda *arguments: (bug if arguments[2].change == where else update)(*arguments)
            if where == "head_for":
                rig.upstream.head_for = bug
            rig.api.will(*steps)
            (got,) = await asyncio.gather(rig.post(), return_exceptions=True)
            assert answer in (got, type(got))
            async with asyncio.timeout(30):
                while await rig.state() is State.IN_FLIGHT:
                    await asyncio.sleep(0.01)
            assert await rig.state() == state

    uvloop.run(run())


def test_writes_for_a_server_that_stays_down_do_not_hold_up_anothers(tmp_path):
    async def run():
        async with Rig(tmp_path, lease="2s") as rig:
            complete, down, tries = rig.store.update, {"lost", "back"}, Counter()

            async def complete_unless_down(ref, token, update):
                if update.change is Change.COMPLETE:
                    tries[part := rig.store.part_of(ref)] += 1
                    if part in down:
                        raise StoreUnavailable("down")
                return await complete(ref, token, update)

            rig.store.part_of = lambda ref: "back" if ref.key == key_digest(KEY) else "lost"
            rig.store.update = complete_unless_down
            for key in [*map(str, range(40)), KEY]:
                rig.api.will(response(201))
                assert await rig.post(key=key) == 201
            await until(lambda: tries["back"] >= 4)  # from then on it takes turns
            down.remove("back")
            before = tries["lost"]
            await until(lambda: len(rig.engine.leases.pending_writes) == 40)
            assert tries["lost"] - before < 10

    uvloop.run(run())


@patches_the_source
def test_a_response_that_is_being_replayed_is_not_shared_once_it_has_been_erased(tmp_path):
    async def run():
        async with Rig(tmp_path) as rig:
            rig.api.will(response(201, os.urandom(300_000)))
            await rig.post()
            load, slow_clients = rig.engine._replays.load, []
            rig.engine._replays.load = lambda keyed, stored: (slow_clients.append(keyed), load(keyed, stored))[1]
            assert await rig.post() == 201
            (record,) = await rig.records()
            assert await rig.store.overrule(record, update_to_erase(record, Sealer()))
            read = rig.store.claim

            async def without_payloads(claim):  # as a store may
                return ClaimResult(False, [replace(one, payload=None) for one in (await read(claim)).records])

            rig.store.claim = without_payloads
            assert await rig.post() == "response_not_stored"

    uvloop.run(run())


def test_a_large_response_whose_record_is_unreadable_is_not_retried_for_ever(tmp_path):
    async def run():
        async with Rig(tmp_path) as rig:

            async def unreadable(*_):
                raise Unreadable("damaged")

            rig.store.update = unreadable
            rig.api.will(response(201, bytes(300_000)))
            assert await rig.post() == 201
            await until(lambda: rig.engine.leases.idle)

    uvloop.run(run())
