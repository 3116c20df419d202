"""What a key keeps of its earlier attempts, and what stays gone."""

import json
import re
from datetime import datetime

import pytest

from tests.e2e.test_fence import FENCE, Api, fenced
from tests.harness.gateway import oncegate
from tests.harness.processes import ROOT, wait_for


def records(gateway):
    return gateway.admin("GET", "/keys/key-1").json["records"]


def test_a_release_is_remembered_by_the_next_attempt(launch, upstream, store):
    gateway = launch(store=store, defaults={"labels": {"order": "query:order"}})
    gateway.post("/a?order=7&status=502", headers={"X-Request-Id": "first", "Authorization": "old"})
    (unknown,) = records(gateway)
    assert gateway.keys("release", "key-1", "--yes").returncode == 0
    (released,) = records(gateway)
    assert (released["state"], released["labels"], "response" in released) == ("released", {}, False)
    assert abs(datetime.fromisoformat(released["expires"]) - datetime.fromisoformat(unknown["expires"])).seconds == 0
    assert json.loads(gateway.keys("list", "--json").stdout) == []
    assert len(json.loads(gateway.keys("list", "--json", "--state", "released").stdout)) == 1
    assert "released already" in gateway.keys("release", "key-1", "--yes").stderr

    assert gateway.post("/a?status=429", headers={"Authorization": "new"}).status == 429  # this keeps the history too
    assert gateway.post("/a", headers={"X-Request-Id": "second", "Authorization": "new"}).status == 201
    (again,) = records(gateway)
    (entry,) = again["history"]
    assert (again["request_id"], entry["request_id"], entry["by"], entry["status"]) == (
        "second",
        "first",
        "operator",
        502,
    )
    shown = gateway.keys("show", "key-1").stdout
    assert "second" in shown and "by the operator, when request first was unknown with status 502" in shown


def test_only_the_last_few_releases_are_kept(launch):
    gateway = launch()
    for number in range(8):
        assert not gateway.post(headers={"X-Request-Id": number}).replayed
        assert gateway.admin("POST", "/keys/key-1/release").status == 200
    assert [entry["request_id"] for entry in records(gateway)[0]["history"]] == list("34567")


def test_one_stable_callers_history_is_not_anothers(launch, store):
    gateway = launch(store=store, defaults={"caller": "header:X-User-Id"})
    gateway.post(headers={"X-User-Id": "ann"})
    gateway.admin("POST", "/keys/key-1/release")
    gateway.post(headers={"X-User-Id": "bob"})
    assert {one["state"]: len(one["history"]) for one in records(gateway)} == {"released": 1, "completed": 0}
    assert gateway.admin("POST", "/keys/key-1/erase").status == 200  # only one record can be meant


def test_a_key_that_has_used_up_its_attempts_is_sent_once_for_each_retry(launch, upstream, store):
    api, gateway = Api(upstream), launch(store=store, routes=fenced(settle={**FENCE, "attempts": 3}))
    api.plans = [(None, "drop")] * 9
    assert [gateway.post().code for _ in range(3)] == ["outcome_pending"] * 3
    assert 9 - len(api.plans) == 5 and {entry["by"] for entry in records(gateway)[0]["history"]} == {"fence"}
    api.plans = []
    assert gateway.post().status == 201


def test_a_generated_key_that_uses_up_its_attempts_gets_the_code_that_the_docs_give(launch, upstream):
    api, gateway = Api(upstream), launch(routes=fenced(key={"first_of": ["header:Idempotency-Key", "generated"]}))
    api.plans = [(None, "drop")] * 2
    page = (ROOT / "docs/riding-out.md").read_text().partition("## Clients that send no key")[2]
    assert re.findall(r"uses up its attempts[^.]*`(\w+)`", page) == [gateway.post(key=None).code]


@pytest.mark.parametrize("on_unknown", ["hold", "retry"])
def test_an_owner_that_thaws_does_not_bring_back_what_was_erased(launch, upstream, store, on_unknown):
    settings = {"store": {**store, "lease": "500ms"}, "defaults": {"on_unknown": on_unknown}}
    owner, other = launch(**settings), launch(**settings)
    with owner.begin("/a?hold") as wire:
        upstream.wait_for(1)
        owner.freeze()
        wait_for(lambda: records(other)[0]["state"] == "unknown")
        assert other.admin("POST", "/keys/key-1/erase").status == 200
        owner.thaw()
        upstream.gate.set()
        assert wire.answer().status == 201
    owner.idle()
    assert [(one["erased"], "response" in one) for one in records(other)] == [(True, False)]
    assert (other.post("/a?hold").code, upstream.count) == ("outcome_unknown", 1)


def test_the_log_and_explain_give_the_decision_in_the_same_words(launch, upstream):
    gateway = launch(defaults={"wait": "0s"})
    gateway.post(), gateway.post(), gateway.post("/a?drop", "lost"), gateway.post("/a?drop", "lost")
    with gateway.begin("/a?hold", "running"):
        upstream.wait_for(3)
        gateway.post("/a?hold", "running")
        lines = wait_for(lambda: len(found := gateway.events("request")) == 5 and found)
    told = oncegate("explain", "POST", "/a", "-H", "Idempotency-Key: k", "--config", gateway.config).stdout
    assert {line["decision"] for line in lines} == set(re.findall(r"(?m)^If .*?, because (.*)$", told))
    assert len({line["decision"] for line in lines}) == 4
