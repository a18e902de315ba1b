"""What the tests that go through the op table differentiate, and what they compare it with."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import TABLE
from support import x64

# All ops reach JAX's transformations through one helper, so a few of each kind stand for them.
ON_THE_OLDEST_JAX = ("fill", "bias_activation", "max_pool:unpadded", "batch_norm:masked")
# Costly rows whose code another row also runs.
SLOW = (
    "avg_pool_backward",
    "axpby",
    "batch_norm:evaluation",
    "batch_norm_backward",
    "batch_norm_forward",
    "conv1d",
    "conv2d_backward_data",
    "conv2d_backward_filter",
    "conv_batch_norm:evaluation",
    "conv_transpose2d",
    "layer_norm",
    "max_pool_backward",
    "relu_max_pool",
    "relu_max_pool_backward",
)
MARKED = {"oldest_jax": ON_THE_OLDEST_JAX, "slow": SLOW}
ROWS = [
    pytest.param(name, marks=[getattr(pytest.mark, m) for m in MARKED if name in MARKED[m]])
    for name in TABLE
]

assert_same = functools.partial(chex.assert_trees_all_close, rtol=2e-4, atol=2e-4)


def loss_of(function):
    return lambda *args: jnp.sin(function(*args)).sum()


def grad_of(function):
    return lambda *args: jax.grad(loss_of(function), tuple(range(len(args))))(*args)


def with_grad(function):
    return lambda *args: (function(*args), grad_of(function)(*args))


def dot(a, b):
    return sum(np.vdot(p, q) for p, q in zip(a, b, strict=True))


class InFloat64:
    """A row's result and gradients. It compiles once, so a call costs next to nothing."""

    def __init__(self, row):
        with x64():
            self.lowered = jax.jit(with_grad(row.function)).lower(*self._wide(row.arguments()))
        self._compile = functools.cache(self.lowered.compile)

    @staticmethod
    def _wide(args):
        return [np.asarray(a, np.float64) for a in args]

    def __call__(self, *args):
        with x64():
            return jax.tree.map(np.asarray, self._compile()(*self._wide(args)))

    def differences(self, args, direction, step=1e-6):
        """Return the slopes of the loss and of the gradients, by central differences."""
        (y, grads), (other_y, other_grads) = (
            self(*(a + h * t for a, t in zip(self._wide(args), self._wide(direction), strict=True)))
            for h in (step, -step)
        )
        changes = tuple((a - b) / (2 * step) for a, b in zip(grads, other_grads, strict=True))
        return (np.sin(y) - np.sin(other_y)).sum() / (2 * step), changes


def every_derivative(function, args, tangents):
    """Return the loss's gradient, its slope, and the Hessian's product, by every route."""
    loss, grad, every = loss_of(function), grad_of(function), tuple(range(len(args)))
    args, tangents = tuple(args), tuple(tangents)

    def slope(*args):
        return jax.jvp(loss, args, tangents)[1]

    value, pullback = jax.vjp(loss, *args)
    gradients = {
        "grad": grad(*args),
        "jacfwd": jax.jacfwd(loss, every)(*args),
        "scan": grad_of(scanned(function))(*args),
        "checkpoint": grad_of(jax.checkpoint(function))(*args),
    }
    forward_value, curvature = jax.jvp(slope, args, tangents)
    slopes = {
        "jvp": slope(*args),
        "jvp under jvp": forward_value,
        "linearize": jax.linearize(loss, *args)[1](*tangents),
        "linear_transpose of vjp": jax.linear_transpose(pullback, value)(tangents)[0],
    }
    products = {
        "jvp of grad": jax.jvp(grad, args, tangents)[1],
        "vjp of grad": jax.vjp(grad, *args)[1](tangents),
        "grad of jvp": jax.grad(slope, every)(*args),
    }
    return gradients, slopes, products, curvature, jax.hessian(loss)(*args)


def scanned(function):
    def twice(*args):
        stacked = jnp.stack([args[0]] * 2)
        return jax.lax.scan(lambda _, x: (None, function(x, *args[1:])), None, stacked)[1][1]

    return twice


def nested(function):
    """Map over the last argument, and inside that over the first."""

    def corner(*args):
        rest = [None] * (len(args) - 1)
        mapped = jax.vmap(jax.vmap(function, (0, *rest)), (*rest, 0))
        args = [jnp.stack([args[0] / 2, args[0]]), *args[1:]]
        return mapped(*args[:-1], jnp.stack([-args[-1], args[-1]]))[1, 1]

    return corner


def assert_vmaps_agree(function, row, exact, subsets):
    """Compare with a loop of calls, over examples that differ in the mapped arguments."""
    examples = [row.arguments(seed) for seed in range(2)]
    stacked = [np.stack(values, axis=-1) for values in zip(*examples, strict=True)]

    def chosen(subset, mapped, shared):
        return [a if on else b for a, b, on in zip(mapped, shared, subset, strict=True)]

    @jax.jit
    def run(stacked, shared):
        results = []
        for subset in subsets:
            axes, args = [-1 if on else None for on in subset], chosen(subset, stacked, shared)
            inside = jax.vmap(with_grad(function), axes, -1)(*args)
            results.append((inside, grad_of(jax.vmap(function, axes, -1))(*args)))
        return results

    for subset, (inside, outside) in zip(subsets, run(stacked, examples[0]), strict=True):
        calls = (exact(*chosen(subset, example, examples[0])) for example in examples)
        y, grads = jax.tree.map(lambda *a: np.stack(a, -1), *calls)
        assert_same(inside, (y, grads))
        assert_same(outside, tuple(chosen(subset, grads, [g.sum(-1) for g in grads])))
