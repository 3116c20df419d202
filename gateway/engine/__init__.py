"""The life of a key: claim it, send its request, and store or replay the response."""
