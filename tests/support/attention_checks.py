"""What the tests of attention's two routes share."""

import functools

import numpy as np

import jaxops
from tests.support import attention_reference as reference
from tests.support.basics import assert_close, normal, value_and_pullback


def operands(queries, keys, dtype="float32", heads=(4, 2), features=8):
    shapes = [(2, queries, heads[0], features), *[(2, keys, heads[1], features)] * 2]
    return [normal(name, shape, dtype) for name, shape in zip("qkv", shapes, strict=True)]


def assert_matches_float64(args, tolerance, implementation=None, **options):
    """The bias, if any, is the fourth of `args`. Gradients are probed in one direction."""

    def call(attention, q, k, v, bias=None, **more):
        return attention(q, k, v, **options, **more, **({} if bias is None else {"bias": bias}))

    g = normal("g", args[0].shape, args[0].dtype)
    ours = functools.partial(call, jaxops.attention, implementation=implementation)
    y, grads = value_and_pullback(ours, g, *args)
    args = [np.asarray(x, np.float64) for x in args]
    assert_close(y, call(reference.attention, *args), tolerance)
    for i, grad in enumerate(np.asarray(x, np.float64) for x in grads):
        direction = np.asarray(normal("d", grad.shape), np.float64)
        stepped = [x + 1e-20j * direction if j == i else x for j, x in enumerate(args)]
        slope = np.vdot(np.float64(g), call(reference.attention, *stepped).imag) * 1e20
        assert abs(np.vdot(grad, direction) - slope) <= 3 * tolerance * np.linalg.norm(grad)
