"""The real `oncegate` command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from gateway.core import decide
from tests.harness import client
from tests.harness.processes import ROOT, Process, wait_for

_INSTALLED = os.environ.get("INSTALLED_ONCEGATE")  # set by scripts/check-wheel
ONCEGATE = [_INSTALLED] if _INSTALLED else [sys.executable, "-P", "-m", "gateway"]
# Gateways run the build that the tests have imported. `make test COMPILED=1` puts the compiled one first.
_BUILD = Path(decide.__file__).parents[2]
COMPILED = not decide.__file__.endswith(".py")
TOKEN = "the-admin-token"


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ONCEGATE_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # each start would compile the package again
    return {**inherited, "PYTHONPATH": "" if _INSTALLED else f"{_BUILD}:{ROOT}", **(extra or {})}


def checkout(commit, folder):
    """Unpacks the source as it was at `commit`, or as it is, and gives the environment in which ONCEGATE runs it."""
    if commit is None:
        return {"PYTHONPATH": str(shutil.copytree(ROOT / "gateway", folder / "copy/gateway").parent)}
    archive = subprocess.run(["git", "archive", commit, "gateway"], cwd=ROOT, capture_output=True, check=True).stdout
    (folder := folder / commit).mkdir(exist_ok=True)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return {"PYTHONPATH": str(folder)}


def oncegate(*arguments, env=None, cwd=None, stdin=""):
    command = [*ONCEGATE, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(env), cwd=cwd, input=stdin, capture_output=True, text=True, timeout=60
    )


def refusal(*flags):
    """Why a gateway with these flags doesn't start."""
    result = oncegate("run", "--upstream", "http://127.0.0.1:1", "--listen", "0", "--admin-listen", "0", *flags)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    return result.stderr


class Gateway(Process):
    def __init__(self, config, log, *flags, env=None):
        self.config = config
        run = [*ONCEGATE, "run", *(["--config", config] if config else []), *flags]
        super().__init__(run, log, environment(env), cwd=log.parent)

    def start(self):
        super().start()

        def started():
            assert self.popen.poll() is None, f"the gateway did not start:\n{self.output()}"
            return self.events("started")

        (line,) = wait_for(started, 60)
        self.url, self.admin_url = line["listen"], line["admin"]
        self.port, self.admin_port = (int(url.rpartition(":")[2]) for url in (self.url, self.admin_url))
        return self

    def events(self, name):
        lines = self.output().split("\n")[:-1]
        return [json.loads(line) for line in lines if f'"event":"{name}"' in line]

    def faults(self):
        """Lines that no fault of the outside world should cause: tracebacks and stray warnings."""
        return [line for line in self.output().split("\n")[:-1] if not line.startswith("{") or '"event":"log"' in line]

    def request(self, method, target, **options):
        return client.request(self.port, method, target, **options)

    def post(self, target="/charges", key="key-1", **options):
        return self.request("POST", target, key=key, **options)

    def wire(self):
        return client.Wire(self.port)

    def begin(self, target="/charges", key="key-1", **options):
        """Sends a request, and leaves its answer to be read."""
        return self.wire().send(client.encode("POST", target, key=key, **options))

    def admin(self, method, target, token=TOKEN, body=b""):
        return client.request(
            self.admin_port, method, target, {"Authorization": f"Bearer {token}"} if token else {}, body
        )

    def samples(self):
        text = self.admin("GET", "/metrics").body.decode()
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name, **labels):
        found = [s.value for s in self.samples() if s.name == f"oncegate_{name}" and labels.items() <= s.labels.items()]
        assert found, f"no series {name} {labels}"
        return sum(found)

    def outcomes(self, **labels):
        counts = {}
        for sample in self.samples():
            if sample.name == "oncegate_requests_total" and sample.value and labels.items() <= sample.labels.items():
                counts[sample.labels["outcome"]] = counts.get(sample.labels["outcome"], 0) + sample.value
        return counts

    def idle(self):
        wait_for(lambda: self.metric("in_flight") == 0 and self.metric("pending_writes") == 0)

    def keys(self, *arguments, **options):
        return oncegate("keys", arguments[0], "--config", self.config, *arguments[1:], cwd=self.cwd, **options)


def recipe_file(name, folder, *switched_on):
    """A recipe as a user would save it, with the commented-out lines that begin with these words switched on."""
    text = (ROOT / f"config/examples/{name}.yaml").read_text()
    for words in switched_on:
        assert f" # {words}" in text
        text = text.replace(f" # {words}", f" {words}")
    (file := folder / f"{name}.yaml").write_text(text)
    return file
