"""The gateway's own answers. core/errors/ has their words, and makes responses of them."""

from typing import NamedTuple, Self

import msgspec


class Kind(NamedTuple):
    status: int
    title: str
    retry: bool
    proxy_error: str = "http_request_error"  # from the RFC 9209 registry


KINDS = {
    "key_missing": Kind(400, "Idempotency key missing", False),
    "key_invalid": Kind(400, "Idempotency key invalid", False),
    "bad_request": Kind(400, "Malformed request", False),
    "caller_unverified": Kind(401, "Caller not verified", False, "http_request_denied"),
    "path_reserved": Kind(404, "Path reserved", False, "http_request_denied"),
    "request_timeout": Kind(408, "Request sent too slowly", True),
    "request_in_progress": Kind(409, "Request still in progress", True),
    "repeated_at_once": Kind(409, "Repeated at once", False),
    "response_not_stored": Kind(410, "Response not stored", False, "proxy_internal_response"),
    "request_too_large": Kind(413, "Request too large", False),
    "key_reused": Kind(422, "Idempotency key reused", False),
    "caller_changed": Kind(422, "Caller changed", False),
    "store_quota": Kind(429, "Too many new keys", True, "http_request_denied"),
    "headers_too_large": Kind(431, "Headers too large", False),
    "internal_error": Kind(500, "Gateway fault", False, "proxy_internal_error"),
    "upstream_unreachable": Kind(502, "Upstream unreachable", True, "destination_unavailable"),
    "outcome_unknown": Kind(502, "Outcome unknown", False, "http_response_incomplete"),
    "outcome_pending": Kind(503, "Outcome pending", True, "http_response_incomplete"),
    "store_unavailable": Kind(503, "Store unavailable", True, "proxy_internal_error"),
    "auth_unavailable": Kind(503, "Caller check unavailable", True, "proxy_internal_error"),
    "overloaded": Kind(503, "Gateway overloaded", True, "connection_limit_reached"),
    "upstream_timeout": Kind(504, "Upstream timed out", True, "http_response_timeout"),
}


class Diagnosis(msgspec.Struct, frozen=True, gc=False):
    """What the log, the report and the console tell the operator about a refusal. Its client sees none of it."""

    finding: str  # the error's code, or key_collision
    cause: str  # as in "12 got caller_unverified: their token had expired"
    advice: str  # it ends with the sentence that leads to the setting, if there is one
    setting: str | None = None  # from core/advice/lines.py
    differs: list[str] = []  # the fields by which it was taken for another caller's
    callers: list[str] = []  # the ids of the first caller and of this one, if they differ


class Problem(Exception):
    """A refusal. `detail` says what happened and what to do, and never shows an address."""

    def __init__(self, code: str, detail: str, retry: bool | None = None, original_status: int | None = None) -> None:
        super().__init__(code, detail, retry, original_status)  # all four, so that it pickles
        self.code = code
        self.detail = detail
        self.retry = KINDS[code].retry if retry is None else retry
        self.original_status = original_status
        self.to_sign_in: list[tuple[bytes, bytes]] = []  # the API's redirect to its login page, for a browser
        self.diagnosis: Diagnosis | None = None
        self.held_until = 0.0  # when an equal request would run again, in milliseconds, under a key made from content

    def because(self, diagnosis: Diagnosis | None) -> Self:
        self.diagnosis = diagnosis
        return self

    def detached(self) -> "Problem":
        """Drops its traceback and cause. Their frames would keep a request's body until the next collection."""
        self.__traceback__ = self.__context__ = None
        return self
