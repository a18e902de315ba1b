"""Results of the real SystemDS, nnlib and LiteRT; see data/README.md."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support.basics import DATA, assert_close, value_and_pullback, x64

pytestmark = pytest.mark.oldest_jax


def load(name):
    cases = {}
    with np.load(DATA / f"{name}.npz") as arrays:
        for key, value in arrays.items():
            case, field = key.split("/")
            cases.setdefault(case, {})[field] = value
    return [
        pytest.param(case.rsplit("_", 1)[0], SimpleNamespace(**fields), id=case)
        for case, fields in cases.items()
    ]


class Layout:
    """Runs SystemDS's NCHW cases as they are, or transposed to NHWC."""

    def __init__(self, channel_axis):
        self.channel_axis = channel_axis

    def image(self, a):
        return np.moveaxis(a, 1, self.channel_axis)

    def filter(self, a):
        return a if self.channel_axis == 1 else a.transpose(2, 3, 1, 0)


def check_bias(op, c, layout):
    y = getattr(jaxops, op)(layout.image(c.x), c.bias, channel_axis=layout.channel_axis)
    assert_close(y, layout.image(c.out))


def check_relu_backward(op, c, layout):
    assert_close(jaxops.relu_backward(c.x, c.dout), c.out)


def check_batch_norm(op, c, layout):
    training, x = op == "batch_norm_train", layout.image(c.x)
    stats = jaxops.RunningStats(c.running_mean, c.running_var)
    options = {
        "training": training,
        "decay": c.mu,
        "eps": c.eps,
        "channel_axis": layout.channel_axis,
    }
    y, new, saved = jaxops.batch_norm_forward(x, c.scale, c.bias, stats, **options)
    var = c.new_running_var_script if training else c.new_running_var
    assert_close((y, new), (layout.image(c.out), (c.new_running_mean, var)))
    assert_close((saved.mean, saved.inv_std), (c.saved_mean, c.saved_inv_std))
    if training:
        g, want = layout.image(c.dout), (layout.image(c.dx), c.dscale, c.dbias)
        explicit = jaxops.batch_norm_backward(
            x, g, c.scale, saved, channel_axis=layout.channel_axis
        )
        _, grads = value_and_pullback(
            lambda *args: jaxops.batch_norm(*args, stats, **options)[0], g, x, c.scale, c.bias
        )
        assert_close((explicit, grads), (want, want))


def check_conv2d(op, c, layout):
    x, w, g = layout.image(c.x), layout.filter(c.w), layout.image(c.dout)
    options = {"stride": c.stride, "padding": c.padding, "channel_axis": layout.channel_axis}
    want = (layout.image(c.dx), layout.filter(c.dw))
    got = value_and_pullback(functools.partial(jaxops.conv2d, **options), g, x, w)
    assert_close(got, (layout.image(c.out), want))
    assert_close(jaxops.conv2d(x, w, c.bias, **options), layout.image(c.out_bias))
    assert_close(jaxops.conv2d_backward_data(w, g, x.shape, **options), want[0])
    assert_close(jaxops.conv2d_backward_filter(x, g, w.shape, **options), want[1])


def check_pool(op, c, layout):
    x, g, dx = map(layout.image, (c.x, c.dout, c.dx))
    options = {"window": c.pool_size, "stride": c.stride, "padding": c.padding}
    options["channel_axis"] = layout.channel_axis
    got = value_and_pullback(functools.partial(getattr(jaxops, op), **options), g, x)
    assert_close(got, (layout.image(c.out), dx))
    assert_close(getattr(jaxops, f"{op}_backward")(x, g, **options), dx)


CHECKS = {
    "bias": check_bias,
    "relu_backward": check_relu_backward,
    "batch_norm": check_batch_norm,
    "conv2d": check_conv2d,
    "pool": check_pool,
}


@pytest.mark.parametrize("channel_axis", [1, -1])
@pytest.mark.parametrize(("op", "case"), load("systemds"))
def test_systemds(op, case, channel_axis):
    (check,) = (check for word, check in CHECKS.items() if word in op)
    with x64():
        check(op, case, Layout(channel_axis))


NNLIB_NAMES = {"add_broadcast": "add", "multiply_constant": "scalar_mul", "matvec": "matmul"}


@pytest.mark.parametrize(("op", "case"), load("nnlib"))
def test_nnlib(op, case):
    function = getattr(jaxops, NNLIB_NAMES.get(op, op))
    if op == "fill":
        assert_close(function(case.value, jnp.zeros_like(case.out)), case.out)
        return
    if op == "multiply_constant":
        function = functools.partial(function, scalar=case.constant)
    names = [name for name in "ab" if hasattr(case, name)]
    out, g = (a.reshape(()) if op == "sum" else a for a in (case.out, case.dout))
    got = value_and_pullback(function, g, *(getattr(case, name) for name in names))
    assert_close(got, (out, [getattr(case, f"d{name}") for name in names]), 1e-6)


@pytest.mark.parametrize(("op", "case"), load("hybrid_fc"))
def test_litert(op, case, implementation):
    weights = jaxops.Quantized(case.w.T, case.w_scale)
    fused = {(0, np.inf): "relu", (-1, 1): "hard_tanh"}.get(
        (float(case.act_min), float(case.act_max))
    )
    layer = functools.partial(jaxops.hybrid_dense, activation=fused, implementation=implementation)
    y = jax.jit(layer)(case.x, weights, getattr(case, "bias", None))
    # Row by row, since one case's rows span six orders of magnitude.
    assert_close(
        list(y if fused else jnp.clip(y, case.act_min, case.act_max)), list(case.out), 1e-6
    )
