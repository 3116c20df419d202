"""The settings that `defaults` and each route share."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from gateway.config.caller_schema import Caller, FieldText
from gateway.config.error_schema import Errors
from gateway.config.presets import DID_NOT_ACT
from gateway.config.settle_schema import Labels, Settle
from gateway.config.values import (
    BY_SHAPE,
    LIST,
    MAPPING,
    NOT_EMPTY,
    VALUE,
    Duration,
    Flag,
    Method,
    Section,
    checked,
    duration,
    listed,
    matching,
    one_of,
    parsed,
    setting,
    size,
    whole,
)
from gateway.core.callers.rule import parse_field
from gateway.core.identity.content import parse_ignored
from gateway.core.identity.documents import parse_pointer
from gateway.core.identity.keys import GENERATED, MAX_LENGTH, parse_source
from gateway.core.outcomes import parse_entry, parse_statuses
from gateway.core.routing.patterns import parse_pattern

Source = Annotated[str, checked(parse_source)]
Sources = Annotated[list[Source], NOT_EMPTY, LIST]


def _is_generated(choice: str | list[str]) -> bool:
    return isinstance(choice, str) and choice.strip().lower() == GENERATED


Choice = Annotated[str, checked(lambda text: _is_generated(text) or parse_source(text)), VALUE]


class FirstOf(Section):
    first_of: Annotated[list[Annotated[Choice | Sources, BY_SHAPE]], NOT_EMPTY] = Field(
        description="Keys to try in turn. The first that the request holds in full is used. "
        "If the last is `generated`, [any other request gets a new key](riding-out.md#clients-that-send-no-key)."
    )

    @property
    def own(self) -> list[str | list[str]]:
        """Those that come from the request."""
        return self.first_of[:-1] if _is_generated(self.first_of[-1]) else self.first_of

    @model_validator(mode="after")
    def _generated_comes_last(self) -> Self:
        if not self.own or any(map(_is_generated, self.own)):
            parse_source(GENERATED)  # which says where it goes
        return self


class FingerprintSettings(Section):
    ignore: Annotated[list[Annotated[str, checked(parse_ignored)]], listed(str)] = setting(
        [],
        "What may differ between attempts: `/json/pointer` (`*` is each item or member), `query:name` or `form:name`.",
    )
    include: Annotated[list[FieldText], listed(str)] = setting(
        [], "Each `header:Name` or `cookie:name` that picks the operation, and so must not differ under any `caller`."
    )
    numbers: Annotated[str, one_of("written", "value")] = setting(
        "written", "`value` makes `1`, `1.0` and `1e0` equal in a JSON body, exactly and with no floating point."
    )


def _status(value: str) -> str:
    parse_entry(value.lower())
    return value.lower()


def _header(text: str) -> None:
    if parse_field(text).place != "header":
        raise ValueError("write header:Name")


def _some_methods(methods: list[str]) -> list[str]:
    if not methods:
        raise ValueError("is empty: to protect nothing, write `mode: off`")
    return methods


Key = Annotated[Annotated[Source, VALUE] | Sources | Annotated[FirstOf, MAPPING], BY_SHAPE]
Fingerprint = Annotated[
    Annotated[str, one_of("request", "none"), VALUE] | Annotated[FingerprintSettings, MAPPING], BY_SHAPE
]
_TEXT_OR_NUMBER = {"type": ["string", "integer"]}
Status = Annotated[str, parsed(_status, _TEXT_OR_NUMBER)]
MediaType = Annotated[str, matching(r"(?a)[\w.+-]+/(?:[\w.+-]+|[\w.+-]*\*)", "a media type, as in text/html or text/*")]


class ResponseRule(Section):
    status: Annotated[str, checked(lambda text: parse_statuses(text.lower()), _TEXT_OR_NUMBER)] = Field(
        description="The status, or a class of them."
    )
    pointer: Annotated[str, checked(parse_pointer)] | None = Field(
        default=None,
        alias="json",
        description="Where the response's JSON body must have a value; `*` is every item of a list. "
        "Only 64 KiB are looked into.",
    )
    in_: Annotated[list[Annotated[str, parsed(str, {"type": ["string", "number", "boolean"]})]], listed(str)] = Field(
        default=[], alias="in", description="The values that count. Without this, any value does."
    )
    redirect_to: Annotated[str, checked(parse_pattern)] | None = setting(
        None, "The path in the response's `Location`, written as a route's `path` is."
    )
    content_type: MediaType | None = setting(None, "The response's media type. A final `*` stands for any rest.")

    @model_validator(mode="after")
    def _one_condition(self) -> Self:
        if [self.pointer, self.redirect_to, self.content_type].count(None) != 2:
            raise ValueError("give exactly one of json, redirect_to and content_type")
        if self.in_ and not self.pointer:
            raise ValueError("`in` goes only with `json`")
        if self.redirect_to and not self.status.startswith("3"):
            raise ValueError("redirect_to needs a status from 300 to 399")
        return self


OutcomeEntry = Annotated[Annotated[Status, VALUE] | Annotated[ResponseRule, MAPPING], BY_SHAPE]
OutcomeEntries = Annotated[list[OutcomeEntry], listed(OutcomeEntry)]


class RuleSettings(Section):
    mode: Annotated[str, one_of("enforce", "observe", "off")] = setting(
        "enforce", "`observe` forwards everything and counts what `enforce` would have done. `off` only forwards."
    )
    methods: Annotated[list[Method], listed(str), AfterValidator(_some_methods)] = setting(
        ["POST", "PATCH"], "The methods to protect. Others pass through."
    )
    key: Key = setting(
        "header:Idempotency-Key",
        "Where the key is: `header:Name`, `json:/pointer`, `form:name`, `query:name`, `path:name` or `content`. "
        "A list of these makes one key of all their values, and `first_of` tries them in turn.",
    )
    protocol: Annotated[str, one_of("http", "json-rpc", "mcp")] = setting(
        "http",
        "Under [`json-rpc`](agents.md#json-rpc), a call's `id` may change between attempts. `preset: mcp` sets `mcp`.",
    )
    key_scope: Annotated[str, one_of("api", "endpoint")] = setting(
        "api",
        "Under `api`, a caller may use a header's key for only one request. "
        "Under `endpoint`, they may use it once on each method, host and path.",
    )
    max_key_length: Annotated[int, whole(1, 1024)] = setting(MAX_LENGTH, "A longer key gets `key_invalid`.")
    require_key: Flag = setting(False, "Refuse a request with no key, instead of passing it through.")
    caller: Caller = setting(
        "credentials",
        "Who gets a replay. Under `credentials`, it is [a request with the same headers and cookies](callers.md). "
        "It can also be `none`, `header:Name`, `cookie:name`, a list of headers and cookies, or a form from below.",
    )
    fingerprint: Fingerprint = setting(
        "request",
        "What a duplicate must repeat. `request` is [the whole request](requests.md#which-requests-are-the-same). "
        "Under `none`, its query and body may differ. The `fingerprint.` settings below adjust `request`.",
    )
    ttl: Duration = setting("24h", "How long a response is kept, from completion. After it, the key runs again.")
    unknown_ttl: Duration = setting("30d", "How long an unknown key is kept.")
    content_ttl: Duration | None = setting(
        None, "Takes the place of `ttl` and `unknown_ttl` for a key that is made from `content`."
    )
    keep_delivered: Annotated[float, duration("0s")] | None = setting(
        None,
        "For a key made from `content`: how long an equal request still counts as a retry after the result was "
        "[delivered](agents.md#keys-made-from-content). By default, as long as the key is kept.",
    )
    retry_count: Annotated[str, checked(_header)] | None = setting(
        None,
        "A `header:Name` in which an SDK counts its retries. Under a key from `content`, a request with 0 always runs.",
    )
    replay: Annotated[str, one_of("response", "status")] = setting(
        "response", "`status` stores and replays no headers and no body."
    )
    wait: Annotated[float, duration("0s")] = setting(
        "10s",
        "How long a duplicate waits for the first request, and any request for its key to be settled. "
        "With `0s`, a duplicate gets 409 at once.",
    )
    timeout: Duration = setting("60s", "Answer 504 if no response has begun by then. A keyed request runs on.")
    give_up_after: Duration = setting(
        "10m",
        "Hang up on an upstream that is silent this long, or that goes on sending this long after its client has left. "
        "Its key is then unknown.",
    )
    reconnect_for: Annotated[float, duration("0s", "10m")] = setting(
        "3s", "How long into an outage requests [wait for the upstream](riding-out.md) to accept connections again."
    )
    resend_reads: Flag = setting(
        False, "Send an unprotected GET, HEAD or OPTIONS once more if its connection is lost before any response."
    )
    release_on: OutcomeEntries = setting(
        DID_NOT_ACT.split(), "Responses by which the upstream says that it did not act. They free the key."
    )
    unknown_on: OutcomeEntries = setting(
        ["408", "502", "503", "504", "52x"], "Responses that may come while the handler runs on. The key is unknown."
    )
    on_unknown: Annotated[str, one_of("hold", "retry")] = setting(
        "hold", "`retry` lets a duplicate run an unknown key again, which may act twice."
    )
    empty_body: Annotated[str, one_of("hide_key", "chunked", "as_sent")] = setting(
        "hide_key",
        "How a keyed request [with no body](proxies.md#requests-with-no-body) is sent: "
        "`hide_key`, `chunked` or `as_sent`. "
        "If you don't set it, the gateway changes to `chunked` when it sees a proxy that needs that.",
    )
    settle: Settle = setting("off", "A `fence` or a `lookup`, by which unknown keys [settle themselves](settling.md).")
    labels: Labels = setting({}, "Up to 8 values to keep with a key, as in `{reference: json:/reference}`.")
    errors: Errors = setting({}, "The gateway's own answers [in the API's words](errors.md#your-own-format), by code.")
    on_store_error: Annotated[str, one_of("reject", "forward")] = setting(
        "reject", "`forward` sends the request with no record, so a retry runs again."
    )
    max_request_size: Annotated[int, size("1B", "4GiB")] = setting("32MiB", "The largest body of a keyed request.")
    max_response_size: Annotated[int, size("0B", "256MiB")] = setting(
        "8MiB", "The largest body that is stored. Duplicates of a larger response get 410."
    )

    @property
    def generates_keys(self) -> bool:
        return isinstance(self.key, FirstOf) and self.key.own != self.key.first_of
