import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from gateway.config.loading import Sources
from tests.harness.processes import ROOT

KUBERNETES = ROOT / "deploy/kubernetes"


def read(path):
    return YAML(typ="safe").load(path)


def settings(folder):
    return Sources(ROOT / f"deploy/{folder}/oncegate.yaml", {}, {"ONCEGATE_STORE_NAMESPACE": "shop"}).load()


@pytest.mark.parametrize("name", ["deployment", "service", "admin-service", "disruption-budget"])
def test_manifests_fit_kubernetes_schemas(name):
    command = [Path(sys.executable).with_name("kubernetes-validate"), "--strict", KUBERNETES / f"{name}.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "passed" in result.stdout, result.stdout + result.stderr


def test_manifests_agree_with_each_other():
    deployment, traffic, service, budget, monitor = (
        read(KUBERNETES / name) for name in read(KUBERNETES / "kustomization.yaml")["resources"]
    )
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert [port["targetPort"] for port in traffic["spec"]["ports"]] == ["http"]
    assert (
        traffic["spec"]["selector"]
        == service["spec"]["selector"]
        == budget["spec"]["selector"]["matchLabels"]
        == labels
    )
    assert monitor["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["spec"]["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
    assert settings("kubernetes").store.url.startswith("redis")


def test_every_supervisor_outwaits_the_drain():
    pod = read(KUBERNETES / "deployment.yaml")["spec"]["template"]["spec"]
    pause = int(pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + settings("kubernetes").limits.drain
    drain = settings("compose").limits.drain
    assert int(read(ROOT / "docker-compose.yml")["services"]["gateway"]["stop_grace_period"][:-1]) > drain
    assert int(re.search(r"TimeoutStopSec=(\d+)", (ROOT / "deploy/systemd/oncegate.service").read_text())[1]) > drain


def test_compose_stays_on_loopback_and_mounts_what_exists():
    for service in read(ROOT / "docker-compose.yml")["services"].values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        assert all((ROOT / volume.split(":")[0]).exists() for volume in service.get("volumes", []) if volume[0] == ".")


def test_a_pod_has_room_for_the_worst_case_of_the_docs():
    pod, config = read(KUBERNETES / "deployment.yaml")["spec"]["template"]["spec"], settings("kubernetes")
    requests, mib = config.limits.max_in_flight, 2**20
    request, response = config.defaults.max_request_size / mib, config.defaults.max_response_size / mib
    memory = 80 + 2.5 * requests + max(2 * requests, 1000) + 12 * response + 200 + 12 * request + 30 + 128
    disk = config.limits.max_upload_disk / mib + requests * response
    assert memory <= 1024 * int(pod["containers"][0]["resources"]["limits"]["memory"].removesuffix("Gi")) < 2 * memory
    assert disk <= 1024 * int(pod["volumes"][1]["emptyDir"]["sizeLimit"].removesuffix("Gi"))


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_the_unit_is_locked_down():
    command = ["systemd-analyze", "security", "--offline=true", "--threshold=29"]
    result = subprocess.run([*command, ROOT / "deploy/systemd/oncegate.service"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
