"""One suite for SQLite, PostgreSQL with and without PgBouncer, standalone Redis, Sentinel and Cluster."""

import os
import subprocess
import sys

import pytest

from gateway.core.life import Change, State
from gateway.core.records import MOST_READ, NO_TOKEN, REMOVE, TOKEN_OF, Update
from gateway.store.contract import INLINE
from tests.harness.gateway import environment
from tests.harness.processes import wait_for
from tests.harness.store import completion

DAY = 86_400_000


def claimed(db, **options):
    claim = db.new(**options)
    assert db.claim(claim).granted
    return claim


def states(db, **options):
    return [record.state for record in db.read(db.new(**options))]


def test_one_of_many_claims_wins(db):
    results = db.claim_all([db.new() for _ in range(40)])
    found = sorted([record.state for record in result.records] for result in results)
    assert found == [[]] + [[State.IN_FLIGHT]] * 39 and sum(result.granted for result in results) == 1


@pytest.mark.parametrize(("id_scheme", "winners"), [(None, 1), ("tenants", 40)])
def test_callers_that_race_for_a_shared_key(db, id_scheme, winners):
    claimed(db, caller="first", endpoint="/other")
    assert (
        sum(result.granted for result in db.claim_all([db.new(caller=n, id_scheme=id_scheme) for n in range(40)]))
        == winners
    )
    assert len(db.records()) == winners + 1


def test_processes_that_race_for_keys_win_each_once(db, store_url, stack):
    command = [sys.executable, "-m", "tests.store.racer", store_url, db.namespace]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1, "env": environment()}
    racers = [stack.enter_context(subprocess.Popen(command, **options)) for _ in range(3)]
    for lap in range(30):
        keys = [f"{lap}-{number}" for number in range(20)]
        for racer in racers:
            print(*keys, file=racer.stdin)
        assert sorted(key for racer in racers for key in racer.stdout.readline().split()) == sorted(keys)


def test_a_read_takes_nothing(db):
    assert states(db) == db.records() == []


@pytest.mark.parametrize("size", [1, INLINE, INLINE + 1, 3_000_000])
def test_payload_comes_back_whole_also_after_its_key_is_shared(db, size):
    claim, payload = claimed(db), os.urandom(size)
    assert db.complete(claim, 201, payload, DAY)
    for other in ("/a", "/b"):
        (found,) = db.claim(db.new()).records
        assert (found.state, found.payload) == (State.COMPLETED, payload if size <= INLINE else None)
        record = db.load(claim.ref)
        assert (record.status, record.meta, record.payload) == (201, claim.meta, payload)
        claimed(db, caller=other, endpoint=other)


def test_repeating_a_transition_is_harmless(db):
    claim = claimed(db)
    assert [record.token for record in db.claim(claim).records] == [claim.token]
    assert db.complete(claim, 201, b"first", DAY)
    assert db.complete(claim, 500, b"second", DAY)
    assert not db.renew(claim) and not db.release(claim) and not db.abandon(claim)
    assert db.load(claim.ref).payload == b"first"


def test_a_withdrawn_claim_is_refused_when_it_lands_late(db):
    late = db.new()
    db.withdraw(late, REMOVE)
    assert not db.claim(late).granted
    assert db.records() == []
    assert db.withdraw(claimed(db), REMOVE) and db.records() == []


def test_a_lapsed_lease_gets_its_grace_from_when_it_is_first_seen(db):
    claim = claimed(db, lease=200)
    db.outlast(400)
    assert states(db) == [State.IN_FLIGHT]
    wait_for(lambda: states(db) == [State.UNKNOWN])
    assert db.renew(claim)
    assert db.complete(claim, 201, b"late", DAY)
    assert db.load(claim.ref).payload == b"late"


def test_ttl_counts_from_completion(db):
    claim = claimed(db, unknown_ttl=50)
    db.outlast(200)
    assert db.complete(claim, 201, b"", 1000)
    (record,) = db.records()
    assert record.expires - record.since == pytest.approx(1000, abs=5)
    wait_for(lambda: states(db) == [])
    assert db.records() == []


def test_an_unknown_key_expires(db):
    db.abandon(claimed(db, unknown_ttl=100))
    wait_for(lambda: states(db) == [])
    assert db.sweep(db.namespace).unknown == 0


def test_a_record_is_found_on_its_endpoint_after_the_keys_first_has_expired(db):
    db.complete(claimed(db, caller="ann", endpoint="/a"), 201, b"", 100)
    db.complete(claimed(db, caller="bob", endpoint="/b"), 201, b"", DAY)
    wait_for(lambda: states(db, caller="eve", endpoint="/a") == [])
    assert states(db, caller="eve", endpoint="/b") == states(db, caller="bob") == [State.COMPLETED]


def test_a_id_scheme_shares_a_key_and_is_never_read_whole(db):
    claims = [db.new(caller=caller, id_scheme="tenants") for caller in range(100)]
    assert all(result.granted for result in db.claim_all(claims))
    for caller, claim in enumerate(claims):
        db.complete(claim, 201, b"%d" % caller, DAY)
    assert [record.payload for record in db.claim(db.new(caller=57, id_scheme="tenants")).records] == [b"57"]
    assert len(states(db, id_scheme="another")) == len(states(db)) == MOST_READ + 1
    assert len(db.records()) == len(db.scan()) == 100


def test_a_released_record_keeps_only_what_it_is_given_and_until_when(db):
    db.complete(claim := claimed(db), 201, b"paid", 700)
    (seen,) = db.records()
    assert db.overrule(seen, Update(Change.RELEASE, keep_until=int(seen.expires), token=NO_TOKEN, meta=b"history"))
    left = db.load(claim.ref)
    assert (left.state, left.token, left.meta, left.payload) == (State.RELEASED, NO_TOKEN, b"history", None)
    assert left.expires == pytest.approx(seen.expires, abs=5) and db.sweep(db.namespace).unknown == 0
    wait_for(lambda: db.records() == [])


def test_each_server_is_a_part_of_its_own(db, store_url):
    assert len({db.store.part_of(db.new(key=str(key)).ref) for key in range(50)}) == (
        3 if "cluster" in store_url[:20] else 1
    )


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
    db.claim_all(claims)
    for state in (None, State.IN_FLIGHT):
        assert sorted(record.meta for record in db.scan(state)) == sorted(claim.meta for claim in claims)


def test_an_operator_fences_off_the_owner(db):
    claim = claimed(db)
    assert not db.overrule(db.records()[0], REMOVE)
    db.abandon(claim)
    (seen,) = db.records()
    db.renew(claim)
    assert not db.overrule(seen, REMOVE)
    db.outlast(2)
    db.abandon(claim)  # it may have been sent in between
    assert not db.overrule(seen, REMOVE) and not db.overrule(seen, Update(Change.ERASE, meta=b"x"))
    assert db.overrule(db.records()[0], completion(200, b"settled", DAY, token=TOKEN_OF["operator"]))
    assert not db.complete(claim, 201, b"late", DAY) and not db.release(claim)
    assert db.load(claim.ref).payload == b"settled"
    assert db.records()[0].token == TOKEN_OF["operator"]


@pytest.mark.parametrize(("ttl", "lives"), [(1000, 600_000), (DAY, DAY)])
def test_a_settled_record_lives_at_least_as_long_as_it_would_have_stayed_unknown(db, ttl, lives):
    db.abandon(claimed(db, unknown_ttl=600_000))
    (seen,) = db.records()
    assert db.overrule(seen, completion(200, b"", ttl, keep_until=int(seen.expires), token=TOKEN_OF["fence"]))
    (record,) = db.records()
    assert (record.token, record.expires - record.since) == (TOKEN_OF["fence"], pytest.approx(lives, abs=10_000))
