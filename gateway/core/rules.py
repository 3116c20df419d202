"""A route's effective settings. Times are in seconds and sizes in bytes."""

from dataclasses import dataclass

from gateway.core.callers.rule import CallerRule
from gateway.core.identity.fingerprint import IdentityRule
from gateway.core.outcomes import OutcomeRules
from gateway.core.settling import FenceRule, LookupRule
from gateway.core.templates import Template


@dataclass(frozen=True, slots=True)
class Rules:
    route: str
    path: str  # as written
    host: bytes | None
    version: str  # it changes with any of the route's settings, and with `trusted_proxies`
    mode: str
    webhook: str | None  # the name of its preset, if that is for a webhook
    methods: frozenset[str]
    identity: IdentityRule
    require_key: bool
    caller: CallerRule
    ttl: float
    unknown_ttl: float
    content_ttl: float | None  # in place of both, for a key that is made from content
    keep_delivered: float | None  # None if a delivered result is kept like any other
    status_only: bool
    wait: float
    timeout: float
    give_up_after: float
    reconnect_for: float
    attempts: int  # under `settle`
    resend_reads: bool
    outcomes: OutcomeRules
    release_on: tuple[str, ...]  # as it could be written, for advice that adds to it
    fingerprint: dict[str, object]  # likewise
    empty_body: str  # never hide_key where the API needs the key
    empty_body_stated: bool
    retry_unknown: bool
    forward_on_store_error: bool
    max_request_size: int
    max_response_size: int
    settle: FenceRule | LookupRule | None
    errors: dict[str, Template]  # by the gateway's code
    secure: bool  # its upstream is reached over TLS
    prefix: tuple[bytes, ...]  # the path of its upstream's URL
    reserved: frozenset[tuple[bytes, ...]]  # the paths of all fences, which no client may reach

    @property
    def patience(self) -> float:
        """How long a key may wait to be settled before a person is needed."""
        release_after = self.settle.release_after if isinstance(self.settle, LookupRule) else None
        return max(self.give_up_after, release_after or 0)

    @property
    def note_ttl(self) -> float:
        """A note must outlast the result that it is about, which may still be running."""
        return self.give_up_after + (self.content_ttl or self.ttl)

    @property
    def max_described_size(self) -> int:
        """Of an answer that holds a response, with room for base64 and for what surrounds it."""
        return 2 * self.max_response_size + 1024 * 1024
