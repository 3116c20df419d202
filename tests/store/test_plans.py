"""PostgreSQL reads few rows, whatever its statistics said when a statement was planned."""

import pytest

from gateway.core.life import State
from tests.harness.processes import wait_for
from tests.harness.store import Driver

ROWS = 30_000
_UNKNOWN = """
INSERT INTO oncegate_records
SELECT decode(md5(n::text), 'hex'), slot, version, 2, id, fingerprint, rule, token, created, deadline - 1000, lease,
    unknown_ttl, expires, status, meta, namespace
FROM (SELECT * FROM oncegate_records WHERE phase = 3 LIMIT 1) one, generate_series(1, %s) n"""


@pytest.mark.parametrize("statistics", ["none", "of an empty table"])
def test_no_plan_walks_the_table(shared_postgres, statistics):
    url = shared_postgres.new_database()
    db = Driver(url)
    shared_postgres("ALTER TABLE oncegate_records SET (autovacuum_enabled = false)", url=url)
    if statistics != "none":
        shared_postgres("VACUUM ANALYZE oncegate_records", url=url)

    def work(key):
        claims = [db.new(key, f"caller {n}", id_scheme="stable") for n in range(12)]
        assert all(db.claim(claim).granted for claim in claims)
        assert db.renew(claims[0]) and db.complete(claims[0], 201, b"paid", 600_000) and db.release(claims[1])
        assert db.complete(claims[2], 201, b"paid", 600_000) and len(db.records(key)) == 11
        return db.scan(State.UNKNOWN)

    work("while it is small")
    shared_postgres(_UNKNOWN, ROWS, url=url)
    assert len(work("now")) > ROWS
    db.shut()
    others = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
    wait_for(lambda: shared_postgres(f"SELECT count(*) = 0 FROM ({others}) them", url=url)[0][0])
    read = "SELECT sum(idx_tup_read) + (SELECT seq_tup_read FROM pg_stat_user_tables) FROM pg_stat_user_indexes"
    assert ROWS < shared_postgres(read, url=url)[0][0] < 1.2 * ROWS  # the list, once
