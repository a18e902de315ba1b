import jax
import jax.numpy as jnp

import jaxops as j
from jaxops._kernels.formulas.activation_table import ACTIVATIONS
from tests.support.refusals.inputs import ACC, INT8, M, V

NOT_ELEMENTWISE = "bias_activation: activation must compute each element from that element and constants alone, but"

REFUSALS = {
    f"bias_activation: activation must be one of {', '.join(ACTIVATIONS)}, or an elementwise function, got 'ReLU'": lambda: (
        j.bias_activation(M, V, "ReLU")
    ),
    f"{NOT_ELEMENTWISE} softmax uses reduce_max": lambda: j.bias_activation(M, V, jax.nn.softmax),
    f"{NOT_ELEMENTWISE} cumsum uses cumsum": lambda: j.bias_activation(M, V, jnp.cumsum),
    f"{NOT_ELEMENTWISE} sum turns shape (n,) into ()": lambda: j.bias_activation(M, V, jnp.sum),
    f"{NOT_ELEMENTWISE} <lambda> returns a tuple": lambda: j.bias_activation(
        M, V, lambda z: (z, z)
    ),
    f"{NOT_ELEMENTWISE} <lambda> closes over a traced value": lambda: jax.grad(
        lambda a: j.bias_activation(M, V, lambda z: a * z).sum()
    )(2.0),
    "bias_activation: activation must be a differentiable, elementwise JAX function of one array, but on an array of any length n, <lambda> raised TypeError": lambda: (
        j.bias_activation(M, V, lambda z: V * z)
    ),
    "gelu: approximate must be a Python bool": lambda: j.gelu(M, "tanh"),
    "leaky_relu: implementation must be None or 'xla' if negative_slope is an array": lambda: (
        j.leaky_relu(M, V, implementation="pallas")
    ),
    "relu: implementation must be None or one of 'auto', 'xla', 'pallas', 'pallas-large', 'interpret', with or without '-folded' or '-unfolded' at its end, got 'triton'": lambda: (
        j.relu(M, implementation="triton")
    ),
    "glu: shapes must broadcast together": lambda: j.glu(M, M.T),
    "rms_norm: x must have rank 1 or more": lambda: j.rms_norm(1.0, None),
    "fuse: function must be a function, got str": lambda: j.fuse("pallas"),
    "fuse: implementation must be None or one of": lambda: j.fuse(implementation="triton"),
    "sin: a fused function must be given an array by position": lambda: j.fuse(jnp.sin)(None),
    "multiply_scale_factor: acc must be int32, got int8": lambda: j.multiply_scale_factor(
        INT8, M[:, 0]
    ),
    "multiply_scale_factor: acc must have rank 1 or more": lambda: j.multiply_scale_factor(1, 1.0),
    "multiply_scale_factor: scale must have shape (4,) or (4, 1), one value for each row": lambda: (
        j.multiply_scale_factor(ACC, V)
    ),
    "multiply_scale_factor: multiplier must broadcast to shape (3,)": lambda: (
        j.multiply_scale_factor(ACC, M[:, 0], M[:, 0])
    ),
}
