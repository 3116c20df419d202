"""The dashboard, the alerts and the runbook, against a real Prometheus."""

import itertools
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
from tests.harness.redis import SentinelGroup

RULES = YAML(typ="safe").load(ROOT / "deploy/prometheus/alerts.yml")["groups"][0]["rules"]


@pytest.fixture
def scrape(start, tmp_path):
    """Starts Prometheus on gateways, by namespace, and gives a function that asks it. Its minutes are seconds."""

    def scrape(**gateways):
        port, rules = free_port(), (ROOT / "deploy/prometheus/alerts.yml").read_text()
        (tmp_path / "alerts.yml").write_text(re.sub(r"(for: |\[)(\d+)m", r"\1\2s", rules))
        targets = [
            {"targets": [f"127.0.0.1:{gateway.admin_port}"], "labels": {"namespace": name}}
            for name, gateway in gateways.items()
        ]
        config = {"scrape_configs": [{"job_name": "oncegate", "static_configs": targets}], "rule_files": ["alerts.yml"]}
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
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

        wait_for(lambda: len(ask("up == 1")) == len(gateways), 60, ignoring=(OSError, ValueError))
        return ask

    return scrape


def test_every_query_of_the_dashboard_returns_data(launch, scrape):
    gateway = launch(workers=2, routes=[{"name": "trial", "path": "/trial", "mode": "observe"}])
    ask = scrape(production=gateway, staging=launch())
    for target, key, body in [("/a", 1, ""), ("/a", 1, ""), ("/a", 1, "x"), ("/a?drop", 2, ""), ("/a", None, "")] + [
        ("/trial", 3, "")
    ] * 2:
        gateway.post(target, key, body=body)
    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/oncegate.json").read_text())
    variables = {"$job": "oncegate", "$route": ".*", "$__rate_interval": "1m", "$__range": "1m"}
    variables |= {"$namespace": "production", "$instance": f"127.0.0.1:{gateway.admin_port}"}
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    queries += [re.fullmatch(r"label_values\((.*), \w+\)", v["query"])[1] for v in dashboard["templating"]["list"][1:]]
    assert len(queries) > 20
    for query in queries:
        filled = re.sub(r"\$\w+", lambda match: variables[match[0]], query)
        wait_for(lambda: ask(filled))  # noqa: B023
    # Nothing of that traffic shows in the other deployment, or in a gateway that it has not reached.
    for others in ({"$namespace": "staging", "$instance": ".*"}, {"$instance": "another"}):
        for query in (one for one in queries if "_total" in one and "rate(" in one):
            assert not any(ask(re.sub(r"\$\w+", lambda match: (variables | others)[match[0]], query))), query  # noqa: B023
    for name in re.findall(r"oncegate_\w+", " ".join(rule["expr"] for rule in RULES)):
        assert ask(name), name


def test_a_lost_replica_and_mass_refusals_alert_for_their_deployment_and_clear(launch, scrape, start, tmp_path):
    group = start(SentinelGroup(tmp_path))
    production = launch(store={"url": group.url})
    staging = launch(defaults={"caller": "header:X-Api-Key"})
    ask, keys = scrape(production=production, staging=staging), itertools.count()

    def firing(api_key):
        production.post(key=next(keys)), staging.post(key=next(keys), headers=api_key)
        query = 'ALERTS{alertstate="firing", alertname="Oncegate%s", namespace="%s"}'
        alerts = itertools.product(("StoreReplicaLost", "CallersRefused"), ("production", "staging"))
        return {alert for alert in alerts if ask(query % alert)}

    assert not firing({"X-Api-Key": "k"})
    (replica := group.replicas_of(group.primary())[0]).kill()
    wait_for(lambda: firing({}) == {("StoreReplicaLost", "production"), ("CallersRefused", "staging")}, 60)
    wait_for(lambda: "lost a replica" in production.admin("GET", "/status").body.decode())
    replica.start()
    wait_for(lambda: not firing({"X-Api-Key": "k"}), 60)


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
    ask = scrape(shop=gateway)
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
