"""The life of a key: claim, forward, settle."""
