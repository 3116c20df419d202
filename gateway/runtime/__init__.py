"""Processes, listeners, signals, reload and drain."""
