"""Changes that are written, and whose answer is lost."""

import contextlib
import json
import sqlite3

import pytest

from gateway.core.life import RELEASED
from gateway.core.records import NO_TOKEN
from tests.harness.browser import Console
from tests.harness.gateway import TOKEN
from tests.harness.processes import wait_for
from tests.harness.relay import Relay


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def losing(request, launch, stack, tmp_path):
    """A gateway with unknown keys, and a way to make its store's next answer to a release come too late or never."""
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path}/oncegate.db"
    else:
        server = request.getfixturevalue("own_redis" if request.param == "redis" else "shared_postgres")
        relay = stack.enter_context(contextlib.closing(Relay(server.port)))
        url = (server.url if request.param == "redis" else server.new_database()).replace(
            str(server.port), str(relay.port)
        )
    gateway = launch(store={"url": url, "timeout": "1s"})
    for key in ("first", "k"):
        gateway.post("/?drop", key)
    assert gateway.keys("release", "first", "--yes").returncode == 0  # which loads Redis's script

    def lose():
        if request.param != "sqlite":
            relay.lose_reply_to = b"unknown " if request.param == "redis" else b"\0\0\0\x0c" + NO_TOKEN
            return
        spin = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2e7) SELECT max(i) FROM n"
        with contextlib.closing(sqlite3.connect(tmp_path / "oncegate.db")) as db:
            on_release = f"AFTER UPDATE ON records WHEN new.phase = {RELEASED}"
            db.execute(f"CREATE TRIGGER IF NOT EXISTS slow {on_release} BEGIN SELECT ({spin}); END")

    return gateway, lose


def was_written(gateway):
    return wait_for(lambda: b'"state":"released"' in gateway.admin("GET", "/keys/k").body)


def audited(gateway):
    return [(line["key"], line["result"]) for line in gateway.events("audit")] == [("k", "trying"), ("k", "in_doubt")]


def test_over_http_and_in_the_commands(losing):
    gateway, lose = losing
    lose()
    answer = gateway.admin("POST", "/keys/k/release")
    assert (answer.status, answer.json["error"], answer.json["key"]) == (504, "in_doubt", "k")
    assert was_written(gateway) and audited(gateway)

    for arguments in (["k"], ["--state", "unknown"], None):
        wait_for(lambda: gateway.post("/?drop", "k").code == "outcome_unknown")
        lose()
        if arguments:
            result = gateway.keys("release", *arguments, "--yes")
            assert result.returncode == 3 and '"result": "in_doubt"' in result.stderr
            assert "k is in doubt" in result.stderr or "In doubt: k:" in result.stdout
        else:
            ending = json.loads(gateway.admin("POST", "/bulk/release?state=unknown&confirm=1").body.splitlines()[-1])
            assert ([one["key"] for one in ending["in_doubt"]], ending["skipped"], ending["done"]) == (["k"], [], False)
        assert was_written(gateway)


def test_on_the_page(losing, browser):
    gateway, lose = losing
    console = Console(browser, gateway)
    console.submit("token", TOKEN)
    console.says("range", "1, oldest first")
    console.all("#unresolved input")[0].click()
    console["release"].click()
    lose()
    console["go"].click()
    console.says("outcome", "The store did not confirm the change, and the key is now released")
    assert console.texts("#outcome code") == ["k"] and "not changed" not in console.text("outcome")
    assert was_written(gateway) and audited(gateway)


def test_the_page_takes_a_lost_answer_of_the_gateways_for_no_answer(launch, browser):
    gateway = launch()
    gateway.post("/?drop", "k")
    console = Console(browser, gateway)
    console.submit("token", TOKEN)
    console.submit("key", "k")
    console.says("found", "Release…")
    console.script("""
        const real = fetch;
        window.fetch = async (url, options) => {
          const got = await real(url, options);
          window.cut ??= options.method;
          return window.cut && String(url).includes("keys") ? Promise.reject() : got;
        };
    """)
    console.all("#found button")[0].click()
    console["go"].click()
    console.says("outcome", "1 key in doubt.", "The gateway did not answer.")
    assert was_written(gateway)
    console.script("window.cut = false")
    console.says("outcome", "the key is now released")


def test_a_change_that_never_reached_the_store_is_refused(launch, own_redis):
    gateway = launch(store={"url": own_redis.url})
    gateway.post("/?drop", "k")
    own_redis.kill()
    assert gateway.admin("POST", "/keys/k/release").json["error"] == "store_unavailable"
    assert "nothing was changed" in gateway.keys("release", "k", "--yes").stderr
