"""The form recipe in Chromium, before real frameworks that rewrite their session cookies."""

import pytest
from selenium.common import WebDriverException

from tests.harness import client
from tests.harness.apps import Gunicorn, Puma
from tests.harness.gateway import recipe_file
from tests.harness.processes import wait_for


@pytest.fixture(scope="module", params=["django", "rails"])
def app(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    django = request.param == "django"
    app = Gunicorn("tests.apps.django_shop:app", folder) if django else Puma("tests/apps/rails_shop.ru", folder, {})
    try:
        yield app.start()
    finally:
        app.kill()


class Customer:
    def __init__(self, browser, gateway, app):
        self.browser, self.gateway, self.app = browser, gateway, app

    def sees(self, text):
        script = "return document.querySelector('#says, h1').textContent"
        wait_for(lambda: self.browser.execute_script(script) == text, ignoring=WebDriverException)

    def fills_in(self, quantity):
        self.browser.execute_script(f"quantity.value = {quantity}")

    def sends(self, then_sees):
        self.browser.find_element("id", "send").click()
        self.sees(then_sees)

    def goes_back(self, then_sees="Buy"):
        self.browser.back()
        self.sees(then_sees)

    @property
    def orders(self):
        return client.request(self.app.port, "GET", "/poll").json


@pytest.fixture
def remembered():
    return False


@pytest.fixture
def ann(browser, app, launch, tmp_path, remembered):
    """She is signed in, and has the form before her."""
    client.request(app.port, "GET", "/forget?orders")
    file = recipe_file("purchase-form", tmp_path, "- 422", "- {status: 302", "- {status: 200")  # as these shops allow
    file.write_text(file.read_text().replace("/whoami,", "/whoami," + " cache: 1m," * remembered))
    ann = Customer(browser, launch("--upstream", app.url, file=file), app)
    browser.get(ann.gateway.url)
    ann.sends(then_sees="Buy")
    ann.fills_in(2)
    return ann


def test_a_triple_click(ann):
    ann.browser.execute_script("""
        document.forms[0].action += '?takes=2';
        for (const after of [50, 300, 600]) setTimeout(() => send.click(), after);
    """)
    ann.sees("Order 1 is placed")
    ann.gateway.idle()
    assert ann.orders == [2] and ann.gateway.outcomes(route="purchase")["replayed"] >= 1


def test_back_and_resubmit(ann):
    ann.sends(then_sees="Order 1 is placed")
    ann.goes_back()
    ann.fills_in(2)
    ann.sends(then_sees="Order 1 is placed")
    ann.goes_back()
    ann.fills_in(3)
    ann.sends(then_sees="This form can't be sent again")
    assert ann.orders == [2] and ann.gateway.outcomes(route="purchase") == {
        "executed": 1,
        "replayed": 1,
        "key_reused": 1,
    }


def test_a_validation_error_then_back_and_a_correction(ann):
    ann.fills_in(0)
    ann.sends(then_sees="The quantity is wrong")
    ann.goes_back()
    ann.fills_in(1)
    ann.sends(then_sees="Order 1 is placed")
    first, second = wait_for(lambda: len(keys := keys_of(ann.gateway)) == 2 and keys)
    assert ann.orders == [1] and first == second


def keys_of(gateway):
    return [line["key"] for line in gateway.events("request") if line["route"] == "purchase"]


@pytest.mark.parametrize("remembered", [False, True])
def test_an_expired_login(ann, remembered):
    """If the gateway still `remembered` her, it is the app that redirects."""
    if remembered:
        ann.browser.execute_async_script(
            "fetch('/purchase', {method: 'POST', body: new URLSearchParams('request_id=x')}).then(arguments[0])"
        )
    client.request(ann.app.port, "GET", "/forget")
    ann.sends(then_sees="Sign in")
    assert ann.orders == []
    ann.sends(then_sees="Buy")
    ann.goes_back("Sign in")
    ann.goes_back()
    ann.fills_in(2)
    ann.sends(then_sees="Order 1 is placed")
    assert ann.orders == [2]


def test_a_background_poll_between_two_clicks(ann):
    ann.browser.execute_script("""
        document.forms[0].action += '?takes=2';
        const poll = () => fetch('/poll').then((answer) => answer.json());
        const again = (orders) => orders.length ? send.click() : poll().then(again);
        setTimeout(() => (send.click(), poll().then(again)), 50);
    """)
    ann.sees("Order 1 is placed")
    ann.gateway.idle()
    assert ann.orders == [2] and ann.gateway.outcomes(route="purchase") == {"executed": 1, "replayed": 1}


@pytest.mark.parametrize("caller", ["credentials", "cookie:session"])
def test_a_double_click_before_flask_whose_first_response_rewrites_the_cookie(launch, start, browser, tmp_path, caller):
    shop = start(Gunicorn("tests.apps.flask_shop:app", tmp_path))
    route = {"name": "purchase", "path": "/purchase", "key": "form:request_id", "caller": caller}
    gateway = launch(upstream=shop.url, routes=[route])
    browser.get(gateway.url)
    # The second click comes once the first has been answered.
    browser.execute_script("fetch('/loading').then(() => buy.click()); buy.click()")
    wait_for(lambda: browser.find_elements("id", "done"))
    assert (browser.current_url, browser.find_element("id", "done").text) == (
        f"{gateway.url}/orders/1",
        "Order 1: Order 1 is placed",
    )
    assert gateway.outcomes(route="purchase") == {"executed": 1, "replayed": 1}
    assert client.request(shop.port, "GET", "/loading").json["orders"] == 1
