"""A keyed request's way through the tables of core/life.py."""

from asyncio import CancelledError

from gateway.config.schema import Settings
from gateway.core.delivery import Delivery
from gateway.core.life import Claim, outcome_of
from gateway.engine.claims import Claims
from gateway.engine.duplicates import Duplicates
from gateway.engine.execution import Execution
from gateway.engine.keyed import KeyedRequest, claim_for
from gateway.engine.leases import Lease, LeaseRenewer
from gateway.engine.sink import ResponseSink
from gateway.engine.storage import Storage
from gateway.engine.waiters import Waiters
from gateway.engine.writes import Writes
from gateway.store.contract import observed
from gateway.telemetry.trace import Trace


class Engine:
    def __init__(self, storage: Storage, settings: Settings) -> None:
        self._namespace = settings.store.namespace
        self._lease = int(settings.store.lease * 1000)
        self._renewer = LeaseRenewer(storage, settings.store.lease)
        self._duplicates = Duplicates(storage)
        self.waiters = Waiters(storage)
        self.writes = Writes(storage, self._renewer, on_settled=self.waiters.poke)
        self.claims = Claims(
            storage,
            renewer=self._renewer,
            writes=self.writes,
            waiters=self.waiters,
            max_pending=settings.limits.max_in_flight,
        )

    async def protect(self, keyed: KeyedRequest, sink: ResponseSink, trace: Trace) -> None:
        """Claims the key, sends the request, settles the record and answers. Nothing else sends a protected request.

        Raises Problem for the gateway's own answers, and NoStore if the key's record could not be looked for.
        """
        claim = claim_for(keyed, self._namespace, self._lease)
        claim, lease = await self.claims.take_or_wait(keyed, claim, sink=sink, trace=trace)
        if not isinstance(lease, Lease):
            await self._duplicates.answer(keyed, claim, lease, sink=sink, trace=trace)
            return

        execution = Execution(keyed, may_send=lease.holds, sink=sink, trace=trace)
        exchange = execution.exchange
        try:
            while await keyed.upstream.send(exchange, keyed.rules.timeout) is Delivery.NOT_SENT and not lease.holds():
                await self._renewer.regain(lease)  # we stalled; this raises if the key is another's by now
            await execution.listen()
            outcome = outcome_of(exchange.delivery, execution.response_says)
            await self.writes.settle(lease, outcome, execution.recording)
            await execution.answer(outcome)
        except CancelledError:  # the drain has run out
            exchange.abort("the gateway stopped")
            await execution.answer_at_once(outcome_of(exchange.delivery, execution.response_says))
            raise
        finally:
            execution.close()
            if not lease.settled:
                outcome = outcome_of(exchange.delivery, execution.response_says)
                self.writes.settle_later(lease, outcome, execution.recording)

    def observed_claim(self, keyed: KeyedRequest) -> Claim:
        """The claim that `protect` would make, in the namespace of `mode: observe`."""
        return claim_for(keyed, observed(self._namespace), self._lease)

    async def close(self, seconds: float) -> None:
        """Gives unwritten responses `seconds` more to reach the store."""
        await self.writes.close(seconds)
        await self.waiters.close()
        await self._renewer.close()
