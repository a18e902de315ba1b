import jax.numpy as jnp

import jaxops
from tests.support.op_table.row import IMAGE, MATRIX, VALUES, VECTOR, Row, like_rows, with_options

CONV = {"stride": (1, 2), "padding": 1}
FILTER, CONVOLVED = (2, 2, 2, 4), ("b", 4, 3, 4)
POOL, POOLED = {"window": (2, 3), "stride": (1, 2), "padding": (0, 1)}, ("b", 2, 2, 2)

ROWS = {
    "fake_quantize": Row(jaxops.fake_quantize, (MATRIX,), stand_in=lambda x: x),
    **{
        name: Row(getattr(jaxops, name), (MATRIX, VECTOR))
        for name in ("add", "subtract", "hadamard", "divide", "bias_add", "bias_multiply")
    },
    **{name: Row(with_options(name, axis=0), (MATRIX,)) for name in ("sum", "min", "max")},
    **{
        name: Row(with_options(name, **POOL), (IMAGE,))
        for name in ("max_pool", "relu_max_pool", "avg_pool")
    },
    **{
        name: Row(with_options(name, **POOL), (IMAGE, POOLED))
        for name in ("max_pool_backward", "relu_max_pool_backward", "avg_pool_backward")
    },
    "max_pool:unpadded": Row(with_options("max_pool", window=2), (IMAGE,)),
    "scalar_mul": Row(jaxops.scalar_mul, (MATRIX, ())),
    "log": Row(lambda x: jaxops.log(x * x), (MATRIX,)),
    "transpose": Row(jaxops.transpose, (MATRIX,)),
    "matmul": Row(jaxops.matmul, (("b", 2, 3), (3, 2))),
    "axpy": Row(jaxops.axpy, ((), MATRIX, VECTOR)),
    "axpby": Row(jaxops.axpby, ((), MATRIX, (), VECTOR)),
    "fill": Row(jaxops.fill, ((), MATRIX)),
    "reduce": Row(
        lambda x, y, init: jaxops.reduce(lambda a, b, acc: jnp.sin(acc) + a * b, x, y, init=init),
        (MATRIX, VECTOR, ()),
    ),
    "relu_backward": Row(jaxops.relu_backward, (MATRIX, MATRIX)),
    "conv2d": Row(with_options("conv2d", **CONV), (IMAGE, FILTER, (4,))),
    "conv2d:depthwise": Row(
        with_options("conv2d", stride=(2, 1), padding="SAME", groups=2), (IMAGE, (2, 2, 1, 2))
    ),
    "conv1d": Row(
        with_options("conv1d", padding="CAUSAL", dilation=2), (("b", 4, 2), (2, 2, 3), (3,))
    ),
    "conv_transpose2d": Row(
        with_options("conv_transpose2d", stride=2, padding=(1, (0, 1)), output_padding=(1, 0)),
        (("b", 2, 2, 2), (2, 2, 3, 2), (3,)),
    ),
    "conv3d": Row(
        with_options("conv3d", padding=(1, 0, 0), padding_mode="reflect"),
        (("b", 2, 1, 2, 1), (2, 1, 2, 1, 2)),
    ),
    "conv_transpose1d": Row(with_options("conv_transpose1d", stride=2), (("b", 2, 2), (3, 1, 2))),
    "conv_transpose3d": Row(
        with_options("conv_transpose3d", stride=(2, 1, 1)), (("b", 2, 1, 2, 1), (2, 1, 2, 2, 1))
    ),
    "resize": Row(with_options("resize", size=(3, 2)), (("b", 2, 3, 1),)),
    "adaptive_avg_pool": Row(with_options("adaptive_avg_pool", size=2), (("b", 3, 2),)),
    "group_norm": Row(
        with_options("group_norm", groups=2, activation="tanh"), (("b", 3, 4), (4,), (4,))
    ),
    "conv2d_backward_data": Row(
        lambda w, g: jaxops.conv2d_backward_data(w, g, (g.shape[0], *IMAGE[1:]), **CONV),
        (FILTER, CONVOLVED),
    ),
    "conv2d_backward_filter": Row(
        with_options("conv2d_backward_filter", filter_shape=FILTER, **CONV), (IMAGE, CONVOLVED)
    ),
    "quantize": Row(lambda x: 127 * jaxops.quantize(x).scale, (MATRIX,)),
    "dequantize": Row(
        lambda scale: jaxops.dequantize(
            jaxops.Quantized(like_rows(scale, VALUES, jnp.int8), scale / 50)
        ),
        (("b", 1),),
    ),
}
