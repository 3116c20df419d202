"""Asks an API whether an attempt acted: its fence, without swamping one that has just come back, or its look-up."""

import asyncio
import contextlib
import dataclasses
import random
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import monotonic
from typing import NamedTuple

import httpx
import msgspec

from gateway.core.callers.on_behalf import own_headers
from gateway.core.facts import Facts
from gateway.core.http.request import host_name
from gateway.core.records import Meta
from gateway.core.rules import Rules
from gateway.core.settling import (
    FenceRule,
    LookupRule,
    NotActed,
    SuppliedResponse,
    read_ends_of_fence_answer,
    read_fence_answer,
    read_lookup_answer,
)
from gateway.http.client.transport import fetch
from gateway.http.client.upstream import Upstream
from gateway.telemetry.metrics import FenceTrouble

MAX_AT_ONCE = 8
# The fence waits for an open transaction. A question that has taken this long gives up its place, and waits on.
SLOW = 0.5
_TIMEOUT = 10.0
# Each open question holds a thread and a database connection of the API's.
_MAX_OPEN = 32
# One key's own trouble must not pause the others.
_FAILURES_BEFORE_PAUSE = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 4.0
# A key that is refused is asked about more often than this, so by then it has been settled by hand.
_REFUSAL_LASTS = 330.0


class Unanswered(Exception):
    """The question changed nothing. If `refused`, the API is up and would answer the same again."""

    def __init__(self, reason: str, *, refused: bool = False, status: int = 0, sent: bool = True) -> None:
        super().__init__(reason)
        self.refused = refused
        self.status = status
        self.sent = sent
        self.denied = status in (401, 403)


class Paused(Unanswered):
    """The question was not asked."""


class _Failure(NamedTuple):
    error: Unanswered
    at: float
    ask_again: Callable[[], Awaitable[object]]


class Pacer:
    """How fast one fence is asked. No key waits for the answer about another."""

    def __init__(self) -> None:
        self._at_once = 1  # it grows by one with each answer, and falls back after failures
        self._open = 0
        self._placed: set[object] = set()  # the open questions that are not slow yet
        self._queue: deque[asyncio.Future[None]] = deque()
        self._failures, self._last_failed = 0, ""
        self._paused_until = 0.0
        self.failure: _Failure | None = None  # of its last question
        self.back_at = 0.0  # when it last answered a question that it had failed at

    @property
    def paused(self) -> bool:
        return monotonic() < self._paused_until or self._open >= _MAX_OPEN

    @contextlib.asynccontextmanager
    async def place(self, attempt: str) -> AsyncIterator[None]:
        loop, question = asyncio.get_running_loop(), object()
        try:
            while len(self._placed) >= self._at_once and not self.paused:
                self._queue.append(turn := loop.create_future())
                await turn
            if self.paused:
                raise Paused("it has just failed")
            self._placed.add(question)
            self._open += 1
            slow = loop.call_later(SLOW, self._make_room, question)
            try:
                yield
            except Unanswered as error:
                if error.sent:
                    self._note(failed=None if error.refused else attempt)
                else:  # that has cost the API nothing, and clients wait for its return
                    self._at_once, self._paused_until = 1, monotonic() + _FIRST_PAUSE
                raise
            else:
                self._note(failed=None)
            finally:
                self._open -= 1
                slow.cancel()
        finally:
            self._make_room(question)

    async def check(self) -> None:
        """Asks its failed question again. Any other would leave a row in the fence's table."""
        if failure := self.failure:
            if failure.error.refused and not failure.error.denied and monotonic() > failure.at + _REFUSAL_LASTS:
                self.failure = None
                return
            with contextlib.suppress(Unanswered):
                await failure.ask_again()
                self.failure, self.back_at = None, monotonic()

    def _make_room(self, question: object) -> None:
        self._placed.discard(question)
        places = len(self._queue) if self.paused else self._at_once - len(self._placed)
        while self._queue and places > 0:
            if not (turn := self._queue.popleft()).done():
                turn.set_result(None)
                places -= 1

    def _note(self, failed: str | None) -> None:
        if not failed:
            self._failures, self._at_once = 0, min(self._at_once + 1, MAX_AT_ONCE)
            return
        self._failures += failed != self._last_failed
        self._last_failed = failed
        if (over := self._failures - _FAILURES_BEFORE_PAUSE) >= 0 and monotonic() >= self._paused_until:
            self._at_once = 1
            pause = min(_FIRST_PAUSE * 2 ** min(over, 10), _LONGEST_PAUSE)
            self._paused_until = monotonic() + pause * random.uniform(0.5, 1)


class Fence:
    """One route's."""

    def __init__(self, rule: FenceRule, rules: Rules, *, server: Upstream, prefix: str, pacer: Pacer) -> None:
        """`prefix` is that of the route's own upstream."""
        self.rule, self.rules, self.pacer = rule, rules, pacer
        self._server = server
        self._prefix = prefix
        self._url = httpx.URL(server.prefix + rule.url)

    def with_token(self, token: str) -> "Fence":
        rule = dataclasses.replace(self.rule, token=token)
        return Fence(rule, self.rules, server=self._server, prefix=self._prefix, pacer=self.pacer)

    async def ask(self, attempt: str, meta: Meta) -> SuppliedResponse | NotActed:
        async with self.pacer.place(attempt):
            return await self.ask_now(attempt, meta)

    async def ask_now(self, attempt: str, meta: Meta) -> SuppliedResponse | NotActed:
        """It takes no place, and its failure pauses nothing."""
        try:
            answer = await self._ask(attempt, meta)
        except Unanswered as error:
            self.pacer.failure = _Failure(error, monotonic(), partial(self._ask, attempt, meta))
            raise
        self.pacer.failure = None
        return answer

    async def _ask(self, attempt: str, meta: Meta) -> SuppliedResponse | NotActed:
        sent = meta.fenced
        assert sent
        question = {
            "attempt": attempt,
            "key": meta.key,
            "method": meta.method,
            "host": host_name(sent.host).decode(),
            "path": self._prefix + meta.path,
            "labels": meta.labels,
        }
        # With the request's own names for the host, by which the API may choose its database.
        headers = [
            (b"Host", self._server.host_for(sent.host)),
            (b"X-Forwarded-Host", sent.forwarded_host or sent.host),
            (b"X-Forwarded-Proto", sent.scheme),
            (b"Authorization", b"Bearer " + self.rule.token.encode()),
            (b"Content-Type", b"application/json"),
        ]
        request = httpx.Request("POST", self._url, headers=headers, content=msgspec.json.encode(question))
        try:
            answer = await fetch(
                self._server, request, seconds=_TIMEOUT, limit=self.rules.max_described_size, or_ends=True
            )
        except httpx.HTTPError as error:
            raise Unanswered(str(error), sent=not isinstance(error, httpx.ConnectError)) from None
        if answer.status != 200:
            refused = answer.status < 500 and answer.status not in (408, 429)
            raise Unanswered(f"status {answer.status}", refused=refused, status=answer.status)
        try:
            return (read_fence_answer if answer.whole else read_ends_of_fence_answer)(answer.body, attempt)
        except ValueError as error:
            raise Unanswered(str(error), refused=True, status=200) from None


class Fences:
    """Those of all routes, since a record is settled by the one that it was sent under."""

    def __init__(self) -> None:
        self._by_id: dict[bytes, dict[str, Fence]] = {}  # and then by route
        self._pacers: dict[tuple[Upstream, str], Pacer] = {}

    def __len__(self) -> int:
        return len(self._pacers)

    def add(self, rule: FenceRule, rules: Rules, *, server: Upstream, prefix: str) -> None:
        pacer = self._pacers.setdefault((server, rule.url), Pacer())
        self._by_id.setdefault(rule.id, {})[rules.route] = Fence(rule, rules, server=server, prefix=prefix, pacer=pacer)

    def troubles(self) -> dict[str, FenceTrouble]:
        """By URL."""
        errors = {url: pacer.failure.error for (_, url), pacer in self._pacers.items() if pacer.failure}
        return {url: FenceTrouble(str(error), error.denied, error.status > 0) for url, error in errors.items()}

    async def check(self) -> None:
        await asyncio.gather(*(pacer.check() for pacer in self._pacers.values()))

    def find(self, meta: Meta) -> Fence | None:
        """Another API's fence would say "not acted" of every attempt."""
        if not (sent := meta.fenced):
            return None
        by_route = self._by_id.get(sent.id, {})
        own = by_route.get(meta.route)
        for fence in [own, *by_route.values()] if own else by_route.values():
            if not fence.rule.upstream or set(sent.upstream).intersection(fence.rule.upstream):
                return fence
        return own if own and (own.rule.named or not sent.upstream) else None


async def look_up(retry: Facts, rule: LookupRule, server: Upstream) -> SuppliedResponse | NotActed:
    """With the client's own credentials."""
    request, rules, identity = retry.request, retry.rules, retry.identity
    assert identity.lookup
    headers = [
        (b"host", server.host_for(request.host_header)),
        *own_headers(request, rules.caller),
        (b"accept", b"application/json"),
        (b"cache-control", b"no-cache"),
    ]
    try:
        question = httpx.Request("GET", server.prefix + identity.lookup, headers=headers)
        answer = await fetch(server, question, seconds=_TIMEOUT, limit=rules.max_described_size)
        return read_lookup_answer(answer.status, answer.body, rule, identity.lookup_values)
    except (httpx.HTTPError, ValueError) as error:
        raise Unanswered(str(error)) from None
