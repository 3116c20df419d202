"""From observe mode to a decision."""

import json
import re
import uuid

from ruamel.yaml import YAML

from gateway.core.advice.lines import LINES
from tests.harness.browser import Console
from tests.harness.gateway import TOKEN, oncegate
from tests.harness.processes import wait_for


def report_of(gateway):
    return oncegate("report", "--config", gateway.config, "--admin", gateway.admin_url).stdout


def filled_in(setting):
    return YAML(typ="safe").load(re.sub("<fill in a header.*?>", "x-ours", setting))


def traffic(gateway, upstream):
    """Real duplicates, a changing header, a missing key, and a 503 and a 500 that retries get past."""
    statuses, run = {"/busy": [503, 201], "/flaky": [500, 201]}, uuid.uuid4().hex[:6]
    upstream.handler = lambda got: got.respond(statuses.get(got.target, [201]).pop(0), got.read(), [("X-Ours", 1)])
    sent = [("/twice", "a", {})] * 3 + [("/nonce", "b", {"X-Nonce": n}) for n in range(2)] + [("/keyless", None, {})]
    answers = []
    for target, key, headers in [*sent, *[("/busy", "c", {})] * 2, *[("/flaky", "d", {})] * 2]:
        answers.append(gateway.post(target, key and f"{key}-{run}", headers=headers))
        gateway.idle()
    return answers


def test_the_report_names_what_would_go_wrong_and_its_advice_works(launch, upstream):
    route = {"name": "pay", "path": "/**", "require_key": True}
    gateway = launch(routes=[{**route, "mode": "observe"}], workers=2)
    assert gateway.metric("observed_total", reason="key_missing") == 0
    traffic(gateway, upstream)
    text = report_of(gateway)
    for words in (
        "Z: 10 requests. 3 would be replayed",
        "POST /keyless, no key, from 127.0.0.1",
        "header:x-nonce changed",
        "had no key",
        "a first 500 or 503",
    ):
        assert words in text
    for reason in ("key_missing", "caller_changed", "outcome_unknown", "would_differ", "would_be_unknown"):
        assert gateway.metric("observed_total", route="pay", reason=reason) == 1
    assert gateway.metric("responses_total", **{"class": "5xx"}) == 2
    wait_for(lambda: len(gateway.events("request")) == 10)
    assert sorted(oncegate("report", gateway.log).stdout.splitlines()) == sorted(text.splitlines())

    (report,) = json.loads(oncegate("report", "--json", "-", stdin=gateway.output()).stdout)
    advised = filled_in("\n".join(one["setting"] for one in report["findings"] if one["setting"]))
    answers = traffic(launch(routes=[{**route, **advised}]), upstream)
    assert [answer.status for answer in answers] == [201] * 5 + [400, 503, 201, 500, 201]
    assert [answer.replayed for answer in answers[:5]] == [False, True, True, False, True]


def test_findings_are_of_the_present_rules_and_name_their_gap(launch, upstream, own_redis, browser):
    own = [409, {"status": "400", "json": "/code", "in": ["a, b"]}]
    gateway = launch(store={"url": own_redis.url}, routes=[{"path": "/**", "mode": "observe", "release_on": own}])
    traffic(gateway, upstream)
    settings = {**json.loads(gateway.config.read_text()), "admin": {"token": TOKEN, "listen": gateway.admin_port}}
    gateway.config.write_text(json.dumps(settings))
    (report,) = json.loads(oncegate("report", "--config", gateway.config, "--json").stdout)
    advised = filled_in(report["findings"][-1]["setting"])
    assert advised == {"release_on": [*own, "500+x-ours", "503+x-ours"]}
    assert all(one["examples"] for one in report["findings"])
    assert not any(b"/nonce" in gateway.admin("GET", path, token=None).body for path in ("/report", "/status"))
    console = Console(browser, gateway)
    console.submit("token", TOKEN)
    console.says("observed", "POST /nonce · b-", "127.0.0.1")

    settings["routes"][0] |= advised
    gateway.config.write_text(json.dumps(settings))
    gateway.admin("POST", "/reload")
    assert gateway.admin("GET", "/report").json == []
    own_redis.kill()
    gateway.post("/twice")
    gateway.idle()
    text = report_of(gateway)
    assert "Z: 1 requests. 0 would be replayed" in text and "1 could not be judged" in text
    wait_for(lambda: oncegate("report", gateway.log).stdout == text)
    assert gateway.metric("observed_total", reason="caller_changed") == 1


def test_requests_with_no_key_are_named_where_none_is_required(launch):
    gateway = launch(defaults={"mode": "observe"})
    gateway.post(key=None), gateway.request("GET", "/")
    assert "1 had no key, and would not be protected" in report_of(gateway)
    assert "no line of a gateway's" in oncegate("report", "-", stdin="something else\n").stderr


def led_to(gateway, refused):
    """The one line that the log, the console and the report all give, with the report's words."""
    assert "`oncegate report`" in refused.json["detail"] and "log line" in refused.json["detail"]
    (line,) = wait_for(
        lambda: [one for one in gateway.events("request") if one["request_id"] == refused.json["request_id"]]
    )
    text = report_of(gateway)
    assert oncegate("report", gateway.log).stdout == text
    (route,) = gateway.admin("GET", "/status").json["observed"]
    (finding,) = route["findings"]
    assert (finding["setting"], finding["advice"]) == (line.get("setting"), line["advice"])
    assert all(words in text for words in (line.get("setting", ""), *line["differs"], *line.get("callers", ())))
    return line.get("setting"), text


def paste(gateway, upstream, line):
    settings = f"upstream: {upstream.url}\nstore: {json.dumps(json.loads(gateway.config.read_text())['store'])}\n"
    gateway.config.write_text(f"{settings}admin: {{token: {TOKEN}}}\nroutes:\n  - path: /**\n    {line}\n")
    assert gateway.admin("POST", "/reload").json == {"reloaded": True, "restart_needed": []}


def test_two_tenants_who_collide_lead_to_a_line_that_ends_it(launch, upstream, store):
    gateway = launch(store=store)

    def pay(tenant, key="1001", amount=None):
        headers = {"X-Api-Key": tenant * 20, "X-Nonce": uuid.uuid4()}
        return gateway.post(key=key, headers=headers, body={"amount": amount or tenant})

    first, refused = pay("a"), pay("b")
    line, text = led_to(gateway, refused)
    assert (refused.code, line) == ("key_reused", "caller: header:x-api-key")
    assert "that is never replaced" in text
    assert gateway.admin("GET", "/keys/1001").json["records"][0]["caller"] in text
    assert (pay("a", "same", 5).status, pay("b", "same", 5).code) == (201, "caller_changed")

    paste(gateway, upstream, line)
    for key, amount in (("1001", None), ("same", 5)):
        second = pay("b", key, amount)
        assert (second.status, second.replayed) == (201, False) and pay("b", key, amount).is_replay_of(second)
    assert pay("a").is_replay_of(first) and pay("a", amount=9).code == "key_reused" and upstream.count == 4


def test_a_header_that_changes_leads_to_a_line_that_ends_it(launch, upstream, store):
    gateway = launch(store=store, defaults={"caller": {"ignore": ["cookie:ab"]}})

    def pay():
        return gateway.post(headers={"Authorization": "ann", "X-Nonce": uuid.uuid4(), "Cookie": f"ab={uuid.uuid4()}"})

    first, refused = pay(), pay()
    line, _ = led_to(gateway, refused)
    assert (refused.code, line) == ("caller_changed", "caller: {ignore: [cookie:ab, header:x-nonce]}")
    paste(gateway, upstream, line)
    assert pay().is_replay_of(first)


def advice_after(gateway, key, one, other, **options):
    """The first line of what the log gives for the second of two requests."""
    before = len(gateway.events("request"))
    gateway.post(key=key, headers=one), gateway.post(key=key, headers=other, **options)
    wait_for(lambda: len(gateway.events("request")) == before + 2)
    return gateway.events("request")[-1].get("setting")


def test_advice_never_gives_away_a_credential_or_takes_a_clients_text_for_config(launch):
    gateway = launch()
    token = {"Authorization": "t" * 24}
    for number, (name, value, is_a_block) in enumerate([
        ("Authorization", "", True), ("X-Sub", "", True), ("Cookie", "cart=", True), ("Cookie", "session=", True),
        ("X-Signature", "", True), ("Cookie", "a],stable:true=", True), ("Origin", "", False), ("X-Dry-Run", "", False),
    ]):  # fmt: skip
        setting = advice_after(gateway, number, {**token, name: f"{value}0"}, {**token, name: f"{value}1"})
        assert setting.startswith(LINES["auth"]) if is_a_block else setting is None, name


def test_a_short_form_leaves_out_nothing_that_may_tell_users_apart(launch):
    gateway = launch()
    for number, (same, name, line) in enumerate([
        ({}, "X-Tenant-Id", None), ({"X-Api-Key": "app"}, "X-Branch", None), ({"X-Account": "7"}, "X-Api-Key", None),
        ({"Cookie": "_t=ann"}, "X-Api-Key", None), ({"X-Signature": "s"}, "X-Api-Key", None),
        ({"Origin": "https://shop.example"}, "X-Api-Key", None), ({"Authorization": "ann"}, "X-Api-Key", None),
        ({"X-Api-Key": "app"}, "X-User-Id", "caller: [header:x-api-key, header:x-user-id]"),
        ({"X-T": "ann"}, "X-Api-Key", "caller: header:x-api-key\nfingerprint: {include: [header:x-t]}"),
    ]):  # fmt: skip
        setting = advice_after(gateway, number, {**same, name: "a"}, {**same, name: "b"}, body="another")
        assert setting == line if line else setting.startswith(LINES["auth"]), same
    only_one_has_it = advice_after(gateway, "last", {"X-Api-Key": "a", "X-User-Id": "1"}, {"X-Api-Key": "b"})
    assert only_one_has_it.startswith(LINES["auth"])


def test_the_report_keeps_comparing_what_any_client_of_the_route_sends(launch):
    gateway = launch()
    for key, more in enumerate([{}, {}, {"X-Branch": "north"}, {"X-Desk": "7"}]):
        advice_after(gateway, key, {"Authorization": "old", **more}, {"Authorization": "new", **more})
    (finding,) = gateway.admin("GET", "/report").json[0]["findings"]
    assert finding["setting"] == LINES["auth"] + "\nfingerprint: {include: [header:x-branch, header:x-desk]}"


def test_refusals_that_are_right_still_show_a_way_out(launch):
    gateway = launch()
    for nonce in range(2):
        gateway.post(key="soap", headers={"Content-Type": "text/xml"}, body=f"<Nonce>{nonce}</Nonce>")
        gateway.post("/limited?status=503", "limited")
        gateway.request("GET", "/", headers={"X-Forwarded-Proto": "https"})
    text = report_of(gateway)
    assert "build the envelope once" in text and "`RejectionStatusCode`" in text
    assert "2 lost their forwarding headers" in text and "They came from 127.0.0.1" in text
    assert "`trusted_proxies` is empty" in wait_for(lambda: gateway.events("forwarding_dropped"))[0]["message"]


def test_a_line_in_an_older_log_is_not_passed_on():
    old = {"route": "a", "outcome": "caller_changed", "status": 422, "advice": "Add this", "setting": "stable: true"}
    assert "stable" not in oncegate("report", "-", stdin=json.dumps(old)).stdout
