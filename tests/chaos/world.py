"""The processes of one run, and the faults that can befall them."""

import contextlib
import json
import os
import signal
import sqlite3
import sys
import time
from datetime import datetime

import redis

from tests.chaos.history import Execution
from tests.harness.gateway import Gateway, environment
from tests.harness.processes import Process, accepts, children_of, free_port, wait_for
from tests.harness.redis import ClusterGroup, Redis, SentinelGroup

STORES = {"sqlite": None, "standalone": Redis, "sentinel": SentinelGroup, "cluster": ClusterGroup}
# A fifth of the default, so that freezes and outages of a few seconds outlast it.
LEASE = 2.0


class World:
    def __init__(self, folder, kind, rules=None, bank="bank", options=()):
        self.folder, self.kind = folder, kind
        self.journal = folder / "journal"
        self.store = STORES[kind] and STORES[kind](folder)
        self._bank_port = free_port()
        command = [sys.executable, "-m", f"tests.chaos.{bank}", self._bank_port, self.journal, *options]
        self.bank = Process(command, folder / "bank.log", environment())
        config = folder / "oncegate.yaml"
        settings = {
            "upstream": f"http://127.0.0.1:{self._bank_port}",
            "store": {
                "url": self.store.url if self.store else "sqlite:///chaos.db",
                "lease": f"{LEASE}s",
                "timeout": "1s",
            },
            "defaults": {"timeout": "1s", "wait": "1s", **(rules or {})},
            "routes": [{"path": "/stable", "caller": {"auth": {"url": "/me", "id": "header:X-User", "cache": "1s"}}}],
        }
        config.write_text(json.dumps(settings))
        self.ports = [free_port() for _ in range(3)]
        self.gateways = [
            Gateway(config, folder / f"gateway-{port}.log", "--listen", port, "--admin-listen", 0, "--workers", workers)
            for port, workers in zip(self.ports, (1, 1, 2), strict=True)
        ]
        self.tracebacks = []

    def start(self):
        if self.store:
            self.store.start()
        self._start_bank()
        for gateway in self.gateways:
            gateway.start()

    def _start_bank(self):
        self.bank.start()
        wait_for(lambda: accepts(self._bank_port))

    def _restart(self, gateway):
        self.tracebacks += gateway.faults()
        gateway.kill()
        wait_for(lambda: not accepts(gateway.port))
        gateway.start()

    def kill(self):
        for process in (*self.gateways, self.bank, self.store):
            if process:
                process.kill()

    def executions(self):
        return [Execution(**json.loads(line)) for line in self.journal.read_text().splitlines()]

    def settled(self):
        lines = (line for gateway in self.gateways for line in gateway.log.read_text().splitlines())
        events = [json.loads(line) for line in lines if '"event":"audit"' in line and line.endswith("}")]
        return {event["request_id"]: datetime.fromisoformat(event["time"]).timestamp() for event in events}

    def faults(self):
        names = [
            "kill_gateway",
            "freeze_gateway",
            "restart_gateway",
            "kill_worker",
            "kill_upstream",
            "freeze_upstream",
            "cut_upstream",
        ]
        if self.kind == "sqlite":
            return [*names, "lock_sqlite"]
        names += ["kill_redis", "freeze_redis", "cut_redis", "flush_scripts"]
        return names if self.kind == "standalone" else [*names, "fail_over", "fail_over", "kill_redis"]

    # Each fault lasts for a seeded time, and then heals.

    def kill_gateway(self, rng):
        self._restart(rng.choice(self.gateways))

    def freeze_gateway(self, rng):
        _freeze(rng.choice(self.gateways), rng.uniform(0.5, 2 * LEASE))

    def restart_gateway(self, rng):
        gateway = rng.choice(self.gateways)
        assert gateway.terminate(90) == 0
        self._restart(gateway)

    def kill_worker(self, rng):
        gateway = self.gateways[-1]
        os.kill(rng.choice(children_of(gateway.pid)), signal.SIGKILL)
        time.sleep(0.2)
        wait_for(lambda: gateway.metric("workers") == 2)

    def kill_upstream(self, _):
        self.bank.kill()
        self._start_bank()

    def freeze_upstream(self, rng):
        _freeze(self.bank, rng.uniform(0.5, 2))

    def cut_upstream(self, _):
        self.bank.signal(signal.SIGUSR1)

    def lock_sqlite(self, rng):
        with contextlib.closing(sqlite3.connect(self.folder / "chaos.db", timeout=30)) as db:
            db.execute("BEGIN IMMEDIATE")
            time.sleep(rng.uniform(0.5, 2 * LEASE))

    def _a_primary(self, rng):
        if self.kind == "cluster":
            return rng.choice(self.store.primaries())
        return self.store.primary() if self.kind == "sentinel" else self.store

    def _settle(self):
        if self.kind != "standalone":
            self.store.settle()

    def kill_redis(self, rng):
        primary = self._a_primary(rng)
        primary.kill()
        time.sleep(rng.uniform(0, 2 * LEASE))  # long enough for a failover, or not
        primary.start()
        self._settle()

    def freeze_redis(self, rng):
        _freeze(self._a_primary(rng), rng.uniform(0.5, 2 * LEASE))
        self._settle()

    def cut_redis(self, rng):
        primary = self._a_primary(rng)
        for _ in range(5):
            with contextlib.suppress(redis.ConnectionError):
                primary("CLIENT", "KILL", "TYPE", "normal")
            time.sleep(0.05)

    def flush_scripts(self, rng):
        self._a_primary(rng)("SCRIPT", "FLUSH")

    def fail_over(self, rng):
        self.store.fail_over(*([rng.randrange(3)] if self.kind == "cluster" else []))
        self._settle()

    def forget(self, _):
        """Never part of a real run: the tests use it to show that the checks can fail."""
        self.store("FLUSHALL")


def _freeze(process, seconds):
    process.freeze()
    time.sleep(seconds)
    process.thaw()
