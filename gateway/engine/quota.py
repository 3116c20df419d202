"""When the store is nearly full, the callers who write most give way to the others. Each worker counts for itself."""

from collections import Counter
from time import monotonic

COUNT_FROM, REFUSE_FROM = 0.8, 0.9
# What a record takes beside its response.
RECORD = 512
_HALF_LIFE = 30.0
_SMALL = 64 * 1024
_MAX_CALLERS = 10_000


class Quota:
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
