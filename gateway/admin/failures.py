"""Whether a route's requests still fail, by cause. Rare errors must not come and go, and an outage must end at once."""

from collections import Counter
from dataclasses import dataclass, field
from time import monotonic

from gateway.telemetry.metrics import REFUSALS, Metrics

# The cause under which all refusals count.
REFUSED = "refused"
# A cause is over when it has not been seen for this many seconds,
_QUIET_FOR = 6.0
# and, if it only hits some requests, when so many have gone well that the chance of that would be less than this.
_UNLIKELY = 1 / 20_000
_A_PATTERN = 5  # fewer failures than this show no rate
_FORGOTTEN_AFTER = 120.0
# The share at which a level begins. It ends at a quarter of that.
_SHARES = {"failing": 0.25, "warning": 0.02, "note": 0.0}
# Failures count as a share of at least this many requests.
FEW = 20


def level_of(share: float, before: str = "note") -> str:
    return next(name for name, least in _SHARES.items() if share >= least / (4 if name == before else 1))


@dataclass
class Spell:
    """One route's failures of one cause that have come close together."""

    outcomes: Counter[str] = field(default_factory=Counter)  # since it was last over
    level: str = "note"
    # Up to the last failure. The older ones count for less.
    failed: float = 0
    requests: float = 0
    failed_at: float = 0
    in_a_row: int = 0
    good_since: int = 0
    request_at: float = 0

    @property
    def share(self) -> float:
        return self.failed / self.requests

    def count(self, failed: Counter[str], total: int, now: float) -> None:
        bad, self.outcomes = failed.total(), self.outcomes + failed if self.goes_on(now) else failed
        self.request_at = now if total else self.request_at
        if not bad:
            self.good_since += total
            return
        total = max(total, bad)
        self.in_a_row = bad + (0 if self.good_since else self.in_a_row) if 2 * bad > total else 0
        weight = min(50 / (self.failed or 1), 1)
        self.failed, self.requests = self.failed * weight + bad, self.requests * weight + self.good_since + total
        self.failed_at, self.good_since = now, 0
        share = 1 if self.in_a_row > 2 else min(self.share, self.failed / FEW)
        self.level = level_of(share, self.level)

    @property
    def hits_most(self) -> bool:
        lately = self.outcomes.total() >= _A_PATTERN and self.share >= 0.5
        return lately or self.in_a_row >= 2 * _A_PATTERN

    def goes_on(self, now: float) -> bool:
        occasional = self.in_a_row < 2 and self.failed >= _A_PATTERN and now < self.request_at + _QUIET_FOR
        return now < self.failed_at + _QUIET_FOR or (occasional and (1 - self.share) ** self.good_since > _UNLIKELY)


class Failures:
    def __init__(self) -> None:
        self._so_far = Counter[tuple[str, str, str]]()  # by cause, route and outcome
        self._requests = Counter[tuple[str, bool]]()  # by route, and whether only the keyed ones count
        self._spells: dict[tuple[str, str], Spell] = {}

    def note(self, metrics: Metrics) -> dict[tuple[str, str], Spell]:
        """Those that go on, by cause and route."""
        now, requests, failed = monotonic(), Counter[tuple[str, bool]](), Counter[tuple[str, str, str]]()
        for name, route in metrics.routes.items():
            requests[name, False] = sum(route.outcomes.values())
            requests[name, True] = requests[name, False] - route.outcomes["passed"]
            for (outcome, cause), count in route.failed.items():
                failed[cause, name, outcome] = count
            for outcome in REFUSALS:
                failed[REFUSED, name, outcome] = route.outcomes[outcome]
        new: dict[tuple[str, str], Counter[str]] = {}
        for (cause, name, outcome), count in (failed - self._so_far).items():
            new.setdefault((cause, name), Counter())[outcome] = count
        self._spells = {where: one for where, one in self._spells.items() if now < one.failed_at + _FORGOTTEN_AFTER}
        more = requests - self._requests
        for cause, name in dict.fromkeys([*self._spells, *new]):
            spell = self._spells.setdefault((cause, name), Spell())
            spell.count(new.get((cause, name), Counter()), more[name, cause == REFUSED], now)
        self._requests |= requests  # a late report may be older than the last
        self._so_far |= failed
        return {where: spell for where, spell in self._spells.items() if spell.goes_on(now)}
