import contextlib
import resource
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.harness.gateway import refusal
from tests.harness.processes import free_port, wait_for
from tests.harness.redis import ACL, ClusterGroup, Redis, SentinelGroup
from tests.harness.relay import Relay


def eventually(gateway, *arguments, **options):
    """Retries as a client should, and gives the first answer that is final."""

    def attempt():
        answer = gateway.post(*arguments, **options)
        return answer.code not in ("store_unavailable", "request_in_progress") and answer

    return wait_for(attempt, 60)


@pytest.mark.parametrize(("harm", "mend"), [("kill", "start"), ("freeze", "thaw")])
def test_an_outage_refuses_keyed_requests_and_loses_no_response(launch, upstream, own_redis, harm, mend):
    gateway = launch(store={"url": own_redis.url, "timeout": "500ms", "lease": "2s"})
    before = gateway.post(key="before")
    with gateway.begin("/charges?hold", key="during") as wire:
        upstream.wait_for(2)
        getattr(own_redis, harm)()
        upstream.gate.set()
        during = wire.answer()
    refused = gateway.post(key="new")
    assert (during.status, refused.status, refused.code) == (201, 503, "store_unavailable")
    assert str(own_redis.port) not in refused.json["detail"]
    assert gateway.post(key=None).status == 201
    wait_for(lambda: gateway.metric("store_up") == 0 and gateway.metric("pending_writes") >= 1)
    wait_for(lambda: gateway.metric("store_errors_total", operation="renew") >= 3)
    assert gateway.admin("GET", "/readyz").status == 200

    getattr(own_redis, mend)()
    assert eventually(gateway, key="before").is_replay_of(before)
    assert eventually(gateway, "/charges?hold", key="during").is_replay_of(during)
    assert (eventually(gateway, key="new").status, upstream.count) == (201, 4)
    wait_for(lambda: gateway.metric("store_up") == 1 and gateway.metric("pending_writes") == 0)


def test_a_quick_restart_and_a_flushed_script_cache_go_unnoticed(launch, upstream, own_redis):
    gateway = launch(store={"url": own_redis.url})
    first = gateway.post()
    own_redis("SCRIPT", "FLUSH")
    assert gateway.post().is_replay_of(first)
    own_redis.kill()
    own_redis.start()
    assert gateway.post().is_replay_of(first)
    assert gateway.post(key="new").status == 201


def test_a_full_redis_still_renews_completes_releases_and_replays(launch, upstream, own_redis):
    gateway = launch(store={"url": own_redis.url, "lease": "1s"})
    before = gateway.post(key="before")
    with gateway.begin("/a?hold", key="a") as completing, gateway.begin("/b?hold&status=429", key="b") as releasing:
        upstream.wait_for(3)
        own_redis("CONFIG", "SET", "maxmemory", 1)
        renewals = gateway.metric("store_duration_seconds_count", operation="renew")
        wait_for(lambda: gateway.metric("store_duration_seconds_count", operation="renew") > renewals)
        upstream.gate.set()
        first = completing.answer()
        assert releasing.answer().status == 429
    assert gateway.post(key="new").code == "store_unavailable"
    assert gateway.post(key="before").is_replay_of(before)
    assert gateway.post("/a?hold", key="a").is_replay_of(first)
    assert gateway.metric("store_errors_total") == 1
    own_redis("CONFIG", "SET", "maxmemory", 0)
    assert (gateway.post(key="new").status, gateway.post(key="b").status) == (201, 201)


@pytest.fixture
def relay(own_redis):
    with contextlib.closing(Relay(own_redis.port)) as relay:
        yield relay


def test_a_claim_whose_reply_is_lost_does_not_stick(launch, upstream, relay):
    gateway = launch(store={"url": f"redis://127.0.0.1:{relay.port}", "lease": "10m"})
    gateway.post(key="loads the scripts")
    relay.lose_reply_to = b"unlucky"
    assert gateway.post(key="unlucky").code == "store_unavailable"
    assert (eventually(gateway, key="unlucky").status, upstream.count) == (201, 2)


def test_a_claim_that_lands_after_its_release_does_not_stick(launch, upstream, relay):
    gateway = launch(store={"url": f"redis://127.0.0.1:{relay.port}", "lease": "10m", "timeout": "500ms"})
    gateway.post(key="loads the scripts")
    relay.hold = b"unlucky"
    assert gateway.post(key="unlucky").code == "store_unavailable"
    gateway.idle()
    relay.let_go.set()
    assert relay.delivered.wait(30)
    assert (gateway.post(key="unlucky").status, upstream.count) == (201, 2)


def test_a_slow_redis_still_serves(launch, upstream, relay):
    gateway = launch(store={"url": f"redis://127.0.0.1:{relay.port}", "timeout": "3s"})
    gateway.post(key="loads the scripts")
    relay.delay = 1.8  # a call that had to wait for the one before it would be too late
    with ThreadPoolExecutor(20) as pool:
        pending = [pool.submit(gateway.post, key=key) for key in range(20) if not time.sleep(0.1)]
    assert [answer.result().status for answer in pending] == [201] * 20
    assert gateway.metric("store_errors_total") == 0


def test_no_store_call_fails_before_its_own_deadline(launch, own_redis):
    gateway = launch(store={"url": own_redis.url, "timeout": "1s"})
    gateway.post(key="loads the scripts")
    own_redis.freeze()
    with ThreadPoolExecutor(15) as pool:
        pending = [pool.submit(gateway.post, key=key) for key in range(15) if not time.sleep(0.1)]
    assert {answer.result().code for answer in pending} == {"store_unavailable"}
    wait_for(lambda: len(gateway.events("request")) == 16)
    assert min(line["store_ms"] for line in gateway.events("request")[1:]) >= 999


def test_on_store_error_forward(launch, upstream):
    gateway = launch(
        store={"url": f"redis://127.0.0.1:{free_port()}"}, routes=[{"path": "/lax", "on_store_error": "forward"}]
    )
    assert gateway.post().code == "store_unavailable"
    assert [gateway.post("/lax", body=body).status for body in ("small", "x" * 500_000)] == [201, 201]
    assert [len(got.body) for got in upstream.requests] == [5, 500_000]


def test_a_damaged_record_is_never_taken_for_absent(launch, upstream, own_redis):
    gateway = launch(store={"url": own_redis.url}, defaults={"on_store_error": "forward"})
    gateway.post()
    (name,) = own_redis.records()
    for damage in (("SETRANGE", name, 0, "\x09"), ("SET", name, "garbage"), ("SET", name, "")):
        own_redis(*damage)
        assert (gateway.post().code, upstream.count) == ("store_unavailable", 1), damage


def test_a_redis_that_forgets_is_refused_with_the_commands_that_mend_it(launch, start, tmp_path):
    server = start(Redis(tmp_path, "appendonly no", "maxmemory 100mb", "maxmemory-policy volatile-lru"))
    message = refusal("--store", server.url)
    assert "store.allow_volatile" in message and "--allow-volatile-store" in message
    accepting = launch("--store", server.url, "--allow-volatile-store", store={"allow_eviction": True})
    assert accepting.post().status == 201

    server.kill()
    gateway = launch("--store", server.url)
    server.start()
    assert gateway.post(key="2").code == "store_unavailable"
    for line in message.splitlines():
        if line.startswith("  redis-cli"):
            server(*line.split()[5:])
    assert gateway.post(key="2").status == 201


def test_passwords_acl_users_and_tls(launch, start, tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "both.pem")
    port = free_port()
    options = [f"tls-port {port}", f"tls-cert-file {pem}", f"tls-key-file {pem}", f"tls-ca-cert-file {tmp_path}/ca.pem"]
    options.append(f"user oncegate on >p@ss/word {ACL}")
    server = start(Redis(tmp_path, *options, password="secret"))

    for url in (server.url, f"redis://:wrong-secret@127.0.0.1:{server.port}"):
        message = refusal("--store", url)
        assert "refused the gateway" in message and "wrong-secret" not in message
    plain = launch("--store", f"redis://:secret@127.0.0.1:{server.port}/2")
    query = f"ssl_ca_certs={tmp_path}/ca.pem&ssl_certfile={pem}"
    secure = launch("--store", f"rediss://oncegate:p%40ss%2Fword@localhost:{port}/2?{query}")
    first = secure.post()
    assert plain.post().is_replay_of(first)
    assert "key-1" in secure.keys("list", "--store", secure.command[-1]).stdout
    assert "secret" not in plain.output() and "word" not in secure.output()
    assert launch("--store", f"rediss://:secret@localhost:{port}?ssl_certfile={pem}").post().code == "store_unavailable"


def test_min_replicas_never_drops_and_replays_need_none(launch, upstream, start, tmp_path):
    primary = start(Redis(tmp_path, "repl-ping-replica-period 1"))
    replica = start(Redis(tmp_path, f"replicaof 127.0.0.1 {primary.port}"))
    wait_for(primary.replicas_in_sync)
    gateway = launch(store={"url": primary.url}, limits={"max_in_flight": 3})
    first = gateway.post()
    replica.kill()
    assert {gateway.post(key=key).code for key in ("new", *range(10))} == {"store_unavailable"}
    assert gateway.metric("pending_writes") <= 1 and gateway.metric("store_up") == 0  # the rest were never written
    assert gateway.post().is_replay_of(first)
    assert launch(store={"url": primary.url, "min_replicas": 0}).post(key="alone").status == 201
    replica.start()
    assert (eventually(gateway, key="new").status, upstream.count) == (201, 3)


@pytest.mark.parametrize("kind", [SentinelGroup, ClusterGroup])
def test_keys_survive_a_planned_and_a_forced_failover(launch, upstream, start, tmp_path, kind):
    group = start(kind(tmp_path))
    gateway = launch(store={"url": group.url})
    answers = {}

    def pay(count):
        for key in range(len(answers), len(answers) + count):
            answers[key] = eventually(gateway, key=key)

    pay(20)
    group.fail_over(group.primaries()[0])
    pay(200)  # a deposed primary goes on taking writes for a while
    group.settle()
    group.primaries()[0].kill()
    for key, first in answers.items():
        assert eventually(gateway, key=key).is_replay_of(first)
    assert upstream.count == 220


def test_a_locked_sqlite_file_still_replays(launch, upstream, tmp_path):
    gateway = launch(store={"timeout": "500ms"})
    first = gateway.post()
    assert (tmp_path / "oncegate.db").stat().st_mode & 0o777 == 0o600
    assert f"{tmp_path}/oncegate.db (SQLite, one host only)" in gateway.events("started")[0]["message"]
    with contextlib.closing(sqlite3.connect(tmp_path / "oncegate.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        assert gateway.post(key="new").code == "store_unavailable"
        assert gateway.post().is_replay_of(first)
    assert (gateway.post(key="new").status, upstream.count) == (201, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_still_replays_and_delivers(launch, upstream):
    gateway = launch()
    first = gateway.post()
    with gateway.begin("/charges?hold&size=50000", key="during") as wire:
        upstream.wait_for(2)
        resource.prlimit(gateway.pid, resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        upstream.gate.set()
        during = wire.answer()
    assert gateway.post(key="new").code == "store_unavailable"
    assert gateway.post(key="large", body="x" * 500_000).code == "overloaded"
    assert len(gateway.post(key=None, target="/?size=500000").body) == 500_000
    assert gateway.post().is_replay_of(first)
    resource.prlimit(gateway.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert eventually(gateway, "/charges?hold&size=50000", key="during").is_replay_of(during)
    assert (eventually(gateway, key="new").status, upstream.count) == (201, 4)


def test_a_foreign_file_is_refused_and_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "app.db")) as other:
        other.execute("CREATE TABLE customers (name)")
    (tmp_path / "notes.txt").write_text("not a database, but long enough to be taken for one " * 10)
    for name, cause in (
        ("app.db", "another program's"),
        ("notes.txt", "not a database"),
        ("no/such.db", "No such file"),
    ):
        file = tmp_path / name
        before = file.exists() and file.read_bytes()
        assert cause in refusal("--store", f"sqlite:///{file}")
        assert (file.exists() and file.read_bytes()) == before
