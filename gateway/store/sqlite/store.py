"""The store contract on SQLite."""

from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from gateway.core.life import Change, Claim, Ref, State
from gateway.store.contract import Census, Completion, Found, Record, Store
from gateway.store.sqlite.database import Database
from gateway.store.sqlite.transaction import PAGE, Position, Transaction

P = ParamSpec("P")
T = TypeVar("T")

# Pages of expired rows in one sweep: more than one host writes between two sweeps.
_SWEEP_PAGES = 200


class SqliteStore(Store):
    def __init__(self, path: Path, timeout: float) -> None:
        self._database = Database(path, timeout)

    def _run(self, op: Callable[Concatenate[Transaction, P], T], *args: P.args, **_: P.kwargs) -> Awaitable[T]:
        return self._database.submit((op, args))

    async def open(self) -> None:
        await self._database.open()

    async def close(self) -> None:
        await self._database.close()

    def claim(self, claim: Claim) -> Awaitable[Found]:
        return self._run(Transaction.claim, claim, True)

    def peek(self, claim: Claim) -> Awaitable[Found]:
        return self._run(Transaction.claim, claim, False)

    def renew(self, claim: Claim) -> Awaitable[bool]:
        return self._run(Transaction.change, claim, Change.RENEW)

    def complete(self, claim: Claim, completion: Completion) -> Awaitable[bool]:
        return self._run(Transaction.change, claim, Change.COMPLETE, completion)

    def release(self, claim: Claim) -> Awaitable[bool]:
        return self._run(Transaction.change, claim, Change.RELEASE)

    def withdraw(self, claim: Claim) -> Awaitable[bool]:
        return self._run(Transaction.withdraw, claim)

    def abandon(self, claim: Claim, status: int = 0) -> Awaitable[bool]:
        return self._run(Transaction.change, claim, Change.ABANDON, None, status)

    async def load(self, ref: Ref) -> tuple[Record, bytes] | None:
        return await self._run(Transaction.load, ref)

    async def find(self, namespace: str, key: bytes) -> list[Record]:
        return await self._run(Transaction.find, namespace, key)

    async def scan(self, namespace: str, state: State | None) -> AsyncIterator[Record]:
        unsettled = state in (State.IN_FLIGHT, State.UNKNOWN)
        running: set[Ref] = set()  # these move on in the index as they are renewed or lapse
        after: Position | None = Position()
        while after is not None:
            page = Transaction.scan_unsettled if unsettled else Transaction.scan_all
            records, after = await self._run(page, namespace, after)
            for record in records:
                if record.ref not in running:
                    if record.state is State.IN_FLIGHT:
                        running.add(record.ref)
                    yield record

    async def overrule(self, record: Record, completion: Completion | None) -> bool:
        return await self._run(Transaction.overrule, record, completion)

    async def sweep(self, namespace: str) -> Census:
        for _ in range(_SWEEP_PAGES):
            if await self._run(Transaction.drop_expired) < PAGE:
                break
        return await self._run(Transaction.census, namespace)
