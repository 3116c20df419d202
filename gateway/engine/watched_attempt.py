"""An attempt whose response is read for its last message, and whose client is watched to see whether it gets that."""

import asyncio
import contextlib
from time import monotonic

from gateway.aio.spool import Spool
from gateway.core.calls import Reader, UntilDone
from gateway.core.life import Outcome
from gateway.core.records import StoredResponse
from gateway.core.repeats import Note, note_in
from gateway.engine.attempt import Attempt
from gateway.engine.keyed import KeyedRequest
from gateway.engine.leases import Lease, Leases, Recording
from gateway.engine.notes import Notes
from gateway.engine.sink import Relay
from gateway.store.contract import StoreUnavailable

_LOOK_EVERY = 1.0
# How long an upstream has to answer a call that has been stopped. Many never do.
_STOPS_WITHIN = 1.0


class WatchedAttempt(Attempt):
    def __init__(self, keyed: KeyedRequest, lease: Lease, leases: Leases, notes: Notes) -> None:
        super().__init__(keyed, lease, leases)
        self._notes = notes
        self._call, self._listener = keyed.facts.identity.call, keyed.facts.meta.listener
        self._reader: Reader = UntilDone()
        self._watching: asyncio.Task[None] | None = None
        self._gave_up = False

    async def send(self) -> None:
        if not (self._call and self._call.listener):
            await super().send()
            return
        # Most calls have ended before anyone has to look.
        timer = asyncio.get_running_loop().call_later(_LOOK_EVERY, self._begin_watching, self._call.listener)
        self._sink.client.on_leave = self._on_leave
        try:
            await super().send()
        finally:
            timer.cancel()
            self._sink.client.on_leave = None
            if self._watching:
                self._watching.cancel()

    def _on_leave(self) -> None:
        super()._on_leave()
        # Only a twin asks. Later, the note could only be taken for that of another client's call with the same id.
        if self._call and monotonic() - self._started <= self._call.twin_window:
            self._note_leaving()

    def _note_leaving(self) -> None:
        if self._listener and not self._gave_up:
            self._notes.write_later(
                self._keyed.namespace, self._listener, Note.GAVE_UP, self._keyed.facts.rules.note_ttl
            )
        self._gave_up = True

    def _begin_watching(self, listener: bytes) -> None:
        self._watching = asyncio.create_task(self._watch(listener))

    async def _watch(self, listener: bytes) -> None:
        """A client that has cancelled its call may well stay connected."""
        note = Note.NONE
        while not note:
            with contextlib.suppress(StoreUnavailable):
                seen = await self._notes.read(self._keyed.namespace, listener)
                arrived = seen.since + seen.age - (monotonic() - self._trace.started) * 1000 if seen else 0
                note = note_in(seen, arrived)
            await asyncio.sleep(_STOPS_WITHIN if note is Note.STOPPED else _LOOK_EVERY)
        if note is Note.STOPPED:
            self._exchange.abort("its client has cancelled it, and no response has followed")
        else:
            await asyncio.sleep(self._rules.give_up_after)
            self._exchange.abort("the response went on for give_up_after, with nobody to read it")

    # Reading

    async def _record(self) -> Outcome | None:
        if self._call:
            self._reader = self._call.reader(self._exchange.status, self._exchange.lines)
        return await super()._record()

    @property
    def _relays(self) -> bool:
        """Until a client has had a byte, it can still be given an answer of ours instead."""
        return super()._relays and self._reader.streams

    def _passable(self, chunk: bytes, recorded: int) -> int | None:
        self._reader.feed(chunk)
        return None if self._reader.is_whole else self._reader.passable

    async def _judge_body(self, body: Spool | None) -> Outcome | None:
        if self._call and body:
            if not (says := self._reader.says()):
                self._exchange.failure = "its response ended with no answer to the call"
            return says
        return await super()._judge_body(body)

    def _to_store(self, body: Spool | None) -> Recording:
        recording = super()._to_store(body)
        if not self._sent_504:
            small = bytes(body.data) if body and not body.file else None
            response = StoredResponse(recording.status, recording.lines, small)
            recording.delivered_to = self._keyed.as_receiver(response, self._started, 0)
        return recording

    # Answering

    async def answer(self, *, released: bool = False) -> None:
        sink, recording = self._sink, self._recording
        if recording and recording.delivered_to and sink.client.gone:  # it has left while that was being stored
            self._note_leaving()
        if self.outcome is Outcome.NO_RESPONSE and not released:
            if self._call and self._relay and self._exchange.length is None:
                await self._relay.catch_up(self._reader.passable)
                sink.is_between_events = True
        elif self._held_back and self._held_back.file:
            self._relay = Relay(sink, self._exchange, self._held_back)
        elif self._held_back:
            self._unsent = bytes(self._held_back.data) + self._unsent
        await super().answer(released=released)
