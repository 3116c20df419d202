"""A route's effective settings. Times are in seconds and sizes in bytes."""

from dataclasses import dataclass

from gateway.core.callers.rule import CallerRule
from gateway.core.identity import Sameness
from gateway.core.outcomes import OutcomeRules


@dataclass(frozen=True, slots=True)
class Rules:
    route: str
    mode: str
    webhook: bool  # it has a preset
    methods: frozenset[str]
    sameness: Sameness
    require_key: bool
    caller: CallerRule
    ttl: float
    unknown_ttl: float
    status_only: bool
    wait: float
    timeout: float
    give_up_after: float
    outcomes: OutcomeRules
    retry_unknown: bool
    forward_on_store_error: bool
    max_request_size: int
    max_response_size: int
