"""What mypyc gets wrong, and no test of one request would show."""

import ast
import tomllib

import pytest

from tests.harness.processes import ROOT

BUILD = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
MODULES = BUILD["targets"]["wheel"]["hooks"]["mypyc"]["include"]
# After an exception, their __aexit__ returns without waiting for anything.
LEAVE_AT_ONCE = ("asyncio.timeout(", "attempt", "loaded.lock", "storage.large")


@pytest.mark.parametrize("module", MODULES)
def test_no_coroutine_waits_while_it_handles_an_exception(module):
    """Compiled coroutines share one "current exception", so two that waited there would raise each other's."""
    nodes = list(ast.walk(ast.parse((ROOT / module.lstrip("/")).read_text())))
    handling = [part for node in nodes if isinstance(node, ast.Try) for part in (*node.handlers, *node.finalbody)]
    waits = ast.Await, ast.AsyncWith, ast.AsyncFor
    assert [node.lineno for part in handling for node in ast.walk(part) if isinstance(node, waits)] == []
    managers = [ast.unparse(item) for node in nodes if isinstance(node, ast.AsyncWith) for item in node.items]
    assert [one for one in managers if not one.startswith(LEAVE_AT_ONCE)] == []


@pytest.mark.parametrize("module", MODULES)
def test_no_finally_reads_a_variable_that_only_the_usual_way_has_set(module):
    """mypyc gives it the type that it has at the end of the `try`, and raises TypeError if it is still None."""
    for node in ast.walk(ast.parse((ROOT / module.lstrip("/")).read_text())):
        if isinstance(node, ast.Try) and node.finalbody and not isinstance(node.body[-1], ast.Raise | ast.Return):
            assert not names(node.body + node.handlers, ast.Store) & names(node.finalbody, ast.Load), node.lineno


def names(statements, use):
    nodes = (node for one in statements for node in ast.walk(one))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}
