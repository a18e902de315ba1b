"""Every differentiable op under every JAX transformation.

Finite differences anchor the first and second derivatives. The other transformations must then
agree with plain calls of the op and of its gradient.
"""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from op_table import NOT_DIFFERENTIABLE, NOT_OPS, TABLE, WITH_KERNELS
from support import KERNELS, assert_close, needs_kernels, x64

import jaxops

pytestmark = pytest.mark.usefixtures("quick_compiles")
every_op = pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
assert_same = functools.partial(chex.assert_trees_all_close, rtol=2e-4, atol=2e-4)


@pytest.fixture(autouse=True)
def _strict():
    with jax.numpy_dtype_promotion("strict"):
        yield


def test_the_table_has_every_public_op():
    assert {name.split(":")[0] for name in TABLE} == set(
        jaxops.__all__
    ) - NOT_DIFFERENTIABLE - NOT_OPS


def loss_of(function):
    return lambda *args: jnp.sin(function(*args)).sum()


def grad_of(function, args):
    return jax.grad(loss_of(function), tuple(range(len(args))))


def dot(a, b):
    return sum(jnp.vdot(p, q) for p, q in zip(a, b, strict=True))


@every_op
def test_derivatives_match_finite_differences(row):
    with x64():
        args = [a.astype(np.float64) for a in row.arguments()]
        if row.stand_in:
            for order in (jax.jacfwd, jax.jacrev, jax.hessian):
                assert_close(
                    *(order(f, (0, 1, 2))(*args) for f in (row.function, row.stand_in)), 1e-12
                )
        else:
            chex.assert_numerical_grads(
                jax.jit(row.function), args, order=2, atol=1e-5, rtol=1e-5, eps=1e-6
            )


def derivatives(function, args, tangents):
    """Return groups of results that must be equal, each reached by another transformation."""
    loss, grad = loss_of(function), grad_of(function, args)
    every = tuple(range(len(args)))
    slopes = [
        dot(grad(*args), tangents),
        jax.jvp(loss, args, tangents)[1],
        jax.linearize(loss, *args)[1](*tangents),
        dot(jax.jacfwd(loss, every)(*args), tangents),
    ]
    hessian_products = [
        jnp.tensordot(jax.hessian(loss)(*args), tangents[0], args[0].ndim),
        jax.grad(lambda x: jnp.vdot(jax.grad(loss)(x, *args[1:]), tangents[0]))(args[0]),
    ]
    return slopes, hessian_products


def scanned(function):
    def twice(*args):
        stacked = jnp.stack([args[0]] * 2)
        return jax.lax.scan(lambda _, x: (None, function(x, *args[1:])), None, stacked)[1][1]

    return twice


def assert_groups_agree(groups):
    for group in groups:
        assert_same(*group)


@every_op
def test_forward_mode_scan_and_checkpoint_agree_with_grad(row):
    @jax.jit
    def groups(args, tangents):
        wrapped = (row.function, scanned(row.function), jax.checkpoint(row.function))
        return *derivatives(row.function, args, tangents), [
            grad_of(f, args)(*args) for f in wrapped
        ]

    assert_groups_agree(groups(row.arguments(), row.arguments(1)))


def assert_vmaps_agree(function, row, subsets):
    """Compare with a loop of XLA calls, over examples that differ in the mapped arguments."""
    examples = [row.arguments(seed) for seed in range(2)]
    stacked = [np.stack(values, axis=-1) for values in zip(*examples, strict=True)]
    single = jax.jit(lambda *args: (row.function(*args), grad_of(row.function, args)(*args)))

    @jax.jit
    def mapped(stacked):
        results = []
        for subset in subsets:
            axes = tuple(-1 if on else None for on in subset)
            args = [a if on else a[..., 0] for a, on in zip(stacked, subset, strict=True)]
            inside = jax.vmap(lambda *a: (function(*a), grad_of(function, a)(*a)), axes, -1)(*args)
            results.append((inside, grad_of(jax.vmap(function, axes), args)(*args)))
        return results

    for subset, (inside, outside) in zip(subsets, mapped(stacked), strict=True):
        calls = [
            [a if on else b for a, b, on in zip(e, examples[0], subset, strict=True)]
            for e in examples
        ]
        want = jax.tree.map(lambda *a: np.stack(a, -1), *(single(*call) for call in calls))
        assert_same(inside, want)
        assert_same(
            outside, tuple(g if on else g.sum(-1) for g, on in zip(want[1], subset, strict=True))
        )


def nested(function, count):
    """Map over the last argument, and inside that over the first."""
    inner = jax.vmap(function, (0, *[None] * (count - 1)))
    outer = jax.vmap(inner, (*[None] * (count - 1), 0))

    def corner(*args):
        args = [jnp.stack([a / 2, a]) if i == 0 else a for i, a in enumerate(args)]
        return outer(*args[:-1], jnp.stack([-args[-1], args[-1]]))[1, 1]

    return corner


@every_op
def test_vmap_over_any_subset_inside_and_outside_grad(row):
    subsets = [s for s in itertools.product([False, True], repeat=len(row.shapes)) if any(s)]
    assert_vmaps_agree(row.function, row, subsets)


@every_op
def test_nested_vmap_variants_and_export(row):
    args = row.arguments()

    def with_grad(function):
        return lambda *args: (function(*args), grad_of(function, args)(*args))

    plain = jax.jit(with_grad(row.function))
    want = plain(*args)
    assert_same(jax.jit(with_grad(nested(row.function, len(args))))(*args), want)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(plain, *args), want)

    (batch,) = export.symbolic_shape("b")
    shapes = [[batch if size == "b" else size for size in shape] for shape in row.shapes]
    exported = export.export(plain)(*(jax.ShapeDtypeStruct(s, jnp.float32) for s in shapes))
    assert_same(exported.call(*args), want)
    larger = row.arguments(batch=7)
    assert_same(exported.call(*larger), plain(*larger))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_every_op(self):
        for name, row in TABLE.items():
            with self.subTest(name):
                args = row.arguments()
                assert_same(self.variant(row.function)(*args), row.function(*args))


# One of each kind of sweep, since the interpreter takes a second to compile each kernel.
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", ["relu", "bias_activation", "multiply_scale_factor", "batch_norm"])
def test_kernels_under_transformations(kernel, name):
    row = TABLE[name]
    function = functools.partial(row.function, implementation=kernel)
    args, tangents = row.arguments(), row.arguments(1)

    @functools.partial(jax.jit, static_argnums=0)
    def results(function, args, tangents):
        loss, looped = loss_of(function), scanned(nested(function, len(args)))
        second = jax.jvp(grad_of(function, args), args, tangents)
        return jax.jvp(loss, args, tangents), second, grad_of(looped, args)(*args)

    assert_same(results(function, args, tangents), results(row.function, args, tangents))


@pytest.mark.parametrize("kernel", KERNELS)
def test_second_derivatives_of_a_kernel_that_maps_more_than_xla_would(kernel):
    row = TABLE["batch_norm_backward"]
    function = functools.partial(row.function, implementation=kernel)
    assert_vmaps_agree(function, row, [(True, False, False)])


@needs_kernels
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_kernels_lower_under_transformations_and_stay_in_the_gradient(name):
    row = TABLE[name]
    function = functools.partial(row.function, implementation="pallas")
    args = row.arguments()

    def kernels_in(transformed):
        lowered = jax.jit(transformed).trace(*args).lower(lowering_platforms=("cuda",))
        return lowered.as_text().count("custom_call @mosaic_gpu")

    forward = kernels_in(function)
    # The int8 gradients are matrix products, and a backward op's is a second derivative.
    least = {"multiply_scale_factor": 1, "hybrid_dense": 1, "batch_norm_backward": 1}
    for wrapped in (function, jax.checkpoint(function), scanned(nested(function, len(args)))):
        assert kernels_in(jax.value_and_grad(loss_of(wrapped))) >= least.get(name, forward + 1)
    assert forward
    kernels_in(lambda *args: derivatives(function, list(args), list(args)))
    checks = [export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    exported = export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)(*args)
    assert "mosaic_gpu" in exported.mlir_module()


def test_no_grad_detaches():
    value, grads = jax.value_and_grad(jaxops.no_grad(jaxops.hadamard), (0, 1))(2.0, 3.0)
    assert (value, *grads) == (6, 0, 0)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "softplus"])
def test_higher_derivatives_hold_at_zero(name):
    with x64():
        curvature = jax.jit(jax.grad(jax.grad(getattr(jaxops, name))))
        chex.assert_numerical_grads(getattr(jaxops, name), [np.zeros(())], order=2)
        chex.assert_numerical_grads(curvature, [np.zeros(())], order=1)
