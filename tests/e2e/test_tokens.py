"""`caller.jwt`: tenants in a token, and why a token is refused."""

import asyncio
import json
import signal
import time
import uuid

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt import encode

from gateway.config.caller_schema import Jwt
from gateway.core.callers.rule import CallerRule
from gateway.core.http.request import Head, Peer, parse_request
from gateway.proxy.callers.tokens import JwtCallers
from tests.harness.gateway import oncegate
from tests.harness.issuer import Issuer
from tests.harness.processes import wait_for

IN_TENANT = {
    "tid": lambda name: {"tid": name},
    "team_id": lambda name: {"team_id": name},
    "org_id": lambda name: {"org_id": name},
    "/o/id": lambda name: {"o": {"id": name}},
    "custom:tenantId": lambda name: {"custom:tenantId": name},
    "https://example.org/activeOrgId": lambda name: {"https://example.org/activeOrgId": name},
    "/app_metadata/0/workspace": lambda name: {"app_metadata": [{"workspace": name}]},
}


@pytest.fixture
def issuer(stack):
    return stack.enter_context(Issuer())


def test_one_sub_in_two_tenants_is_refused_or_else_two_callers(launch, upstream, issuer):
    jwt = {"jwks_url": issuer.url}
    routes = [
        {"path": f"/{n}", "caller": {"jwt": jwt | {"claim": ["sub", claim]}}} for n, claim in enumerate(IN_TENANT)
    ]
    gateway = launch(defaults={"caller": {"jwt": jwt}}, routes=routes)

    def pay(target, key, claims):
        changing = {"https://accounts.example.org/session": str(uuid.uuid4()), "origin_jti": str(uuid.uuid4())}
        return gateway.post(target, key, headers=issuer.bearer(**claims, **changing))

    for number, (claim, claims) in enumerate(IN_TENANT.items()):
        first = pay("/pay", claim, claims("acme"))
        assert pay("/pay", claim, claims("acme")).is_replay_of(first)
        assert pay("/pay", claim, claims("globex")).code == pay("/pay", claim, {}).code == "caller_changed"

        firsts = {name: pay(f"/{number}", f"k{number}", claims(name)) for name in ("acme", "globex")}
        assert all(
            not one.replayed and pay(f"/{number}", f"k{number}", claims(name)).is_replay_of(one)
            for name, one in firsts.items()
        )
    assert upstream.count == 3 * len(IN_TENANT)
    assert "`caller.jwt.claim`" in oncegate("report", "--admin", gateway.admin_url).stdout


def test_a_user_whose_issuer_has_moved_or_spells_them_anew_is_no_new_user(launch, upstream, issuer):
    def settings(**jwt):
        return {"defaults": {"caller": {"jwt": {"jwks_url": issuer.url, **jwt}}}, "store": {"url": "sqlite:///keys.db"}}

    before, after, any_issuer = launch(**settings(issuer="old")), launch(**settings(issuer="new")), launch(**settings())
    first = before.post(headers=issuer.bearer(iss="old"))
    for gateway in (after, any_issuer):
        assert gateway.post(headers=issuer.bearer(iss="new")).code == "caller_changed"
    assert any_issuer.post(headers=issuer.bearer(iss="old")).is_replay_of(first)
    assert any_issuer.post(headers=issuer.bearer(sub=7)).status == 201
    assert any_issuer.post(headers=issuer.bearer(sub="7")).code == "caller_changed"
    assert upstream.count == 2

    apart = launch(**settings(claim=["iss", "sub"]))
    assert [apart.post(key="k2", headers=issuer.bearer(iss=name)).replayed for name in "aba"] == [False, False, True]


def test_no_replay_goes_to_a_token_for_another_world(launch, issuer):
    gateway = launch(defaults={"caller": {"jwt": {"jwks_url": issuer.url}}})
    for claim in ("companies", "realm", "business_id", "customerId", "impersonator", "livemode"):
        first = gateway.post(key=claim, headers=issuer.bearer(**{claim: ["a"]}))
        assert gateway.post(key=claim, headers=issuer.bearer(**{claim: ["b"]})).code == "caller_changed", claim
        assert gateway.post(key=claim, headers=issuer.bearer(**{claim: ["a"]})).is_replay_of(first)
    # Keycloak's has the user's roles, which may change at any refresh.
    first = gateway.post(headers=issuer.bearer(realm_access={"roles": ["a"]}))
    assert gateway.post(headers=issuer.bearer(realm_access={"roles": ["b"]})).is_replay_of(first)


def test_the_log_the_report_and_the_console_say_why_a_token_is_refused(launch, upstream, issuer):
    def serves(exchange):
        pages = {"/html": b"<p>Sign in</p>", "/about": b'{"jwks_uri": "/keys"}', "/other": b"{}"}
        exchange.respond(200, pages[exchange.target])

    upstream.handler = serves
    routes = [
        {"path": page, "caller": {"jwt": {"jwks_url": upstream.url + page}}} for page in ("/html", "/about", "/other")
    ]
    gateway = launch(
        defaults={"caller": {"jwt": {"jwks_url": issuer.url, "issuer": "us", "audience": "shop"}}}, routes=routes
    )
    good = {"iss": "us", "aud": "shop"}
    cases = [
        ("/", issuer.bearer(iss="us"), "had no `aud` claim", "Cognito"),
        ("/", issuer.bearer(**good, sub=None), "had no `sub` claim", "`caller.jwt.claim`"),
        ("/", issuer.bearer(iss="secret-name", aud="shop"), "`iss` was not", "final slash"),
        ("/", issuer.bearer(iss="us", aud="secret-name"), "`aud` did not hold", "their tokens"),
        ("/", issuer.bearer(**good, exp=time.time() - 5), "had expired", "refreshes"),
        ("/", issuer.bearer("another-key", **good), "not signed with a key", "`jwks_url`"),
        ("/", {"Authorization": "Bearer secret-name"}, "not a well-formed JWT", "`caller.auth`"),
        ("/", {}, "did not have one Authorization", "`caller.jwt.from`"),
        ("/html", issuer.bearer(), "is not JSON", "jwks_uri"),
        ("/about", issuer.bearer(), "describes the issuer", "jwks_uri"),
        ("/other", issuer.bearer(), "no list of keys", "jwks_uri"),
    ]
    for target, headers, *_ in cases:
        assert gateway.post(target, headers=headers).code == (
            "caller_unverified" if target == "/" else "auth_unavailable"
        )
    lines = wait_for(lambda: len(found := gateway.events("request")) == len(cases) and found)
    report, console = (
        oncegate("report", gateway.log).stdout,
        json.dumps(gateway.admin("GET", "/status").json["observed"]),
    )
    for line, (_, _, cause, advice) in zip(lines, cases, strict=True):
        assert cause in line["cause"] and advice in line["advice"]
        assert cause in report and cause in console
    assert "secret-name" not in report + console + gateway.output()


def test_a_token_that_was_verified_is_refused_once_it_expires(launch, upstream, issuer):
    gateway, expires = launch(defaults={"caller": {"jwt": {"jwks_url": issuer.url}}}), int(time.time()) + 3
    token = issuer.bearer(exp=expires)
    first = gateway.post(headers=token)
    assert gateway.post(headers=token).is_replay_of(first)
    wait_for(lambda: time.time() >= expires)
    assert gateway.post(headers=token).code == "caller_unverified" and upstream.count == 1


def test_a_token_that_was_verified_is_refused_once_its_key_is_withdrawn(launch, issuer):
    gateway, old = launch(defaults={"caller": {"jwt": {"jwks_url": issuer.url}}}), issuer.bearer()
    first = gateway.post(headers=old)
    issuer.rotate()
    new = issuer.bearer()
    wait_for(lambda: gateway.post(headers=new).is_replay_of(first), 60)
    assert gateway.post(headers=old).code == "caller_unverified"


def test_a_token_that_was_verified_is_refused_after_a_reload_with_another_key(launch, issuer, tmp_path):
    def publish():
        pem = issuer.key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        (tmp_path / "issuer.pem").write_bytes(pem)

    publish()
    gateway = launch(defaults={"caller": {"jwt": {"public_key_file": str(tmp_path / "issuer.pem")}}})
    first = gateway.post(headers=(old := issuer.bearer()))
    issuer.rotate()
    publish()
    gateway.signal(signal.SIGHUP)
    wait_for(lambda: gateway.events("reloaded"))
    assert gateway.post(headers=old).code == "caller_unverified"
    assert gateway.post(headers=issuer.bearer()).is_replay_of(first)


def test_a_token_that_one_route_has_verified_is_nothing_to_a_route_with_another_secret(launch):
    gateway = launch(routes=[{"path": f"/{letter}", "caller": {"jwt": {"secret": letter * 32}}} for letter in "ab"])
    token = {"Authorization": f"Bearer {encode({'sub': 'ann', 'exp': time.time() + 600}, 'a' * 32)}"}
    assert gateway.post("/a", headers=token).status == 201
    assert gateway.post("/b", "key-2", headers=token).code == "caller_unverified"


def test_only_so_many_tokens_are_remembered():
    async def remembered_after(count):
        callers = JwtCallers(Jwt(secret="s" * 32), CallerRule(kind="jwt", stable=True), None)
        for number in range(count):
            token = encode({"sub": str(number), "exp": time.time() + 600}, "s" * 32).encode()
            head = Head(method="POST", target=b"/", headers=[(b"Host", b"a"), (b"Authorization", b"Bearer " + token)])
            await callers.identify(parse_request(head, Peer(b"", b"http", False), "id"))
        return len(callers._verified)

    assert asyncio.run(remembered_after(10_100)) == 10_000
