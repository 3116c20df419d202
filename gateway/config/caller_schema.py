"""The forms of the `caller` setting."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from gateway.config import certificates
from gateway.config.values import (
    BY_SHAPE,
    LIST,
    MAPPING,
    NOT_EMPTY,
    VALUE,
    Endpoint,
    File,
    Flag,
    HttpUrl,
    Section,
    Text,
    checked,
    duration,
    listed,
    matching,
    parsed,
    setting,
    suggest,
)
from gateway.core.callers.rule import parse_field
from gateway.core.identity.keys import parse_source
from gateway.core.identity.token_claims import claim_pointer

FieldText = Annotated[str, checked(parse_field)]
Fields = Annotated[list[FieldText], listed(str), NOT_EMPTY]


class Jwt(Section):
    secret: Annotated[str, matching(r"(?s).{32,}", "at least 32 characters: a shorter one can be guessed")] | None = (
        setting(None, "The shared secret of HS256, HS384 or HS512 tokens.")
    )
    public_key_file: File | None = setting(None, "A PEM public key or certificate: RSA, EC or EdDSA.")
    jwks_url: HttpUrl | None = setting(None, "Where the issuer publishes its keys.")
    claim: Annotated[list[Annotated[Text, checked(claim_pointer)]], listed(str), NOT_EMPTY] = setting(
        "sub",
        "The claim that names the caller, or a list of claims that do so together. Each is a name or a `/pointer`.",
    )
    issuer: Text | None = setting(None, "If set, `iss` must equal it.")
    audience: Text | None = setting(
        None,
        "The audience that a token's `aud` must name. "
        "Without this, a retry's token must have the same `aud` as the first request's.",
    )
    from_: FieldText = Field(
        default="header:Authorization", alias="from", description="The `header:Name` or `cookie:name` with the token."
    )

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if [self.secret, self.public_key_file, self.jwks_url].count(None) != 2:
            raise ValueError("give exactly one of secret, public_key_file and jwks_url")
        if self.secret and "-----BEGIN" in self.secret:
            raise ValueError("secret holds a PEM key: put that in a file, and name it in public_key_file")
        if self.public_key_file:
            certificates.public_key(self.public_key_file)
        return self


def _id_source(text: str) -> None:
    if text.partition(":")[0].strip().lower() not in ("json", "header"):
        raise ValueError(f"{text!r} doesn't say where the caller's id is: write json:/user/id or header:X-User-Id")
    parse_source(text)


class Auth(Section):
    url: Endpoint = Field(description="Where a GET says who the caller is: a path on the route's upstream, or a URL.")
    id: Annotated[str, checked(_id_source)] = Field(
        description="Where that answer names the caller: `json:/pointer` or `header:Name`."
    )
    cache: Annotated[float, duration("0s", "1d")] = setting(
        "30s",
        "How long a name is remembered. A revoked token gets its replays for this long. "
        "A request with cookies is asked about each time, unless you set this.",
    )


class CallerSettings(Section):
    ignore: Fields | None = setting(
        None, "Headers and cookies that may differ in a retry. All else is compared as by default."
    )
    fields: Fields | None = setting(None, "The headers and cookies that name the caller.")
    jwt: Jwt | None = setting(None, "The caller is named in a token, which the gateway verifies.")
    auth: Auth | None = setting(None, "The gateway asks the API who the caller is.")
    stable: Flag | None = setting(
        None, "Whether one person always has the same value. State it where a header's name doesn't tell."
    )

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if [self.ignore, self.fields, self.jwt, self.auth].count(None) != 3:
            raise ValueError("give exactly one of ignore, fields, jwt and auth")
        if self.ignore and self.stable:
            raise ValueError("the default rule is never stable: name the caller with fields, jwt or auth")
        return self


def _caller(value: str) -> str:
    if value.lower() in ("credentials", "none"):
        return value.lower()
    try:
        parse_field(value)
    except ValueError:
        raise ValueError(
            f"{value!r} is not a caller rule: use credentials, none, header:Name, cookie:name, a list of those two, "
            f"or one of ignore, fields, jwt and auth{suggest(value, ['credentials', 'none'])}"
        ) from None
    return value


Caller = Annotated[
    Annotated[str, parsed(_caller), VALUE]
    | Annotated[list[FieldText], NOT_EMPTY, LIST]
    | Annotated[CallerSettings, MAPPING],
    BY_SHAPE,
]
