"""What the tests of `accelerate` share."""

import collections

import jax
import numpy as np
from jax import lax

from jaxops import accelerate
from jaxops.testing import assert_same


def drawn(types, seed=0):
    """Fill a pytree of shapes. Vectors lie around 1, so that they can be scales or variances."""
    rng = np.random.default_rng(seed)

    def draw(like):
        like = jax.ShapeDtypeStruct(like, "float32") if isinstance(like, tuple) else like
        if len(like.shape) < 2:
            return rng.uniform(0.5, 1.5, like.shape).astype(like.dtype)
        return (rng.standard_normal(like.shape) / 2).astype(like.dtype)

    def is_shape(node):
        return type(node) is tuple and all(isinstance(n, int) for n in node)

    return jax.tree.map(draw, types, is_leaf=is_shape)


def outcome(function, *args, **kwargs):
    """Return how often each op was put in, and the reasons for what was left."""
    report = accelerate(function).report(*args, **kwargs)
    return collections.Counter(f.what for f in report.replaced), [f.why for f in report.left]


def check(function, *args, replaced, left=(), **kwargs):
    """Assert what is replaced, a part of each reason, and that results and gradients stay."""
    counts, reasons = outcome(function, *args, **kwargs)
    assert counts == collections.Counter(replaced), reasons
    assert len(reasons) == len(left) and all(map(str.__contains__, reasons, left)), reasons
    assert_same(accelerate(function), function, *args, **kwargs)


def conv(x, w, stride=1, padding="SAME", **options):
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (stride,) * 2, padding, None, None, layouts, **options)


def norm(x, scale, bias, axis_name=None):
    """Return a batch norm's result, mean and variance."""

    def average(a):
        a = a.mean(range(x.ndim - 1), keepdims=True)
        return a if axis_name is None else lax.pmean(a, axis_name)

    mean = average(x)
    var = average((x - mean) ** 2)
    shape = mean.shape
    return (
        (x - mean) * (lax.rsqrt(var + 1e-3) * scale.reshape(shape)) + bias.reshape(shape),
        mean,
        var,
    )


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")
