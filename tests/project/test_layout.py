"""Imports run one way: down the list of levels in docs/architecture.md."""

import ast

import pytest

from tests.support.basics import ROOT

LEVELS = ["jaxops._core", "jaxops._kernels", "jaxops._ops", "jaxops._tools", "jaxops.nn"]
NN_LEVELS = [f"jaxops.nn.{name}" for name in ("layers", "models", "transforms", "pretrained")]


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def upward(source, level, levels):
    """The imports from the package that are neither from `level` nor from one below it."""
    below = LEVELS[:-1] if levels is NN_LEVELS else []
    allowed = tuple(f"{name}." for name in [*below, *levels[: levels.index(level) + 1]])
    ours = [name for name in imported(source) if name.split(".")[0] == "jaxops"]
    return [name for name in ours if not name.startswith(allowed)]


@pytest.mark.parametrize("level", LEVELS + NN_LEVELS)
def test_a_level_imports_nothing_from_above(level):
    levels = LEVELS if level in LEVELS else NN_LEVELS
    files = list(ROOT.joinpath(*level.split(".")).rglob("*.py"))
    found = {path.name: upward(path.read_text(encoding="utf-8"), level, levels) for path in files}
    assert files
    assert {name: imports for name, imports in found.items() if imports} == {}


def test_an_upward_import_is_found():
    source = "from jaxops._core import checks\ndef f():\n    from jaxops import relu, nn"
    assert upward(source, "jaxops._ops", LEVELS) == ["jaxops.relu", "jaxops.nn"]
