"""One run of wrk against one contender."""

import json
import statistics
import subprocess
import time
import uuid
from pathlib import Path

from tests.harness.processes import program, wait_for

SLOW_CONNECTIONS = 1000


def wrk(server, workload, connections, seconds, prefix=None):
    path = "/slow" if connections == SLOW_CONNECTIONS else "/v1/charges"
    command = [program("wrk"), "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s"]
    command += ["-s", Path(__file__).with_name("load.lua"), f"http://127.0.0.1:{server.port}{path}"]
    command += ["--", workload, prefix or str(uuid.uuid4())[:24]]  # keys as long as a UUID
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def settle(server):
    """Waits out the requests that wrk left behind."""

    def quiet():
        before = server.cpu_seconds()
        time.sleep(0.2)
        return server.cpu_seconds() - before < 0.02

    wait_for(quiet, 300)


def measure(rig, server, workload, connections, seconds):
    prefix = str(uuid.uuid4())[:24]
    if workload == "replay":
        reached = rig.upstream_count() + 100
        while rig.upstream_count() < reached:  # until each of the 100 keys has run
            wrk(server, workload, SLOW_CONNECTIONS if connections == SLOW_CONNECTIONS else 1, 1, prefix)
        settle(server)
    count, cpu = rig.upstream_count(), server.cpu_seconds()
    result = wrk(server, workload, connections, seconds, prefix)
    memory = server.memory_mib()
    settle(server)
    forwarded, cpu = rig.upstream_count() - count, server.cpu_seconds() - cpu

    forwards = workload != "replay" and server.name != "bare uvicorn"
    good = result["requests"] - result["errors"]
    # Each connection may have had one request under way when wrk stopped.
    if not (good <= forwarded <= result["requests"] + connections if forwards else forwarded == 0):
        raise SystemExit(f"{server.name}, {workload}: {result}, but the upstream counted {forwarded}")
    return {
        "cpu": cpu / max(result["requests"], forwarded, 1) * 1e6, "rate": result["requests"] / result["seconds"],
        "p50": result["p50"], "p99": result["p99"], "memory": memory, "errors": result["errors"],
    }  # fmt: skip


def medians(runs):
    summary = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    return summary | {"errors": sum(run["errors"] for run in runs)}
