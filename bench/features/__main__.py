import argparse
import contextlib
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from bench.features.bodies import KEY
from bench.features.catalogue import NEW_KEY, catalogue
from bench.features.streams import read_streams
from bench.measure import measure, peak_mib, settle, wrk
from bench.report import table
from bench.rig import Rig
from tests.harness.client import encode
from tests.harness.issuer import Issuer


def run(rig, feature, seconds, build):
    """CPU µs for each request or event, and the peak of MiB, of a new process."""
    server = rig.oncegate(feature.name, route={"path": "/**", **feature.rules}, build=build, **feature.start)
    try:
        if feature.workload in ("events", "messages"):
            read_streams(server.port, replace(feature, target="/100"))
            before = server.cpu_seconds()
            events = read_streams(server.port, feature)
            return (server.cpu_seconds() - before) / events * 1e6, peak_mib(server.pid)
        headers = {"Content-Type": "application/json", "Authorization": "Bearer sk_bench_0123456789abcdef01234567"}
        server.request = rig.folder / "request"
        key = KEY if feature.keyed else None
        server.request.write_bytes(encode("POST", feature.target, headers | feature.headers, feature.body, key))
        wrk(server, feature.workload, feature.connections, 1)
        settle(server)
        result = measure(rig, server, feature.workload, feature.connections, seconds)
        if result["errors"]:
            raise SystemExit(f"{feature.name}: {result['errors']} errors\n{server.output()[-1000:]}")
        return result["cpu"], peak_mib(server.pid)
    finally:
        server.kill()
        rig.redis("FLUSHALL")


def chosen(features, words):
    """Those with one of the words in their names, and those that they are compared with."""
    wanted = [one for one in features if not words or any(word in one.name for word in words)]
    names = {NEW_KEY, *(one.name for one in wanted), *(one.least for one in wanted)}
    return [one for one in features if one.name in names]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.features", description="What each feature costs.")
    parser.add_argument("words", nargs="*", help="run only the features that have one of these in their names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--build", type=Path, help="a folder that holds another build of the package")
    options = parser.parse_args()

    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as folder, contextlib.ExitStack() as stack:
        rig = Rig(Path(folder).absolute(), stack)
        features, runs = chosen(list(catalogue(rig, stack.enter_context(Issuer()))), options.words), {}
        for number in range(options.rounds):
            for feature in features:
                runs.setdefault(feature.name, []).append(result := run(rig, feature, options.seconds, options.build))
                print(f"round {number + 1}: {feature.name}: {result[0]:,.0f} µs", file=sys.stderr)

    cpu = {name: statistics.median(one[0] for one in some) for name, some in runs.items()}
    rows = [
        [
            one.name, f"{cpu[one.name]:,.0f}", f"{cpu[one.name] / cpu[NEW_KEY]:.2f}", one.least or "",
            f"{cpu[one.name] / cpu[one.least]:.2f}" if one.least else "", max(memory for _, memory in runs[one.name]),
        ]
        for one in features
    ]  # fmt: skip
    print(table(["Feature", "CPU µs", "Times a small new key", "The least that it needs", "Times that", "MiB"], rows))


main()
