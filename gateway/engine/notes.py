"""Notes about the client of a running or finished request, such as that it has given up. Every gateway can read them.

A cancellation may reach another gateway than its call did, and after the call's result has been stored. So it is
written down beside the key, and only an equal request that comes later looks for it.
"""

import asyncio
import contextlib
from time import monotonic

from gateway.aio.tasks import Tasks
from gateway.core.claims import new_token
from gateway.core.life import Change
from gateway.core.records import FORMAT, NO_ID_SCHEME, Claim, Meta, Record, Ref, Search, Update, encode
from gateway.core.repeats import Note
from gateway.engine.metered_store import MeteredStore
from gateway.store.contract import StoreUnavailable, notes_of

_LEASE = 10_000
_RETRY_EVERY = 0.25
_AWAITED = 1.0
# While the store is down, further notes than this are tried only once.
_MAX_PENDING = 10_000
_META = encode(Meta("note", "", "", "", "", 0))


class Notes:
    def __init__(self, storage: MeteredStore) -> None:
        self._storage = storage
        self._tasks = Tasks()

    async def read(self, namespace: str, name: bytes) -> Record | None:
        return next(iter(await self._storage.run("peek", self._storage.store.read(*_place(namespace, name)))), None)

    def write_later(self, namespace: str, name: bytes, note: Note, seconds: float) -> asyncio.Task[bool]:
        """It is kept for `seconds`, and tried for as long."""
        return self._tasks.spawn(self._keep_trying(namespace, name, note, seconds))

    async def write(self, namespace: str, name: bytes, note: Note, seconds: float) -> bool:
        """Whether the store has it within a second. If not, it is still tried."""
        written, _ = await asyncio.wait([self.write_later(namespace, name, note, seconds)], timeout=_AWAITED)
        return any(not task.cancelled() and not task.exception() and task.result() for task in written)

    async def _keep_trying(self, namespace: str, name: bytes, note: Note, seconds: float) -> bool:
        give_up = monotonic() + (seconds if len(self._tasks) <= _MAX_PENDING else 0)
        while True:
            with contextlib.suppress(StoreUnavailable):
                if await self._storage.run("complete", self._write(namespace, name, note, int(seconds * 1000))):
                    return True
            if monotonic() > give_up:
                return False
            await asyncio.sleep(_RETRY_EVERY)

    async def _write(self, namespace: str, name: bytes, note: Note, ttl: int) -> bool:
        """It replaces an earlier note of that name, so that it has the time of now."""
        store, (ref, searches), token = self._storage.store, _place(namespace, name), new_token()
        earlier = await store.read(ref, searches)
        claim = Claim(
            ref=ref, fingerprint=name, id_scheme=NO_ID_SCHEME, token=token, lease=_LEASE, unknown_ttl=ttl, meta=_META,
            searches=searches, expected=earlier, replaces=earlier,
        )  # fmt: skip
        status = max([note, *(one.status for one in earlier)])  # a client that stops a call may then hang up too
        granted = (await store.claim(claim)).granted
        return granted and await store.update(ref, token, Update(Change.COMPLETE, status, ttl=ttl))

    async def close(self, seconds: float) -> None:
        await self._tasks.wait(seconds)
        await self._tasks.cancel()


def _place(namespace: str, name: bytes) -> tuple[Ref, tuple[Search, ...]]:
    return Ref(notes_of(namespace), name, name), (Search(FORMAT, name, name, NO_ID_SCHEME),)
