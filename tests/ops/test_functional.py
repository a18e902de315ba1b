"""`transform` and `reduce` give what the user's function gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops

pytestmark = pytest.mark.usefixtures("quick_compiles")
X = np.float16([0.1, 0.05, 3.0])


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: a >= 0.1,
        lambda a, b: b >= 0.1,
        lambda a, b: lax.select(a > b, a, np.float16(2)),
        lambda a, b: lax.bitcast_convert_type(a, jnp.int16),
    ],
)
def test_transform_gives_what_a_direct_call_does(fn):
    want = np.stack([fn(jnp.asarray(a), jnp.asarray(X[0])) for a in X])
    np.testing.assert_array_equal(jaxops.transform(fn, X, X[0]), want, strict=True)


def test_a_side_effect_in_transform_happens_once_under_grad():
    seen = []

    def square(a):
        jax.debug.callback(lambda a: seen.append(float(a)), a)
        return a * a

    assert jax.grad(lambda x: jaxops.transform(square, x).sum())(np.float32([3])) == 6
    jax.effects_barrier()
    assert seen == [3]


@pytest.mark.parametrize(
    ("fn", "want"),
    [
        (lambda a, acc: acc + (a >= 0.1), 2),
        (lambda a, acc: acc + lax.max(a, np.float16(1)), 5),
        (lambda a, acc: lax.select(a >= 0.1, acc + 1, a - a), 1),
    ],
)
def test_reduce_hands_over_elements_in_their_own_dtype(fn, want):
    total = jaxops.reduce(fn, X, init=np.float16(0))
    assert (total, total.dtype) == (want, np.float16)


@pytest.mark.parametrize("promotion", ["standard", "strict"])
def test_reduce_accumulates_half_precision_in_float32(promotion):
    with jax.numpy_dtype_promotion(promotion):
        assert jaxops.reduce(jnp.add, np.ones(1024, jnp.bfloat16), init=0.0) == 1024


@pytest.mark.oldest_jax
def test_an_eager_reduce_compiles_once_and_sees_what_its_function_closes_over(caplog):
    factor, table, x = 2, np.int32([0, 10, 20]), np.int32([1, 2])

    def fn(a, acc):
        return acc + factor * jnp.asarray(table)[a]

    def total_and_compilations():
        caplog.clear()
        with jax.log_compiles():
            total = jaxops.reduce(fn, x, init=0).item()
        return total, caplog.text.count("Compiling jit(reduce)")

    assert total_and_compilations() == (60, 1)
    assert total_and_compilations() == (60, 0)
    table = 10 * table
    assert total_and_compilations() == (600, 0)
    factor = 3
    assert total_and_compilations() == (900, 1)


@pytest.mark.oldest_jax
def test_reduce_sees_what_an_inner_jitted_function_closes_over():
    def fn(a, acc):
        return acc + jax.jit(lambda i: table[i])(a)

    for value in (1, 2):
        table = jnp.asarray(np.int32([0, value]))
        assert jaxops.reduce(fn, np.int32([1, 1]), init=0).item() == 2 * value


def test_reduce_differentiates_what_its_function_closes_over_and_keeps_no_tracer():
    def total(factor):
        return jaxops.reduce(lambda a, acc: acc * factor + a, np.float32([1, 2, 3]), init=0.0)

    with jax.checking_leaks():
        assert jax.jit(jax.value_and_grad(total))(10.0) == (123, 22)
