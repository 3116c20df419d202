"""What only SQLite can get wrong."""

import sqlite3

import pytest

from gateway.core.life import State
from gateway.core.records import REMOVE
from tests.harness.store import ABANDON, completion

DAY = 86_400_000


@pytest.fixture
def steps(monkeypatch):
    """Counts the steps of SQLite's virtual machine: the work of a query plan, with no clock in it."""
    count, connect = [0], sqlite3.connect

    def step():
        count[0] += 1

    def counted(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_progress_handler(step, 10)
        return db

    monkeypatch.setattr(sqlite3, "connect", counted)

    def steps(work):
        before = count[0]
        work()
        return (count[0] - before) * 10

    return steps


@pytest.mark.parametrize("crowd", ["running", "unknown", "completed", "callers of the same key"])
def test_a_keys_cost_does_not_grow_with_the_other_records(steps, open_store, tmp_path, crowd):
    db = open_store(f"sqlite:///{tmp_path}/oncegate.db")
    same_key = crowd == "callers of the same key"
    others = [db.new(key="k" if same_key else str(n), caller=n, id_scheme="tenants") for n in range(10_000)]
    db.claim_all(others)
    if crowd == "unknown":
        db.change_all(others, ABANDON)
    elif crowd == "completed":
        db.change_all(others, completion(201, b"", DAY))

    ours, released = db.new(id_scheme="tenants"), db.new(caller="bob", id_scheme="tenants")
    for operation, *arguments in [
        ("claim", ours), ("read", ours), ("renew", ours), ("abandon", ours), ("complete", ours, 201, b"", DAY),
        ("claim", ours), ("load", ours.ref), ("claim", released), ("release", released), ("withdraw", released, REMOVE),
    ]:  # fmt: skip
        assert steps(lambda: getattr(db, operation)(*arguments)) < 500, operation  # noqa: B023


def test_listing_unknown_keys_is_linear(steps, open_store, tmp_path):
    db = open_store(f"sqlite:///{tmp_path}/oncegate.db")
    costs = []
    for start, end in ((0, 2000), (2000, 20_000)):
        claims = [db.new(key=str(key)) for key in range(start, end)]
        db.claim_all(claims), db.change_all(claims, ABANDON)
        costs.append(steps(lambda: db.scan(State.UNKNOWN)) / end)
    assert costs[1] < 1.2 * costs[0]
