"""One suite for SQLite, standalone Redis, Sentinel and Cluster."""

import asyncio
import os
import random

import pytest

from gateway.core.states import State, Verdict
from gateway.store.contract import INLINE, OPERATOR, Resolution
from tests.harness.processes import wait_for

DAY = 86_400_000


def claimed(db, **options):
    claim = db.new(**options)
    assert db.claim(claim).verdict is Verdict.CLAIMED
    return claim


def verdict(db, **options):
    return db.peek(db.new(**options)).verdict


def test_one_of_many_claims_wins(db, open_store, store_url):
    other = open_store(store_url)
    claims = [db.new() for _ in range(40)]
    found = db.run(lambda: asyncio.gather(*map(db.store.claim, claims[:20])))
    found += other.run(lambda: asyncio.gather(*map(other.store.claim, claims[20:])))
    assert sorted(one.verdict for one in found) == [Verdict.CLAIMED] + [Verdict.BUSY] * 39


def test_peek_takes_nothing(db):
    assert verdict(db) is Verdict.CLAIMED
    assert db.records() == []


@pytest.mark.parametrize("size", [0, 1, INLINE, INLINE + 1, 3_000_000])
def test_payload_comes_back_whole(db, size):
    claim, payload = claimed(db), os.urandom(size)
    assert db.complete(claim, 201, payload, DAY)
    found = db.claim(db.new())
    assert (found.verdict, found.payload) == (Verdict.COMPLETED, payload if size <= INLINE else None)
    record, loaded = db.load(claim.ref)
    assert (record.status, record.meta, loaded) == (201, claim.meta, payload)


def test_repeating_a_transition_is_harmless(db):
    claim = claimed(db)
    assert db.claim(claim).verdict is Verdict.CLAIMED
    assert db.complete(claim, 201, b"first", DAY)
    assert db.complete(claim, 500, b"second", DAY)
    assert not db.renew(claim) and not db.release(claim) and not db.abandon(claim)
    assert db.claim(db.new()).payload == b"first"


def test_a_stranger_changes_nothing(db):
    claimed(db)
    stranger = db.new()
    assert not any(
        [db.renew(stranger), db.release(stranger), db.abandon(stranger), db.complete(stranger, 200, b"", DAY)]
    )
    assert verdict(db) is Verdict.BUSY


def test_a_withdrawn_claim_is_refused_when_it_lands_late(db):
    late = db.new()
    db.release(late, True)
    assert db.claim(late).verdict is Verdict.WITHDRAWN
    assert db.records() == []
    claimed(db)


def test_a_lapsed_lease_gets_its_grace_from_when_it_is_first_seen(db):
    claim = claimed(db, lease=200)
    db.outlast(400)
    assert verdict(db) is Verdict.BUSY
    wait_for(lambda: verdict(db) is Verdict.UNKNOWN)
    assert db.renew(claim)
    assert db.complete(claim, 201, b"late", DAY)
    assert db.claim(db.new()).payload == b"late"


def test_ttl_counts_from_completion(db):
    claim = claimed(db, unknown_ttl=50)
    db.outlast(200)
    assert db.complete(claim, 201, b"", 1000)
    (record,) = db.records()
    assert record.expires - record.since == pytest.approx(1000, abs=5)
    wait_for(lambda: verdict(db, request="another") is Verdict.CLAIMED)
    assert db.records() == []


def test_an_unknown_key_expires(db):
    db.abandon(claimed(db, unknown_ttl=100))
    wait_for(lambda: verdict(db) is Verdict.CLAIMED)
    assert db.sweep(db.namespace).unknown == 0


def test_the_guard_lives_as_long_as_its_records(db):
    db.complete(claimed(db, caller="ann", request="a"), 201, b"", 100)
    db.complete(claimed(db, caller="bob", request="b"), 201, b"", DAY)
    wait_for(lambda: verdict(db, caller="eve", request="a") is Verdict.CLAIMED)
    assert verdict(db, caller="eve", request="b") is Verdict.OTHER_COMPLETED
    assert verdict(db, caller="bob", request="b") is Verdict.COMPLETED


def test_many_stated_callers_share_a_key_and_still_guard_against_another_rule(db):
    for caller in range(100):
        db.complete(claimed(db, caller=caller, rule="header"), 201, b"%d" % caller, DAY)
    assert db.claim(db.new(caller=57, rule="header")).payload == b"57"
    assert verdict(db, rule="jwt") is verdict(db) is Verdict.OTHER_COMPLETED
    assert len(db.records()) == len(db.scan()) == 100


def test_namespaces_are_apart(db, open_store, store_url):
    claimed(db)
    other = open_store(store_url)
    assert other.scan() == []
    claimed(other)


def test_sweep_finds_keys_that_nobody_retries(db):
    for key in range(20):
        claimed(db, key=str(key), lease=100)
    claimed(db, key="alive")
    db.complete(claimed(db, key="done"), 200, b"", DAY)
    wait_for(lambda: db.sweep(db.namespace).unknown == 20)
    db.outlast(50)
    assert db.sweep(db.namespace).oldest >= 50
    assert sum(record.state is State.UNKNOWN for record in db.scan(State.UNKNOWN)) == 20
    assert len(db.scan()) == 22


def test_scan_pages_through_everything(db):
    claims = [db.new(key=str(key)) for key in range(2500)]
    db.run(lambda: asyncio.gather(*map(db.store.claim, claims)))
    for state in (None, State.IN_FLIGHT):
        assert sorted(record.meta for record in db.scan(state)) == sorted(claim.meta for claim in claims)


def test_an_operator_fences_off_the_owner(db):
    claim = claimed(db)
    assert not db.overrule(db.records()[0], None)
    db.abandon(claim)
    (seen,) = db.records()
    db.renew(claim)
    assert not db.overrule(seen, None)
    db.abandon(claim)
    assert db.overrule(seen, Resolution(200, b"settled", DAY))
    assert not db.complete(claim, 201, b"late", DAY) and not db.release(claim)
    assert db.claim(db.new()).payload == b"settled"
    assert db.records()[0].token == OPERATOR


class Model:
    """The table of a key's life, for one key, with no clock."""

    def __init__(self):
        self.records = {}  # id: [claim, state, payload]

    def claim(self, new):
        """The verdicts that would be right: the guard may name any of several records."""
        if own := self.records.get(new.ref.id):
            old, state, _ = own
            if old.fingerprint != new.fingerprint:
                return {Verdict.MISMATCH}
            if state != "unknown" or not new.take_over:
                return {{"in_flight": Verdict.BUSY, "completed": Verdict.COMPLETED, "unknown": Verdict.UNKNOWN}[state]}
        elif guard := {
            {"in_flight": Verdict.BUSY, "completed": Verdict.OTHER_COMPLETED, "unknown": Verdict.OTHER_UNKNOWN}[state]
            for old, state, _ in self.records.values()
            if old.fingerprint == new.fingerprint and not (new.stated and old.rule == new.rule)
        }:
            return guard
        self.records[new.ref.id] = [new, "in_flight", None]
        return {Verdict.CLAIMED}

    def move(self, claim, state, payload=None):
        own = self.records.get(claim.ref.id)
        if not own or own[0].token != claim.token:
            return False
        if own[1] == "completed":
            return state == "completed"
        own[1:] = state, payload
        if state is None:
            del self.records[claim.ref.id]
        return True


@pytest.mark.parametrize("seed", range(8))
def test_the_store_follows_the_model(db, seed):
    rng, model, owners = random.Random(seed), Model(), []
    for step in range(250):
        action = (
            rng.choice(["claim"] * 4 + ["renew", "complete", "release", "abandon", "overrule"]) if owners else "claim"
        )
        owner = rng.choice(owners[-6:] or [None])
        if action == "claim":
            rule = rng.choice(["credentials", "header", "jwt"])
            claim = db.new(caller=rng.randrange(3), request=rng.randrange(3), rule=rule, take_over=rng.random() < 0.3)
            found = db.claim(claim)
            assert found.verdict in model.claim(claim)
            if found.verdict is Verdict.COMPLETED:
                assert found.payload == model.records[claim.ref.id][2]
            owners += [claim] * (found.verdict is Verdict.CLAIMED)
        elif action == "complete":
            assert db.complete(owner, 200, b"%d" % step, DAY) == model.move(owner, "completed", b"%d" % step)
        elif action != "overrule":
            state = {"renew": "in_flight", "release": None, "abandon": "unknown"}[action]
            assert getattr(db, action)(owner) == model.move(owner, state)
        elif records := db.records():
            record = rng.choice(sorted(records, key=lambda record: record.ref.id))
            assert db.overrule(record, None) == (record.state != "in_flight")
            if record.state != "in_flight":
                del model.records[record.ref.id]
        assert {r.ref.id: r.state for r in db.records()} == {name: own[1] for name, own in model.records.items()}
