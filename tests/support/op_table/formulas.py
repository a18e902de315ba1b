import functools

import jax.numpy as jnp

import jaxops
from tests.support.op_table.row import MATRIX, VECTOR, Row


def fuse(x, skip, gain):
    """Named as its row is, since a fused function goes by its own name in profiles."""
    total = x + skip
    return total, jaxops.rms_norm(total, None) * gain - jnp.max(total, -1, keepdims=True)


def fused(*arrays, **options):
    total, y = jaxops.fuse(fuse, **options)(*arrays)
    return total * y


ROWS = {
    "fuse": Row(fused, (("b", 2, 3), ("b", 2, 3), ("b", 1, 3))),
    "transform": Row(
        functools.partial(jaxops.transform, lambda a, b: jnp.sin(a) * b), (MATRIX, VECTOR)
    ),
    "layer_norm": Row(jaxops.layer_norm, (MATRIX, VECTOR, VECTOR)),
    "rms_norm": Row(jaxops.rms_norm, (MATRIX, VECTOR)),
    "glu": Row(jaxops.glu, (MATRIX, MATRIX)),
}
