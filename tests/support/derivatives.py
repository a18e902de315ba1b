"""What the tests that go through the op table differentiate, and what they compare it with."""

import functools

import chex
import pytest

from jaxops._tools.verification import op_check
from jaxops._tools.verification.comparison import Tolerance
from jaxops._tools.verification.op_check import dot  # noqa: F401
from jaxops._tools.verification.routes import (
    derivative_routes,
    grad_of,  # noqa: F401
    loss_of,  # noqa: F401
    nested,  # noqa: F401
    scanned,  # noqa: F401
    with_grad,  # noqa: F401
)
from tests.support.op_table import TABLE

# All ops reach JAX's transformations through one helper, so a few of each kind stand for them.
ON_THE_OLDEST_JAX = ("fill", "bias_activation", "max_pool:unpadded", "batch_norm:masked")
# Costly rows whose code another row also runs.
SLOW = (
    "adaptive_avg_pool",
    "avg_pool_backward",
    "axpby",
    "batch_norm:evaluation",
    "batch_norm_backward",
    "batch_norm_forward",
    "conv1d",
    "conv2d_backward_data",
    "conv2d_backward_filter",
    "conv3d",
    "conv_batch_norm:evaluation",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "layer_norm",
    "linear_cross_entropy",
    "max_pool_backward",
    "relu_max_pool",
    "relu_max_pool_backward",
)
MARKED = {"oldest_jax": ON_THE_OLDEST_JAX, "slow": SLOW}
ROWS = [
    pytest.param(name, marks=[getattr(pytest.mark, m) for m in MARKED if name in MARKED[m]])
    for name in TABLE
]

TOLERANCE = Tolerance(2e-4, 2e-4)
assert_same = functools.partial(chex.assert_trees_all_close, rtol=2e-4, atol=2e-4)


class InFloat64(op_check.InFloat64):
    def __init__(self, row):
        super().__init__(row.function, row.arguments())


def check_of(function, row, exact):
    """The checks of `jaxops.testing.assert_op`, on the row's arguments and with a set tolerance."""
    return op_check.OpCheck(function, row.arguments(), row.arguments(1), exact, TOLERANCE)


def assert_vmaps_agree(function, row, exact, subsets):
    check_of(function, row, exact).vmaps(subsets)


def every_derivative(function, args, tangents):
    groups = derivative_routes(function).values()
    return [route(tuple(args), tuple(tangents)) for group in groups for route in group.values()]
