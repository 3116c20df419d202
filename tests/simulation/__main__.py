import argparse
import multiprocessing
import os
import sys
from collections import Counter

from tests.simulation.checks import report, violations
from tests.simulation.world import World


def run_seeds(seeds):
    figures, failed = Counter(), []
    for seed in seeds:
        world = World(seed).run()
        executions = world.api.executions
        resent = sum(bool(execution.earlier) for execution in executions)
        figures.update(seeds=1, requests=len(world.requests), sent=len(executions), resent=resent)
        figures.update({"tool calls": len(world.agents.calls)})
        if broken := violations(world):
            failed.append((seed, broken[0][0]))
    return figures, failed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description="Checks the promises, by seeds.")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=100_000, help="how many")
    parser.add_argument("--show", type=int, metavar="SEED", help="print this seed's whole history")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if options.show is not None:
        print(report(options.show, world := World(options.show).run(), lines=10_000))
        return bool(violations(world))

    seeds, total, failed = range(options.first, options.first + options.seeds), Counter(), {}
    with multiprocessing.Pool(options.processes) as pool:
        for figures, more in pool.imap(run_seeds, [seeds[at : at + 250] for at in range(0, len(seeds), 250)]):
            total += figures
            for seed, promise in more:
                if promise not in failed:
                    print(report(seed, World(seed).run()), end="\n\n", flush=True)
                failed.setdefault(promise, []).append(seed)
    print("; ".join(f"{name} {count:,}" for name, count in total.items()))
    for promise, cases in failed.items():
        print(f"{promise}: BROKEN in {len(cases):,} seeds, such as {', '.join(map(str, cases[:8]))}")
    if not failed:
        print("Every promise holds.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
