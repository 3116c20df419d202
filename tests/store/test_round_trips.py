"""What a key costs in waits for the store, counted on the wire."""

import asyncio
import contextlib

import pytest

from tests.harness.postgres import PgBouncer
from tests.harness.processes import wait_for
from tests.harness.redis import Redis
from tests.harness.relay import Relay
from tests.harness.store import completion


@pytest.mark.parametrize(("kind", "first"), [("postgres", 2), ("pgbouncer", 2), ("redis", 2), ("replica", 3)])
def test_round_trips(kind, first, shared_postgres, start, stack, open_store, tmp_path):
    if kind in ("postgres", "pgbouncer"):
        server = shared_postgres if kind == "postgres" else start(PgBouncer(tmp_path, shared_postgres))
    else:
        server = start(Redis(tmp_path))
    if kind == "replica":
        start(Redis(tmp_path, f"replicaof 127.0.0.1 {server.port}"))
        wait_for(server.replicas_in_sync)
    relay = stack.enter_context(contextlib.closing(Relay(server.port)))
    db = open_store(server.url.replace(str(server.port), str(relay.port)))

    def turns(key, caller="ann"):
        claim, before = db.new(key, caller, id_scheme="tenants"), relay.turns
        assert db.claim(claim).granted and db.complete(claim, 201, b"paid", 60_000)
        between = relay.turns
        assert db.claim(db.new(key, caller, id_scheme="tenants")).records[0].payload == b"paid"
        return between - before, relay.turns - between

    for caller in ("ann", "bob"):
        turns("opens the connections", caller)
    relay.delay = 0.02  # so that all which is sent together has gone before any reply comes
    assert min(turns(str(key)) for key in range(5)) == (first, 1)  # Redis is asked for INFO now and then
    for later_caller in ("bob", "eve"):
        assert min(turns(str(key), later_caller) for key in range(5)) == (2 if kind == "redis" else 3, 1)


def test_no_replay_queues_behind_a_wait_for_a_replica(start, open_store, tmp_path):
    primary = start(Redis(tmp_path))
    replica = start(Redis(tmp_path, f"replicaof 127.0.0.1 {primary.port}"))
    wait_for(primary.replicas_in_sync)
    db = open_store(primary.url)
    for key, payload in (("small", b"paid"), ("large", bytes(100_000))):
        db.claim(claim := db.new(key))
        db.complete(claim, 201, payload, 60_000)
    db.claim(running := db.new("running"))
    replica.freeze()

    async def check():
        writes = [
            db.store.claim(db.new("new")),
            db.store.update(running.ref, running.token, completion(201, bytes(100_000), 60_000)),
        ]
        waiting = asyncio.gather(*writes)
        while primary("INFO", "clients")["blocked_clients"] < 2:
            await asyncio.sleep(0.005)
        assert (await db.store.claim(db.new("small"))).records[0].payload == b"paid"
        assert (await db.store.load(claim.ref)).payload == bytes(100_000)
        assert primary("INFO", "clients")["blocked_clients"] == 2
        replica.thaw()
        await waiting

    db.run(check)


def test_a_sweep_of_a_redis_with_nothing_unsettled_runs_no_script(open_store, own_redis):
    db = open_store(own_redis.url)
    db.claim(claim := db.new())
    db.abandon(claim)
    assert db.sweep(db.namespace).unknown == 1
    db.release(claim)
    own_redis("CONFIG", "RESETSTAT")
    assert db.sweep(db.namespace).unknown == 0
    assert not [name for name in own_redis("INFO", "commandstats") if "eval" in name]
