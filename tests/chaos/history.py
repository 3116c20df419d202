"""What the clients and the upstream each saw. The checks read nothing else."""

import hashlib
import json
from dataclasses import asdict, dataclass, field

from tests.harness.agents import ToolCall, ToolRun

_FRAMING = ("content-length", "transfer-encoding", "connection", "idempotent-replayed", "oncegate-settled")


def essence(status, headers, body):
    """A digest of all that a replay must keep."""
    kept = [(name.lower(), value) for name, value in headers if name.lower() not in _FRAMING]
    return hashlib.sha256(repr((status, kept)).encode() + body).hexdigest()[:24]


@dataclass(slots=True)
class Attempt:
    """One request by a client. With no `status`, it may or may not have had an effect."""

    id: str
    key: str
    caller: str
    request: str
    final: bool = False  # made after the faults had ended
    status: int | None = None
    code: str | None = None  # of the gateway's own answer
    replayed: bool = False
    execution: str | None = None  # which of the upstream's responses it got, or began to get
    essence: str | None = None  # None if the response was cut
    sent: float = 0
    fields: dict = field(default_factory=dict)  # its headers and cookies that are not harmless


@dataclass(slots=True)
class Execution:
    """One request at the upstream, written down before anything else is done with it."""

    id: str
    attempt: str
    key: str
    caller: str
    request: str
    declined: bool  # it did not act: it answered 429 or, with a fence, is not in the ledger
    essence: str
    status: int = 201  # what it meant to answer


@dataclass
class History:
    attempts: list[Attempt] = field(default_factory=list)
    executions: list[Execution] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_runs: list[ToolRun] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    unsettled: list[dict] = field(default_factory=list)  # the store's in-flight and unknown records at the end
    tracebacks: list[str] = field(default_factory=list)
    quick_failovers: int = 0
    mishaps: list[str] = field(default_factory=list)  # faults that the checker could not bring about, or end
    fenced: bool = False
    audits: int = 0  # by the gateways that were running at the end
    marks: list[str] = field(default_factory=list)
    fault_times: list[tuple[float, float]] = field(default_factory=list)
    settled: dict[str, float] = field(default_factory=dict)  # when the fence settled each attempt

    def save(self, path):
        path.write_text(json.dumps(asdict(self)))
