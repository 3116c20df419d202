import argparse
import contextlib
import resource
import sys
import tempfile
from pathlib import Path

from bench import report
from bench.measure import NOISY, SLOW_CONNECTIONS, measure, medians, settle, wrk
from bench.rig import Rig
from bench.scale import scale


def compare(rig, options):
    keyed = [rig.oncegate(), rig.oncegate("Oncegate, SQLite", "sqlite")]
    if commit := options.against:
        keyed += [rig.oncegate(commit, commit=commit), rig.oncegate(f"{commit}, SQLite", "sqlite", commit=commit)]
    peers = {"Node peer": rig.node_peer, "Python peer": rig.python_peer}
    keyed += [start() for name, start in peers.items() if name not in options.skip]
    plain = [rig.bare(), rig.nginx(), *(server for server in keyed if "SQLite" not in server.name)]
    cells = [
        (server, workload, connections)
        for connections in options.connections
        for workload, servers in (("pass", plain), ("first", keyed), ("replay", keyed))
        for server in servers
        if server.name not in options.skip
        # The bare app has no upstream to wait for.
        and not (connections == SLOW_CONNECTIONS and server is plain[0])
    ]
    for server, workload in dict.fromkeys(cell[:2] for cell in cells):
        wrk(server, workload, 64, 2)  # for Node's compiler above all
        settle(server)
    runs = {}
    # Fewer connections first, in all rounds, so that their memory is not that left by a thousand.
    for connections in options.connections:
        for number in range(options.rounds):
            print(f"{connections} connections, round {number + 1}", file=sys.stderr)
            for server, workload, _ in (cell for cell in cells if cell[2] == connections):
                rig.redis("FLUSHALL")
                seconds = options.seconds * (2 if connections == SLOW_CONNECTIONS else 1)
                run = measure(rig, server, workload, connections, seconds)
                runs.setdefault((server.name, workload, connections), []).append(run)
    noisy = [run["stolen"] > NOISY for some in runs.values() for run in some]
    print(f"{sum(noisy)} of {len(noisy)} runs still lost over {NOISY:.0%} of a core to other guests", file=sys.stderr)
    for server in keyed + plain:
        server.kill()
    return {cell: medians(some) for cell, some in runs.items()}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description="Oncegate beside its peers, on loopback.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=4, help="of each run; twice as long at 1,000 connections")
    parser.add_argument("--connections", type=int, nargs="*", default=[1, 64, SLOW_CONNECTIONS])
    parser.add_argument("--keys", type=int, default=1_000_000, help="for the full stores; 0 skips that part")
    parser.add_argument("--skip", nargs="*", default=[], metavar="NAME", help="contenders to leave out")
    parser.add_argument("--against", metavar="COMMIT", help="also run Oncegate as it was at this commit")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    options = parser.parse_args()

    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    options.out.mkdir(parents=True, exist_ok=True)
    # Not under /tmp, which may be memory, where an fsync is free.
    with tempfile.TemporaryDirectory(dir=options.out) as folder, contextlib.ExitStack() as stack:
        rig = Rig(Path(folder).absolute(), stack)
        results = compare(rig, options)
        text = report.comparison(results)
        print(text, flush=True)
        if 64 in options.connections:
            (options.out / "benchmark.svg").write_text(report.chart(results))
        if options.keys:
            print(scaled := scale(rig, options.keys, options.rounds, options.seconds))
            text += f"\n### Scale\n\n{scaled}"
    (options.out / "results.md").write_text(text)
    print(f"The tables and the chart are in {options.out}")


main()
