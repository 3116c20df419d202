"""A world whose bank keeps a ledger and a fence in PostgreSQL."""

import time
from dataclasses import replace

from tests.chaos.fenced_bank import TABLES
from tests.chaos.world import World
from tests.harness import client
from tests.harness.postgres import Postgres


class FencedWorld(World):
    def __init__(self, folder, kind, fence):
        self.database = Postgres(folder)
        rules = {"settle": {"fence": "/settle", "token": "fence-token"}}
        super().__init__(folder, kind, rules, "fenced_bank", [self.database.url, fence])

    def start(self):
        self.database.start()
        for table in TABLES:
            self.database(table)
        super().start()

    def kill(self):
        super().kill()
        self.database.kill()

    def executions(self):
        ledger = {name for (name,) in self.database("SELECT execution FROM ledger")}
        return [replace(execution, declined=execution.id not in ledger) for execution in super().executions()]

    def faults(self):
        return [*super().faults(), "die_before", "die_inside", "die_after", "arrive_late"]

    def _die(self, point):
        client.request(self._bank_port, "POST", f"/die/{point}")
        self.bank.popen.wait(60)
        self._start_bank()

    def die_before(self, _):
        self._die("before")

    def die_inside(self, _):
        self._die("inside")

    def die_after(self, _):
        self._die("after")

    def arrive_late(self, _):
        client.request(self._bank_port, "POST", "/late")
        time.sleep(0.5)
