"""One run of wrk against one contender."""

import json
import os
import statistics
import subprocess
import time
import uuid
from pathlib import Path

from tests.harness.processes import program, wait_for

SLOW_CONNECTIONS = 1000
NOISY = 0.03  # of a core, taken by other guests


def wrk(server, workload, connections, seconds, prefix=None):
    path = "/slow" if connections == SLOW_CONNECTIONS else "/v1/charges"
    command = [program("wrk"), "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s"]
    command += ["-s", Path(__file__).with_name("load.lua"), f"{server.scheme}://127.0.0.1:{server.port}{path}"]
    command += [
        "--",
        workload,
        prefix or str(uuid.uuid4())[:24],
        server.request or server.client,
    ]  # keys as long as a UUID
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def settle(server):
    """Waits out the requests that wrk left behind."""

    def quiet():
        before = server.cpu_seconds()
        time.sleep(0.2)
        return server.cpu_seconds() - before < 0.02

    wait_for(quiet, 300)


def _stolen_seconds():
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def _redis_seconds(server):
    info = server.redis("INFO", "cpu") if server.redis else {}
    return info.get("used_cpu_user", 0) + info.get("used_cpu_sys", 0)


def measure(rig, server, workload, connections, seconds):
    """On a shared host, repeats a run from which other guests took over 3% of a core, and keeps the quietest."""
    runs = []
    while len(runs) < 4 and all(run["stolen"] > NOISY for run in runs):
        runs.append(_measure(rig, server, workload, connections, seconds))
    return min(runs, key=lambda run: run["stolen"]) | {"errors": sum(run["errors"] for run in runs)}


def _measure(rig, server, workload, connections, seconds):
    prefix = str(uuid.uuid4())[:24]
    if workload == "replay":
        reached = rig.upstream_count() + 100
        while rig.upstream_count() < reached:  # until each of the 100 keys has run
            wrk(server, workload, SLOW_CONNECTIONS if connections == SLOW_CONNECTIONS else 1, 1, prefix)
        settle(server)
    count, cpu, redis_cpu = rig.upstream_count(), server.cpu_seconds(), _redis_seconds(server)
    stolen = _stolen_seconds()
    result = wrk(server, workload, connections, seconds, prefix)
    stolen = (_stolen_seconds() - stolen) / seconds
    memory = server.memory_mib()
    settle(server)
    forwarded, cpu = rig.upstream_count() - count, server.cpu_seconds() - cpu
    requests = max(result["requests"], forwarded, 1)

    forwards = workload != "replay" and server.name != "bare uvicorn"
    good = result["requests"] - result["errors"]
    # Each connection may have had one request under way when wrk stopped.
    if not (good <= forwarded <= result["requests"] + connections if forwards else forwarded == 0):
        raise SystemExit(f"{server.name}, {workload}: {result}, but the upstream counted {forwarded}")
    return {
        "cpu": cpu / requests * 1e6, "redis": (_redis_seconds(server) - redis_cpu) / requests * 1e6,
        "rate": result["requests"] / result["seconds"],
        "p50": result["p50"], "p99": result["p99"], "memory": memory, "errors": result["errors"], "stolen": stolen,
    }  # fmt: skip


def medians(runs):
    summary = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    return summary | {"errors": sum(run["errors"] for run in runs)}


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
