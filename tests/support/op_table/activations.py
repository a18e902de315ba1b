import jax
import jax.numpy as jnp

import jaxops
from jaxops._kernels.formulas.activation_table import ACTIVATIONS
from tests.support.op_table.row import IMAGE, MATRIX, VALUES, VECTOR, Row, like_rows, with_options


def scale_factor(scale, multiplier, **options):
    acc = like_rows(scale, VALUES, jnp.int32)
    return jaxops.multiply_scale_factor(acc, scale, multiplier / 50, **options)


ROWS = {
    **{name: Row(getattr(jaxops, name), (MATRIX,)) for name in ACTIVATIONS if name in vars(jaxops)},
    "bias_activation:function": Row(
        with_options("bias_activation", activation=jax.nn.mish), (MATRIX, VECTOR)
    ),
    "bias_activation": Row(with_options("bias_activation", activation="tanh"), (MATRIX, VECTOR)),
    "multiply_scale_factor": Row(scale_factor, (("b",), VECTOR)),
    "hybrid_conv2d": Row(
        with_options("hybrid_conv2d", padding=1),
        (IMAGE, (2, 2, 2, 2), (2,)),
        stand_in=with_options("conv2d", padding=1),
    ),
    "hybrid_dense": Row(
        jaxops.hybrid_dense, (MATRIX, (3, 2), (2,)), stand_in=lambda x, w, bias: x @ w + bias[None]
    ),
}
