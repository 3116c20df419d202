"""The embedded store: durable, and safe for several workers on one host."""
