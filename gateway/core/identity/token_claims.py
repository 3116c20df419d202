"""What the claims of a verified token say about its caller."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from gateway.core.callers.names import claim_names_a_tenant
from gateway.core.callers.rule import FieldName, unverified
from gateway.core.identity.documents import Pointer, lookup, parse_pointer


@cache
def claim_pointer(claim: str) -> Pointer:
    """Of an entry in `caller.jwt.claim`."""
    return parse_pointer(claim) if claim.startswith("/") else (claim,)


def caller_in(
    claims: dict[str, Any], naming: tuple[FieldName, ...], *, compares_audience: bool
) -> tuple[object, dict[bytes, bytes]]:
    """The caller's name, and the fields that a retry must repeat."""
    issuer = ascii(claims.get("iss"))  # one key may sign for several issuers
    values = [_naming_value(claims, field.name.decode()) for field in naming]
    fields = {field.label: f"{issuer} {value}".encode() for field, value in zip(naming, values, strict=True)}
    if compares_audience:
        # A token that the caller gave to another service must not fetch our responses.
        audience = claims.get("aud")
        audiences = sorted(map(ascii, audience if isinstance(audience, list) else [audience]))
        fields.setdefault(FieldName("claim", b"aud").label, " ".join(audiences).encode())
    for pointer, value in sorted(_tenants(claims, "")):
        fields.setdefault(FieldName("claim", pointer.encode(errors="replace")).label, value.encode())
    return (issuer, *values), fields


def _naming_value(claims: dict[str, Any], claim: str) -> str:
    value = lookup(claims, claim_pointer(claim))
    if type(value) not in (str, int) or value == "":
        raise unverified(
            f"The token has no {claim!r} claim",
            cause=f"their token had no `{claim}` claim",
            advice="Set `caller.jwt.claim` to the claim that names the user in your tokens",
        )
    return ascii(value)


def _tenants(value: object, at: str) -> Iterator[tuple[str, str]]:
    """The pointer and the value of each claim that names one, at any depth."""
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, member in members:
        pointer = f"{at}/{str(name).replace('~', '~0').replace('/', '~1')}"
        if claim_names_a_tenant(str(name)):
            yield pointer, json.dumps(member, sort_keys=True)
        elif isinstance(member, dict | list):
            yield from _tenants(member, pointer)
