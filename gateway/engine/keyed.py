"""A request that has been admitted for protection, and where it stands."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic

from mypy_extensions import mypyc_attr

from gateway.aio.spool import Spool
from gateway.core.decide import Decision, Progress, decide
from gateway.core.facts import Facts
from gateway.core.identity.older.formats import OlderFacts, format_1_key
from gateway.core.records import DecodedRecord, Receiver, Ref, StoredResponse
from gateway.engine.settling.asking import Fences
from gateway.engine.sink import ResponseSink
from gateway.http.client.upstream import Upstream
from gateway.telemetry.trace import Trace

# A cancellation can reach one gateway this many seconds before its call has been read by another, which was stalled.
_OVERTAKEN_BY = 60


@mypyc_attr(native_class=False)
@dataclass(eq=False)
class LoadedResponse:
    """One that its read did not bring along, shared by the duplicates that need it now. A large body is on disk."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    response: StoredResponse | None = None
    body: memoryview | None = None
    failure: str | None = None


class KeyedRequest:
    def __init__(
        self, facts: Facts, body: Spool, namespace: str, upstream: Upstream, fences: Fences,
        lookup_server: Upstream | None, older_facts: Callable[[Facts, str | None], Awaitable[OlderFacts]],
        sink: ResponseSink, trace: Trace,
    ) -> None:  # fmt: skip
        self.facts, self.body, self.namespace = facts, body, namespace
        self.upstream, self.fences, self.lookup_server = upstream, fences, lookup_server
        self.older_facts = older_facts  # it may need the body worker
        self.sink, self.trace = sink, trace
        # The text under which format 1 may have filed it.
        self.format_1_key = format_1_key(facts.rules.identity.key, facts.request, facts.identity.key)

        self.progress = Progress()
        self.records: list[DecodedRecord] = []  # as they were last read; it begins by assuming that there are none
        self.loaded: LoadedResponse | None = None  # that of one of them
        self.has_seen_a_record = False
        self.wait_until = 0.0
        self.held_since = 0.0  # since its last attempt
        self.pause = 0.0  # between two questions to a fence or a look-up

    @property
    def ref(self) -> Ref:
        return Ref(self.namespace, self.facts.key_digest, self.facts.search.record_id)

    def as_receiver(self, response: StoredResponse, at: float, record_age: float) -> Receiver | None:
        """Of a response that is ready now, if its client is there. Any client retries a 5xx, so that has none.

        Its record was `record_age` milliseconds old `at` that time of our own clock.
        """
        call, listener = self.facts.identity.call, self.facts.meta.listener
        if not listener or response.status >= 500 or self.sink.client.gone:
            return None
        is_new = call and call.has_a_new_id and all(one.meta.listener != listener for one in self.records)
        listening_for = at - self.trace.started + (_OVERTAKEN_BY if is_new else 0)
        is_sure = not call or (
            monotonic() - self.trace.started <= call.patience
            and not call.is_a_promise(response.lines, response.body or b"")
        )
        return Receiver(listener, int(record_age - listening_for * 1000), is_sure)

    def decide(self) -> Decision:
        self.progress.can_run = not self.sink.is_between_events
        self.progress.client_left = self.sink.client.gone
        self.progress.can_wait = not self.progress.client_left and monotonic() < self.wait_until
        return decide(self.facts, self.progress, self.records, has_fence=self.fences.find)
