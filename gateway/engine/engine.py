"""A keyed request's way through the states: claim the key, then run, wait, replay or refuse."""

from random import Random
from time import monotonic

from gateway.aio.spool import Spool
from gateway.config.schema import Settings
from gateway.core.digest import key_digest
from gateway.core.identity import Identity, record_id
from gateway.core.states import Verdict
from gateway.engine import answers
from gateway.engine.call import Call
from gateway.engine.execution import Execution
from gateway.engine.leases import Keeper, Lease
from gateway.engine.ledger import Ledger
from gateway.engine.replays import Replays
from gateway.engine.waiters import Waiters
from gateway.store.contract import Claim, Found, Ref, StoreUnavailable, Unreadable
from gateway.store.encoding import Meta, encode

_MAX_STORED_PATH = 512


class Engine:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.ledger = ledger
        self.namespace = settings.store.namespace
        self._lease = int(settings.store.lease * 1000)
        self._max_pending = settings.limits.max_in_flight
        self._waiters = Waiters(ledger)
        self._replays = Replays(ledger)
        self.keeper = Keeper(ledger, settings.store.lease, self._waiters.poke)
        self._random = Random()  # tokens must be unique, and need not be secret

    def claim_for(self, call: Call, identity: Identity, caller: object, namespace: str) -> Claim:
        rules = call.rules
        path = call.path[:_MAX_STORED_PATH].decode("latin-1")
        meta = Meta(identity.key, rules.route, call.method, path, call.request_id, int(rules.ttl * 1000))
        return Claim(
            Ref(namespace, key_digest(identity.key), record_id(identity, rules.caller.digest, caller)),
            identity.fingerprint, rules.caller.digest, rules.caller.stated, self._random.randbytes(12),
            self._lease, int(rules.unknown_ttl * 1000), rules.retry_unknown, encode(meta),
        )  # fmt: skip

    async def protect(self, call: Call, claim: Claim, body: Spool) -> bool:
        """Answers the call. False if the store failed and the route says to forward it unprotected."""
        rules = call.rules
        try:
            found = await self.claim(call, claim)
        except StoreUnavailable as error:
            if rules.forward_on_store_error and not isinstance(error, Unreadable):
                return False
            raise answers.store_unavailable() from None

        # From here on the key is known to have a record, so `on_store_error` no longer applies.
        try:
            if isinstance(found, Found) and found.verdict is Verdict.BUSY:
                found = await self._wait(call, claim)
            if isinstance(found, Lease):
                await Execution(self.ledger, self.keeper, call, found).run(body)
            elif found.verdict is Verdict.COMPLETED:
                await self._replays.replay(call, claim, found)
            elif found.verdict is Verdict.MISMATCH:
                raise answers.key_reused()
            elif found.verdict is Verdict.OTHER_COMPLETED:
                raise answers.caller_changed()
            elif found.verdict in (Verdict.UNKNOWN, Verdict.OTHER_UNKNOWN):
                raise answers.unknown(rules, own=found.verdict is Verdict.UNKNOWN)
            else:
                raise answers.in_progress()
        except StoreUnavailable:
            raise answers.store_unavailable() from None
        return True

    async def claim(self, call: Call, claim: Claim) -> Lease | Found:
        ledger = self.ledger
        if ledger.metrics.pending_writes >= self._max_pending:
            # No new work while so much is unwritten. Replays need no write.
            found = await ledger.run("peek", ledger.store.peek(claim), call)
            if found.verdict is Verdict.CLAIMED:
                raise StoreUnavailable("too many writes are pending")
            return found
        asked_at = monotonic()
        try:
            found = await ledger.run("claim", ledger.store.claim(claim), call)
        except BaseException as error:
            if not isinstance(error, StoreUnavailable) or error.maybe_applied:
                self.keeper.withdraw(claim, call)
            raise
        return self.keeper.hold(claim, call, asked_at) if found.verdict is Verdict.CLAIMED else found

    async def _wait(self, call: Call, claim: Claim) -> Lease | Found:
        started = monotonic()
        try:
            while (left := started + call.rules.wait - monotonic()) > 0 and not call.client.gone:
                seen = await self._waiters.wait(call, claim, left)
                if seen is None:
                    break
                found = await self.claim(call, claim) if seen.verdict is Verdict.CLAIMED else seen
                if isinstance(found, Lease) or found.verdict is not Verdict.BUSY:
                    return found
        finally:
            call.waited += monotonic() - started
        raise answers.in_progress()

    async def close(self, seconds: float) -> None:
        """Gives unwritten responses `seconds` more to reach the store."""
        await self.keeper.retries.wait(seconds)
        await self._waiters.close()
        await self.keeper.close()
