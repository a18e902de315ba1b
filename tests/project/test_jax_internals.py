"""One file names JAX's call primitives, and one tests its version."""

import ast

import pytest

from tests.support.basics import ROOT

CALL_NAMES = {"jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "checkpoint", "remat2"}
CALL_NAMES |= {"custom_jvp_call", "custom_vjp_call", "scan", "while", "cond", "shard_map"}
CALL_NAMES |= {"call_hi_primitive", "_prim", "jaxpr", "call_jaxpr", "body_jaxpr", "cond_jaxpr"}
CALL_NAMES |= {"branches", "branches_platforms"}


def call_names(source):
    strings = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    return sorted(CALL_NAMES.intersection(strings))


def version_tests(source):
    nodes = ast.walk(ast.parse(source))
    names = (getattr(node, "attr", None) or getattr(node, "name", None) for node in nodes)
    return [name for name in names if name == "__version_info__"]


@pytest.mark.parametrize(
    ("find", "home"), [(call_names, "_core/jaxprs.py"), (version_tests, "_core/compat.py")]
)
def test_only_one_file_knows(find, home):
    package = ROOT / "jaxops"
    found = {
        path.relative_to(package).as_posix(): find(path.read_text(encoding="utf-8"))
        for path in package.rglob("*.py")
    }
    assert found.pop(home)
    others = {(path, name) for path, names in found.items() for name in names}
    assert others <= {("_tools/verification/op_check.py", "jit")}  # The title of one of its checks.
