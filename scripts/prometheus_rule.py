"""Writes the alerts again as a resource for the Prometheus Operator."""

import textwrap
from pathlib import Path

DEPLOY = Path(__file__).parents[1] / "deploy"
RULE = DEPLOY / "kubernetes/prometheus-rule.yaml"
_HEAD = """# `make docs` writes this from ../prometheus/alerts.yml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: oncegate
spec:
"""


def current():
    return _HEAD + textwrap.indent((DEPLOY / "prometheus/alerts.yml").read_text(), "  ")


if __name__ == "__main__":
    RULE.write_text(current())
