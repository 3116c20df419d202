"""Exceptions that no code expects."""

import pytest

from tests.harness.gateway import COMPILED

patches_the_source = pytest.mark.skipif(COMPILED, reason="compiled functions can't be replaced")

BUG = "a bug that a test has planted"


def break_once(monkeypatch, target, name):
    """The next call raises. The list that this returns is empty until then."""
    original, calls = getattr(target, name), []

    def broken(*arguments, **options):
        if calls:
            return original(*arguments, **options)
        calls.append(arguments)
        raise RuntimeError(BUG)

    monkeypatch.setattr(target, name, broken)
    return calls
