"""The owner's part of a key's life: send once, record the response, settle the record."""

import contextlib
import logging
from collections.abc import Awaitable
from time import monotonic

from gateway.aio.spool import IN_MEMORY, Spool
from gateway.core.headers import BODILESS, Headers
from gateway.engine import answers
from gateway.engine.call import Call
from gateway.engine.leases import Keeper, Lease
from gateway.engine.ledger import Ledger
from gateway.engine.relay import Relay, stream
from gateway.store.contract import StoreUnavailable
from gateway.store.encoding import Response
from gateway.telemetry.log import event
from gateway.upstream.errors import MaybeSent, NotSent, TooLate
from gateway.upstream.reply import Reply


class Execution:
    __slots__ = ("_call", "_keeper", "_late", "_lease", "_ledger", "_reply", "_sent_at")

    def __init__(self, ledger: Ledger, keeper: Keeper, call: Call, lease: Lease) -> None:
        self._ledger = ledger
        self._keeper = keeper
        self._call = call
        self._lease = lease
        self._reply: Reply | None = None
        self._late = False  # the client has had its 504

    async def run(self, body: Spool) -> None:
        call, keeper, lease = self._call, self._keeper, self._lease
        rules = call.rules
        self._sent_at = monotonic()
        try:
            reply = await self._send(body)
            if not reply.status:
                await self._listen_on(reply)
            if rules.release_on.matches(call.request, reply.status, reply.headers):
                await self._release(reply)
            elif reply.done and reply.buffered <= IN_MEMORY:
                await self._record_whole(reply)
            else:
                await self._record_stream(reply)
        except NotSent as error:
            event("upstream_error", str(error), logging.WARNING, request_id=call.request_id)
            await keeper.release(lease)
            raise answers.unreachable() from None
        except (MaybeSent, OSError) as error:
            self._stop_clock()
            if not lease.settling:
                self._log_unknown(str(error))
                await keeper.abandon(lease)
            raise answers.unknown(rules) from None
        finally:
            if self._reply:
                self._reply.abort()
            if not lease.settling:  # the drain is over, or the lease could not be confirmed
                sent = self._reply and not isinstance(self._reply.error, NotSent)
                if sent:
                    self._stop_clock()
                    self._log_unknown("the gateway stopped")
                keeper.retries.spawn(keeper.abandon(lease) if sent else keeper.release(lease))

    async def _send(self, body: Spool) -> Reply:
        call, lease = self._call, self._lease
        head = call.upstream_head([(b"Content-Length", b"%d" % body.size)] if call.request.chunked else None)
        content = body.chunks() if body.file else bytes(body.data)
        for _ in range(3):
            try:
                return await call.origin.transport.exchange(
                    head, content, "length", call.rules.timeout, self._started, lease.until
                )
            except TooLate:
                # We stalled, and an operator or `on_unknown: retry` may have given the key to another.
                if not await self._keeper.renew(lease):
                    raise answers.in_progress() from None
        raise StoreUnavailable("the lease is shorter than the store's round trip")

    def _started(self, reply: Reply) -> None:
        self._reply = reply

    async def _listen_on(self, reply: Reply) -> None:
        call = self._call
        if call.rules.timeout < call.rules.give_up_after:
            self._late = True
            self._stop_clock()
            await call.refuse(answers.still_running())
            call.finish()
            if await reply.head(call.rules.give_up_after):
                message = "The upstream answered after the timeout"
                event("late_response", message, key=call.key, request_id=call.request_id, status=reply.status)
                return
        raise MaybeSent("the upstream was silent for give_up_after")

    async def _release(self, reply: Reply) -> None:
        call = self._call
        self._stop_clock()
        await self._keeper.release(self._lease)
        if not self._late:
            call.outcome = "released"
            started = monotonic()
            await call.start(reply.status, reply.headers)
            with contextlib.suppress(MaybeSent):  # its status has said all: this only cuts the connection
                await stream(call, reply)
            call.waited += monotonic() - started

    async def _record_whole(self, reply: Reply) -> None:
        call = self._call
        self._stop_clock()
        body = reply.take()
        await self._complete(reply, Spool(body) if len(body) <= call.rules.max_response_size else None)
        if not self._late:
            call.outcome = "executed"
            await call.start(reply.status, reply.headers)
            await call.write(body)

    async def _record_stream(self, reply: Reply) -> None:
        call = self._call
        recording = Spool()
        relay = None if self._late else Relay(call, reply, recording)
        try:
            unrecorded = await self._record(reply, recording, relay)
            self._stop_clock()
            await self._complete(reply, recording if unrecorded is None else None)
            started = monotonic()
            if relay:
                call.outcome = "executed"
                await relay.catch_up()
            # The key is settled, so a cut from here on only cuts the connection.
            with contextlib.suppress(MaybeSent):
                if relay and not call.client.gone:
                    if unrecorded:
                        await call.write(unrecorded, True)
                    await stream(call, reply)
                # An upstream may stop its work if we hang up.
                while not reply.done and monotonic() < started + call.rules.give_up_after:
                    await reply.read(call.rules.give_up_after)
            call.waited += monotonic() - started
        finally:
            if relay:
                relay.cancel()

    async def _record(self, reply: Reply, recording: Spool, relay: Relay | None) -> bytes | None:
        """None once the whole body is recorded; else the chunk that did not fit."""
        rules = self._call.rules
        while True:
            chunk = await reply.read(rules.give_up_after)
            last = reply.done
            if recording.size + len(chunk) > rules.max_response_size:
                return chunk
            try:
                await recording.append(chunk)
            except OSError as error:
                event("spool_error", f"A response can't be recorded: {error}", logging.ERROR, key=self._call.key)
                return chunk
            if last:
                return None  # the client gets this chunk only after the write
            if relay:
                relay.allow()

    def _complete(self, reply: Reply, body: Spool | None) -> Awaitable[None]:
        """`body` is None if it could not be kept."""
        status, headers = reply.status, reply.headers
        if self._call.rules.status_only:
            headers, body = [] if status in BODILESS else [(b"Content-Length", b"0")], Spool()
        elif body is None:
            headers = []
        elif reply.length is None:
            headers = [*headers, (b"Content-Length", b"%d" % body.size)]
        if body and body.file:
            return self._complete_large(status, headers, body)
        response = Response(status, headers, bytes(body.data) if body else None)
        return self._keeper.settle(self._lease, "complete", lambda: self._write(response))

    async def _complete_large(self, status: int, headers: Headers, body: Spool) -> None:
        ledger, lease = self._ledger, self._lease
        give_up = monotonic() + self._call.rules.give_up_after
        first = True

        async def write() -> bool:
            nonlocal first
            hurried, first = first, False
            if hurried and ledger.failing and ledger.large.locked():
                raise StoreUnavailable("the store is failing")  # don't queue with a client waiting
            try:
                async with ledger.large:
                    return await self._write(Response(status, headers, await body.read()))
            except (StoreUnavailable, OSError) as error:
                if give_up < monotonic() < lease.until:  # the store takes renewals, but never this
                    return await self._write(Response(status, [], None))
                raise StoreUnavailable(str(error)) from None

        await self._keeper.settle(lease, "complete", write)

    def _write(self, response: Response) -> Awaitable[bool]:
        claim = self._lease.claim
        payload = self._ledger.sealer.seal(response, claim.ref, claim.fingerprint)
        return self._ledger.store.complete(claim, response.status, payload, int(self._call.rules.ttl * 1000))

    def _stop_clock(self) -> None:
        self._call.upstream = monotonic() - self._sent_at

    def _log_unknown(self, reason: str) -> None:
        call = self._call
        message = f"A key's outcome is unknown: {reason}"
        event("outcome_unknown", message, logging.ERROR, key=call.key, route=call.route, request_id=call.request_id)
