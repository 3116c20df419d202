"""Every store against a model that is written from the contract. For Redis, this is what ties the Lua to the rest."""

import itertools
import os
import random
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from gateway.core.life import Change, State
from gateway.core.records import NO_ID_SCHEME, NO_TOKEN, Claim, Update

DAY = 86_400_000
FAR = 4_000_000_000_000
UPDATES = {
    "renew": (Update(Change.RENEW), State.IN_FLIGHT),
    "complete": (Update(Change.COMPLETE, 201, b"done", DAY), State.COMPLETED),
    "abandon": (Update(Change.ABANDON, 502), State.UNKNOWN),
    "remove": (Update(Change.RELEASE), None),
    "release": (Update(Change.RELEASE, keep_until=FAR, token=NO_TOKEN, meta=b"history"), State.RELEASED),
}


def cases(db, updates):
    """A record in each state. The stores file a key's only record apart from a shared key's, so all are tried."""
    for case in itertools.product(updates, State, ["alone", "first", "second"]):
        update, state, place = case
        owner, other = db.new(str(case)), db.new(str(case), caller="bob", endpoint="/other")
        for claim in {"alone": [owner], "first": [owner, other], "second": [other, owner]}[place]:
            assert db.claim(claim).granted
        db.change(owner, next(made for made, result in UPDATES.values() if result is state))
        yield case, owner, state, *UPDATES[update]


def state_of(db, owner):
    return (record := db.load(owner.ref)) and record.state


def test_every_change_by_an_owner_or_a_stranger(db):
    for case, owner, state, update, result in cases(db, UPDATES):
        assert not db.change(replace(owner, token=os.urandom(12)), update) and state_of(db, owner) is state, case
        allowed = state in (State.IN_FLIGHT, State.UNKNOWN)
        assert db.change(owner, update) == (allowed or state is result is State.COMPLETED), case
        assert state_of(db, owner) is (result if allowed else state), case


def test_every_change_by_an_operator(db):
    for case, owner, state, update, result in cases(db, ["complete", "remove", "release"]):
        seen, allowed = db.load(owner.ref), state is not State.IN_FLIGHT
        for stale in ({"token": os.urandom(12)}, {"meta": b"another"}, {"since": seen.since - 1}):
            assert not db.overrule(replace(seen, **stale), update), case
        assert db.overrule(seen, update) == allowed, case
        assert state_of(db, owner) is (result if allowed else state), case


def test_erasing_keeps_the_state_and_the_time(db):
    for case, owner, state, *_ in cases(db, ["remove"]):
        seen, erase = db.load(owner.ref), Update(Change.ERASE, payload=b"none", token=b"x" * 12, meta=b"erased")
        if state in (State.UNKNOWN, State.COMPLETED):
            assert db.overrule(seen, erase) and not db.complete(owner, 201, b"back", DAY), case
            after = db.load(owner.ref)
            assert (after.state, after.since, after.meta, after.payload) == (state, seen.since, b"erased", b"none"), (
                case
            )
            assert after.expires == pytest.approx(seen.expires, abs=50)


@dataclass
class Modelled:
    claim: Claim
    state: State


def must_and_may_find(model, claim):
    """A released record of another id may be found, depending on where the store has it."""
    near = {
        own_id
        for own_id, one in model.items()
        if one.claim.fingerprint == claim.fingerprint and not one.claim.id_scheme == claim.id_scheme != NO_ID_SCHEME
    }
    own = {claim.ref.id} & model.keys()
    return own | {own_id for own_id in near if model[own_id].state is not State.RELEASED}, own | near


@pytest.mark.parametrize("seed", range(8))
def test_a_random_walk_agrees_with_the_model(db, seed):
    rng, model, planned = random.Random(seed), {}, []
    for _ in range(250):
        action = rng.choice(["read", "read", "claim", "claim", "claim", *UPDATES])
        if action == "read" or not planned:
            claim = db.new(
                caller=rng.randrange(5), endpoint=rng.randrange(2), id_scheme=rng.choice([None, "a", "a", "b"])
            )
            seen = db.read(claim)
            must, may = must_and_may_find(model, claim)
            assert must <= {record.ref.id for record in seen} <= may
            assert all(record.state is model[record.ref.id].state for record in seen)
            replaces = [record for record in seen if record.ref == claim.ref or rng.random() < 0.3]
            planned.append(replace(claim, expected=seen, replaces=replaces))
        elif action == "claim":  # on what was read a few steps ago
            claim = planned.pop(rng.randrange(len(planned)))
            now = [record.revision for record in db.read(claim)]
            result = db.claim(claim)
            assert result.granted == (now == [record.revision for record in claim.expected])
            if result.granted:
                model = {name: one for name, one in model.items() if name not in [r.ref.id for r in claim.replaces]}
                model[claim.ref.id] = Modelled(claim, State.IN_FLIGHT)
            else:
                assert [record.revision for record in result.records] == now
        elif model:
            one, (update, result) = model[rng.choice(sorted(model))], UPDATES[action]
            db.change(one.claim, update)
            if one.state in (State.IN_FLIGHT, State.UNKNOWN):
                one.state = result
            model = {name: one for name, one in model.items() if one.state}
        assert {record.ref.id: record.state for record in db.records()} == {n: one.state for n, one in model.items()}
