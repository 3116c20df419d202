"""The HTTP client for upstreams. It reports one of: not sent, answered, unknown."""
