"""Where records live: one contract, on SQLite and on Redis."""
