"""Random keys, and the names that look like an identity."""

import base64
import hashlib
import random
import string
import uuid

import pytest

from gateway.core.callers.names import Kind, kind_of_name
from gateway.core.identity.keys import is_random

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
    assert {kind_of_name(place, name.encode()) for name in names.split()} <= {Kind.CREDENTIAL, Kind.IDENTITY}
