"""What payments notice of a reload of many routes, and of a search through many keys."""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
import uuid
from pathlib import Path

from bench.report import table
from tests.harness import client
from tests.harness.gateway import TOKEN, Gateway
from tests.harness.processes import keep_doing
from tests.harness.redis import Redis
from tests.harness.upstream import Upstream

_COPY = """
    local record = redis.call('GET', KEYS[1])
    for n = ARGV[1] + 0, ARGV[2] - 1 do
      redis.call('SET', string.format('oncegate:{%02x}%030x', n % 256, n), record)
    end"""


def payments_during(gateway, work):
    """One client pays 200 times a second. Gives the seconds of `work`, and the payments' median, p99 and most in ms."""
    waits = []

    def pay():
        started = time.monotonic()
        assert wire.send(client.encode("POST", "/charges", key=uuid.uuid4())).answer().status == 201
        waits.append((time.monotonic() - started) * 1000)

    with gateway.wire() as wire, keep_doing(pay):
        started = time.monotonic()
        work()
        seconds = time.monotonic() - started
        time.sleep(1)  # in which the old routes are let go
    figures = seconds, statistics.median(waits), statistics.quantiles(waits, n=100)[-1], max(waits)
    return [f"{figure:.1f}" for figure in figures]


def search(gateway, query):
    with client.Wire(gateway.admin_port) as wire:
        wire.send(client.encode("GET", f"/search?{query}", {"Authorization": f"Bearer {TOKEN}"}))
        lines = list(map(json.loads, wire.answer("GET").body.splitlines()))
    assert lines[-1]["done"], lines[-1]
    return [record for line in lines for record in line["records"]]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.fleet", description=__doc__)
    parser.add_argument("--routes", type=int, nargs="*", default=[1000, 10_000])
    parser.add_argument("--keys", type=int, default=10_000_000)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, api = Path(name), Upstream().start()
        stack.callback((redis := Redis(folder, "appendonly no")).kill)
        redis.start()

        def start(routes=0, workers=1):
            head = f"upstream: {api.url}\nworkers: {workers}\nadmin: {{token: {TOKEN}}}\nroutes:\n"
            lines = (f"  - path: /v1/things{n}/{{id}}\n    ttl: {n + 1}s\n" for n in range(routes))
            (config := folder / "oncegate.yaml").write_text(head + "".join(lines))
            flags = "--listen", 0, "--admin-listen", 0, "--store", redis.url, "--allow-volatile-store"
            stack.callback((gateway := Gateway(config, folder / "log", *flags)).kill)
            return gateway.start()

        def reload_three_times():
            assert all(gateway.admin("POST", "/reload").status == 200 for _ in range(3))

        gateway = start()
        rows.append(["Nothing", *payments_during(gateway, lambda: time.sleep(10))])
        for routes in options.routes:
            for workers in (1, 2):
                gateway.kill()
                gateway = start(routes, workers)
                what = f"Three reloads of {routes:,} routes, with {workers} worker{'s' * (workers > 1)}"
                rows.append([what, *payments_during(gateway, reload_three_times)])
        if options.keys:
            gateway.kill()
            gateway = start()
            record = next(one for one in redis("KEYS", "oncegate:{*}*") if ":" not in one.partition("}")[2])
            for first in range(0, options.keys, 100_000):
                redis("EVAL", _COPY, 1, record, first, first + 100_000)
            gateway.post("/orders/1042/pay", "needle")

            def find():
                assert [one["key"] for one in search(gateway, "path=/orders/1042/**&since=1h")] == ["needle"]

            rows.append([f"A search of {options.keys:,} keys in Redis", *payments_during(gateway, find)])
    print(table(["Meanwhile", "It takes, s", "A payment: median, ms", "p99", "Most"], rows))


if __name__ == "__main__":
    main()
