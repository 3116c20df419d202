"""Finding and changing keys on the console, in real Chromium."""

import gzip
import uuid

import pytest
from selenium.webdriver import Keys

from tests.harness.browser import Console
from tests.harness.gateway import TOKEN
from tests.harness.processes import wait_for

MARKUP = '<img src=x onerror="document.title=1"><b>key</b>'


def test_looking_keys_up(launch, upstream, browser):
    gateway = launch(routes=[{"path": "/hook", "replay": "status"}, {"path": "/a", "caller": "header:X-User-Id"}])
    bodies = {"/markup": MARKUP.encode(), "/long": b"x" * 150_000, "/zipped": gzip.compress("paid é".encode())}

    def handler(got):
        zipped = [("Content-Encoding", "gzip")] * (got.target == "/zipped")
        zipped += [("X-Name", "Zoë".encode().decode("latin-1"))] * (got.target == "/named")
        got.respond(429 if got.target == "/busy" else 201, bodies.get(got.target, got.read()), zipped)

    upstream.handler = handler
    for target, key in (
        ("/markup", MARKUP),
        ("/long", ".."),
        ("/zipped", '"quoted"'),
        ("/hook", "hook"),
        ("/named", "my-key"),
        ("/busy", "b"),
    ):
        gateway.post(target, key)
    for caller in ("ann", "bob"):
        gateway.post("/a", "shared", headers={"X-User-Id": caller}, body=f"for {caller}")
    console = Console(browser, gateway)
    console.says("routes", "4 executed", "1 released")
    for token, words in (("", "Enter the admin token"), ("“token”", "curly quote"), ("wrong", "not the admin token")):
        console.submit("token", token)
        console.says("list-error", words)
    console.submit("key", "hook")
    console.says("found", "not the admin token")
    console.submit("token", TOKEN)
    console.says("range", "none")
    assert "admin token" not in console.text("found") + console.text("list-error")

    for key, *words in [
        (MARKUP, "Content-Length: 48\n\n" + MARKUP), ("..", "first 100,000 of 150,000"),
        (' "quoted" ', "unzipped", "paid é"), ("\u201cmy\u200b-key\u201d", "X-Name: Zoë"),
        ("hook", "Only its status"), ("never sent", "No record has this key"), ("shared", "2 records have this key"),
    ]:  # fmt: skip
        console.submit("key", key)
        console.says("found", *words)
        assert (browser.title, console.all("img, b, i")) == ("Oncegate", [])
    console.all("#found button")[1].click()
    console.says("found", "for bob")

    console.hold_back("key=hook")
    console.submit("key", "hook")
    console.says("found", "Looking…")
    console.submit("key", "quoted")
    console.says("found", "paid é")
    console.let_go()
    assert "paid é" in console["found"].text
    loaded = console.script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(url.startswith(gateway.admin_url) for url in loaded)


def test_settling_from_the_page_on_a_phone_and_by_keyboard(launch, upstream, browser, stack):
    routes = [{"name": f"a-long-name-{'x' * 48}-{n}", "path": f"/{n}/**"} for n in range(40)]
    gateway = launch(store={"lease": "1s"}, routes=routes, defaults={"labels": {"half": "query:half"}})
    keys = [MARKUP, *(str(uuid.uuid4()) for _ in range(119))]
    targets = {key: f"/39/{'long/' * 20}?drop&half={n % 2}" for n, key in enumerate(keys)}
    for key, target in targets.items():
        gateway.post(target, key)
    phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    stack.callback(browser.execute_cdp_cmd, "Emulation.clearDeviceMetricsOverride", {})
    console = Console(browser, gateway)
    console.submit("token", TOKEN)
    console.says("range", "120, oldest first; page 1")
    listed = console.texts("#unresolved code")
    for number in (2, 3):
        console["newer"].send_keys(Keys.ENTER)
        console.says("range", f"page {number}")
        listed += console.texts("#unresolved code")
    assert sorted(listed) == sorted(keys) and listed[0] == MARKUP
    assert console.script("return document.documentElement.scrollWidth") == 390
    assert console.all("#unresolved code")[0].size["height"] < 45
    box = console.all("#unresolved input")[-1]
    box.click()
    console.says("range", "1 selected")
    where = "return document.activeElement.getBoundingClientRect().top"
    place = console.script(where)
    box.click()
    wait_for(lambda: "selected" not in console.text("range"))
    assert console.script(where) == pytest.approx(place, abs=1) and console.script("return scrollY") > 800
    assert console.in_view("verdict")

    console.submit("key", MARKUP)
    console.says("found", "unknown: it may have run")
    assert console.in_view("found")
    console.press(Keys.TAB, Keys.TAB, Keys.ENTER)
    console.says("confirm", f"Resolve {MARKUP}?", "Every retry will get this response")
    console.press(Keys.ESCAPE)
    assert gateway.post(targets[MARKUP], MARKUP).code == "outcome_unknown"
    console.press(Keys.ENTER)
    console.script("""
        document.getElementById("confirm").close();  // its event comes only once the dialog is open again
        document.querySelectorAll("#found button")[1].click();""")
    console["answer-body"].send_keys('{"id": 1}', Keys.TAB, Keys.TAB, Keys.ENTER)
    console.says("outcome", "Resolved 1 key.")
    console.says("found", "completed: it ran, says the operator")
    assert gateway.post(targets[MARKUP], MARKUP).json == {"id": 1}

    gateway.post("/0?drop", "another")  # the count is as before, and the list is not
    wait_for(lambda: "another" in console.texts("#unresolved code"))
    console.all("#filter [name=label]")[0].send_keys("half=1\n")
    console.says("range", "60, oldest first")
    console["select-all"].send_keys(Keys.ENTER)
    console.says("range", "60 selected")
    gateway.admin("POST", f"/keys/{keys[1]}/resolve", body={"status": 201})  # someone else is quicker
    console["release"].send_keys(Keys.ENTER)
    console.says("confirm", "Release 60 keys?", "A retry will run")
    console.press(Keys.TAB, Keys.ENTER)
    console.says("outcome", "Released 59 keys. 1 key was not changed by this.", keys[1], "The record has changed")
    assert gateway.post(targets[keys[1]], keys[1]).replayed
    assert gateway.admin("GET", "/keys?state=unknown").json["total"] == 60


def unknown(gateway):
    return {record["key"] for record in gateway.admin("GET", "/keys?state=unknown&limit=1000").json["records"]}


def unlocked(browser, gateway, count):
    console = Console(browser, gateway)
    console.submit("token", TOKEN)
    console.says("range", f"{count}, oldest first")
    return console


def test_cancel_is_final(launch, browser):
    gateway = launch()
    for key in range(60):
        gateway.post("/?drop", key)
    console = unlocked(browser, gateway, 60)
    console["select-all"].click()
    console.says("range", "60 selected")
    console.hold_back("/release")
    console["release"].click()
    console["go"].click()
    wait_for(lambda: console.script("return held") == 6)
    console["cancel"].click()
    console["resolve"].click()
    console["answer-body"].send_keys("typed meanwhile")
    console.let_go()
    console.says("outcome", "Released 6 keys. 54 keys were not tried.", "could not be called back")
    assert (len(unknown(gateway)), console.script("return held")) == (54, 6)
    assert console.text("question").startswith("Resolve") and console.text("progress").strip() == ""
    assert console["answer-body"].get_property("value") == "typed meanwhile"


def test_what_is_shown_is_what_changes(launch, browser):
    gateway = launch(routes=[{"name": name, "path": f"/{name}"} for name in ("refunds", "charges")])
    for key, name in enumerate(["refunds", "charges", "charges"]):
        gateway.post(f"/{name}?drop", key)
    console = unlocked(browser, gateway, 3)
    console["select-all"].click()
    console.says("range", "3 selected")
    console["release"].click()
    console.says("whose", "1 key of the route refunds", "2 keys of the route charges")
    console["cancel"].click()

    console["select-all"].click()
    console.hold_back("limit=10000")
    console["select-all"].click()
    route = console.all("#filter [name=route]")[0]
    route.send_keys("refund")  # with no Enter
    console.says("range", "no unknown key matches this filter")
    route.send_keys("s")
    console.says("range", "1, oldest first")
    console.let_go()
    assert "selected" not in console.text("range") and not console["release"].is_enabled()
    console["select-all"].click()
    console.says("range", "1 selected")
    console["release"].click()
    console["go"].click()
    console.says("outcome", "Released 1 key.")
    assert unknown(gateway) == {"1", "2"}


def test_a_resolve_asks_warns_keeps_its_text_and_can_be_corrected(launch, upstream, own_redis, browser):
    gateway = launch(store={"url": own_redis.url})
    for key in ("a", "b"):
        gateway.post("/?drop", key)
    console = unlocked(browser, gateway, 2)
    console.submit("key", "b")
    console.says("found", "unknown: it may have run")
    gateway.admin("POST", "/keys/b/resolve", body={"status": 204})
    console.says("found", "completed")
    console.submit("key", "a")
    console.says("found", "unknown: it may have run")
    console.all("#found button")[1].click()
    console["answer-status"].send_keys(Keys.ENTER, Keys.ENTER)
    console.says("progress", "The body is empty")
    console["answer-body"].send_keys('{"id": 1')
    console["go"].click()
    console.says("progress", "begins like JSON, and is not valid")
    assert unknown(gateway) == {"a"}

    own_redis.kill()
    console["anyway"].click()
    console.says("progress", "The store failed")
    assert console["answer-body"].get_property("value") == '{"id": 1'
    own_redis.start()
    console["answer-body"].send_keys("}")
    console["go"].click()
    console.says("outcome", "Resolved 1 key.")

    console.says("found", "Correct…")
    console.all("#found button")[1].click()
    console["answer-body"].send_keys(Keys.END, Keys.BACKSPACE, Keys.BACKSPACE, "22}")
    console["go"].click()
    console.says("outcome", "Corrected 1 key.")
    assert (gateway.post("/?drop", "a").json, upstream.count) == ({"id": 22}, 2)


def test_with_no_token_the_page_says_how_to_get_one(launch, browser):
    Console(browser, launch(admin={"token": ""})).says("keys-off", "with ONCEGATE_ADMIN_TOKEN set")
