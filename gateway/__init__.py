"""Oncegate: a reverse proxy that makes an existing HTTP API safe to retry."""

__version__ = "0.4.0"
