"""run, demo, check, explain and schema."""

import json
import re
import signal
import socket
import subprocess

import pytest

from gateway import __version__
from tests.harness.gateway import COMPILED, ONCEGATE, environment, oncegate
from tests.harness.processes import ROOT, Process, accepts, children_of, free_port, is_alive, wait_for


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "upstream: is required: pass --upstream"),
        (["--upstream", "localhost:3000"], "--upstream: upstream.url: must be an http:// or https:// URL"),
        (["--upstream", "http://a:99999"], "port is not valid"),
        (["--upstream", "http://u:hunter2@a/v1"], "no query, fragment or user name"),
        (["--upstream", "http://a", "--store", "mysql://u:hunter2@db"], "must start with sqlite:///"),
        (["--upstream", "http://a", "--store", "postgres://u:hunter2/x@127.0.0.1/db"], "percent-encode"),
        (["--upstream", "http://a", "--workers", "0"], "--workers: workers: '0' is not a whole number"),
        (["--upstream", "http://a", "--listen", "nowhere"], "is not an address"),
        (["--config", "missing.yaml"], "missing.yaml: can't read the file: No such file"),
    ],
)
def test_a_bad_start_gives_one_message(tmp_path, flags, message):
    result = oncegate("run", *flags, cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert message in result.stderr and "hunter2" not in result.stderr


@pytest.mark.parametrize("flag", ["--listen", "--admin-listen"])
def test_a_port_in_use(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = {"--listen": 0, "--admin-listen": 0, flag: taken.getsockname()[1]}
        result = oncegate("run", "--upstream", "http://a", *(f"{n}={p}" for n, p in ports.items()), cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert re.fullmatch(f"oncegate: can't listen on .*: the port is already in use. .*{flag} .*\n", result.stderr)


def test_a_sighup_as_soon_as_the_port_opens_reloads(start, tmp_path):
    port = free_port()
    command = [*ONCEGATE, "run", "--upstream", "http://a", "--listen", port, "--admin-listen", 0, "--workers", 2]
    gateway = start(Process(command, tmp_path / "log", environment(), tmp_path))
    wait_for(lambda: accepts(port))
    gateway.signal(signal.SIGHUP)
    wait_for(lambda: '"event":"reloaded"' in gateway.output())
    assert gateway.terminate() == 0


def test_the_demo_for_agents_counts_its_orders(tmp_path):
    demo = oncegate("demo", "agents", cwd=tmp_path)
    assert (demo.returncode, demo.stderr, list(tmp_path.iterdir())) == (0, "", [])
    assert re.findall(r"orders for a (\w+): (\d)", demo.stdout) == [("lamp", "3"), ("desk", "1"), ("desk", "2")]


def test_the_demo_counts_its_charges_and_its_curl_lines_work(start, tmp_path):
    demo = start(
        Process([*ONCEGATE, "demo", "--listen", 0, "--admin-listen", 0], tmp_path / "log", environment(), tmp_path)
    )
    wait_for(lambda: "Ctrl-C" in demo.output())
    text = demo.output()
    assert re.findall(r"count of payments: (\d)", text) == ["1", "2", "2", "3", "4"]
    assert text.count("Idempotent-Replayed: true") == 2 and "key_reused" in text
    assert re.search(r"sends it again\s+201 ", text) and text.count("502 outcome_unknown") == 2
    charge, count = re.findall(r"^  (curl .*)", text, re.MULTILINE)
    outputs = [
        subprocess.run(line, shell=True, capture_output=True, text=True).stdout for line in (charge, charge, count)
    ]
    assert "Idempotent-Replayed" in outputs[1] and json.loads(outputs[2])["count"] == 5
    (api,) = children_of(demo.pid)
    demo.signal(signal.SIGINT)
    assert demo.popen.wait(30) == 0 and not is_alive(api)
    assert re.findall(r"key='(.*?)'", demo.output()) == ["my-key"] * 2  # the log has none of the tour's requests


def test_check_reports_every_mistake(tmp_path):
    (tmp_path / "bad.yaml").write_text(
        "upstream: http://a\nlisen: 80\ndefaults:\n  mode: obsrve\nroutes:\n  - path: /v1/**\n  - path: /v1/refunds\n"
    )
    result = oncegate("check", "--config", "bad.yaml", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert [line.split(". ")[0] for line in result.stderr.splitlines()] == [
        "bad.yaml:2: lisen: is not a setting; did you mean 'listen'?",
        "bad.yaml:4: defaults.mode: 'obsrve' is not one of enforce, observe, off; did you mean 'observe'?",
        "bad.yaml:7: routes[1].path: never matches, because the earlier route '/v1/**' takes all its requests",
    ]
    assert "OK, with 2 routes" in oncegate("check", env={"ONCEGATE_CONFIG": str(ROOT / "config/oncegate.yaml")}).stdout


@pytest.mark.parametrize(
    ("file", "arguments", "lines"),
    [
        ("oncegate", ["post", "/v1/charges/1/refunds"], ["Route refunds", "Result refused: key_missing", "ttl 1d"]),
        (
            "oncegate",
            ["GET", "/x"],
            ["Route default (no route matches)", "Result passes through: GET is not in methods"],
        ),
        ("oncegate", ["POST", "/hooks/github", "-H", "X-GitHub-Delivery: 7"], ["Key 7", "ttl 7d", "Result protected"]),
        (
            "examples/batch-job",
            ["POST", "/payouts", "-H", "x-api-key: a", "-d", '{"batch": "\\u001b", "row": 2}'],
            ["Key \\x1b:2"],
        ),
        (
            "examples/purchase-form",
            ["POST", "/purchase", "-d", "request_id=a+b", "-H", "Cookie: session=1"],
            ["Key a b", "Key kind plain", "cookie:session sent to caller.auth.url", "header:host harmless"],
        ),
        (
            "oncegate",
            ["POST", "/", "-H", "X-Branch: 1", "-H", "X-HTTP-Method: PUT"],
            ["header:x-branch compared", "header:x-http-method part of the request"],
        ),
    ],
)
def test_explain(file, arguments, lines):
    result = oncegate("explain", "--config", ROOT / f"config/{file}.yaml", *arguments)
    assert set(lines) <= {" ".join(line.split()) for line in result.stdout.splitlines()}, result.stderr


def test_explain_names_a_bad_length():
    result = oncegate("explain", "-c", ROOT / "config/oncegate.yaml", "POST", "/", "-H", "Content-Length: many")
    assert result.returncode and "Content-Length must be a number" in result.stderr


def test_explain_gives_the_gateways_own_decision(launch):
    routes = [
        {"path": "/json", "key": "json:/id"},
        {"path": "/strict", "key": "json:/id", "require_key": True, "caller": "header:X-User-Id"},
        {"path": "/user", "caller": "header:X-User-Id"},
        {"path": "/jwt", "caller": {"jwt": {"secret": "s" * 32}}},
        {"path": "/off", "mode": "off"},
    ]
    gateway = launch(defaults={"max_request_size": 20}, routes=routes)
    large = json.dumps({"padding": "x" * 20})
    for path, key, body in [
        ("/json", None, large), ("/json", None, "{}"), ("/json", None, '{"id": 1}'), ("/json", None, '{"id": []}'),
        ("/strict", None, large), ("/strict", None, "{}"), ("/strict", None, '{"id": 1}'), ("/user", "k", large),
        ("/user", None, large), ("/jwt", "k", "{}"), ("/off", "k", large), ("/other", "k", large),
    ]:  # fmt: skip
        before = gateway.outcomes()
        gateway.post(path, key, body=body)
        gateway.idle()
        (outcome,) = (name for name, count in gateway.outcomes().items() if count != before.get(name))
        header = ["-H", f"Idempotency-Key: {key}"] if key else []
        said = oncegate("explain", "-c", gateway.config, "POST", path, "-d", body, *header).stdout
        expected = {"passed": "passes through", "executed": "protected"}.get(outcome, f"refused: {outcome}")
        assert re.search(f"^Result +{expected}", said, re.MULTILINE), (path, key, body, said)


def test_text_is_printed_whatever_the_locale(tmp_path):
    (tmp_path / "c.yaml").write_bytes("upstream: http://a\nroutes: [{name: Zoë, path: /}]".encode())
    assert (
        "Zo\\xeb"
        in oncegate("explain", "-c", tmp_path / "c.yaml", "GET", "/", env={"PYTHONIOENCODING": "ascii"}).stdout
    )


def test_the_schema_file_is_current():
    assert oncegate("schema").stdout == (ROOT / "config/schema.json").read_text(), "run: make docs"


def test_the_version_says_which_build_it_is():
    assert oncegate("--version").stdout == f"oncegate {__version__} ({'compiled' if COMPILED else 'pure Python'})\n"
