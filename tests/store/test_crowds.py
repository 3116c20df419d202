"""What a key costs when many callers share it, and a listing when there are many keys. Work is counted, not timed."""

import tracemalloc

import pytest

from tests.harness.processes import wait_for
from tests.harness.store import Driver, completion

DAY = 86_400_000


def fill(db, claims):
    for start in range(0, len(claims), 500):
        assert all(result.granted for result in db.claim_all(claims[start : start + 500]))
        assert all(db.change_all(claims[start : start + 500], completion(201, b"paid", DAY)))


def run_and_replay(db, key):
    for caller in ("new", "newer", "newest"):
        claim = db.new(key, caller, id_scheme="tenants")
        assert db.claim(claim).granted and db.complete(claim, 201, b"paid", DAY)
        assert len(db.claim(db.new(key, caller, id_scheme="tenants")).records) == 1


def test_redis_runs_no_more_commands_for_a_crowded_key(open_store, own_redis):
    db, commands = open_store(own_redis.url), []
    for crowd in (10, 10_000):
        fill(db, [db.new(str(crowd), caller, id_scheme="tenants") for caller in range(crowd)])
        own_redis("CONFIG", "RESETSTAT")
        run_and_replay(db, str(crowd))
        commands.append(sum(stats["calls"] for stats in own_redis("INFO", "commandstats").values()))
    assert 0 < commands[1] <= commands[0]


_CROWD = """
INSERT INTO oncegate_records
SELECT key, decode(md5(n::text), 'hex'), version, phase, decode(md5(n::text), 'hex'), fingerprint, rule, token, created,
    deadline, lease, unknown_ttl, expires, status, meta, namespace
FROM (SELECT * FROM oncegate_records WHERE phase = 3 LIMIT 1) one, generate_series(1, %s) n"""


@pytest.mark.parametrize("analysed", [False, True])
def test_postgres_reads_no_more_rows_for_a_crowded_key(shared_postgres, analysed):
    def rows_read(url, work):
        work(db := Driver(url, "oncegate"))
        db.shut()
        others = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
        wait_for(lambda: shared_postgres(f"SELECT count(*) = 0 FROM ({others}) them", url=url)[0][0])
        read = "SELECT sum(idx_tup_read) + (SELECT seq_tup_read FROM pg_stat_user_tables) FROM pg_stat_user_indexes"
        return shared_postgres(read, url=url)[0][0]

    costs = []
    for crowd in (10, 10_000):
        url = shared_postgres.new_database()
        rows_read(url, lambda db: fill(db, [db.new("k", caller, id_scheme="tenants") for caller in range(2)]))
        shared_postgres(_CROWD, crowd - 2, url=url)
        shared_postgres("VACUUM ANALYZE oncegate_records" if analysed else "VACUUM oncegate_records", url=url)
        before = rows_read(url, lambda db: None)
        costs.append(rows_read(url, lambda db: run_and_replay(db, "k")) - before)
    assert 0 < costs[1] <= 1.2 * float(costs[0])


def test_listing_redis_takes_the_same_memory_for_more_keys(open_store, own_redis):
    db, peaks = open_store(own_redis.url), []

    async def count():
        return sum([1 async for _ in db.store.scan(db.namespace, None)])

    for start, end in ((0, 6000), (6000, 30_000)):
        fill(db, [db.new(str(key)) for key in range(start, end)])
        tracemalloc.start()
        assert db.run(count) == end
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
