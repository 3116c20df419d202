"""The chaos checker: `make chaos`, or `python -m tests.chaos --help`."""
