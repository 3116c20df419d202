"""Every setting, with its default."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from gateway.config import certificates
from gateway.config.presets import PRESETS, WEBHOOKS
from gateway.config.rule_schema import RuleSettings
from gateway.config.store_url import PostgresUrl, RedisUrl, parse_store_url, with_password_file
from gateway.config.upstream_schema import Upstream
from gateway.config.values import (
    HOST,
    NOT_EMPTY,
    Duration,
    EncryptionKey,
    File,
    Flag,
    ListenAddress,
    Network,
    Section,
    Text,
    checked,
    duration,
    listed,
    matching,
    one_of,
    setting,
    size,
    whole,
)
from gateway.core.routing.patterns import parse_pattern

DEFAULT_NAMESPACE = "oncegate"


class TlsSettings(Section):
    cert_file: File = Field(description="The PEM certificate chain of `listen`. Without `tls`, it serves plain HTTP.")
    key_file: File | None = setting(None, "Its private key, unless `cert_file` holds it.")

    @model_validator(mode="after")
    def _certificates(self) -> Self:
        certificates.server_context(self.cert_file, self.key_file)
        return self


class Limits(Section):
    header_timeout: Duration = setting("10s", "The time that a client has for a request's headers.")
    body_timeout: Duration = setting("60s", "How long a client may stall, sending a body or reading one.")
    min_body_rate: Annotated[int, size("0B", "1GiB")] = setting(
        "100B",
        "The bytes a second at which a body must arrive, on average. A client that is behind by more than "
        "`body_timeout` is cut off. `0B` turns this off.",
    )
    max_upload_disk: Annotated[int, size("1MiB", "1000GiB")] = setting(
        "4GiB", "What a worker's keyed bodies may take of `TMPDIR`. They never take over half of its free space."
    )
    keep_alive: Duration = setting(
        "75s", "How long an idle client connection stays. Keep it above the load balancer's."
    )
    max_header_size: Annotated[int, size("1KiB", "1MiB")] = setting("64KiB", "The request line and headers together.")
    max_in_flight: Annotated[int, whole(1, 1_000_000)] = setting(
        10000, "How many requests a worker takes at once, apart from open streams. Further ones get `overloaded`."
    )
    max_streams: Annotated[int, whole(1, 1_000_000)] = setting(
        10000, "Open event streams and WebSockets in one worker. Past it, a GET that opens one gets `overloaded`."
    )
    drain: Annotated[float, duration("0s")] = setting("75s", "How long a stopping gateway works on what it has begun.")


class AdminSettings(Section):
    listen: ListenAddress = setting("127.0.0.1:8081", "Serves health, metrics, the console, keys and reload.")
    token: Annotated[str, matching(r"[!-~]*", "visible ASCII, with no space or line break")] | None = setting(
        None, "The bearer token of `/keys` and `/reload`. Without one, they are off."
    )


class StoreSettings(Section):
    url: Annotated[str, checked(parse_store_url)] = setting(
        "sqlite:///oncegate.db",
        "Or `postgresql://`, `redis://`, `rediss://`, `redis+sentinel://`, `redis+cluster://`. "
        "The default is only for [a trial](stores.md#naming-the-store).",
    )
    password_file: File | None = setting(
        None, "A file that holds the store's password. It is read for each new connection, so the password can change."
    )
    namespace: Annotated[str, matching(r"[A-Za-z0-9_.:-]{1,64}", "1 to 64 letters, digits and _ . : -")] = setting(
        DEFAULT_NAMESPACE, "Gateways with the same namespace share their keys."
    )
    new_namespace: Flag = setting(False, "Begin an empty namespace, though the store has keys in `oncegate`.")
    lease: Annotated[float, duration("100ms", "1h")] = setting(
        "10s", "How long a running key's lease lasts. A dead gateway's keys become unknown within 1.5 times this."
    )
    timeout: Annotated[float, duration("10ms", "1m")] = setting("2s", "The longest wait for one store operation.")
    allow_volatile: Flag = setting(False, "Accept a store that can lose keys in a restart or a power cut.")
    allow_eviction: Flag = setting(False, "Accept a Redis that evicts keys when it is full.")
    min_replicas: Annotated[int | str, whole(0, 100, "auto")] = setting(
        "auto", "Redis replicas that must confirm a write. `auto` [depends on the URL](stores.md#replicas)."
    )
    encryption_keys: Annotated[list[EncryptionKey], listed(str)] = setting(
        [], "32 bytes each, in base64. The first encrypts responses; all decrypt."
    )

    @cached_property
    def location(self) -> Path | RedisUrl | PostgresUrl:
        location = parse_store_url(self.url)
        return with_password_file(location, self.password_file) if self.password_file else location

    @field_validator("password_file")
    @classmethod
    def _fits_the_url(cls, file: Path | None, info: ValidationInfo) -> Path | None:
        if file and "url" in info.data:
            with_password_file(parse_store_url(info.data["url"]), file)
        return file


Name = Annotated[str, matching(r"[^\x00-\x1f\x7f]{1,100}", "1 to 100 characters on one line")]


class RouteSettings(RuleSettings):
    name: Name | None = setting(None, "The label in metrics and logs. By default, the host and path as written here.")
    path: Annotated[str, checked(parse_pattern)] = Field(
        description="`{name}` matches one segment or a part of one, and a final `/**` any rest."
    )
    host: Annotated[str, matching(HOST, "one host name, with no scheme, port or wildcard")] | None = setting(
        None, "Match only this host name."
    )
    preset: Annotated[str, one_of(*PRESETS)] | None = setting(
        None, "Settings for a webhook sender, or for an [MCP server](agents.md)."
    )
    tools: Annotated[list[Text], listed(str), NOT_EMPTY] | None = setting(
        None, "Under `preset: mcp`, the tools that must not run twice. A `*` in a name stands for any text."
    )
    upstream: Upstream | None = setting(None, "Another upstream, in the same form as the top-level one.")

    @property
    def host_name(self) -> str | None:
        return self.host and self.host.lower().rstrip(".")

    @property
    def webhook(self) -> str | None:
        return self.preset if self.preset in WEBHOOKS else None

    @property
    def label(self) -> str:
        return self.name or (self.host_name or "") + self.path


class Settings(Section):
    name: Name | None = setting(None, "What the console calls this gateway. By default, the host's name.")
    listen: ListenAddress = setting("127.0.0.1:8080", "Where clients connect. Port 0 picks a free one.")
    workers: Annotated[int, whole(1, 256)] = setting(1, "Processes that serve requests. Each uses up to one core.")
    upstream: Upstream = Field(description="The API behind the gateway.")
    trusted_proxies: Annotated[list[Network], listed(str)] = setting(
        [], "Addresses or networks whose `X-Forwarded-*` and `Forwarded` headers are kept."
    )
    tls: TlsSettings | None = setting(None, "TLS on the listener.")
    limits: Limits = setting({}, "Limits on clients.")
    admin: AdminSettings = setting({}, "The admin port.")
    store: StoreSettings = setting({}, "Where records are kept.")
    defaults: RuleSettings = setting({}, "Rules for every request. A route overrides any of them.")
    routes: list[RouteSettings] = setting([], "The first match wins. No match means the defaults.")


def json_schema() -> dict[str, Any]:
    schema = Settings.model_json_schema()
    del schema["required"]  # a flag or a variable may give the upstream
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "Oncegate configuration"}
