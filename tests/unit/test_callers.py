"""Random keys, and what no change of fields may do."""

import base64
import hashlib
import random
import string
import uuid
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.routing import plans
from gateway.config.schema import Settings
from gateway.core import life
from gateway.core.admission import Protect, admit
from gateway.core.callers.names import Kind, kind_of
from gateway.core.life import State, Verdict
from gateway.core.randomness import is_random
from gateway.core.request import Head, Peer, parse_request
from gateway.engine.keyed import changed_fields, claim_for, has_same_caller
from gateway.store.contract import Found

BASE62 = string.digits + string.ascii_letters


def test_generated_keys_are_random():
    rng = random.Random(1)

    def text(alphabet, length):
        return "".join(rng.choices(alphabet, k=length))

    for make, least in [
        (lambda: str(uuid.UUID(int=rng.getrandbits(128), version=4)), 1),
        (lambda: "retry-" + uuid.UUID(int=rng.getrandbits(128), version=4).hex.upper(), 1),
        (lambda: "01943f2a-9c1e-7" + str(uuid.UUID(int=rng.getrandbits(128), version=4))[15:], 1),
        (lambda: "01JG" + text("0123456789ABCDEFGHJKMNPQRSTVWXYZ", 22), 0.999),
        (lambda: "pay_3" + text(BASE62, 26), 0.99),
        (lambda: text(BASE62 + "_-", 21), 0.98),
    ]:
        assert sum(is_random(make()) for _ in range(2000)) >= least * 2000, make()


def test_keys_that_two_callers_can_share_are_plain():
    digests = [hashlib.new(name, b"%d" % n) for name in ("sha1", "sha256") for n in range(500)]
    for key in [
        "order-0000000001", "customer-000000000001", "Order_2026-12-31_0001", "InvoicePaymentNumber1", "0" * 26,
        "first.last@example.com", "JohnSmith1985@mail.com", "batch-2026-12-31-row-0000042",
        "2026123123595900000000000001", "INV20261231A000000001", "01ORDER0000000000000000042", str(uuid.UUID(int=0)),
        str(uuid.uuid5(uuid.NAMESPACE_URL, "order-1")), str(uuid.uuid3(uuid.NAMESPACE_URL, "order-1")),
        *(digest.hexdigest() for digest in digests), *(base64.b64encode(one.digest()).decode() for one in digests),
    ]:  # fmt: skip
        assert not is_random(key), key


@pytest.mark.parametrize(
    ("place", "names"),
    [
        (
            "header",
            "authorization x-api-key x-amz-security-token cf-access-jwt-assertion cf-access-client-id x-forwarded-user "
            "x-forwarded-client-cert x-amzn-oidc-data x-amzn-oidc-identity x-goog-authenticated-user-id remote-user "
            "x-ms-client-principal x-auth-request-email l5d-client-id x-consumer-id cloudfront-viewer-cert-subject "
            "x-amzn-mtls-clientcert-subject stripe-account openai-organization tailscale-user-login",
        ),
        (
            "cookie",
            "session sessionid PHPSESSID JSESSIONID connect.sid laravel_session _gateway_session .AspNetCore.Cookies "
            "_oauth2_proxy AWSELBAuthSessionCookie-0 CF_Authorization wordpress_logged_in_ab remember_token",
        ),
    ],
)
def test_what_sign_in_proxies_and_frameworks_send_is_recognised(place, names):
    assert [name for name in names.split() if kind_of(place, name.encode()) not in (Kind.CREDENTIAL, Kind.NAMING)] == []


NAMES = ["Authorization", "X-User", "X-Branch", "X-Nonce", "traceparent", "cookie:session", "cookie:ab", "cookie:_ga"]
fields = st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["a", "b", "a" * 20, "b" * 20]))
UNSTABLE = [
    plans(Settings(upstream="http://a", defaults={"caller": caller}))[-1].rules
    for caller in ("credentials", "header:Authorization", "cookie:session", {"ignore": ["header:X-Nonce"]})
]


def attempt(rules, key, sent, body):
    headers = [(b"Host", b"a"), (b"Idempotency-Key", key.encode())]
    for name, value in sent.items():
        cookie = name.removeprefix("cookie:")
        headers.append((name.encode(), value.encode()) if cookie == name else (b"Cookie", f"{cookie}={value}".encode()))
    request = parse_request(Head(method="POST", target=b"/", headers=headers), Peer(b"", b"http", False), "id")
    admission = admit(rules, request, body)
    if not isinstance(admission, Protect):
        return None, None
    keyed = SimpleNamespace(
        request=request, rules=rules, identity=admission.identity, caller=rules.caller.identify(request)
    )
    return keyed, claim_for(keyed, "test", 1000)


@settings(max_examples=600)
@given(
    st.lists(st.tuples(st.sampled_from(UNSTABLE), fields), min_size=2, max_size=6),
    st.booleans(),
    st.sampled_from(State),
)
def test_no_change_of_fields_or_of_unstable_rule_runs_a_request_again(attempts, random_key, state):
    key = "8e03978e-40d5-43e8-bc93-6894a57f9324" if random_key else "order-1"
    records, first = [], None
    for number, (rules, sent) in enumerate(attempts):
        # Under a random key, not even a body that changes too.
        keyed, claim = attempt(rules, key, sent, b"%d" % (number % 2 * random_key))
        if claim is None:
            continue
        verdict, met = life.judge(claim, records)
        assert (verdict is Verdict.CLAIMED) == (not records)
        if verdict is Verdict.CLAIMED:
            first = sent
            names = {"id": claim.ref.id, "fingerprint": claim.fingerprint, "rule": claim.rule, "meta": claim.meta}
            records.append(SimpleNamespace(version=2, token=claim.token, state=state, **names))
        elif verdict in (Verdict.COMPLETED, Verdict.OTHER_COMPLETED):
            found = Found(verdict, version=2, rule=met.rule, meta=met.meta)
            if has_same_caller(claim, found, rules.caller) and not changed_fields(keyed, claim, found):
                # And whoever gets the response has the first caller's credentials.
                read = [str(name).replace("header:a", "A") for name in rules.caller.fields]
                for name in read or ["Authorization", "X-User", "cookie:session", *["X-Branch"] * (not random_key)]:
                    assert sent.get(name) == first.get(name)
