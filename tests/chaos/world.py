"""The processes of one run."""

import json
import sys
from datetime import datetime

from tests.chaos.history import Execution
from tests.harness.agents import ToolRun
from tests.harness.gateway import Gateway, environment
from tests.harness.network import Network, is_isolated
from tests.harness.postgres import PostgresPair
from tests.harness.processes import Process, accepts, free_port, wait_for
from tests.harness.redis import ClusterGroup, Redis, SentinelGroup

STORES = {
    "sqlite": lambda _: None,
    "postgres": PostgresPair,
    "standalone": Redis,
    "sentinel": SentinelGroup,
    "cluster": lambda folder: ClusterGroup(folder, replicas=2),
}
# A fifth of the default, so that freezes and outages of a few seconds outlast it.
LEASE = 2.0


class World:
    def __init__(self, folder, kind, rules=None, bank=("bank",), store_settings=None, routes=()):
        """`bank` is a module and its further arguments."""
        self.folder, self.kind = folder, kind
        self.journal = folder / "journal"
        self.store = STORES[kind](folder)
        self.bank_port = free_port()
        command = [sys.executable, "-m", f"tests.chaos.{bank[0]}", self.bank_port, self.journal, *bank[1:]]
        self.bank = Process(command, folder / "bank.log", environment())
        config = folder / "oncegate.yaml"
        url = self.store.url if self.store else "sqlite:///chaos.db"
        settings = {
            "upstream": f"http://127.0.0.1:{self.bank_port}",
            "store": {"url": url, "lease": f"{LEASE}s", "timeout": "1s", **(store_settings or {})},
            "defaults": {"timeout": "1s", "wait": "1s", **(rules or {})},
            "routes": [
                {"path": "/stable", "caller": {"auth": {"url": "/me", "id": "header:X-User", "cache": "1s"}}},
                {"path": "/mcp", "preset": "mcp", "tools": ["*"], "caller": "credentials"},
                *routes,
            ],
        }
        config.write_text(json.dumps(settings))
        self.ports = [free_port() for _ in range(3)]
        self.gateways = [
            Gateway(config, folder / f"gateway-{port}.log", "--listen", port, "--admin-listen", 0, "--workers", workers)
            for port, workers in zip(self.ports, (1, 1, 2), strict=True)
        ]
        self.nodes = [*self.gateways, *getattr(self.store, "everyone", [self.store])]
        self.network = Network(self.nodes) if self.store and is_isolated() else None
        self.tracebacks = []

    def start(self):
        if self.store:
            self.store.start()
        self.start_bank()
        for gateway in self.gateways:
            gateway.start()

    def start_bank(self):
        self.bank.start()
        wait_for(lambda: accepts(self.bank_port))

    def restart(self, gateway):
        self.tracebacks += gateway.faults()
        gateway.kill()
        wait_for(lambda: not accepts(gateway.port))
        gateway.start()

    def kill(self):
        for process in (*self.gateways, self.bank, self.store):
            if process:
                process.kill()

    def executions(self):
        return [Execution(**entry) for entry in self._journalled() if "call" not in entry]

    def tool_runs(self):
        return [ToolRun(**entry) for entry in self._journalled() if "call" in entry]

    def _journalled(self):
        return map(json.loads, self.journal.read_text().splitlines())

    def audits(self):
        return int(sum(gateway.metric("audits_total", result="acted") for gateway in self.gateways))

    def settled(self):
        lines = (line for gateway in self.gateways for line in gateway.log.read_text().splitlines())
        events = [json.loads(line) for line in lines if '"event":"audit"' in line and line.endswith("}")]
        return {event["request_id"]: datetime.fromisoformat(event["time"]).timestamp() for event in events}
