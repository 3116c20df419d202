"""Tries a fence from outside, with real writes. Each trial raises Wrong for what it finds."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

import msgspec
from msgspec import structs

from gateway.core.facts import fenced_by
from gateway.core.http.forwarding import Delivery
from gateway.core.http.headers import Headers, values_of, without
from gateway.core.http.request import Request
from gateway.core.identity.content import Content
from gateway.core.identity.fingerprint import identify
from gateway.core.problems import Problem
from gateway.core.records import Meta
from gateway.core.settling import FenceRule, NotActed, SuppliedResponse
from gateway.engine.settling.asking import Fence, Unanswered
from gateway.http.client.exchange import Exchange, ResponseCut
from gateway.proxy.route_table import Route

RACES = 60
_PATIENCE = 30.0
_ONE_TRANSACTION = (
    "Insert the attempt's id under a unique index, in the same transaction as the work, and let no commit or rollback "
    "of the handler's part the two."
)
_SHUT_OUT = (
    "The fence must insert the id as not acted, and commit that. A request whose id is there already must do nothing, "
    "and answer 409 with Oncegate-Outcome: unknown."
)
_READ_AFRESH = "After its insert the fence must commit, and then read the row in a new statement on the primary."


class Wrong(Exception):
    """What was seen, what it would do in production, and what to change."""


class NotTried(Exception):
    pass


class _Sent(NamedTuple):
    status: int  # 0 if no whole response came
    headers: Headers
    body: bytes
    gateway_headers: dict[bytes, bytes]

    @property
    def succeeded(self) -> bool:
        return 200 <= self.status < 300 and self.gateway_headers.get(b"oncegate-outcome", b"acted") == b"acted"

    @property
    def shut_out(self) -> bool:
        return self.status == 409 and self.gateway_headers.get(b"oncegate-outcome") == b"unknown"

    def __str__(self) -> str:
        return f"status {self.status}" if self.status else "no whole response"


class _Attempt(NamedTuple):
    id: str
    request: Request
    body: bytes
    meta: Meta


class Trials:
    def __init__(self, route: Route, sample: Callable[[], tuple[Request, bytes]], unfenced_path: str | None) -> None:
        """`sample` makes a request with values of its own."""
        assert isinstance(route.rules.settle, FenceRule)
        self._route, self._rule, self._sample, self._unfenced_path = route, route.rules.settle, sample, unfenced_path
        self._seconds = 0.0  # that a request takes
        self.acted: set[str] = set()  # by the fence's word

    @property
    def all(self) -> dict[str, Callable[[], Awaitable[None]]]:
        """The others need the first to pass."""
        return {
            "A plain attempt succeeds, and echoes its id": self._plain,
            "The fence then gives its response": self._response,
            "An attempt that is settled first is shut out": self._settled_first,
            "The same attempt runs once if it comes twice": self._twice,
            f"Settling that races the request agrees with it, {RACES} times": self._races,
            "A client that hangs up leaves one lasting answer": self._hanging_up,
            "A request that fails has not acted": self._failing,
            "A wrong token is refused": self._wrong_token,
            "A path that isn't fenced gets 404": self._unfenced,
        }

    async def _plain(self) -> None:
        attempt, started = self._new(), monotonic()
        sent = await self._send(attempt)
        self._seconds = monotonic() - started
        if not sent.succeeded:
            raise Wrong(
                f"The sample request got {sent}{': ' * bool(sent.body)}{sent.body[:200].decode(errors='replace')}",
                "Nothing more can be tried.",
                "Give a request that succeeds each time, with its credentials. Write {uuid} where a value must be new.",
            )
        self.acted.add(attempt.id)
        if sent.gateway_headers.get(b"oncegate-attempt") != attempt.id.encode():
            raise Wrong(
                "The response did not repeat the Oncegate-Attempt header.",
                "The gateway would mark the route, and release none of its keys.",
                "Put this handler inside the fence, and have the fence copy that header to the response. The shipped "
                "fences leave it out if the handler works on a pool or a thread of its own, or not at all.",
            )

    async def _response(self) -> None:
        for _ in range(3):  # a handler may take another way once its customer exists
            attempt = self._new()
            sent = await self._send(attempt)
            answer = await self._agrees(attempt, sent)
            if not isinstance(answer, SuppliedResponse):
                raise Wrong(
                    f"The sample request got {sent} when it was sent again.",
                    "Little more can be tried.",
                    "Write {uuid} in it where a value must be new each time.",
                )
            if differs := _difference(answer, sent):
                raise Wrong(
                    f"The fence's response has {differs}.",
                    "A client whose connection was lost would not get the response of its request.",
                    "Save the status, each header on a line of its own and the body in the attempt's row.",
                )

    async def _settled_first(self) -> None:
        attempt = self._new()
        if isinstance(await self._ask(attempt), SuppliedResponse):
            raise Wrong(
                "The fence says that an attempt acted which was never sent.",
                "A request that was lost on its way would be reported as done.",
                "Answer acted: false unless the attempt's own row says otherwise.",
            )
        if not (sent := await self._send(attempt)).shut_out:
            raise Wrong(
                f"The fence said that an attempt had not acted, and its request then got {sent}.",
                "A request that arrives late would act after its retry, and so twice.",
                _SHUT_OUT,
            )
        await self._lasts(attempt, NotActed.SURELY)

    async def _twice(self) -> None:
        for at_once in (False, True, True, True):
            attempt = self._new()
            again = self._new()._replace(id=attempt.id)  # so that no unique index of the API's own hides a second run
            sending = [self._send(attempt), self._send(again)]
            sent = await asyncio.gather(*sending) if at_once else [await one for one in sending]
            if not any(one.shut_out for one in sent) or not any(one.succeeded for one in sent):
                raise Wrong(
                    f"One attempt was sent twice{' at once' * at_once}, and got {sent[0]} and {sent[1]}.",
                    "A proxy that resends a request would run it twice, or its key would get the wrong answer.",
                    _SHUT_OUT,
                )
            await self._agrees(attempt, next(one for one in sent if one.succeeded))

    async def _races(self) -> None:
        """The question moves to the instant of the request's insert, and strays from there over its transaction."""
        delay = 0.0
        for number in range(RACES):
            attempt = self._new()
            sending = asyncio.create_task(self._send(attempt))
            await asyncio.sleep(delay + self._seconds * (number % 6) / 6 * (number % 2))
            try:
                answer = await self._ask(attempt, advice=_READ_AFRESH)
            finally:
                sent = await sending
            self._agree(answer, sent, racing=True)
            await self._lasts(attempt, answer)
            if not number % 2:
                delay = max(delay + self._seconds / 8 * (-1 if isinstance(answer, SuppliedResponse) else 1), 0)

    async def _hanging_up(self) -> None:
        for share in (0, 0.25, 0.5, 0.75):
            attempt = self._new()
            await self._send(attempt, hang_up_after=self._seconds * share)
            answer = await self._ask(attempt, advice=_READ_AFRESH)
            await asyncio.sleep(2 * self._seconds)
            await self._lasts(attempt, answer)
        attempt = self._new()
        if len(attempt.body) > 1:
            await self._send(attempt, hang_up_after=0.2 + self._seconds, cut=True)
            answer = await self._ask(attempt)
            if isinstance(answer, SuppliedResponse) and not answer.status:
                raise _acted_without_work("whose body never arrived")

    async def _failing(self) -> None:
        """Requests that few handlers can act on. A 400 or the like may be saved as any other response is."""
        broken, stranger = self._new(), self._new()
        anonymous = without(stranger.request.headers, {b"authorization", b"cookie", b"x-api-key"})
        for attempt in (
            broken._replace(body=b"{}"),
            stranger._replace(request=replace(stranger.request, headers=anonymous)),
        ):
            sent = await self._send(attempt)
            answer = await self._ask(attempt)
            if sent.succeeded:
                self._agree(answer, sent)
            elif isinstance(answer, SuppliedResponse):
                said = sent.gateway_headers.get(b"oncegate-outcome") == b"acted"
                if (sent.status >= 500 or sent.status in (401, 403, 429)) and not said:
                    raise _acted_without_work(f"which got {sent}")

    async def _wrong_token(self) -> None:
        attempt = self._new()
        for token in (self._rule.token + "x", "x" + self._rule.token[1:-1], ""):
            try:
                await self._fence(token).ask_now(attempt.id, attempt.meta)
            except Unanswered as error:
                if error.status not in (0, 200) or not token:
                    continue
            raise Wrong(
                "The fence did not refuse a wrong token.",
                "Anyone who reaches it could read saved responses.",
                "Compare the whole Authorization header with the token first, and answer 401.",
            )
        sent = await self._send(attempt)
        if sent.shut_out:
            raise Wrong(
                "A question with a wrong token shut its attempt out.",
                "Anyone who reaches the fence could fill its table.",
                "Check the token before the insert.",
            )
        await self._agrees(attempt, sent)

    async def _unfenced(self) -> None:
        if not self._unfenced_path:
            raise NotTried("the config fences every path")
        attempt = self._new()
        try:
            await self._fence(self._rule.token).ask_now(
                attempt.id, structs.replace(attempt.meta, path=self._unfenced_path)
            )
        except Unanswered as error:
            if error.status == 404:
                return
        raise Wrong(
            f"The fence did not answer 404 about {self._unfenced_path}.",
            "If a route ever covered a handler outside the fence, a request whose response was lost would run twice.",
            "Have the fence answer only for the paths whose handlers it wraps.",
        )

    # What must hold of every attempt

    async def _agrees(self, attempt: _Attempt, sent: _Sent) -> SuppliedResponse | NotActed:
        self._agree(answer := await self._ask(attempt), sent)
        return answer

    def _agree(self, answer: SuppliedResponse | NotActed, sent: _Sent, *, racing: bool = False) -> None:
        if sent.succeeded and not isinstance(answer, SuppliedResponse):
            raise Wrong(
                f"A request got {sent}, and the fence says that it did not act.",
                "If that response were lost, the request would run twice.",
                f"{_SHUT_OUT} {_READ_AFRESH}" if racing else f"{_ONE_TRANSACTION} Commit before responding.",
            )
        if sent.shut_out and isinstance(answer, SuppliedResponse):
            raise _acted_without_work("which was shut out")

    async def _lasts(self, attempt: _Attempt, first: SuppliedResponse | NotActed) -> None:
        later = await self._ask(attempt)
        if isinstance(first, SuppliedResponse) and isinstance(later, SuppliedResponse) and later != first:
            raise Wrong(
                "The fence said that an attempt had acted before it had that attempt's response.",
                "If the API died then, its client would be told of work that may never have been committed.",
                f"{_ONE_TRANSACTION} Save the response in that transaction too.",
            )
        if later != first:
            raise Wrong(
                f"The fence said that an attempt had {'not ' * isinstance(later, SuppliedResponse)}acted, "
                "and then the opposite.",
                "The gateway acts on the first answer, so a request would run twice, or be lost.",
                f"{_SHUT_OUT} {_READ_AFRESH}",
            )

    # Requests and questions

    def _new(self) -> _Attempt:
        (request, body), rules = self._sample(), self._route.rules
        try:
            identity = identify(rules.identity, request, Content(request, body))
        except Problem:
            identity = None
        key, labels = (identity.key, identity.labels or {}) if identity else ("", {})
        meta = Meta(key, rules.route, request.method, request.path.decode("latin-1"), request.id, 0, labels=labels)
        meta.fenced = fenced_by(self._rule, request)
        return _Attempt(os.urandom(12).hex(), request, body, meta)

    def _fence(self, token: str) -> Fence:
        fence = self._route.fences.find(self._new().meta)
        assert fence
        return fence if token == self._rule.token else fence.with_token(token)

    async def _ask(self, attempt: _Attempt, advice: str = "") -> SuppliedResponse | NotActed:
        try:
            answer = await self._fence(self._rule.token).ask_now(attempt.id, attempt.meta)
        except Unanswered as error:
            known = {401: "Check settle.token.", 403: "Check settle.token, and any CSRF protection."}
            known[404] = "Check settle.fence, and that the fence covers this path."
            raise Wrong(
                f"The fence gave no usable answer: {error}.",
                "Such a key would stay unknown.",
                known.get(error.status) or advice or "Look at the API's log.",
            ) from None
        if isinstance(answer, SuppliedResponse) and answer.status < 300:
            self.acted.add(attempt.id)
        return answer

    async def _send(self, attempt: _Attempt, *, hang_up_after: float | None = None, cut: bool = False) -> _Sent:
        async def first_half() -> AsyncIterator[bytes]:
            yield attempt.body[: len(attempt.body) // 2]
            await asyncio.Event().wait()

        upstream, request = self._route.upstream, attempt.request
        request = replace(request, headers=without(request.headers, {b"content-length", b"accept-encoding"}))
        extra = b"Content-Length: %d\r\nOncegate-Attempt: %b\r\n" % (len(attempt.body), attempt.id.encode())
        exchange, body = Exchange(upstream.head_for(request, extra), first_half() if cut else attempt.body), b""
        try:
            with contextlib.suppress(TimeoutError, ResponseCut):
                async with asyncio.timeout(_PATIENCE if hang_up_after is None else hang_up_after + 0.002):
                    if await upstream.send(exchange, _PATIENCE) is Delivery.ANSWERED:
                        while chunk := await exchange.read(_PATIENCE):
                            body += chunk
                        return _Sent(exchange.status, exchange.headers, body, exchange.gateway_headers)
            return _Sent(0, [], exchange.failure.encode(), {})
        finally:
            exchange.abort()


def _acted_without_work(which: str) -> Wrong:
    return Wrong(
        f"The fence says that an attempt acted {which}.",
        "A request that failed would be reported as done, and never run.",
        f"{_ONE_TRANSACTION} Roll back before a 5xx, a 401, a 403 or a 429.",
    )


def _difference(saved: SuppliedResponse, sent: _Sent) -> str | None:
    """Layers outside the fence may add headers, so only those are compared that a client would miss."""
    if saved.status != sent.status:
        return f"the status {saved.status}, and not {sent.status}" if saved.status else "no status"
    if saved.body is not None and _by_value(saved.body) != _by_value(sent.body):
        return "another body"
    if values_of(saved.headers, b"location") != values_of(sent.headers, b"location"):
        return "another Location"
    if not set(values_of(saved.headers, b"set-cookie")) <= set(values_of(sent.headers, b"set-cookie")):
        return "other Set-Cookie lines"
    return None


def _by_value(body: bytes) -> object:
    try:
        return msgspec.json.decode(body)
    except ValueError:
        return body
