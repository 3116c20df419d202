"""Stores that can forget, fill up, lag or be damaged."""

import contextlib
import fcntl
import json
import os
import socket
import sqlite3
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import trustme

from gateway.store.contract import StoreRefused
from gateway.store.redis import fitness
from tests.harness.gateway import refusal
from tests.harness.postgres import PgBouncer, Postgres
from tests.harness.processes import wait_for
from tests.harness.redis import Redis, SentinelGroup
from tests.harness.relay import Relay


def runs(gateway, key):
    return wait_for(lambda: gateway.post(key=key).status == 201)


def test_each_risk_is_accepted_by_its_own_setting(launch, start, tmp_path):
    lazy = start(Redis(tmp_path, "appendfsync everysec"))
    assert "CONFIG SET appendfsync always" in refusal("--store", lazy.url)
    assert runs(launch("--store", lazy.url, "--allow-volatile-store"), "a")
    hidden = start(Redis(tmp_path, "appendfsync everysec", 'rename-command CONFIG ""'))
    assert runs(launch("--store", hidden.url), "a")

    evicting = start(Redis(tmp_path, "maxmemory-policy allkeys-lru"))
    assert "store.allow_eviction" in refusal("--store", evicting.url, "--allow-volatile-store")
    gateway = launch(store={"url": evicting.url, "allow_eviction": True, "lease": "1s"})
    assert runs(gateway, "a")
    wait_for(lambda: gateway.metric("store_fullness"), ignoring=AssertionError)
    evicting("CONFIG", "SET", "maxmemory", 1)
    wait_for(lambda: gateway.metric("store_losses_total", how="evicted"))


def test_a_policy_that_changes_later_stops_new_keys(launch, own_redis):
    gateway = launch(store={"url": own_redis.url, "lease": "1s"})
    first = gateway.post()
    own_redis("CONFIG", "SET", "maxmemory-policy", "volatile-ttl")
    wait_for(lambda: gateway.post(key=os.urandom(4).hex()).code == "store_unavailable")
    assert "evicts" in wait_for(lambda: gateway.events("store_down"))[0]["message"]
    assert gateway.post().is_replay_of(first) and gateway.metric("store_up") == 0
    own_redis("CONFIG", "SET", "maxmemory-policy", "noeviction")
    assert runs(gateway, "new")


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_a_store_that_comes_back_empty_is_reported(launch, own_redis, shared_postgres, kind):
    url = own_redis.url if kind == "redis" else shared_postgres.new_database()
    gateway = launch(store={"url": url, "lease": "200ms"})
    if kind == "redis":
        wait_for(lambda: int(own_redis("GET", "oncegate:{ff}:beat") or 0) > 1)
    else:
        wait_for(lambda: shared_postgres("SELECT 1 FROM oncegate_records WHERE created > 1", url=url))
    assert gateway.metric("store_losses_total") == 0
    own_redis("FLUSHALL") if kind == "redis" else shared_postgres("DELETE FROM oncegate_records", url=url)
    assert wait_for(lambda: gateway.events("store_lost_keys"))[0]["how"] == "forgot"
    assert gateway.metric("store_losses_total") == 1


def test_replica_lines_are_read_by_their_fields():
    info = fitness.parse_info(
        b"slave0:ip=10.0.0.1,port=6379,state=online,offset=9,lag=0,type=replica\r\n"
        b"slave1:lag=1,state=online,port=6380,ip=::1\r\n"
        b"slave2:ip=10.0.0.3,port=6379,state=online,offset=9,lag=10\r\n"
        b"slave3:ip=10.0.0.4,port=0,state=online,offset=0,lag=0\r\nslave_expires_tracked_keys:0\r\n"
    )
    assert fitness.live_replicas(info) == {("10.0.0.1", 6379), ("::1", 6380)}


def test_a_redis_that_hides_its_policy_is_not_taken_to_keep_its_keys():
    info = {"redis_version": "7.2.0", "aof_enabled": "1"}
    with pytest.raises(StoreRefused, match="doesn't say whether it evicts"):
        fitness.check(info, "redis:6379", fitness.Accepted(volatile=False, eviction=False))
    fitness.check(info, "redis:6379", fitness.Accepted(volatile=False, eviction=True))


def test_a_backup_client_is_no_replica(launch, own_redis):
    with socket.create_connection(("127.0.0.1", own_redis.port)) as backup:
        backup.sendall(b"SYNC\r\n")
        wait_for(lambda: own_redis("INFO", "replication")["connected_slaves"])
        assert launch(store={"url": own_redis.url}).post().status == 201


def test_a_gateway_waits_for_a_redis_that_is_loading(launch, start, tmp_path):
    server = start(Redis(tmp_path, "loading-process-events-interval-bytes 1024"))
    server("EVAL", "for i = 1, 20000 do redis.call('SET', i, string.rep(tostring(i * 7919), 20)) end", 0)
    server("BGREWRITEAOF")
    wait_for(lambda: not server("INFO", "persistence")["aof_rewrite_in_progress"])
    server.kill()
    server.command += ["--key-load-delay", "5000"]
    server.launch()
    wait_for(lambda: server("INFO", "persistence")["loading"], ignoring=redis.RedisError)
    gateway = launch(store={"url": server.url})
    assert "is loading" in gateway.events("store_down")[0]["message"]
    server("CONFIG", "SET", "key-load-delay", 0)
    assert runs(gateway, "a")


def test_a_stalled_replica_costs_a_pause_and_a_lost_one_no_work(launch, start, tmp_path):
    primary = start(Redis(tmp_path))
    replica = start(Redis(tmp_path, f"replicaof 127.0.0.1 {primary.port}"))
    wait_for(primary.live_replicas)
    gateway = launch(store={"url": primary.url, "lease": "4s"})
    replica.freeze()
    with ThreadPoolExecutor(100) as pool:
        assert set(pool.map(lambda key: gateway.post(key=key).code, range(300))) == {"store_unavailable"}
    wait_for(lambda: gateway.metric("store_up") == 0 and not primary.live_replicas())

    def tries():
        return gateway.metric("store_errors_total", operation="release")

    # Each pending write soon stops trying by itself, and then they take turns.
    pending = gateway.metric("pending_writes")
    wait_for(lambda: tries() >= 3 * pending + 4)
    assert pending > 0 and tries() < 3 * pending + 20
    replica.thaw()
    assert runs(gateway, 0)
    wait_for(lambda: gateway.metric("store_up") == 1 and gateway.metric("pending_writes") == 0)


def test_an_address_that_moves_to_a_new_primary_is_followed(launch, start, stack, tmp_path):
    old = start(Redis(tmp_path))
    new, other = (start(Redis(tmp_path, f"replicaof 127.0.0.1 {old.port}")) for _ in range(2))
    wait_for(lambda: len(old.live_replicas()) == 2)
    address = stack.enter_context(contextlib.closing(Relay(old.port)))
    gateway = launch(store={"url": f"redis://127.0.0.1:{address.port}"})
    assert runs(gateway, "before")
    new("REPLICAOF", "NO", "ONE")
    other("REPLICAOF", "127.0.0.1", new.port)
    address.target_port = new.port
    assert runs(gateway, "after")


def test_sentinels_are_found_from_one_and_losing_a_replica_is_a_pause(launch, start, tmp_path):
    ca, pem = trustme.CA(), tmp_path / "tls.pem"
    pem.write_bytes(ca.issue_cert("redis.example").private_key_and_cert_chain_pem.bytes() + ca.cert_pem.bytes())
    group = start(SentinelGroup(tmp_path, tls=pem))
    url = f"rediss+sentinel://127.0.0.1:{group.sentinels[0].port}/main?ssl_ca_certs={pem}&ssl_certfile={pem}"
    assert "mismatch" in launch(store={"url": url}).events("store_down")[0]["message"]
    settings = {"url": f"{url}&ssl_server_name=redis.example"}
    gateway = launch(store=settings)
    assert runs(gateway, "a")
    group.servers[1].freeze()
    group.sentinels[1].kill()
    assert runs(gateway, "b")

    group.sentinels[2].kill()  # with no majority, a new gateway can't know who could be promoted
    late = launch(store=settings)
    assert (late.post(key="c").code, late.post(key="a").replayed) == ("store_unavailable", True)
    assert "no majority of the Sentinels" in wait_for(lambda: late.events("store_down"))[0]["message"]


def test_small_keys_do_not_queue_behind_a_large_response(launch, upstream, own_redis, stack):
    relay = stack.enter_context(contextlib.closing(Relay(own_redis.port)))
    gateway = launch(store={"url": f"redis://127.0.0.1:{relay.port}"})
    upstream.handler = lambda got: got.respond(201, got.read() * 500_000)
    relay.hold = b"large" * 100
    with ThreadPoolExecutor() as pool:
        large = pool.submit(gateway.post, key="large", body="large")
        wait_for(lambda: relay.hold is None)
        assert [gateway.post(key=key).status for key in range(5)] == [201] * 5
        relay.delivered.set()  # the rest of it may follow with no reply
        relay.let_go.set()
    assert gateway.post(key="large", body="large").is_replay_of(large.result())
    assert gateway.metric("store_errors_total") == 0


def test_a_runaway_caller_gives_way_when_the_store_is_nearly_full(launch, upstream, own_redis):
    own_redis("SETRANGE", "ballast", 0, bytes(40_000_000))
    own_redis("CONFIG", "SET", "maxmemory", int(own_redis("INFO", "memory")["used_memory"] / 0.92))
    gateway = launch(store={"url": own_redis.url, "lease": "1s"})
    upstream.handler = lambda got: got.respond(201, got.read() + os.urandom(5000))
    wait_for(lambda: gateway.metric("store_fullness") >= 0.9, ignoring=AssertionError)

    def pay(caller, key):
        return gateway.post(key=key, headers={"Authorization": f"Bearer {caller}"})

    first = pay("runaway", "first")
    refused = wait_for(lambda: (answer := pay("runaway", os.urandom(4).hex())).code and answer)
    assert (refused.status, refused.code) == (429, "store_quota") and refused.header("Retry-After")
    assert pay("runaway", "first").is_replay_of(first)
    assert [pay("ann", key).status for key in range(5)] == [201] * 5
    own_redis("DEL", "ballast")
    wait_for(lambda: pay("runaway", "later").status == 201)


class Tamperer:
    """Changes the one record of a store behind the gateway's back."""

    def __init__(self, request, tmp_path):
        self.kind = request.param
        if self.kind == "redis":
            self.server = request.getfixturevalue("own_redis")
            self.url = self.server.url
        elif self.kind == "postgres":
            self.server = request.getfixturevalue("shared_postgres")
            self.url = self.server.new_database()
        else:
            self.url = f"sqlite:///{tmp_path}/oncegate.db"

    def update(self, change):
        if self.kind == "postgres":
            self.server(f"UPDATE oncegate_records SET {change} WHERE phase < 4", url=self.url)
            return
        with contextlib.closing(sqlite3.connect(self.url.removeprefix("sqlite:///"))) as db, db:
            db.execute(f"UPDATE records SET {change}")

    def step_clock_back(self):
        if self.kind != "redis":
            return self.update("deadline = deadline + 3600000")
        (name,) = self.server.records()
        deadline = (self.server("TIME")[0] + 3600) * 1000
        self.server("SETRANGE", name, 62, struct.pack(">d", deadline))
        for running in self.server("KEYS", "*running2"):
            self.server("ZADD", running, deadline, name)
        return None

    def damage(self):
        self.server("SETRANGE", *self.server.records(), 0, "\x09") if self.kind == "redis" else self.update(
            "version = 9"
        )


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def tamperer(request, tmp_path):
    return Tamperer(request, tmp_path)


def test_a_clock_that_steps_back_leaves_no_key_in_progress(launch, upstream, tamperer):
    settings = {"url": tamperer.url, "lease": "2s"}
    dying = launch(store=settings)
    with dying.begin("/charges?hold"):
        upstream.wait_for(1)
        dying.kill()
    tamperer.step_clock_back()
    gateway = launch(store=settings)
    wait_for(lambda: gateway.metric("unknown_keys") == 1)
    assert gateway.post("/charges?hold").code == "outcome_unknown"


def test_an_unreadable_record_is_listed_and_can_be_released(launch, upstream, tamperer):
    gateway = launch(store={"url": tamperer.url})
    gateway.post()
    tamperer.damage()
    assert (gateway.post().code, gateway.post(key="other").status) == ("store_unavailable", 201)
    listed = json.loads(gateway.keys("list", "--json").stdout)
    assert sorted(record["state"] for record in listed) == ["completed", "unreadable"]
    assert "only be released" in gateway.keys("resolve", "key-1", "--status", 200, "--yes").stderr
    assert gateway.keys("release", "key-1", "--yes").returncode == 0
    assert (gateway.post().status, upstream.count) == (201, 3)


def test_sqlite_has_one_writer_until_its_checkpoint_is_done(launch, tmp_path):
    gateway = launch(store={"timeout": "300ms"})
    first = gateway.post()
    with (tmp_path / "oncegate.db-lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert gateway.post(key="new").code == "store_unavailable"
        assert gateway.post().is_replay_of(first)
    assert runs(gateway, "new")
    wait_for(lambda: 0 < gateway.metric("store_fullness") < 0.5, ignoring=AssertionError)


def test_a_postgresql_that_is_unfit_or_misnamed_is_refused(launch, start, tmp_path):
    server = start(Postgres(tmp_path, "fsync=off"))
    assert "fsync = off" in refusal("--store", server.url)
    assert runs(launch("--store", server.url, "--allow-volatile-store"), "a")
    for url in (server.url + "-typo", server.url.replace("test@", "nobody:the-secret@")):
        message = refusal("--store", url)
        assert "does not exist" in message and "the-secret" not in message
    server.crash()
    (server.data / "standby.signal").touch()
    assert "is a standby" in refusal("--store", server.start().url, "--allow-volatile-store")


@pytest.mark.parametrize("size", [100, 5000, 500_000, 2_000_000])
@pytest.mark.parametrize("keys", [[], ["AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="]])
def test_responses_are_compressed_and_come_back_whole(launch, own_redis, size, keys):
    gateway = launch(store={"url": own_redis.url, "encryption_keys": keys})
    first, again = (gateway.post(f"/?size={size}") for _ in range(2))
    assert again.is_replay_of(first) and len(again.body) == size
    assert (own_redis("STRLEN", *own_redis.records()) < 1000) == (size < 1024 * 1024)


def test_what_a_managed_redis_hides_is_named(launch, start, tmp_path):
    server = start(Redis(tmp_path, 'rename-command CONFIG ""'))
    with socket.create_connection(("127.0.0.1", server.port)) as replica:
        replica.sendall(b"SYNC\r\n")
        wait_for(lambda: server("INFO", "replication")["connected_slaves"])
        hidden, portless = (line["message"] for line in launch(store={"url": server.url}).events("store_unchecked"))
    assert "appendfsync could not be checked" in hidden and "synced on every write" in hidden
    assert "replica with no port" in portless and "synchronous replication" in portless
    assert not launch(store={"url": start(Redis(tmp_path)).url}).events("store_unchecked")


@pytest.mark.parametrize("had_the_file", [True, False])
def test_the_advice_for_a_redis_with_no_append_only_file_loses_nothing_and_lasts(start, tmp_path, had_the_file):
    server = start(Redis(tmp_path, *[] if had_the_file else ["appendonly no"]))
    config = server.folder / "redis.conf"
    server("SET", "kept", 1)
    if had_the_file:
        server.kill()
        config.write_text(config.read_text() + "appendonly no\n")
        server.start()

    said = refusal("--store", server.url)
    indented = [line.strip() for line in said.splitlines() if line.startswith("  ")]
    config.write_text(config.read_text() + "\n".join(line for line in indented if not line.startswith("redis-cli")))
    assert "If its data directory has an appendonlydir" in said
    if not (server.folder / "appendonlydir").exists():
        for command in (line for line in indented if line.startswith("redis-cli")):
            server(*command.split()[5:])
        wait_for(
            lambda: not any(server("INFO", "persistence")[f"aof_rewrite_{now}"] for now in ("in_progress", "scheduled"))
        )
    server.kill()
    server.start()
    assert (server("GET", "kept"), server("INFO", "persistence")["aof_enabled"]) == ("1", 1)


def test_pgbouncer_in_statement_mode_is_refused(start, shared_postgres, tmp_path):
    pooler = start(PgBouncer(tmp_path, shared_postgres, mode="statement"))
    assert "Set its pool_mode to transaction" in refusal("--store", pooler.url)
