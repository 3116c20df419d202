"""The store as the engine uses it: timed, counted, shared fairly, and logged without flooding."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable
from time import monotonic
from typing import TypeVar

from gateway.core.records import Claim
from gateway.engine.losses import LossDetector
from gateway.store.contract import Store, StoreUnavailable
from gateway.store.encoding import Sealer, decode_meta
from gateway.telemetry.log import Throttled
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.trace import Trace

T = TypeVar("T")

# A large response is in memory several times over while it is stored or loaded.
_LARGE_AT_ONCE = 2

# How full the store is when the quota begins to count, and to refuse.
_COUNT_FROM, _REFUSE_FROM = 0.8, 0.9
# What a record takes beside its response.
_RECORD = 512
_HALF_LIFE = 30.0
_SMALL = 64 * 1024
_MAX_CALLERS = 10_000


class Quota:
    """When the store is nearly full, those who write most give way to the others. Each worker counts for itself."""

    def __init__(self) -> None:
        self._written: Counter[bytes] = Counter()
        self._total = self._most = 0
        self._halved_at = monotonic()

    def count(self, caller: bytes, size: int) -> None:
        halvings = int((monotonic() - self._halved_at) / _HALF_LIFE)
        if halvings or len(self._written) > _MAX_CALLERS:
            kept = self._written.most_common(_MAX_CALLERS // 2)
            self._written = +Counter({name: written >> halvings for name, written in kept})
            self._total, self._most = self._total >> halvings, self._most >> halvings
            self._halved_at += halvings * _HALF_LIFE
        self._written[caller] += size
        self._total += size
        self._most = max(self._most, self._written[caller])

    def is_over(self, caller: bytes) -> bool:
        """Among many who write alike, nobody is a runaway."""
        return self._written[caller] > max(_SMALL, self._most / 2, self._total / 10)


class MeteredStore:
    def __init__(self, store: Store, sealer: Sealer, metrics: Metrics) -> None:
        self.store = store
        self.sealer = sealer
        self._metrics = metrics
        self.large = asyncio.Semaphore(_LARGE_AT_ONCE)
        self._quota = Quota()
        self.losses = LossDetector(store, metrics)
        self.failing = False
        self._errors = Throttled()

    async def run(self, operation: str, pending: Awaitable[T], trace: Trace | None = None) -> T:
        started = monotonic()
        try:
            result = await pending
        except BaseException as error:
            self.note(operation, started, trace, error)
            raise
        self.note(operation, started, trace)
        return result

    def note(self, operation: str, started: float, trace: Trace | None, error: BaseException | None = None) -> None:
        """A store call has ended."""
        seconds = monotonic() - started
        if trace:
            trace.store += seconds
            if trace.steps is not None:
                trace.steps.append((f"store {operation}", started, seconds, error is not None, ""))
        if error is None:
            self.failing = False
            self._metrics.store[operation].observe(seconds)
        elif isinstance(error, StoreUnavailable):
            self.failing = True
            self.report(operation, error)

    @property
    def is_nearly_full(self) -> bool:
        return (self.store.fullness or 0) >= _REFUSE_FROM

    def count_toward_quota(self, claim: Claim, response_size: int) -> None:
        if (self.store.fullness or 0) >= _COUNT_FROM:
            self._quota.count(decode_meta(claim.meta).caller, _RECORD + response_size)

    def is_over_quota(self, caller: bytes) -> bool:
        over = self.is_nearly_full and self._quota.is_over(caller)
        if over:
            self._quota.count(caller, _RECORD)  # so that it stays the busiest while it keeps trying
        return over

    def report(self, operation: str, error: StoreUnavailable) -> None:
        self._metrics.store_errors[operation] += 1
        self._errors.event("store_error", f"The store failed at {operation}: {error}", logging.ERROR)
