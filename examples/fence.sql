-- The fence's table, in the same PostgreSQL database as the API's own data.
CREATE TABLE IF NOT EXISTS oncegate_attempts (
    id text PRIMARY KEY,
    acted boolean NOT NULL,
    response jsonb NOT NULL DEFAULT '{}',
    created timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX IF NOT EXISTS oncegate_attempts_by_age ON oncegate_attempts (created);
