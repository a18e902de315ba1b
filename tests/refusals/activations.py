import jaxops as j
from refusals.inputs import ACC, INT8, M, V

REFUSALS = {
    "bias_activation: activation must be one of relu, sigmoid, tanh, hard_tanh, softplus, abs, got 'gelu'": lambda: (
        j.bias_activation(M, V, "gelu")
    ),
    "relu: implementation must be None or one of ('xla', 'pallas', 'interpret'), got 'triton'": lambda: (
        j.relu(M, implementation="triton")
    ),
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
