"""The settings that `defaults` and each route share."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from gateway.config import certificates
from gateway.config.values import (
    Duration,
    File,
    Flag,
    HttpUrl,
    Method,
    Text,
    checked,
    duration,
    listed,
    matching,
    one_of,
    parsed,
    size,
    suggest,
)
from gateway.core.callers import parse_field
from gateway.core.documents import parse_pointer
from gateway.core.keys import parse_source
from gateway.core.releases import parse_entry


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, hide_input_in_errors=True)


def setting(default: Any, description: str) -> Any:
    """A default is written as a user would write it."""
    return Field(default=default, description=description)


def _shape(value: object) -> str:
    return "<mapping>" if isinstance(value, dict) else "<list>" if isinstance(value, list) else "<value>"


# Chooses among a union's members by the YAML's shape, so that a mistake gets one message and not three.
_BY_SHAPE = Discriminator(_shape, custom_error_type="shape", custom_error_message="can't be written in this form")
_VALUE, _LIST, _MAPPING = Tag("<value>"), Tag("<list>"), Tag("<mapping>")
_NOT_EMPTY = Field(min_length=1)

Source = Annotated[str, checked(parse_source)]
Sources = Annotated[list[Source], _NOT_EMPTY, _LIST]


class FirstOf(Section):
    first_of: Annotated[list[Annotated[Annotated[Source, _VALUE] | Sources, _BY_SHAPE]], _NOT_EMPTY] = Field(
        description="Keys to try in turn. The first that the request holds in full is used."
    )


class Jwt(Section):
    secret: Annotated[str, matching(r"(?s).{32,}", "at least 32 characters: a shorter one can be guessed")] | None = (
        setting(None, "The shared secret of HS256, HS384 or HS512 tokens.")
    )
    public_key_file: File | None = setting(None, "A PEM public key or certificate: RSA, EC or EdDSA.")
    jwks_url: HttpUrl | None = setting(None, "Where the issuer publishes its keys.")
    claim: Text = setting("sub", "The claim that names the caller.")
    issuer: Text | None = setting(None, "If set, `iss` must equal it.")
    audience: Text | None = setting(None, "If set, `aud` must hold it.")

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if [self.secret, self.public_key_file, self.jwks_url].count(None) != 2:
            raise ValueError("give exactly one of secret, public_key_file and jwks_url")
        if self.secret and "-----BEGIN" in self.secret:
            raise ValueError("secret holds a PEM key: put that in a file, and name it in public_key_file")
        if self.public_key_file:
            certificates.public_key(self.public_key_file)
        return self


class JwtCaller(Section):
    jwt: Jwt = Field(description="Verifies the bearer token in `Authorization`.")


class Ignore(Section):
    ignore: Annotated[list[Annotated[str, checked(parse_pointer)]], listed(str)] = Field(
        description="JSON pointers to members that may differ between attempts."
    )


def _caller(value: str) -> str:
    if value.lower() in ("credentials", "none"):
        return value.lower()
    try:
        parse_field(value)
    except ValueError as error:
        raise ValueError(f"{error}{suggest(value, ['credentials', 'none'])}") from None
    return value


def _status(value: str) -> str:
    parse_entry(value.lower())
    return value.lower()


def _some_methods(methods: list[str]) -> list[str]:
    if not methods:
        raise ValueError("is empty: to protect nothing, write `mode: off`")
    return methods


Key = Annotated[Annotated[Source, _VALUE] | Sources | Annotated[FirstOf, _MAPPING], _BY_SHAPE]
Caller = Annotated[
    Annotated[str, parsed(_caller), _VALUE]
    | Annotated[list[Annotated[str, checked(parse_field)]], _NOT_EMPTY, _LIST]
    | Annotated[JwtCaller, _MAPPING],
    _BY_SHAPE,
]
Fingerprint = Annotated[Annotated[str, one_of("request", "none"), _VALUE] | Annotated[Ignore, _MAPPING], _BY_SHAPE]
Status = Annotated[str, parsed(_status, {"type": ["string", "integer"]})]

# Each of these comes from a framework or an edge before any handler has run.
_DID_NOT_ACT = [
    "307+same-path",
    "308",
    "401",
    "403",
    "405",
    "408",
    "413",
    "415",
    "421",
    "425",
    "429",
    "503+retry-after",
]


class RuleSettings(Section):
    mode: Annotated[str, one_of("enforce", "observe", "off")] = setting(
        "enforce", "`observe` forwards everything and counts what `enforce` would have done. `off` only forwards."
    )
    methods: Annotated[list[Method], listed(str), AfterValidator(_some_methods)] = setting(
        ["POST", "PATCH"], "The methods to protect. Others pass through."
    )
    key: Key = setting(
        "header:Idempotency-Key",
        "`header:Name`, `json:/pointer`, `form:name`, `query:name`, `content`, a list (joined) or `first_of`.",
    )
    require_key: Flag = setting(False, "Refuse a request with no key, instead of passing it through.")
    caller: Caller = setting(
        "credentials",
        "Who gets a replay: `credentials`, `none`, `header:Name`, `cookie:name`, a list of those two, or `jwt`.",
    )
    fingerprint: Fingerprint = setting(
        "request", "What a duplicate must repeat: `request`, `none`, or `{ignore: [/json/pointer]}`."
    )
    ttl: Duration = setting("24h", "How long a response is kept, from completion. After it, the key runs again.")
    unknown_ttl: Duration = setting("30d", "How long an unknown key is held.")
    replay: Annotated[str, one_of("response", "status")] = setting(
        "response", "`status` stores and replays no headers and no body."
    )
    wait: Annotated[float, duration("0s")] = setting(
        "10s", "How long a duplicate waits for the first request. `0s` answers 409 at once."
    )
    timeout: Duration = setting("60s", "Answer 504 if no response has begun by then. A keyed request runs on.")
    give_up_after: Duration = setting(
        "10m", "Hang up on an upstream that is silent this long. Its key is then unknown."
    )
    release_on: Annotated[list[Status], listed(Status)] = setting(
        _DID_NOT_ACT,
        "Statuses by which the upstream says that it did not act. They free the key. Classes (`4xx`) work too.",
    )
    on_unknown: Annotated[str, one_of("hold", "retry")] = setting(
        "hold", "`retry` lets a duplicate run an unknown key again, which may act twice."
    )
    on_store_error: Annotated[str, one_of("reject", "forward")] = setting(
        "reject", "`forward` sends the request with no record, so a retry runs again."
    )
    max_request_size: Annotated[int, size("1B", "4GiB")] = setting("32MiB", "The largest body of a keyed request.")
    max_response_size: Annotated[int, size("0B", "256MiB")] = setting(
        "8MiB", "The largest body that is stored. Duplicates of a larger response get 410."
    )
