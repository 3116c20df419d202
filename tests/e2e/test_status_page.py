from tests.harness.browser import chromium
from tests.harness.gateway import TOKEN
from tests.harness.processes import wait_for

MARKUP = '<img src=x onerror="document.title=1"><b>key</b>'


def test_the_status_page_in_chromium(launch, stack, tmp_path):
    gateway = launch(store={"lease": "1s"}, routes=[{"name": "<i>charges</i>", "path": "/charges"}])
    browser = stack.enter_context(chromium(tmp_path / "profile"))
    browser.get(gateway.admin_url)

    def text(name):
        return browser.find_element("id", name).text

    def submit(name, value):
        field = browser.find_element("id", name)
        field.clear()
        field.send_keys(value + "\n")

    wait_for(lambda: text("verdict") == "All is well" and text("store") == "SQLite up")
    first, *_ = (gateway.post(key="..") for _ in range(4))
    gateway.post("/charges?drop", key=MARKUP)
    wait_for(
        lambda: (text("stopped"), text("unknown")) == ("3", "1") and "<i>charges</i> 1 3 0 0 0 1" in text("routes")
    )
    assert browser.execute_script(
        "return [...document.querySelectorAll('rect.replayed')].some(r => r.getBBox().height)"
    )
    assert browser.get_log("browser") == []

    submit("token", "wrong")
    wait_for(lambda: text("unresolved") == "That is not the admin token")
    submit("token", TOKEN)
    wait_for(lambda: MARKUP in text("unresolved"))
    submit("key", "..")
    wait_for(lambda: first.json["id"] in text("found"))
    submit("key", "never sent")
    wait_for(lambda: "No record has this key" in text("found"))
    assert (browser.title, browser.find_elements("css selector", "img, b, i")) == ("Oncegate", [])
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(url.startswith(gateway.admin_url) for url in loaded)

    gateway.kill()
    wait_for(lambda: "does not answer" in text("verdict"))
