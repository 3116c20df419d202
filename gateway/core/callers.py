"""Who sent a request, as far as a stored response is concerned."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import itemgetter

from gateway.core.digest import digest
from gateway.core.headers import TOKEN, cookies
from gateway.core.problems import Problem
from gateway.core.request import Request

_CREDENTIAL = re.compile(rb"auth|token|secret|session|key|jwt|cert|user|email|consumer|tenant|account|org")
# Load balancers and analytics change these between two attempts. Not all of _ga*: _gateway_session is a secret.
_VOLATILE_COOKIE = re.compile(rb"AWSALB\w*|__cf_bm|_ga(t|c|li|exp)?(_[\w.-]+)?")

_name = itemgetter(0)


@dataclass(frozen=True)
class CallerRule:
    kind: str  # credentials, none, fields or jwt
    fields: tuple[tuple[str, str], ...] = ()  # ("header" or "cookie", name), or ("claim", name) for jwt

    @cached_property
    def stated(self) -> bool:
        """Whether the rule says who the caller is, so that different callers are independent."""
        return self.kind != "credentials"

    @cached_property
    def _ordered(self) -> list[tuple[str, bytes]]:
        return sorted({(kind, (name.lower() if kind == "header" else name).encode()) for kind, name in self.fields})

    @cached_property
    def digest(self) -> bytes:
        return digest(self.kind, self._ordered)[:8]

    def require(self, request: Request) -> None:
        """Raises `caller_unverified` if the request lacks what the rule reads."""
        if self.kind == "jwt":
            bearer_token(request)
        elif self.kind == "fields":
            self.identify(request, frozenset())

    def identify(self, request: Request, key_headers: frozenset[bytes]) -> object:
        """What tells this caller from others. A `jwt` rule needs a verifier instead."""
        if self.kind == "credentials":
            return _credentials(request, key_headers)
        return [_stated(request, kind, name) for kind, name in self._ordered]


def parse_field(text: str) -> tuple[str, str]:
    kind, _, name = (part.strip() for part in text.partition(":"))
    if kind.lower() not in ("header", "cookie") or not TOKEN.fullmatch(name):
        raise ValueError(
            f"{text!r} is not a caller rule: use credentials, none, header:Name, cookie:name, "
            "a list of headers and cookies, or {jwt: ...}"
        )
    return kind.lower(), name


def bearer_token(request: Request) -> bytes:
    values = request.fields.get(b"authorization", [])
    scheme, _, token = values[0].strip().partition(b" ") if len(values) == 1 else (b"", b"", b"")
    if scheme.lower() != b"bearer":
        raise unverified("This route needs one Authorization header with a bearer token")
    return token.strip()


def unverified(reason: str, retry: bool = False) -> Problem:
    advice = "retry" if retry else "send a valid token"
    return Problem("caller_unverified", f"{reason}. This attempt was not run; {advice} with the same key.", retry)


@lru_cache(maxsize=256)
def _is_credential(name: bytes) -> bool:
    return bool(_CREDENTIAL.search(name)) and not name.endswith(b"user-agent")


def _credentials(request: Request, key_headers: frozenset[bytes]) -> object:
    fields = request.fields
    headers = [(name, fields[name]) for name in filter(_is_credential, fields) if name not in key_headers]
    headers.sort()
    if b"cookie" not in fields:
        return headers, ()
    jar = (cookie for cookie in cookies(fields[b"cookie"]) if not _VOLATILE_COOKIE.fullmatch(cookie[0]))
    return headers, sorted(jar, key=_name)  # by name only: the order of repeats can decide who logs in


def _stated(request: Request, kind: str, name: bytes) -> list[bytes]:
    if kind == "header":
        values = [value.strip() for value in request.fields.get(name, ())]
    else:
        values = [value for other, value in cookies(request.fields.get(b"cookie", ())) if other == name]
    if not any(values):
        raise Problem(
            "caller_unverified",
            f"This route identifies callers by the {kind} {name.decode()}, which is missing or empty. "
            "Nothing was run; send it.",
        )
    return values
