"""The dashboard, the alerts and the runbook, against a real Prometheus."""

import json
import math
import re
import shlex
import subprocess
from urllib.parse import urlencode

import pytest
from ruamel.yaml import YAML

from tests.harness import client
from tests.harness.gateway import oncegate
from tests.harness.processes import ROOT, Process, free_port, program, wait_for

RULES = YAML(typ="safe").load(ROOT / "deploy/prometheus/alerts.yml")["groups"][0]["rules"]


@pytest.fixture
def scrape(start, tmp_path):
    """Starts Prometheus on a gateway, and gives a function that asks it."""

    def scrape(gateway):
        port, target = free_port(), {"targets": [f"127.0.0.1:{gateway.admin_port}"]}
        job = {"job_name": "oncegate", "scrape_interval": "300ms", "static_configs": [target]}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        start(
            Process(
                [
                    program("prometheus"),
                    "--config.file=prometheus.yml",
                    "--storage.tsdb.path=tsdb",
                    f"--web.listen-address=127.0.0.1:{port}",
                ],
                tmp_path / "prometheus.log",
                cwd=tmp_path,
            )
        )

        def ask(query):
            series = client.request(port, "GET", f"/api/v1/query?{urlencode({'query': query})}").json["data"]["result"]
            return [value for one in series if not math.isnan(value := float(one["value"][1]))]

        wait_for(lambda: ask("up == 1"), 60, ignoring=(OSError, ValueError))
        return ask

    return scrape


def test_every_query_of_the_dashboard_returns_data(launch, scrape):
    gateway = launch(workers=2, routes=[{"name": "trial", "path": "/trial", "mode": "observe"}])
    ask = scrape(gateway)
    for target, key, body in [("/a", 1, ""), ("/a", 1, ""), ("/a", 1, "x"), ("/a?drop", 2, ""), ("/a", None, "")] + [
        ("/trial", 3, "")
    ] * 2:
        gateway.post(target, key, body=body)
    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/oncegate.json").read_text())
    variables = {"$job": "oncegate", "$route": ".*", "$__rate_interval": "1m", "$__range": "1m"}
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    queries += [re.fullmatch(r"label_values\((.*), \w+\)", v["query"])[1] for v in dashboard["templating"]["list"][1:]]
    assert len(queries) > 20
    for query in queries:
        filled = re.sub(r"\$\w+", lambda match: variables[match[0]], query)
        wait_for(lambda: ask(filled))  # noqa: B023
    for name in re.findall(r"oncegate_\w+", " ".join(rule["expr"] for rule in RULES)):
        assert ask(name), name


def test_every_alert_has_a_firing_case_a_quiet_case_and_a_runbook_section():
    folder = ROOT / "deploy/prometheus"
    for command in (["test", "rules", "alerts_test.yml"], ["check", "config", "prometheus.yml"]):
        result = subprocess.run([program("promtool"), *command], cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    cases = [
        case for test in YAML(typ="safe").load(folder / "alerts_test.yml")["tests"] for case in test["alert_rule_test"]
    ]
    for rule in RULES:
        assert {bool(case["exp_alerts"]) for case in cases if case["alertname"] == rule["alert"]} == {True, False}
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{rule['alert'].lower()}"
        assert f"\n## {rule['alert']}\n" in (ROOT / "docs/runbook.md").read_text()


def test_the_runbook_word_for_word(launch, scrape, upstream, store, tmp_path):
    doomed, gateway = (launch(store={**store, "lease": "1s"}) for _ in range(2))
    ask = scrape(gateway)
    (condition,) = (rule["expr"] for rule in RULES if rule["alert"] == "OncegateUnknownKeys")
    assert not ask(condition)
    with doomed.begin("/charges?hold", key="order-1042"):
        upstream.wait_for(1)
        doomed.kill()
    wait_for(lambda: ask(condition))

    section = (ROOT / "docs/runbook.md").read_text().split("\n## OncegateUnknownKeys\n")[1].split("\n## ")[0]
    listing, showing, resolving, _ = (
        shlex.split(line) for line in re.findall(r"^ *oncegate (.*)", section, re.MULTILINE)
    )
    (tmp_path / "response.json").write_text('{"id": "ch_1"}')
    options = {"env": {"ONCEGATE_CONFIG": str(gateway.config)}, "cwd": tmp_path, "stdin": "y\n"}
    assert "order-1042" in oncegate(*listing, **options).stdout
    assert upstream.requests[0].header("X-Request-Id") in oncegate(*showing, **options).stdout
    assert oncegate(*resolving, **options).returncode == 0
    retry = gateway.post("/charges?hold", key="order-1042")
    assert (retry.status, retry.json, upstream.count) == (201, {"id": "ch_1"}, 1)
    wait_for(lambda: not ask(condition))
