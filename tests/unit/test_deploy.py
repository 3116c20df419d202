import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from gateway.config.loading import Sources
from scripts import prometheus_rule
from tests.harness.processes import ROOT, program

KUBERNETES = ROOT / "deploy/kubernetes"


def read(path):
    return YAML(typ="safe").load(path)


def settings(folder):
    return Sources(ROOT / f"deploy/{folder}/oncegate.yaml", {}, {"ONCEGATE_STORE_NAMESPACE": "shop"}).load()


def built(folder):
    output = subprocess.check_output([program("kubectl"), "kustomize", ROOT / "deploy" / folder])
    return list(YAML(typ="safe").load_all(output))


def check_custom(resources):
    command = [program("node"), ROOT / "tests/apps/check_resources.mjs"]
    return subprocess.run(command, input=json.dumps(resources), capture_output=True, text=True)


@pytest.mark.parametrize("folder", ["kubernetes", "kubernetes-sidecar"])
def test_manifests_fit_their_published_schemas(folder, tmp_path):
    resources = built(folder)
    custom = [one for one in resources if one["kind"] in ("HTTPRoute", "PrometheusRule", "ServiceMonitor")]
    checked = check_custom(custom)
    assert (len(checked.stdout.split()), checked.stderr) == (3, "")
    YAML().dump_all([one for one in resources if one not in custom], file := tmp_path / "core.yaml")
    command = [Path(sys.executable).with_name("kubernetes-validate"), "--strict", file]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("passed") == len(resources) - 3, result.stdout + result.stderr


def test_a_custom_resource_with_a_mistake_is_found():
    route = read(KUBERNETES / "http-route.yaml")
    route["spec"]["rules"][0]["timeouts"]["request"] = "never"
    assert "must match pattern" in check_custom([route]).stderr


def test_the_sidecar_reaches_its_api_on_loopback_and_nobody_else_does():
    resources = built("kubernetes-sidecar")
    (pod,) = (one["spec"]["template"]["spec"] for one in resources if one["kind"] == "Deployment")
    (api,), (gateway,) = pod["initContainers"], pod["containers"]
    environment = {one["name"]: one["value"] for one in gateway["env"]} | {"ONCEGATE_STORE_NAMESPACE": "shop"}
    config = Sources(KUBERNETES / "oncegate.yaml", {}, environment).load()
    assert config.upstream.url == f"http://127.0.0.1:{api['startupProbe']['tcpSocket']['port']}"
    assert (api["restartPolicy"], "ONCEGATE_CONFIG" in environment) == ("Always", True)
    (policy,) = (
        one["spec"] for one in resources if (one["kind"], one["metadata"]["name"]) == ("NetworkPolicy", "oncegate")
    )
    assert [(rule["ports"], "from" in rule) for rule in policy["ingress"]] == [
        ([{"port": "http"}], False),
        ([{"port": "admin"}], True),
    ]


def test_the_prometheus_rule_has_the_same_alerts():
    assert prometheus_rule.RULE.read_text() == prometheus_rule.current(), "run: make docs"
    assert read(prometheus_rule.RULE)["spec"] == read(ROOT / "deploy/prometheus/alerts.yml")


def test_manifests_agree_with_each_other():
    deployment, traffic, service, budget, monitor = (
        read(KUBERNETES / name) for name in read(KUBERNETES / "kustomization.yaml")["resources"][:5]
    )
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert [port["targetPort"] for port in traffic["spec"]["ports"]] == ["http"]
    assert (
        traffic["spec"]["selector"]
        == service["spec"]["selector"]
        == budget["spec"]["selector"]["matchLabels"]
        == labels
    )
    (backend,) = read(KUBERNETES / "http-route.yaml")["spec"]["rules"][0]["backendRefs"]
    assert backend == {"name": traffic["metadata"]["name"], "port": traffic["spec"]["ports"][0]["port"]}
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
    memory += 2 * config.limits.max_streams
    disk = config.limits.max_upload_disk / mib + (requests + config.limits.max_streams) * response
    assert memory <= 1024 * int(pod["containers"][0]["resources"]["limits"]["memory"].removesuffix("Gi")) < 2 * memory
    assert disk <= 1024 * int(pod["volumes"][1]["emptyDir"]["sizeLimit"].removesuffix("Gi"))


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_the_unit_is_locked_down():
    command = ["systemd-analyze", "security", "--offline=true", "--threshold=29"]
    result = subprocess.run([*command, ROOT / "deploy/systemd/oncegate.service"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
