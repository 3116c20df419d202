"""The `settle` and `labels` settings."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, model_validator

from gateway.config.values import (
    BY_SHAPE,
    MAPPING,
    VALUE,
    Duration,
    Endpoint,
    Section,
    Text,
    check_endpoint,
    checked,
    matching,
    one_of,
    setting,
    whole,
)
from gateway.core.identity.documents import parse_pointer
from gateway.core.identity.labels import parse_label, placeholders, without_placeholders

_MAX_LABELS = 8


def _template(text: str) -> None:
    if not placeholders(text):
        raise ValueError("needs a placeholder that names the operation, as in /orders?reference={json:/reference}")
    if "{" in urlsplit(text).netloc or set("{}") & set(without_placeholders(text)):
        raise ValueError("may have placeholders only in its path and query, each in one pair of braces")
    check_endpoint(without_placeholders(text))


def _pointers(match: dict[str, str]) -> dict[str, str]:
    if not match:
        raise ValueError("is empty: to check nothing, write `match: none`")
    for pointer in match:
        parse_pointer(pointer)
    return match


Values = dict[str, Annotated[str, checked(parse_label)]]
Match = Annotated[
    Annotated[str, one_of("none"), VALUE] | Annotated[Values, AfterValidator(_pointers), MAPPING], BY_SHAPE
]


class SettleSettings(Section):
    fence: Endpoint | None = setting(None, "The API's settling endpoint: a path on the route's upstream, or a URL.")
    token: Annotated[str, matching(r"[!-~]+", "visible ASCII, with no space or line break")] | None = setting(
        None, "The bearer token that the fence wants."
    )
    name: Text | None = setting(None, "Names the fence's database. By default, the route's name.")
    lookup: Annotated[str, checked(_template)] | None = setting(
        None, "A GET that finds the operation, with placeholders such as `{json:/reference}`, `{path:id}` or `{key}`."
    )
    result: Annotated[str, checked(parse_pointer)] | None = setting(
        None, "Where the look-up's answer has the response to give. By default, all of it."
    )
    match: Match | None = setting(
        None,
        "Which fields of the result must have the request's values, or `none`. "
        "By default, those named as the look-up's query parameters.",
    )
    status: Annotated[int, whole(200, 599)] = setting(200, "The status to give with it.")
    release_after: Duration | None = setting(
        None,
        "Release a key that has been unknown this long, if the look-up still finds nothing. "
        "Set it only if your API never takes longer to act.",
    )
    attempts: Annotated[int, whole(1, 10)] = setting(
        2,
        "How many times a request is [sent in all](riding-out.md#requests-that-were-in-flight), "
        "if each attempt is lost and proves not to have acted.",
    )

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.fence) == bool(self.lookup):
            raise ValueError("give exactly one of fence and lookup")
        form, others = (
            ("fence", {"result", "match", "status", "release_after"}) if self.fence else ("lookup", {"token", "name"})
        )
        if stray := sorted(others & self.model_fields_set):
            raise ValueError(f"{stray[0]} does not go with {form}")
        if self.lookup and self.match is None and all(one.kind == "path" for one in placeholders(self.lookup)):
            raise ValueError(
                "what a request's path names may have been there before it, so say what shows that it acted, as in "
                '`match: {/state: "json:/state"}`, or write `match: none` if finding anything is enough'
            )
        if self.fence and not self.token:
            raise ValueError("a fence needs a token, or anyone who reaches it could shut requests out")
        return self


def _few(labels: dict[str, str]) -> dict[str, str]:
    if len(labels) > _MAX_LABELS:
        raise ValueError(f"may have at most {_MAX_LABELS} names")
    for name in labels:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
            raise ValueError(f"{name!r} is not a label's name: use 1 to 64 letters, digits and _ . -")
    return labels


Settle = Annotated[Annotated[str, one_of("off"), VALUE] | Annotated[SettleSettings, MAPPING], BY_SHAPE]
Labels = Annotated[Values, AfterValidator(_few)]
