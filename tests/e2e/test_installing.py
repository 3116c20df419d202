"""From an install to production, as a new user goes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.gateway import oncegate
from tests.harness.mcp import McpClient, McpServer
from tests.harness.network import isolated
from tests.harness.processes import ROOT, Process, accepts, free_port, wait_for
from tests.harness.redis import Redis

BLOCKS = re.findall(r"```(sh|text)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module", params=["clone", "wheel", "git"])
def installed(request, tmp_path_factory):
    """The environment after the tutorial's first command, or after the same with a wheel or a git URL."""
    home, install = tmp_path_factory.mktemp("home"), BLOCKS[0][1]
    if request.param == "wheel":
        install = f"uv build --wheel --out-dir {home} && " + install.replace(" .", f" {home}/*.whl")
    elif request.param == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("this checkout has no history")
        install = install.replace(" .", f" 'oncegate @ git+file://{ROOT}'")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ONCEGATE_", "PYTHON"))}
    env |= {"UV_TOOL_DIR": str(home / "tools"), "UV_TOOL_BIN_DIR": str(home / "bin"), "UV_PYTHON": sys.executable}
    env |= {"UV_CONSTRAINT": str(ROOT / "constraints.txt")}
    with_uv = env | {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    subprocess.run(["sh", "-ec", install], cwd=ROOT, env=with_uv, check=True, capture_output=True)
    return env | {"PATH": f"{home}/bin:/usr/bin:/bin"}


def test_the_tutorial_works_with_no_checkout(installed, tmp_path, stack):
    steps = BLOCKS[1:]
    script = "".join(f"{text}echo; echo '=== step'\n" for kind, text in steps if kind == "sh")
    command = ["bash", "-ec", script + "wait"]
    if os.getuid() == 0:  # in a network of its own, the tutorial's ports are free
        command = isolated("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *command)
    elif any(map(accepts, (3000, 8080, 8081))):
        pytest.skip("a port of the tutorial's is in use")
    (folder := tmp_path / "empty").mkdir()
    shell = Process(command, tmp_path / "output", installed, folder).start()
    stack.callback(shell.kill)
    wait_for(lambda: shell.popen.poll() is not None, 120)
    assert shell.popen.returncode == 0, shell.output()
    outputs = iter(shell.output().split("=== step"))
    for kind, text in steps:
        if kind == "sh":
            output = " ".join(next(outputs).split())
        else:  # … stands for what differs from run to run
            assert re.search(".*".join(map(re.escape, re.split(" ?… ?", " ".join(text.split())))), output), output


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
def test_every_example_is_installed(installed, tmp_path):
    def example(*name):
        return subprocess.check_output(["oncegate", "example", *name], env=installed, cwd=tmp_path, text=True)

    names = re.findall(r"^  (\S+)", example(), re.MULTILINE)
    originals = [*ROOT.glob("config/**/*.yaml"), *ROOT.glob("examples/*.sql"), *ROOT.glob("examples/*/fence.*")]
    originals += [
        *ROOT.glob("deploy/systemd/*"),
        *ROOT.glob("deploy/grafana/dashboards/*"),
        *ROOT.glob("deploy/*/alerts.yml"),
    ]
    assert sorted(map(example, names)) == sorted(re.sub("^# yaml-lang.*\n", "", file.read_text()) for file in originals)


def test_the_agents_guide_works_with_no_checkout(installed, start, stack, tmp_path):
    guide = (ROOT / "docs/agents.md").read_text()
    (tmp_path / "oncegate.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", guide)[1])
    run, explain = re.findall(r"(?s)```sh\n(.*?)```", guide)
    server, port = start(McpServer("python-2", tmp_path)), free_port()
    ports = {"ONCEGATE_UPSTREAM": server.url, "ONCEGATE_LISTEN": str(port), "ONCEGATE_ADMIN_LISTEN": "0"}
    start(Process(["sh", "-c", run], tmp_path / "log", installed | ports, tmp_path))
    wait_for(lambda: accepts(port))
    agent = stack.enter_context(
        McpClient("python-2", f"http://127.0.0.1:{port}", tmp_path, headers={"Authorization": "ann"})
    )
    order = "create_order", {"item": "tea", "hold": True}
    assert agent.begin(*order, timeout=0.5).result()["timed_out"]
    server.release()
    assert agent.begin(*order).result()["texts"][-1].endswith("tea") and server.journal().count("start tea") == 1
    for command, word in (explain, "create_order"), ("oncegate demo agents", "order"):
        assert word in subprocess.check_output(["sh", "-c", command], env=installed, cwd=tmp_path, text=True)


def test_a_misspelt_example_is_answered_with_the_right_name():
    assert "did you mean 'fence-django'" in oncegate("example", "fence-djangoo").stderr


def test_a_gateway_is_not_ready_until_its_store_has_answered_once(launch, start, tmp_path):
    server = Redis(tmp_path)
    gateway = launch(store={"url": server.url, "lease": "1s"})
    assert [gateway.admin("GET", path).status for path in ("/healthz", "/readyz")] == [200, 503]
    start(server)
    wait_for(lambda: gateway.admin("GET", "/readyz").status == 200)


def test_a_commands_audit_lines_go_where_the_image_says(launch, tmp_path):
    gateway = launch()
    gateway.post()
    assert "ENV ONCEGATE_AUDIT_FILE=/proc/1/fd/2" in (ROOT / "Dockerfile").read_text()
    gateway.keys("release", "key-1", "--yes", env={"ONCEGATE_AUDIT_FILE": str(tmp_path / "audit")})
    lines = map(json.loads, (tmp_path / "audit").read_text().splitlines())
    assert [(line["key"], line["result"]) for line in lines] == [("key-1", "trying"), ("key-1", "done")]
