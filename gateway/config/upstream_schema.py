"""The `upstream` setting."""

import re
from functools import cached_property
from typing import Annotated, NamedTuple, Self
from urllib.parse import unquote, urlsplit

from pydantic import BeforeValidator, Field, model_validator

from gateway.config import certificates
from gateway.config.values import (
    BY_SHAPE,
    HOST,
    LIST,
    NOT_EMPTY,
    VALUE,
    File,
    Flag,
    Section,
    check_http_url,
    checked,
    duration,
    matching,
    setting,
)

_MAX_SOCKET_PATH = 107


class UpstreamUrl(NamedTuple):
    secure: bool
    host: str  # or the path of a Unix socket
    port: int | None  # None for a Unix socket
    authority: bytes  # as a Host header
    prefix: str


def parse_upstream_url(text: str) -> UpstreamUrl:
    """Its errors never quote the URL, which may hold a password."""
    if text.lower().startswith("unix:"):
        path = unquote(text[len("unix://") :])
        if not text.lower().startswith("unix:///") or not 1 < len(path.encode()) <= _MAX_SOCKET_PATH or "\0" in path:
            raise ValueError(f"write a socket as unix:///run/app.sock, with a path of at most {_MAX_SOCKET_PATH} bytes")
        return UpstreamUrl(secure=False, host=path, port=None, authority=b"localhost", prefix="")
    check_http_url(text)
    parts = urlsplit(text)
    if parts.query or parts.fragment or "@" in parts.netloc:
        raise ValueError("may have no query, fragment or user name: the upstream gets each client's own")
    if (not text.isascii() and not parts.path.isascii()) or {".", ".."} & set(unquote(parts.path).split("/")):
        raise ValueError("its path may hold no '.' or '..', and must be percent-encoded")
    name = (parts.hostname or "").encode("idna")
    secure = parts.scheme == "https"
    return UpstreamUrl(
        secure=secure,
        host=name.decode(),
        port=parts.port or (443 if secure else 80),
        authority=(b"[%b]" % name if b":" in name else name) + (b":%d" % parts.port if parts.port else b""),
        prefix=parts.path.rstrip("/"),
    )


def _split(value: object) -> object:
    """A flag or a variable lists URLs with commas."""
    several = isinstance(value, str) and re.split(r"\s*,\s*(?=(?i:https?|unix):)", value)
    return several if several and len(several) > 1 else tuple(value) if isinstance(value, list) else value


Url = Annotated[str, checked(parse_upstream_url)]
Urls = Annotated[Annotated[Url, VALUE] | Annotated[tuple[Url, ...], NOT_EMPTY, LIST], BY_SHAPE, BeforeValidator(_split)]


class HealthCheck(Section):
    path: Annotated[str, matching(r"/(?!/)[!\"$-~]*", "a path, as in /healthz")] = Field(
        description="An instance gets no requests while a GET of this fails, or gives a status of 400 or more."
    )
    every: Annotated[float, duration("50ms", "1h")] = setting("2s", "How often each worker asks each instance.")


class UpstreamSettings(Section):
    url: Urls = Field(
        description="The API: `http://`, `https://` or `unix:///path`, or a list of its instances. "
        "A path in the URL is put before each request's. `upstream: URL` is short for this."
    )
    health: HealthCheck | None = setting(
        None, "A health check. Without one, an instance is avoided only while it refuses connections."
    )
    ca_file: File | None = setting(None, "Trust these PEM certificates instead of the system's.")
    cert_file: File | None = setting(None, "A client certificate to show the upstream.")
    key_file: File | None = setting(None, "Its private key, unless `cert_file` holds it.")
    host_header: Annotated[str, matching(f"(?:{HOST})(?::[0-9]+)?", "preserve, upstream or a host name")] | None = (
        setting(None, "`preserve` (the default for http), `upstream` (the default for https), or a name to send.")
    )
    forwarded_headers: Flag = setting(
        True,
        "`false` sends no `X-Forwarded-*`, `Forwarded`, `X-Real-IP` or `Via`, for [someone else's API](outbound.md).",
    )
    keep_alive: Annotated[float, duration("0s")] = setting(
        "1s",
        "Reuse only connections idle for less than this. Keep it well under the upstream's own. `0s` never reuses.",
    )

    @cached_property
    def urls(self) -> tuple[UpstreamUrl, ...]:
        return tuple(dict.fromkeys(map(parse_upstream_url, [self.url] if isinstance(self.url, str) else self.url)))

    @property
    def shown(self) -> str:
        return self.url if isinstance(self.url, str) else ", ".join(self.url)

    @property
    def secure(self) -> bool:
        return self.urls[0].secure

    @property
    def fixed_host(self) -> bytes | None:
        named = self.host_header and self.host_header.lower() not in ("preserve", "upstream")
        return self.host_header.encode() if self.host_header and named else None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({(url.secure, url.prefix) for url in self.urls}) > 1:
            raise ValueError("the instances of one API must all have the same path, and all use https or none")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file")
        if self.ca_file or self.cert_file:
            if not self.secure:
                raise ValueError("ca_file and cert_file need an https:// url")
            certificates.client_context(self.ca_file, self.cert_file, self.key_file)
        return self


def _spelled_out(value: object) -> object:
    return value if isinstance(value, dict) else {"url": value}


Upstream = Annotated[
    UpstreamSettings, BeforeValidator(_spelled_out, json_schema_input_type=UpstreamSettings | str | list[str])
]
