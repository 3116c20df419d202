import argparse
import contextlib
import json
import resource
import sys
import tempfile
from pathlib import Path

from bench import report
from bench.measure import NOISY, SLOW_CONNECTIONS, measure, settle, wrk
from bench.rig import Rig
from bench.scale import scale

COMPILED = Path("build/compiled")  # from `make wheel`


def contenders(rig, against):
    """By name: how to start it, its workloads, and its numbers of connections if it has not all."""
    postgres, synced, side = rig.new_postgres(), rig.new_redis("always"), rig.side_server()
    far_redis = rig.far_off(rig.new_redis().url)
    every, keyed = ("pass", "first", "replay"), ("first", "replay")
    fence = {"settle": {"fence": f"{side}/settle", "token": "t" * 32}}
    auth = {"caller": {"auth": {"url": f"{side}/me", "id": "json:/id"}}}
    found = {
        "Node peer": (rig.node_peer, every, None),
        "Oncegate, compiled": (lambda name: rig.oncegate(name, build=COMPILED), every, None),
        "Oncegate": (rig.oncegate, every, None),
        "Oncegate, a fence": (lambda name: rig.oncegate(name, defaults=fence), keyed, [64]),
        against: (lambda name: rig.oncegate(name, commit=against), every, [1, 64]),
        "Oncegate, caller.auth": (lambda name: rig.oncegate(name, defaults=auth), keyed, [64]),
        "Oncegate, a browser": (lambda name: rig.oncegate(name, client="browser"), keyed, [64]),
        "Node peer, a browser": (lambda name: rig.node_peer(name, client="browser"), keyed, [64]),
        "Oncegate, appendfsync always": (lambda name: rig.oncegate(name, synced.url), ("first",), [1, 64]),
        "Oncegate, SQLite": (lambda name: rig.oncegate(name, "sqlite"), keyed, [1, 64]),
        "Oncegate, PostgreSQL": (lambda name: rig.oncegate(name, postgres.new_database()), keyed, [1, 64]),
        "Oncegate, Redis 1 ms away": (lambda name: rig.oncegate(name, far_redis), keyed, [1, 64]),
        "Oncegate, PostgreSQL 1 ms away": (
            lambda name: rig.oncegate(name, rig.far_off(postgres.new_database())),
            keyed,
            [1, 64],
        ),
        "Python peer": (lambda _: rig.python_peer(), every, [64]),
        "nginx": (lambda _: rig.nginx(), ("pass",), None),
        "bare uvicorn": (lambda _: rig.bare(), ("pass",), [64]),
    }
    found.pop(None, None)
    return found


def one_round(rig, entries, connections, seconds):
    """With new processes, since two of the same program can differ by several percent."""
    started = [(start(name), workloads) for name, (start, workloads, _) in entries.items()]
    for workload in report.WORKLOADS:
        for server in (server for server, workloads in started if workload in workloads):
            wrk(server, workload, 64, 3 if "Node" in server.name else 1)  # for Node's compiler above all
            settle(server)
            if server.redis:
                server.redis("FLUSHALL")
            yield (server.name, workload, connections), measure(rig, server, workload, connections, seconds)
    for server, _ in started:
        server.kill()


def compare(rig, options):
    """The runs of each contender, workload and number of connections, in the order of the rounds."""
    everyone, runs = contenders(rig, options.against), {}
    for connections in options.connections:
        entries = {
            name: entry
            for name, entry in everyone.items()
            if name in (options.only or everyone) and connections in (entry[2] or [connections])
        }
        seconds = options.seconds * (3 if connections == SLOW_CONNECTIONS else 1)
        for number in range(options.rounds):
            print(f"{connections} connections, round {number + 1}", file=sys.stderr)
            for cell, run in one_round(rig, entries, connections, seconds):
                runs.setdefault(cell, []).append(run)
    noisy = [run["stolen"] > NOISY for some in runs.values() for run in some]
    print(f"{sum(noisy)} of {len(noisy)} runs still lost over {NOISY:.0%} of a core to other guests", file=sys.stderr)
    return runs


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description="Oncegate beside its peers, on loopback.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="of each run; three times as long at 1,000 connections")
    parser.add_argument("--connections", type=int, nargs="*", default=[1, 64, SLOW_CONNECTIONS])
    parser.add_argument("--keys", type=int, default=1_000_000, help="for the full stores; 0 skips that part")
    parser.add_argument("--only", nargs="*", metavar="NAME", help="the contenders to run, by their names in the tables")
    parser.add_argument("--against", metavar="COMMIT", help="also run Oncegate as it was at this commit")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    options = parser.parse_args()

    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    options.out.mkdir(parents=True, exist_ok=True)
    # Not under /tmp, which may be memory, where an fsync is free.
    with tempfile.TemporaryDirectory(dir=options.out) as folder, contextlib.ExitStack() as stack:
        rig = Rig(Path(folder).absolute(), stack)
        runs = compare(rig, options)
        (options.out / "runs.json").write_text(json.dumps([[*cell, some] for cell, some in runs.items()]))
        text = f"Python {sys.version}\n\n{report.comparison(runs)}"
        print(text, flush=True)
        if 64 in options.connections:
            (options.out / "benchmark.svg").write_text(report.chart(runs))
        if options.keys:
            print(scaled := scale(rig, options.keys, options.rounds, options.seconds))
            text += f"\n### Scale\n\n{scaled}"
    (options.out / "results.md").write_text(text)
    print(f"The tables and the chart are in {options.out}")


main()
