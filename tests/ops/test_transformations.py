"""Every differentiable op under every JAX transformation.

Finite differences anchor the op's gradient in float64. Each transformation must then give, in
float32, what that one program gives. The checks are those that `jaxops.testing.assert_op` runs.
"""

import itertools
import re
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxops
from jaxops._kernels.formulas.activation_table import ACTIVATIONS
from jaxops._tools.verification.comparison import Tolerance
from tests.support.basics import assert_close, x64
from tests.support.derivatives import (
    ON_THE_OLDEST_JAX,
    ROWS,
    SLOW,
    InFloat64,
    assert_same,
    check_of,
    nested,
    with_grad,
)
from tests.support.op_table import NOT_DIFFERENTIABLE, NOT_OPS, TABLE

pytestmark = pytest.mark.usefixtures("quick_compiles", "strict_promotion")

SMOOTH_AT_ZERO = {name for name, row in ACTIVATIONS.items() if not row.gate} - {"abs"}


@pytest.fixture(scope="module", params=ROWS)
def op(request, quick_compiles):
    row = TABLE[request.param]
    with jax.numpy_dtype_promotion("strict"):
        exact = InFloat64(row)
    name, check = request.param.split(":")[0], check_of(row.function, row, exact)
    return SimpleNamespace(name=name, row=row, args=row.arguments(), exact=exact, check=check)


def test_the_table_has_every_public_op():
    in_table = {name.split(":")[0] for name in TABLE}
    assert in_table == set(jaxops.__all__) - NOT_DIFFERENTIABLE - NOT_OPS
    assert {*ON_THE_OLDEST_JAX, *SLOW} <= set(TABLE)


def test_each_element_of_the_gradient_matches_finite_differences(op):
    if op.row.stand_in:

        def derivatives(f, *args):
            every = tuple(range(len(args)))
            return [order(f, every)(*args) for order in (jax.jacfwd, jax.jacrev, jax.hessian)]

        with x64():
            args, jitted = [*map(np.float64, op.args)], jax.jit(derivatives, static_argnums=0)
            assert_close(jitted(op.row.function, *args), jitted(op.row.stand_in, *args), 1e-12)
        return
    for position, array in enumerate(op.args):
        elements = np.eye(array.size).reshape(array.size, *array.shape)
        op.check.gradient(position, elements, Tolerance(5e-7, 5e-7))


def test_both_modes_and_orders_scan_and_checkpoint(op):
    op.check.derivatives(op.row.arguments(1), smooth=not op.row.stand_in)


def test_vmap_over_any_subset_inside_and_outside_grad(op):
    subsets = [s for s in itertools.product([False, True], repeat=len(op.args)) if any(s)]
    op.check.vmaps(subsets)


def test_nested_vmap_and_export_with_a_symbolic_batch(op):
    (batch,) = export.symbolic_shape("b")
    shapes = [[batch if size == "b" else size for size in shape] for shape in op.row.shapes]
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    exported = export.export(jax.jit(with_grad(op.row.function)))(*types)
    both = jax.jit(lambda *a: [exported.call(*a), with_grad(nested(op.row.function))(*a)])
    got = both(*op.args)
    assert_same(got, [op.exact(*op.args)] * 2)
    chex.assert_type(jax.tree.leaves(got), jnp.float32)


def test_without_jit_no_step_makes_a_nan(op):
    with jax.disable_jit(), jax.debug_nans():
        y, pullback = jax.vjp(op.row.function, *map(jnp.asarray, op.args))
        got = op.row.function(*op.args), pullback(np.cos(y))
    assert_same(got, op.exact(*op.args))


def test_profiles_show_the_name_in_both_passes(op):
    text = op.exact.lowered.as_text(debug_info=True)
    forward = set(re.findall(r"/jvp\((?:jit\()?(\w+)", text))
    backward = set(re.findall(r"/transpose\(jvp\((?:jit\()?(\w+)", text))
    assert op.name.removesuffix("_forward") in forward & backward, (forward, backward)


def test_no_grad_detaches():
    value, grads = jax.value_and_grad(jaxops.no_grad(jaxops.hadamard), (0, 1))(2.0, 3.0)
    assert (value, *grads) == (6, 0, 0)


@pytest.mark.parametrize("name", sorted(SMOOTH_AT_ZERO))
def test_three_derivatives_hold_at_zero(name):
    def activate(x):
        return jaxops.bias_activation(x[None], jnp.zeros(1), name)[0]

    def ladder(x):
        first = jax.grad(activate)
        return jnp.stack([activate(x), first(x), jax.grad(first)(x), jax.hessian(first)(x)])

    with x64():
        below, at, above = map(np.asarray, map(jax.jit(ladder), np.float64([-1e-5, 0, 1e-5])))
    np.testing.assert_allclose(at[1:], (above - below)[:-1] / 2e-5, atol=1e-7)
