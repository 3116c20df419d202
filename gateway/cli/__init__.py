"""The `oncegate` command."""
