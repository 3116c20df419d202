"""`caller: {auth: ...}`: the caller is who the API says."""

import asyncio
import logging
from collections import OrderedDict
from time import monotonic
from typing import NamedTuple
from urllib.parse import urljoin

import httpx
import msgspec

from gateway.config.caller_schema import Auth
from gateway.core.callers.on_behalf import own_headers
from gateway.core.callers.rule import API_CALLER, Caller, CallerRule, unverified
from gateway.core.digest import digest
from gateway.core.errors import messages
from gateway.core.http.headers import Headers, values_of
from gateway.core.http.request import Request
from gateway.core.identity import documents
from gateway.core.identity.keys import parse_source
from gateway.http.client.transport import Fetched, fetch
from gateway.http.client.upstream import Upstream
from gateway.telemetry.log import Throttled

_TIMEOUT = 5.0
_MAX_ANSWER = 1024 * 1024
# About 200 bytes each.
_MAX_CACHED = 50_000
_DENIALS = (401, 403, 301, 302, 303, 307, 308)


class _Denied(NamedTuple):
    status: int
    redirect: Headers  # its Location and cookies, if it has sent the caller elsewhere


class _Failed(NamedTuple):
    reason: str


class AuthCallers:
    def __init__(self, settings: Auth, rule: CallerRule, upstream: Upstream) -> None:
        self._rule = rule
        self._upstream = upstream
        self._url = httpx.URL(upstream.prefix + settings.url)
        self._source = parse_source(settings.id)
        self._keep_for = settings.cache
        # A token names one user for good. A session's cookie may name the next one who signs in.
        self._keeps_cookies = "cache" in settings.model_fields_set
        self._cache: OrderedDict[bytes, tuple[float, bytes]] = OrderedDict()  # oldest first
        self._asking: dict[bytes, asyncio.Task[bytes | _Denied | _Failed]] = {}
        self._errors = Throttled()

    async def identify(self, request: Request) -> Caller:
        headers = self._question(request)
        question = digest(sorted(headers, key=lambda header: header[0]))
        expires, name = self._cache.get(question, (0.0, b""))
        if monotonic() < expires:
            return self._rule.named(name, {API_CALLER.label: name}, request)
        if asks := question not in self._asking:
            self._asking[question] = asyncio.create_task(self._ask(question, headers))
        answer = await asyncio.shield(self._asking[question])
        if isinstance(answer, _Denied):
            problem = unverified(
                "The API does not know this caller",
                cause=f"{self._url.path} answered {answer.status} when it was asked who they are",
                advice="If they are signed in, check that `caller.auth.url` answers a GET with their credentials "
                "itself. A redirect counts as a refusal, even one that only adds a final slash",
            )
            # Guests ask the same question, and must not share a session.
            problem.to_sign_in = answer.redirect if asks else answer.redirect[:1]
            raise problem
        if isinstance(answer, _Failed):
            raise messages.auth_unavailable(
                "The API could not say who the caller is",
                cause=f"{self._url.path} could not be asked who they are: {answer.reason}",
                advice="Check that `caller.auth.url` answers a GET with a 2xx and the user's id at `caller.auth.id`",
            )
        return self._rule.named(answer, {API_CALLER.label: answer}, request)

    def _question(self, request: Request) -> Headers:
        return [
            (b"host", self._upstream.host_for(request.host_header)),
            *own_headers(request, self._rule),
            (b"accept", b"application/json"),
            (b"x-forwarded-method", request.method.encode()),
            (b"x-forwarded-uri", request.target),
        ]

    async def _ask(self, question: bytes, headers: Headers) -> bytes | _Denied | _Failed:
        asked_at = monotonic()
        try:
            asked = httpx.Request("GET", self._url, headers=headers)
            answer = await fetch(self._upstream, asked, seconds=_TIMEOUT, limit=_MAX_ANSWER)
            if answer.status in _DENIALS:
                return _Denied(answer.status, self._redirect_in(answer))
            name = digest(self._name_in(answer))
        except (httpx.HTTPError, ValueError) as error:
            self._errors.event("auth_error", f"Can't ask {self._url.path} who a caller is: {error}", logging.ERROR)
            return _Failed(str(error))
        finally:
            del self._asking[question]
        if not self._keeps_cookies and values_of(headers, b"cookie"):
            return name
        self._cache.pop(question, None)
        self._cache[question] = asked_at + self._keep_for, name
        while self._cache and (len(self._cache) > _MAX_CACHED or next(iter(self._cache.values()))[0] <= asked_at):
            self._cache.popitem(last=False)
        return name

    def _redirect_in(self, answer: Fetched) -> Headers:
        locations = values_of(answer.headers, b"location")
        if answer.status >= 400 or len(locations) != 1:
            return []
        location = urljoin(str(self._url), locations[0].decode("latin-1")).encode("latin-1")
        return [(b"Location", location), *((b"Set-Cookie", line) for line in values_of(answer.headers, b"set-cookie"))]

    def _name_in(self, answer: Fetched) -> bytes:
        if not 200 <= answer.status < 300:
            raise ValueError(f"status {answer.status}")
        name = b""
        if self._source.kind == "header":
            values = {value.strip() for header, value in answer.headers if header.lower() == self._source.field}
            name = values.pop() if len(values) == 1 else b""
        else:
            try:
                value = documents.lookup(documents.parse(answer.body)[0], self._source.pointer)
            except ValueError:
                raise ValueError("its answer is not JSON") from None
            if isinstance(value, str | msgspec.Raw):
                name = value.encode(errors="surrogatepass") if isinstance(value, str) else bytes(value)
        if not name.strip():
            raise ValueError(f"its answer has no single value at {self._source}")
        return name
