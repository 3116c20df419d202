"""The table, and whether a server can keep the promise."""

from gateway.core.records import FORMAT
from gateway.store.contract import StoreRefused, StoreUnavailable
from gateway.store.postgres.connection import Connection
from gateway.store.rows import WITHDRAWN

TABLE = "oncegate_records"
# As in store/rows.py, with their types.
COLUMNS = {
    "key": "bytea", "slot": "bytea", "version": "int2", "phase": "int2", "id": "bytea", "fingerprint": "bytea",
    "rule": "bytea", "token": "bytea", "created": "int8", "deadline": "int8", "lease": "int4", "unknown_ttl": "int8",
    "expires": "int8", "status": "int2", "meta": "bytea",
}  # fmt: skip
NOW = "(SELECT (date_part('epoch', statement_timestamp()) * 1000)::int8)"
LIVING = f"(expires IS NULL OR expires > {NOW})"
# A namespace's heartbeat. The count is kept where a record has its time of creation.
BEAT = f"""
INSERT INTO {TABLE} AS old (key, namespace, slot, version, phase, created)
VALUES ('', $1, '', {FORMAT}, {WITHDRAWN}, 1)
ON CONFLICT (key, namespace, slot) DO UPDATE SET created = old.created + 1 RETURNING created"""

# Every key leaves two dead rows, so vacuum early. Responses come compressed, so the server needn't try.
_CREATE = f"""
SELECT pg_advisory_xact_lock(hashtext('{TABLE}'), 0);
CREATE TABLE IF NOT EXISTS {TABLE} (
    {", ".join(f"{name} {kind}" for name, kind in COLUMNS.items())}, namespace text COLLATE "C", payload bytea,
    PRIMARY KEY (key, namespace, slot)
) WITH (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_limit = 2000,
    toast.autovacuum_vacuum_scale_factor = 0.05);
ALTER TABLE {TABLE} ALTER payload SET STORAGE EXTERNAL;
CREATE INDEX IF NOT EXISTS oncegate_by_expiry ON {TABLE} (expires) WHERE expires IS NOT NULL;
CREATE INDEX IF NOT EXISTS oncegate_unsettled ON {TABLE} (namespace, phase, deadline, key, slot) WHERE phase < 3;
CREATE INDEX IF NOT EXISTS oncegate_guard ON {TABLE} (key, substr(fingerprint, 1, 8), rule) WHERE slot != ''
"""


async def prepare(db: Connection, where: str, timeout: float, *, allow_volatile: bool) -> None:
    db.begin(timeout)
    query = f"SELECT pg_backend_pid(), pg_is_in_recovery(), current_setting('fsync'), to_regclass('{TABLE}') IS NULL"
    [[(backend, standby, fsync, missing)]] = await db.commit((query, ()))
    if standby:
        raise StoreRefused(f"PostgreSQL at {where} is a standby. Name the primary in store.url")
    if fsync != "on" and not allow_volatile:
        raise StoreRefused(
            f"PostgreSQL at {where} has fsync = off, so a power cut can lose keys, whose requests would then run "
            "twice. Turn it on. If its provider keeps commits safe by other means, as Neon does, or to accept the "
            "risk, set store.allow_volatile or pass --allow-volatile-store."
        )
    if db.is_pooled(backend):
        await _refuse_statement_pooling(db, where, timeout)
    if missing:
        db.begin(timeout)
        await db.commit(*((statement, ()) for statement in _CREATE.split(";")))
    if not db.is_pooled(backend):
        db.keep_plans()


async def _refuse_statement_pooling(db: Connection, where: str, timeout: float) -> None:
    """Such a pooler lets a transaction through only if it is sent in one piece, as most of ours are."""
    try:
        db.begin(timeout)
        await db.ask(("SELECT 1", ()))
        await db.commit()
    except StoreUnavailable as error:
        if "statement pooling" not in str(error):
            raise
        raise StoreRefused(
            f"The pooler at {where} is in statement mode, which has no transactions. Set its pool_mode to transaction"
        ) from None
