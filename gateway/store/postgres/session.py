"""One connection to PostgreSQL, used for one transaction at a time. It keeps nothing between them, for PgBouncer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import asyncpg

from gateway.config.store_url import PostgresUrl
from gateway.store.contract import StoreRefused, StoreUnavailable
from gateway.store.postgres.schema import prepare

_FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
_MISTAKES = (
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.InsufficientPrivilegeError,
    asyncpg.UndefinedObjectError,
    asyncpg.ClientConfigurationError,
)


class Session:
    def __init__(self, url: PostgresUrl, timeout: float, allow_volatile: bool) -> None:
        self._url = url
        self._timeout = timeout
        self._allow_volatile = allow_volatile
        self._db: asyncpg.Connection | None = None
        self._turn = asyncio.Lock()
        # The server ends the transaction of a gateway that has frozen or been cut off, and so frees its keys.
        self._begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on; SET LOCAL jit = off;"
            f" SET LOCAL enable_seqscan = off; SET LOCAL idle_in_transaction_session_timeout = {timeout * 1000:.0f};"
            f" SET LOCAL statement_timeout = {timeout * 1000:.0f};"
        )

    @contextlib.asynccontextmanager
    async def transaction(self, first: str = "") -> AsyncIterator[asyncpg.Connection]:
        """`first` is run with the BEGIN, which saves a round trip."""
        committing = False
        try:
            async with asyncio.timeout(self._timeout), self._turn:
                try:
                    db = await self._connection()
                    await db.execute(self._begin + first)
                    yield db
                    committing = True
                    await db.execute("COMMIT")
                except BaseException:
                    self.close()
                    raise
        except _MISTAKES as error:
            raise StoreRefused(f"PostgreSQL at {self._url.shown} refused the gateway: {error}") from None
        except _FAILURES as error:
            reason = str(error) or f"no answer within {self._timeout:g}s"
            raise StoreUnavailable(f"PostgreSQL at {self._url.shown}: {reason}", maybe_applied=committing) from None

    async def _connection(self) -> asyncpg.Connection:
        if self._db is None or self._db.is_closed():
            self._db = await asyncpg.connect(
                self._url.dsn, statement_cache_size=0, server_settings={"application_name": "oncegate"}
            )
            await prepare(self._db, self._url.shown, self._allow_volatile)
        return self._db

    def close(self) -> None:
        if self._db:
            self._db.terminate()
            self._db = None
