"""Whatever the report advises is pasted, and then meets the clients and APIs of tests/harness/hostile.py."""

import json
import re
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from gateway.core.advice.lines import LINES
from tests.harness.gateway import TOKEN, checkout, oncegate
from tests.harness.hostile import REFRESHED, Attack, Client, Operation, User, World
from tests.harness.processes import ROOT, wait_for

BEARER = {"header:Authorization": "opaque"}
API_KEY = {"header:X-Api-Key": "own"}
GITLAB = {
    "header:X-Gitlab-Webhook-UUID": "nonce",
    "header:X-Gitlab-Event-UUID": "nonce",
    "header:X-Gitlab-Token": "app",
}


def refreshes(client, send):
    operation = Operation(str(uuid.uuid4()))
    send(operation), client.refresh(), send(operation)


def refreshes_with_a_plain_key(client, send):
    operation = Operation("order-1")
    send(operation), client.refresh(), send(operation)


def collides(client, send):
    send(Operation("1001")), send(Operation("1001", User("bob", "globex", "other-shop")))


def collides_on_a_uuid(client, send):
    send(first := Operation(str(uuid.uuid4()))), send(replace(first, user=User("bob")))


def gets_past_a_503(client, send):
    client.world.misbehaviour = 503, b"", []
    send(operation := Operation(str(uuid.uuid4()))), send(operation)


def just_sends(client, send):
    send(Operation(str(uuid.uuid4())))


# What the client does, its credentials, the lines that this must lead to, and what else differs from the usual.
SITUATIONS = {
    "an opaque token": (refreshes, BEARER, ["auth"], {}),
    "an opaque token and a plain key": (refreshes_with_a_plain_key, BEARER, ["auth"], {}),
    "a JWT": (refreshes, {"header:Authorization": "jwt"}, ["jwt"], {}),
    "a JWT from an edge": (refreshes, {"header:Cf-Access-Jwt-Assertion": "jwt"}, ["jwt"], {}),
    "a JWT in a cookie": (refreshes, {"cookie:CF_Authorization": "jwt"}, ["jwt"], {}),
    "a session": (refreshes, {"cookie:sessionid": "opaque"}, ["auth"], {}),
    "a session under an odd name": (refreshes, {"cookie:_t": "opaque"}, ["auth"], {}),
    "a token under an odd name": (refreshes_with_a_plain_key, {"header:X-Auth": "opaque"}, ["auth"], {}),
    "a stated token": (refreshes, BEARER, ["auth"], {"rules": "caller: header:Authorization"}),
    "a token for several tenants": (refreshes, BEARER | {"header:Stripe-Account": "tenant"}, ["auth"], {}),
    "a token for several branches": (refreshes, BEARER | {"header:X-Branch": "tenant"}, ["auth", "include"], {}),
    "two users in two branches": (collides, BEARER | {"header:X-Branch": "tenant"}, ["auth", "include"], {}),
    "a nonce": (refreshes, API_KEY | {"header:X-Nonce": "nonce"}, ["ignore"], {}),
    "two API keys": (collides, API_KEY, ["field"], {}),
    "two API keys and one UUID": (collides_on_a_uuid, API_KEY, ["auth", "include"], {}),
    "two API keys and tenants": (collides, API_KEY | {"header:X-Tenant-Id": "tenant"}, ["fields"], {}),
    "two API keys and a branch": (collides, API_KEY, ["field", "include"], {"more": {"X-Branch": "north"}}),
    "two apps and their users": (collides, {"header:X-Api-Key": "app"} | BEARER, ["auth", "include"], {}),
    "two tenants and their sessions": (collides, {"header:X-Tenant-Id": "tenant", "cookie:_t": "opaque"}, ["auth"], {}),
    "GitLab": (refreshes, GITLAB, ["preset"], {}),
    "GitHub": (just_sends, {}, ["preset"], {"key": ["header:X-GitHub-Delivery"], "rules": "require_key: true"}),
    "a rate limiter": (gets_past_a_503, API_KEY, ["release_on"], {"rules": "mode: observe"}),
    "a balancer": (just_sends, API_KEY, ["trusted_proxies"], {"more": {"X-Forwarded-Proto": "https"}}),
}  # fmt: skip


def kinds_of(setting):
    patterns = {name: re.escape(line).replace("%s", "[^\n]*" if name != "jwt" else "") for name, line in LINES.items()}
    patterns["field"] = r"caller: header:\S+"
    return [name for name, pattern in patterns.items() if re.search(pattern, setting)]


def filled_in(setting, world):
    values = {
        "public keys": world.issuer.url, "the iss": "us", "the aud": "shop", "the claim": "sub", "a path of": "/me",
        "user's id": "json:/id", "this webhook": "/hook", "a header": "x-limited", "balancer": "127.0.0.1",
    }  # fmt: skip
    return re.sub(
        r"<fill in ([^>]*)>", lambda blank: next(values[words] for words in values if words in blank[1]), setting
    )


def write(file, world, setting):
    """Puts it where the advice says."""
    if setting.startswith("- "):
        setting = f"routes:\n  {setting}"
    elif not setting.startswith("trusted_proxies"):
        setting = "defaults:\n  " + setting.replace("\n", "\n  ")
    file.write_text(f"upstream: {world.api.url}\nadmin: {{token: {TOKEN}}}\n{setting}\n")


def follow_the_advice(situation, launch, stack, tmp_path, env=None):
    """The line, and an attack on a gateway that has it."""
    provoke, credentials, _, options = SITUATIONS[situation]
    world, options, file = World(stack), dict(options), tmp_path / "oncegate.yaml"
    write(file, world, options.pop("rules", "mode: enforce"))
    gateway = launch(file=file, env=env)
    client = Client(world, "/hook", credentials, claims={"iss": "us", "aud": "shop"}, **options)
    provoke(client, lambda operation: (client.send(gateway, operation), gateway.idle()))

    (setting,) = wait_for(
        lambda: [
            one["setting"]
            for route in gateway.admin("GET", "/report").json
            for one in route["findings"]
            if one["setting"]
        ]
    )
    wait_for(lambda: setting in [one["setting"] for route in report_from_the_log(gateway) for one in route["findings"]])
    if "<fill in" in setting:
        write(file, world, setting)
        assert "is still a blank" in gateway.admin("POST", "/reload").json["mistakes"][0]
    write(file, world, filled_in(setting, world))
    assert gateway.admin("POST", "/reload").json["reloaded"]
    client.is_sender = setting.startswith("- ")
    return setting, Attack(gateway, client)


def report_from_the_log(gateway):
    return json.loads(oncegate("report", "--json", gateway.log).stdout or "[]")


@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_pasted_line_adds_no_run_and_no_leak_and_ends_the_refusals(situation, launch, stack, tmp_path):
    setting, attack = follow_the_advice(situation, launch, stack, tmp_path)
    assert kinds_of(setting) == SITUATIONS[situation][2], setting
    assert not any(secret in setting for secret in attack.world.whose)
    assert attack.run().keys() == ({"a failed answer", "a cut answer"} if attack.client.is_sender else set())
    assert attack.honest_retry(refreshed=True)
    assert "stable: true" not in attack.gateway.output()


def test_every_line_that_the_gateway_can_give_is_attacked():
    assert {kind for _, _, kinds, _ in SITUATIONS.values() for kind in kinds} == LINES.keys()
    advising = "".join(file.read_text() for file in ROOT.glob("gateway/core/advice/*.py") if file.name != "lines.py")
    advising += (ROOT / "gateway/admin/advice.py").read_text()
    assert not re.search(r"""["'](caller|release_on|fingerprint|require_key|on_unknown): """, advising), (
        "put it in LINES"
    )


def test_it_finds_advice_that_calls_a_token_stable(launch, stack, tmp_path):
    env = checkout(None, tmp_path)
    file = Path(env["PYTHONPATH"]) / "gateway/core/advice/lines.py"
    file.write_text(file.read_text() + 'LINES["auth"] = "caller: {fields: [header:authorization], stable: true}"\n')
    _, attack = follow_the_advice("an opaque token", launch, stack, tmp_path, env)
    assert attack.run().keys() == {REFRESHED}
