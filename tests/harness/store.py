"""A real store, for tests of its contract."""

import asyncio
import os
import time
import uuid

from gateway.config.schema import StoreSettings
from gateway.core.digest import digest, key_digest
from gateway.core.life import Change
from gateway.core.records import FORMAT, NO_ID_SCHEME, REMOVE, Claim, Ref, Search, Update
from gateway.store.opening import make_store

RENEW, ABANDON = Update(Change.RENEW), Update(Change.ABANDON)


def completion(status, payload, ttl, **options):
    return Update(Change.COMPLETE, status, payload, ttl, **options)


class Driver:
    """A store with blocking methods, in a namespace of its own."""

    def __init__(self, url, namespace=None):
        self._runner = asyncio.Runner()
        self.namespace = namespace or f"oncegate-{uuid.uuid4().hex}"

        async def opened():
            store = make_store(StoreSettings(url=url, timeout="10s"))
            await store.open()
            return store

        self.store = self._runner.run(opened())

    def run(self, make):
        async def call():
            return await make()

        return self._runner.run(call())

    def __getattr__(self, name):
        return lambda *arguments: self.run(lambda: getattr(self.store, name)(*arguments))

    def read(self, claim):
        return self.run(lambda: self.store.read(claim.ref, claim.searches))

    def change(self, claim, update):
        return self.update(claim.ref, claim.token, update)

    def renew(self, claim):
        return self.change(claim, RENEW)

    def abandon(self, claim):
        return self.change(claim, ABANDON)

    def release(self, claim):
        return self.change(claim, REMOVE)

    def complete(self, claim, status, payload, ttl):
        return self.change(claim, completion(status, payload, ttl))

    def claim_all(self, claims):
        return self.run(lambda: asyncio.gather(*map(self.store.claim, claims)))

    def change_all(self, claims, update):
        return self.run(lambda: asyncio.gather(*(self.store.update(one.ref, one.token, update) for one in claims)))

    def scan(self, state=None):
        async def collect():
            return [record async for record in self.store.scan(self.namespace, state)]

        return self.run(collect)

    def records(self, key="k"):
        return self.find(self.namespace, key_digest(key))

    def new(self, key="k", caller="ann", endpoint="/pay", id_scheme=None, **options):
        search = Search(
            FORMAT, digest(key, caller), digest(endpoint), digest(id_scheme)[:8] if id_scheme else NO_ID_SCHEME
        )
        return Claim(
            ref=Ref(self.namespace, key_digest(key), search.record_id),
            fingerprint=search.fingerprint,
            id_scheme=search.id_scheme,
            searches=(search,),
            meta=f"{key} by {caller}".encode(),
            **{"token": os.urandom(12), "lease": 60_000, "unknown_ttl": 600_000, **options},
        )

    def outlast(self, milliseconds):
        """The stores read their own clocks, so only real time passes for them."""
        time.sleep(milliseconds / 1000 + 0.02)

    def shut(self):
        self.close()
        self._runner.close()
