"""What the claims of a verified token say about its caller."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from gateway.core.callers.names import claim_names_a_tenant
from gateway.core.callers.rule import Caller, FieldName, unverified
from gateway.core.identity.documents import Pointer, lookup, parse_pointer


@cache
def claim_pointer(claim: str) -> Pointer:
    """Of an entry in `caller.jwt.claim`."""
    return parse_pointer(claim) if claim.startswith("/") else (claim,)


def caller_in(claims: dict[str, Any], naming: tuple[FieldName, ...], *, compares_audience: bool) -> Caller:
    """One user's tokens can have two issuers, as when an issuer moves, and their id can be 7 in one and "7" in another.

    So neither tells two callers apart, which would run the retry. Both are compared, which only refuses it.
    """
    issuer = ascii(claims.get("iss"))
    values = [_naming_value(claims, field.name.decode()) for field in naming]
    fields = {field.label: ascii(value).encode() for field, value in zip(naming, values, strict=True)}
    fields.setdefault(FieldName("claim", b"iss").label, issuer.encode())
    if compares_audience:
        # A token that the caller gave to another service must not fetch our responses.
        audience = claims.get("aud")
        audiences = sorted(map(ascii, audience if isinstance(audience, list) else [audience]))
        fields.setdefault(FieldName("claim", b"aud").label, " ".join(audiences).encode())
    for pointer, value in sorted(_tenants(claims, "")):
        fields.setdefault(FieldName("claim", pointer.encode(errors="replace")).label, value.encode())
    return Caller([ascii(str(value)) for value in values], fields, older_name=(issuer, *map(ascii, values)))


def _naming_value(claims: dict[str, Any], claim: str) -> object:
    value = lookup(claims, claim_pointer(claim))
    if type(value) not in (str, int) or value == "":
        raise unverified(
            f"The token has no {claim!r} claim",
            cause=f"their token had no `{claim}` claim",
            advice="Set `caller.jwt.claim` to the claim that names the user in your tokens",
        )
    return value


def _tenants(value: object, at: str) -> Iterator[tuple[str, str]]:
    """The pointer and the value of each claim that names one, at any depth."""
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, member in members:
        pointer = f"{at}/{str(name).replace('~', '~0').replace('/', '~1')}"
        if claim_names_a_tenant(str(name)):
            yield pointer, json.dumps(member, sort_keys=True)
        elif isinstance(member, dict | list):
            yield from _tenants(member, pointer)
