"""The statements of a batch. Each takes arrays, with an element for each search or row."""

from gateway.core.life import COMPLETED, RELEASED, RUNNING, UNFINISHED
from gateway.core.records import FORMAT, MOST_READ, NO_ID_SCHEME
from gateway.store.contract import INLINE
from gateway.store.postgres.schema import COLUMNS, LIVING, NOW, TABLE
from gateway.store.rows import PLACEHOLDER

SELECTED = ", ".join(COLUMNS)
# Of the key `k`. A transaction keeps the locks that it may use in a setting, for its later statements.
_LOCK = "('x' || encode(substr(k, 1, 8), 'hex'))::bit(64)::int8"
_LOCKED = "(SELECT current_setting('oncegate.locked')::int8[])::int8[]"

# `_searches` in batch.py packs these. The version is 0 if only slots are wanted.
_SEARCHES = """(
    SELECT place, n, substr(s, 1, 16) k, substr(s, 17, 16) own, substr(s, 33, 8) endpoint,
        substr(s, 41, 8) its_id_scheme, get_byte(s, 48) v, get_byte(s, 49) = 1 whole,
        nullif(substr(s, 51), '') its_token
    FROM unnest($1::text[], $2::bytea[]) WITH ORDINALITY packed(n, s, place)) searches"""
# A stamp changes with each write of its row. It is small enough for a sum of them to fit an int8.
_OF_KEY = f"""SELECT hashtextextended(xmin::text || ctid::text, 0) >> 10 stamp, {SELECTED},
    CASE WHEN slot IN ('', own) AND (whole OR length(payload) <= {INLINE}) THEN payload END
    FROM {TABLE} WHERE key = k AND namespace = n"""
_ON_ENDPOINT = f"""{_OF_KEY} AND slot != '' AND version = v AND substr(fingerprint, 1, 8) = endpoint
    AND phase != {RELEASED} AND {LIVING}"""
_AFTER_ITS_ID_SCHEME = (
    f"CASE its_id_scheme WHEN '\\x{NO_ID_SCHEME.hex()}' THEN its_id_scheme ELSE its_id_scheme || '\\x00'::bytea END"
)
_HAS_OTHERS = f"(SELECT true FROM {TABLE} WHERE key = k AND namespace = n AND slot > '' ORDER BY slot LIMIT 1)"
_HAS_NO_OLDER = f"(SELECT phase = {PLACEHOLDER} AND status = 0 FROM {TABLE} WHERE (key, namespace, slot) = (k, n, ''))"
# The rows that an Operation of store/rows.py needs. `ORDER BY` picks the index.
_ROWS = f"""LATERAL (
    ({_OF_KEY} AND slot = '') UNION ALL
    SELECT * FROM (
        ({_OF_KEY} AND slot = own) UNION ALL ({_OF_KEY} AND slot = its_token) UNION ALL
        ({_ON_ENDPOINT} AND rule < its_id_scheme ORDER BY rule LIMIT {MOST_READ + 1}) UNION ALL
        ({_ON_ENDPOINT} AND rule >= {_AFTER_ITS_ID_SCHEME} ORDER BY rule LIMIT {MOST_READ + 1}) UNION ALL
        ({_OF_KEY} AND slot > '' AND id != '' AND version != {FORMAT} AND {LIVING} AND v = {FORMAT}
            AND {_HAS_NO_OLDER} IS NOT TRUE ORDER BY slot LIMIT 1)
    ) others WHERE {_HAS_OTHERS}) rows"""

# It also locks those keys of $3 that it finds no row of, for INSERT.
READ = f"""
WITH found AS MATERIALIZED (SELECT place, rows.* FROM {_SEARCHES}, {_ROWS}),
head AS MATERIALIZED (
    SELECT {NOW}, set_config('oncegate.locked', ARRAY(
        SELECT {_LOCK} FROM unnest($3::bytea[]) k
        WHERE CASE WHEN k = ANY(ARRAY(SELECT key FROM found)) THEN false ELSE pg_try_advisory_xact_lock({_LOCK}) END
    )::text, true))
SELECT head.*, found.* FROM head LEFT JOIN found ON true"""

# The usual claim, of a key that has no row at all. It looks again, since READ saw the table as it was before the lock.
# ON CONFLICT would not do: the first slot may be free while another record stands.
INSERT = f"""
INSERT INTO {TABLE} (namespace, key, slot, version, phase, id, fingerprint, rule, token, meta,
    created, deadline, lease, unknown_ttl, status)
SELECT n, k, '', {FORMAT}, {RUNNING}, substr(p, 1, 16), substr(p, 17, 16), substr(p, 33, 8), substr(p, 41, 12),
    substr(p, 53), {NOW}, {NOW} + lease, lease, unknown_ttl, 0
FROM unnest($1::text[], $2::bytea[], $3::bytea[], $4::int8[], $5::int8[]) new(n, k, p, lease, unknown_ttl)
WHERE {_LOCK} = ANY({_LOCKED}) AND (SELECT true FROM {TABLE} WHERE key = k AND namespace = n LIMIT 1) IS NULL
RETURNING key || id || token"""

# The usual completion, of a record that is its key's only one, or whose placeholder outlives it. If the row has changed
# since the statement began, it is left alone. The statement has no join, whose order the planner would have to guess.
_PLACE = "array_position($3::bytea[], key || id || token || convert_to(namespace, 'UTF8'))"
COMPLETE = f"""
UPDATE {TABLE} SET (phase, deadline, expires, status, payload) = (
    SELECT {COMPLETED}, {NOW}, {NOW} + ($5::int8[])[i], ($4::int8[])[i], ($6::bytea[])[i] FROM {_PLACE} i)
WHERE ctid = ANY(ARRAY(
    SELECT (
        SELECT CASE WHEN phase != {PLACEHOLDER} THEN ctid WHEN expires >= {NOW} + ttl THEN (
            SELECT ctid FROM {TABLE} WHERE (key, namespace, slot) = (k, n, substr(name, 17, 16))) END
        FROM {TABLE} WHERE (key, namespace, slot) = (k, n, ''))
    FROM unnest($1::text[], $2::bytea[], $3::bytea[], $5::int8[]) done(n, k, name, ttl)
    WHERE pg_try_advisory_xact_lock({_LOCK})))
AND {_PLACE} IS NOT NULL AND version = {FORMAT} AND phase IN {UNFINISHED} AND {LIVING}
RETURNING key || id || token"""

# Any other write takes these five. CHECK is a statement of its own: LOCK sees the table as it was before the lock.
LOCK = f"""
SELECT set_config('oncegate.locked', ARRAY(
    SELECT {_LOCK} FROM unnest($1::bytea[]) k WHERE pg_try_advisory_xact_lock({_LOCK}))::text, true)"""
# It repeats the read, and keeps only the locks of keys whose rows still have the same stamps.
CHECK = f"""
SELECT set_config('oncegate.locked', ARRAY(
    SELECT unnest({_LOCKED}) EXCEPT
    SELECT {_LOCK} FROM {_SEARCHES} WHERE ($3::int8[])[place] != (SELECT coalesce(sum(stamp), 0) FROM {_ROWS})
)::text, true)"""
_IN_SLOTS = f"""ctid = ANY(ARRAY(
    SELECT (SELECT ctid FROM {TABLE} WHERE (key, namespace, slot) = (k, n, s))
    FROM unnest($1::text[], $2::bytea[], $3::bytea[]) slots(n, k, s) WHERE {_LOCK} = ANY({_LOCKED})))"""
DELETE = f"DELETE FROM {TABLE} WHERE {_IN_SLOTS}"
MOVE_ASIDE = f"UPDATE {TABLE} SET slot = id WHERE {_IN_SLOTS}"

WRITTEN = {"namespace": "text", **{name: kind if kind == "bytea" else "int8" for name, kind in COLUMNS.items()}}
WRITTEN["payload"] = "bytea"
UPSERT = f"""
INSERT INTO {TABLE} ({", ".join(WRITTEN)})
SELECT * FROM unnest({", ".join(f"${place}::{kind}[]" for place, kind in enumerate(WRITTEN.values(), 1))}) new(n, k)
WHERE {_LOCK} = ANY({_LOCKED})
ON CONFLICT (key, namespace, slot) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in WRITTEN)}"""
