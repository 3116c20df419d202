"""What observe mode has found on one route. The metrics and `oncegate report` count it alike."""

from collections import Counter
from dataclasses import dataclass, field

# Besides the codes of the errors that `enforce` would have given.
WOULD_DIFFER, WOULD_BE_UNKNOWN, NO_KEY = "would_differ", "would_be_unknown", "no_key"
FINDINGS = (
    WOULD_DIFFER, WOULD_BE_UNKNOWN, NO_KEY, "key_missing", "key_invalid", "key_reused", "caller_changed",
    "caller_unverified", "outcome_unknown", "request_in_progress", "request_too_large",
)  # fmt: skip
# Clients choose the names of their fields.
_MAX_DETAILS, _MAX_NAME = 100, 80


@dataclass(slots=True)
class Observed:
    findings: Counter[str] = field(default_factory=Counter)
    fields: Counter[str] = field(default_factory=Counter)  # behind `caller_changed`
    # How often the first request got one status, and its retry another.
    statuses: Counter[tuple[int, int]] = field(default_factory=Counter)

    def count(self, reason: str, *, differs: list[str] | None, first_status: int, status: int) -> None:
        self.findings[reason] += 1
        for name in differs or ():
            if len(name) <= _MAX_NAME and (name in self.fields or len(self.fields) < _MAX_DETAILS):
                self.fields[name] += 1
        if first_status and first_status != status and len(self.statuses) < _MAX_DETAILS * 10:
            self.statuses[first_status, status] += 1

    def add(self, other: "Observed") -> None:
        if other.findings:
            self.findings += other.findings
            self.fields += other.fields
            self.statuses += other.statuses
