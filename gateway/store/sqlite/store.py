"""The store contract on SQLite."""

from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from gateway.core.states import State
from gateway.store.contract import Census, Claim, Found, Record, Ref, Resolution, Store
from gateway.store.sqlite.database import Database
from gateway.store.sqlite.table import PAGE, Table

P = ParamSpec("P")
T = TypeVar("T")

# Pages of expired rows in one sweep: more than one host writes between two sweeps.
_SWEEP_PAGES = 200


class SqliteStore(Store):
    def __init__(self, path: Path, timeout: float) -> None:
        self._database = Database(path, timeout)

    def _run(self, op: Callable[Concatenate[Table, P], T], *args: P.args, **_: P.kwargs) -> Awaitable[T]:
        return self._database.submit((op, args))

    async def open(self) -> None:
        await self._database.open()

    async def close(self) -> None:
        await self._database.close()

    def claim(self, claim: Claim) -> Awaitable[Found]:
        return self._run(Table.claim, claim, True)

    def peek(self, claim: Claim) -> Awaitable[Found]:
        return self._run(Table.claim, claim, False)

    def renew(self, claim: Claim) -> Awaitable[bool]:
        return self._run(Table.renew, claim)

    def complete(self, claim: Claim, status: int, payload: bytes, ttl: int) -> Awaitable[bool]:
        return self._run(Table.complete, claim, status, payload, ttl)

    def release(self, claim: Claim, withdraw: bool = False) -> Awaitable[bool]:
        return self._run(Table.release, claim, withdraw)

    def abandon(self, claim: Claim) -> Awaitable[bool]:
        return self._run(Table.abandon, claim)

    async def load(self, ref: Ref) -> tuple[Record, bytes] | None:
        return await self._run(Table.load, ref)

    async def find(self, namespace: str, key: bytes) -> list[Record]:
        return await self._run(Table.find, namespace, key)

    async def scan(self, namespace: str, state: State | None) -> AsyncIterator[Record]:
        after: int | None = 2**63 - 1
        while after is not None:
            records, after = await self._run(Table.scan, namespace, state in (State.IN_FLIGHT, State.UNKNOWN), after)
            for record in records:
                yield record

    async def overrule(self, record: Record, resolution: Resolution | None) -> bool:
        return await self._run(Table.overrule, record, resolution)

    async def sweep(self, namespace: str) -> Census:
        census = await self._run(Table.census, namespace)
        for _ in range(_SWEEP_PAGES):
            if await self._run(Table.drop_expired) < PAGE:
                break
        return census
