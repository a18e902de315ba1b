"""The kernels under JAX's transformations."""

import functools

import jax
import pytest
from jax import export

from tests.support.basics import KERNELS, needs_kernels
from tests.support.derivatives import (
    InFloat64,
    assert_same,
    assert_vmaps_agree,
    dot,
    every_derivative,
    grad_of,
    loss_of,
    nested,
    scanned,
)
from tests.support.op_table import TABLE, WITH_KERNELS

pytestmark = pytest.mark.usefixtures("quick_compiles", "strict_promotion")


def rows(names):
    """A sample runs on every JAX, and the rest only in CI."""
    sample = ("bias_activation", "multiply_scale_factor", "batch_norm")
    mark = pytest.mark
    return [pytest.param(n, marks=mark.every_jax if n in sample else mark.slow) for n in names]


# One of each kind of sweep, since the interpreter takes a second to compile each kernel.
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "name", rows(["relu", "bias_activation", "multiply_scale_factor", "batch_norm", "fuse"])
)
def test_kernels_under_transformations(kernel, name):
    row = TABLE[name]
    function = functools.partial(row.function, implementation=kernel)
    args, tangents, exact = tuple(row.arguments()), tuple(row.arguments(1)), InFloat64(row)

    @jax.jit
    def results(args, tangents):
        value, pullback = jax.vjp(loss_of(function), *args)
        return (
            jax.jvp(loss_of(function), args, tangents)[1],
            jax.linear_transpose(pullback, value)(tangents)[0],
            jax.jvp(grad_of(function), args, tangents),
            grad_of(scanned(nested(function)))(*args),
        )

    (_, gradient), (_, product) = exact(*args), exact.differences(args, tangents)
    slope = dot(gradient, tangents)
    assert_same(results(args, tangents), (slope, slope, (gradient, product), gradient))


@pytest.mark.parametrize("kernel", KERNELS)
def test_second_derivatives_of_a_kernel_that_maps_more_than_xla_would(kernel):
    row = TABLE["batch_norm_backward"]
    function = functools.partial(row.function, implementation=kernel)
    assert_vmaps_agree(function, row, InFloat64(row), [(True, False, False)])


@needs_kernels
@pytest.mark.parametrize("name", rows(WITH_KERNELS))
def test_kernels_lower_under_transformations_and_stay_in_the_gradient(name):
    row = TABLE[name]
    function = functools.partial(row.function, implementation="pallas")
    args = row.arguments()

    def kernels_in(transformed):
        lowered = jax.jit(transformed).trace(*args).lower(lowering_platforms=("cuda",))
        return lowered.as_text().count("custom_call @mosaic_gpu")

    checks = [export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    exported = export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)(*args)
    forward = exported.mlir_module().count("custom_call @mosaic_gpu")
    assert forward
    # The int8 gradients are XLA's products, and a backward op's is a second derivative.
    least = dict.fromkeys(
        ("multiply_scale_factor", "hybrid_dense", "hybrid_conv2d", "batch_norm_backward"), 1
    )
    for wrapped in (function, jax.checkpoint(function), scanned(nested(function))):
        assert kernels_in(jax.value_and_grad(loss_of(wrapped))) >= least.get(name, forward + 1)
    assert kernels_in(lambda *args: every_derivative(function, args, args))
