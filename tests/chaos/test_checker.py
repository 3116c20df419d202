"""A short run of the chaos checker, and proof that it can fail."""

import json
import os
import subprocess
from dataclasses import replace

import pytest

from tests.chaos.checks import figures, violations
from tests.chaos.history import Attempt, Execution, History
from tests.chaos.run import run
from tests.harness.gateway import environment
from tests.harness.network import isolated


def broken(history):
    return {promise for promise, cases in violations(history).items() if cases}


@pytest.mark.parametrize(
    ("store", "faults"),
    [
        ("sqlite", ["kill_gateway", "lock_sqlite", "kill_worker", "kill_upstream"]),
        ("postgres", ["crash_postgres", "freeze_gateway", "cut_postgres"]),
        ("standalone", ["freeze_gateway", "kill_redis", "cut_redis", "restart_gateway"]),
        ("cluster", ["fail_over", "freeze_redis", "cut_upstream"]),
    ],
)
def test_the_promises_hold(tmp_path, store, faults):
    history = run(tmp_path, store, seed=1, requests=1000, faults=len(faults), only=faults)
    assert violations(history) == {"at most once": [], "exact replay": [], "no leak": [], "no guess": []}
    assert history.tracebacks == history.mishaps == []
    assert figures(history)["replays"] > 100 and figures(history)["tool replays"]


@pytest.mark.skipif(os.getuid() != 0, reason="partitions need root")
@pytest.mark.parametrize(
    ("store", "min_replicas", "runs_twice"),
    [("cluster", 1, True), ("cluster", "auto", False), ("sentinel", "auto", False)],
)
def test_a_primary_that_is_cut_off_with_one_replica(tmp_path, store, min_replicas, runs_twice):
    command = isolated("-m", "tests.chaos.split", tmp_path, store, min_replicas)
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert bool(json.loads(result.stdout)) == runs_twice


def test_a_fence_gives_exactly_once(tmp_path):
    faults = ["die_before", "die_inside", "die_after", "arrive_late", "kill_gateway"]
    history = run(tmp_path, "standalone", seed=1, requests=1000, faults=len(faults), only=faults, fence="inserts")
    assert "exactly once" in violations(history) and broken(history) == set()
    assert history.tracebacks == [] and figures(history)["settled"] > 10


def test_clients_that_never_retry_do_not_notice_the_api_fail(tmp_path):
    faults = ["kill_upstream", "die_inside", "die_after", "cut_upstream"]
    history = run(tmp_path, "sqlite", seed=1, requests=1000, faults=len(faults), only=faults, fence="inserts")
    assert "no client notices" in violations(history) and broken(history) == set()
    assert history.tracebacks == [] and figures(history)["never retried"] > 50


def test_it_catches_a_fence_that_only_looks(tmp_path):
    history = run(tmp_path, "sqlite", seed=4, requests=0, faults=3, only=["arrive_late"], fence="only-looks")
    assert broken(history) >= {"at most once", "exactly once"}


def test_it_catches_a_gateway_that_takes_over_lapsed_leases(tmp_path):
    faults = ["kill_gateway"]
    history = run(tmp_path, "standalone", seed=2, requests=0, faults=4, only=faults, rules={"on_unknown": "retry"})
    assert "at most once" in broken(history)


def test_it_catches_a_store_that_forgets(tmp_path):
    assert "at most once" in broken(run(tmp_path, "standalone", seed=3, requests=200, faults=1, only=["forget"]))


@pytest.mark.parametrize(
    ("change", "promises"),
    [
        ({}, set()),
        ({"essence": "other bytes"}, {"exact replay"}),
        ({"request": "pay 6"}, {"exact replay"}),
        ({"replayed": False}, {"exact replay"}),
        ({"caller": "eve"}, {"no leak"}),
        ({"fields": {"X-Stray": 1}}, {"no leak"}),
        ({"code": "request_in_progress", "final": True}, {"no guess"}),
        ({"code": "upstream_unreachable", "id": "a1"}, {"no guess"}),
    ],
)
def test_each_check_names_its_own_violation(change, promises):
    execution = Execution("e1", "a1", "k", "ann", "pay 5", False, "bytes")
    replay = Attempt("a2", "k", "ann", "pay 5", status=201, replayed=True, execution="e1", essence="bytes")
    assert broken(History([Attempt("a1", "k", "ann", "pay 5"), replace(replay, **change)], [execution])) == promises
