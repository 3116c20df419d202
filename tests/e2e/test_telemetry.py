import os
import pty
import re
import subprocess

from gateway.core.problems import KINDS
from tests.harness import client
from tests.harness.gateway import ONCEGATE, environment
from tests.harness.processes import accepts, free_port, program, wait_for


def test_series_exist_before_traffic_and_pass_promtool(launch):
    gateway = launch(routes=[{"name": 'say "hi"\\', "path": "/hi"}], workers=2)
    for route in ("default", 'say "hi"\\'):
        for outcome in ("executed", "replayed", "released", "passed", *KINDS):
            assert gateway.metric("requests_total", route=route, outcome=outcome) == 0
    text = gateway.admin("GET", "/metrics").body
    lint = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True)
    assert (lint.returncode, lint.stderr) == (0, b"")


def test_one_line_a_request_and_no_secret_anywhere(launch, upstream):
    gateway = launch()
    secrets = {"headers": {"Authorization": "Bearer hunter2", "Cookie": "s=hunter2"}, "body": "hunter2"}
    for target in ("/private-path?t=hunter2", "/private-path?t=hunter2", "/b?t=hunter2"):
        gateway.post(target, key='the "key"', **secrets)
    gateway.post("/c?drop&t=hunter2", key="mislaid", **secrets)
    gateway.post("http://u:hunter2@a/?t=hunter2", **secrets)
    metrics = gateway.admin("GET", "/metrics").body.decode()
    assert not re.search("hunter2|private-path|mislaid", metrics)
    assert gateway.terminate() == 0
    lines = gateway.events("request")
    assert [line["outcome"] for line in lines] == [
        "executed",
        "replayed",
        "key_reused",
        "outcome_unknown",
        "bad_request",
    ]
    first = lines[0]
    assert (first["key"], first["path"], first["route"], first["status"]) == (
        'the "key"',
        "/private-path",
        "default",
        201,
    )
    assert first["request_id"] == upstream.requests[0].header("X-Request-Id")
    assert first["duration_ms"] >= first["upstream_ms"] > 0 and first["store_ms"] > 0
    assert "hunter2" not in gateway.output()


def run_with_output(stack, upstream, tmp_path, output):
    port = free_port()
    command = [*ONCEGATE, "run", "--upstream", upstream.url, "--listen", str(port), "--admin-listen", "0"]
    env = environment({"ONCEGATE_DEFAULTS_KEY": "json:/id"})
    process = stack.enter_context(subprocess.Popen(command, stdout=output, env=env, cwd=tmp_path))
    stack.callback(process.kill)
    wait_for(lambda: accepts(port))
    return port


def test_a_terminal_gets_readable_lines_and_no_escape_codes(stack, upstream, tmp_path):
    ours, theirs = pty.openpty()
    stack.callback(os.close, ours), stack.callback(os.close, theirs)
    port = run_with_output(stack, upstream, tmp_path, theirs)
    client.request(port, "POST", "/charges", {"X-Request-Id": "\x9b2J"}, {"id": "\x1b[2J\n"})
    text = ""
    while not re.search(r"executed.*\n", text):
        text += os.read(ours, 4096).decode()
    assert re.search(r"201 executed +POST /charges [\d.]+ms route=default key='\\x1b\[2J\\n' id=\\x9b2J", text)


def test_a_log_that_nobody_reads_stalls_no_request(stack, upstream, tmp_path):
    with client.Wire(run_with_output(stack, upstream, tmp_path, subprocess.PIPE)) as wire:
        for _ in range(1000):
            assert wire.send(client.encode("GET", "/" + "x" * 1000)).answer().status == 201
