"""Sums of narrow integers are exact, or refused while tracing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxops
from tests.support.basics import x64

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.oldest_jax]


def square(x):
    return jaxops.matmul(x, x)


@pytest.mark.parametrize(
    ("op", "value", "terms", "exact"),
    [
        (square, np.uint8(128), 150_528, 2_466_250_752),
        (square, np.int16(8000), 64, 4_096_000_000),
        (square, np.int8(-128), 2**17, 2**31),
        (square, np.uint16(65_535), 1, 65_535**2),
        (jaxops.sum, np.int16(-(2**15)), 2**16 + 1, -(2**31) - 2**15),
        (jaxops.sum, np.uint16(65_535), 65_538, 65_535 * 65_538),
    ],
)
def test_a_sum_past_32_bits_is_refused_or_taken_in_64(op, value, terms, exact):
    x = np.full(terms, value)
    with pytest.raises(ValueError, match=f"could overflow u?int32.*got {terms}; cast to a float"):
        jax.eval_shape(op, x)
    with x64():
        assert op(x).item() == exact


@pytest.mark.parametrize(
    ("a", "b", "terms"),
    [(np.int8(-128), np.int8(-128), 2**17 - 1), (np.uint8(255), np.int8(-128), 65_793)],
)
def test_the_longest_product_that_is_allowed_is_exact(a, b, terms):
    y = jaxops.matmul(np.full(terms, a), np.full(terms, b))
    assert y.dtype == jnp.int32 and y.item() == int(a) * int(b) * terms
    with pytest.raises(ValueError, match=f"at most {terms:,} terms"):
        jaxops.matmul(np.full(terms + 1, a), np.full(terms + 1, b))


def test_a_symbolic_length_needs_a_bound():
    def traced(*constraints):
        shape = export.symbolic_shape("k", constraints=constraints)
        return jax.eval_shape(square, jax.ShapeDtypeStruct(shape, jnp.int8))

    assert traced("k <= 1000").dtype == jnp.int32
    with pytest.raises(ValueError, match="could overflow"):
        traced()


def test_hybrid_dense_is_exact_at_its_own_limit():
    """Its inputs never reach -128, so it takes longer rows than `matmul` does."""
    weights = jaxops.Quantized(np.full((132_104, 1), -128, np.int8), np.float32(1))
    y = jaxops.hybrid_dense(np.full(132_104, -127, np.float32), weights)
    assert y.item() == np.float32(127 * 128 * 132_104)


def test_a_weakly_typed_factor_is_not_narrowed():
    y = jax.jit(lambda a: jaxops.matmul(a, jnp.full(4, 300)))(np.full(4, 100, np.int8))
    assert y.dtype == jnp.int32 and y.item() == 120_000
