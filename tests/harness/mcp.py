"""The official MCP SDKs over Streamable HTTP, as servers and as clients. The programs are tests/apps/mcp_*."""

import contextlib
import itertools
import json
import re
import subprocess
import tempfile
from pathlib import Path

from tests.harness.apps import App, Node
from tests.harness.gateway import environment
from tests.harness.processes import ROOT, Process, free_port, program, wait_for

SDKS = ["python-1", "python-2", "typescript-1", "typescript-2"]
ELICITED, SAMPLED = "blue", "in short"  # what every client answers
APPS = ROOT / "tests/apps"

_clients = itertools.count()


def _command(sdk, role, **options):
    language, major = sdk.split("-")
    options = json.dumps({"major": int(major), **options})
    if language == "typescript":
        return [program("node"), APPS / f"mcp_{role}.mjs", options]
    python = ROOT / f"build/mcp-{major}/bin/python"
    assert python.exists(), f"{python} is missing; `make tools` builds it"
    return [python, APPS / f"mcp_{role}.py", options]


class McpServer(App):
    """Its journal, and a release, outlast a restart. Its sessions don't."""

    def __init__(self, sdk, folder, *, json=False, resumable=False, token=None):
        self.sdk, self.port = sdk, free_port()
        log = folder / f"mcp-server-{self.port}.log"
        self._journal, self._release = log.with_suffix(".journal"), log.with_suffix(".release")
        self._journal.touch()
        files = {"journal": str(self._journal), "release": str(self._release)}
        command = _command(sdk, "server", port=self.port, json=json, resumable=resumable, token=token, **files)
        super().__init__(command, log, environment(), folder)

    def journal(self):
        return self._journal.read_text().splitlines()

    def release(self):
        """Lets every held call finish, now and until `hold`."""
        self._release.touch()

    def hold(self):
        self._release.unlink(missing_ok=True)


class Call:
    def __init__(self, client, number):
        self.client, self.number = client, number

    def stop(self):
        self.client._send(do="stop", id=self.number)

    def done(self):
        return self.number in self.client._answers()

    def result(self, seconds=30):
        wait_for(lambda: self.done() or self.client.popen.poll() is not None, seconds)
        assert self.done(), f"the client has ended:\n{self.client.output()}"
        return self.client._answers()[self.number]


class McpClient(Process):
    """One session, which `with` or `start` opens. It lists the tools first, as an app does."""

    def __init__(self, sdk, url, folder, *, headers=None, revision=None, sign_in=False):
        assert revision in (None, "legacy") or (revision == "modern" and sdk.endswith("-2")), (sdk, revision)
        self.sdk, self.revision = sdk, None
        log = folder / f"mcp-client-{next(_clients)}.log"
        self._answered = log.with_suffix(".jsonl")
        options = {"url": url, "headers": headers or {}, "revision": revision, "sign_in": sign_in}
        command = _command(sdk, "client", elicited=ELICITED, sampled=SAMPLED, **options)
        super().__init__(command, log, environment(), folder)

    def launch(self):
        with self.log.open("ab") as log, self._answered.open("wb") as answers:
            self.log_start = log.tell()
            self.popen = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=answers, stderr=log, bufsize=0,
                env=self.env, cwd=self.cwd, start_new_session=True, group=self.group,
            )  # fmt: skip
        self.pid, self._group_gone, self._numbers = self.popen.pid, False, itertools.count(1)
        return self

    def start(self):
        self.launch()
        try:
            greeting = Call(self, 0).result()
            assert "error" not in greeting, f"{self.sdk} could not connect: {greeting['error']}"
        except BaseException:
            self.kill()
            raise
        self.revision = greeting["revision"]
        return self

    def kill(self):
        super().kill()
        if self.popen:
            self.popen.stdin.close()

    def __enter__(self):
        return self if self.popen else self.start()

    def __exit__(self, *_):
        self.kill()

    def begin(self, tool, arguments, timeout=None, progress=False):
        return self._ask(do="call", tool=tool, arguments=arguments, timeout=timeout, progress=progress)

    def call(self, tool, arguments, timeout=None, progress=False):
        return self.begin(tool, arguments, timeout, progress).result()

    def tools(self):
        answer = self._ask(do="tools").result()
        assert "error" not in answer, answer["error"]
        return answer["tools"]

    def _ask(self, **command):
        call = Call(self, next(self._numbers))
        self._send(id=call.number, **command)
        return call

    def _send(self, **command):
        with contextlib.suppress(BrokenPipeError):  # `result` tells why it ended
            self.popen.stdin.write(json.dumps(command).encode() + b"\n")

    def _answers(self):
        return dict(map(json.loads, self._answered.read_bytes().split(b"\n")[:-1]))


class ConformanceServer(Node):
    def __init__(self, folder):
        super().__init__("tests/apps/mcp_conformance.mjs", folder, {})


def conformance(url, folder):
    """Gives {scenario: (passed checks, failed checks)}. Each check's details are left in `folder`."""
    node = [program("node"), "--import", APPS / "without_glob.mjs"]
    suite = APPS / "node_modules/@modelcontextprotocol/conformance/dist/index.js"
    details = Path(tempfile.mkdtemp(prefix="conformance-", dir=folder))
    command = [*node, suite, "server", "--suite", "all", "--url", f"{url}/mcp"]
    run = subprocess.run([*command, "--output-dir", details], capture_output=True, text=True, timeout=150)
    (details / "output.log").write_text(run.stdout + run.stderr)
    # The summary, unlike the files, also counts a scenario that raised.
    rows = re.findall(r"([\w-]+): (\d+) passed, (\d+) failed", run.stdout.partition("=== SUMMARY ===")[2])
    assert rows, f"the suite did not finish:\n{run.stderr[-2000:]}"
    return {name: (int(passed), int(failed)) for name, passed, failed in rows if name != "Total"}
