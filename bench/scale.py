"""What changes with a thousand routes, a million keys and a million requests."""

import json
import time

from bench.fleet import search
from bench.measure import measure, medians, settle, wrk
from bench.report import table
from tests.harness import client
from tests.harness.gateway import TOKEN, oncegate


def fill(rig, server, keys):
    """Runs first executions until the store holds `keys`. Returns their number, and the memory along the way."""
    start, memory = rig.upstream_count(), []
    while rig.upstream_count() - start < keys:
        assert wrk(server, "first", 64, 5)["errors"] == 0
        memory.append(server.memory_mib())
    settle(server)
    return rig.upstream_count() - start, memory


def timed_command(server, *arguments):
    started = time.monotonic()
    result = oncegate("keys", *arguments, "--store", server.store)
    assert result.returncode == 0, result.stderr
    return f"{time.monotonic() - started:.2f}"


def timed_search(server, query):
    started = time.monotonic()
    search(server, query)
    return f"{time.monotonic() - started:.2f}"


def operating(server):
    """Seconds for each thing that an operator does, of which each finds one key or none."""
    for key in ("needle", "pin"):
        assert client.request(server.port, "POST", f"/orders/{key}", key=key).status == 201
    started = next(json.loads(line) for line in server.output().splitlines() if '"started"' in line)
    server.admin_port = int(started["admin"].rpartition(":")[2])
    commands = (
        "show needle", "list --limit 50", "list --state unknown", "list --status 5xx", "list --path /orders/needle",
        "release pin --yes", "release --state unknown --yes", "erase needle --yes",
    )  # fmt: skip
    times = {f"`keys {one.removesuffix(' --yes')}`": timed_command(server, *one.split()) for one in commands}
    searches = {"by state": "state=unknown", "by path and time": "path=/orders/needle&since=1h"}
    return times | {f"The console's search {name}": timed_search(server, query) for name, query in searches.items()}


def scale(rig, keys, rounds, seconds):
    redis = rig.new_redis()
    stores = {"Redis": redis.url, "SQLite": "sqlite", "PostgreSQL": rig.new_postgres().new_database()}
    full = [rig.oncegate(f"{name}, full", url, settings={"admin": {"token": TOKEN}}) for name, url in stores.items()]
    facts, times = [], []
    for server in full:
        before = redis("INFO", "memory")["used_memory"]
        count, memory = fill(rig, server, keys)
        on_disk = sum(file.stat().st_size for file in rig.folder.glob(f"{server.port}.db*"))
        used = on_disk or redis("INFO", "memory")["used_memory"] - before
        facts.append([
            server.name, f"{count:,}", "" if server.store.startswith("postgres") else f"{used / count:.0f}",
            " / ".join(f"{memory[at]:.0f}" for at in (0, len(memory) // 2, -1)),
        ])  # fmt: skip
        times.append(operating(server))

    runs = {}
    for _ in range(rounds):
        rig.redis("FLUSHALL")
        fresh = [
            rig.oncegate("Redis, empty"),
            rig.oncegate("Redis, 1,000 routes", routes=1000),
            rig.oncegate("SQLite, empty", "sqlite"),
        ]
        for server in (fresh[0], fresh[1], full[0], fresh[2], full[1]):
            wrk(server, "first", 64, 1)
            settle(server)
            runs.setdefault(server.name, []).append(measure(rig, server, "first", 64, seconds))
        for server in fresh:
            server.kill()
    rows = [
        [name, f"{r['cpu']:.0f}", f"{r['rate']:,.0f}", f"{r['p99']:.1f}"]
        for name in runs
        for r in [medians(runs[name])]
    ]
    head = ["Store", "Keys", "Bytes a key", "Worker MiB: start / middle / end"]
    return "\n".join([
        table(["First execution", "CPU µs", "Requests/s", "p99 ms"], rows), table(head, facts),
        table(["Seconds", *stores], [[what, *(one[what] for one in times)] for what in times[0]]),
    ])  # fmt: skip
