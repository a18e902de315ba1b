"""Convolutions and pools along one to three axes, against NumPy in float64."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from jaxops._ops.windows import patches
from tests.support.basics import assert_close, value_and_pullback, x64

pytestmark = pytest.mark.usefixtures("quick_compiles")

NUMPY_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
# The last one, two or three of each are used.
SIZE, WINDOW, STRIDE, DILATION = (3, 4, 6), (2, 3, 2), (1, 2, 3), (2, 1, 2)
PADDING = ((2, 0), (1, 2), (1, 3))


def noise(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def sources(shape, window, stride, padding, dilation, mode="zeros"):
    """Return `(N, *steps, C, cells)`: the number of the element in each cell, from 1, or 0."""
    numbers = 1 + np.arange(np.prod(shape)).reshape(shape)
    padded = np.pad(numbers, [(0, 0), *padding, (0, 0)], NUMPY_MODES[mode])
    reach = [(w - 1) * d + 1 for w, d in zip(window, dilation, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(padded, reach, range(1, len(shape) - 1))
    views = views[tuple(slice(None, None, step) for step in (1, *stride, 1, *dilation))]
    return views.reshape(*views.shape[: len(shape)], -1)


def sent_back(at, values, shape):
    values = np.broadcast_to(values, at.shape)
    return np.bincount(at.ravel(), values.ravel(), 1 + np.prod(shape))[1:].reshape(shape)


def convolution(axes, mode):
    """Return the options, x, w, g, and the true y, dx and dw, for a convolution in two groups."""
    options = {"stride": STRIDE[-axes:], "padding": PADDING[-axes:], "dilation": DILATION[-axes:]}
    shape = (2, *SIZE[-axes:], 4)
    at = sources(shape, WINDOW[-axes:], **options, mode=mode)
    x, w, g = noise(shape, (*WINDOW[-axes:], 2, 6), (*at.shape[:-2], 6))
    at = at.reshape(-1, 2, 2, at.shape[-1])
    cells, filters, rows = np.append(0, x)[at], w.reshape(-1, 2, 2, 3), g.reshape(-1, 2, 3)
    y = np.einsum("pgit,tigo->pgo", cells, filters).reshape(g.shape)
    dx = sent_back(at, np.einsum("pgo,tigo->pgit", rows, filters), shape)
    dw = np.einsum("pgit,pgo->tigo", cells, rows).reshape(w.shape)
    return options | {"groups": 2}, (x, w, g), (y, dx, dw)


@pytest.mark.parametrize(
    ("axes", "mode"),
    [(1, "zeros"), (1, "reflect"), (2, "circular"), (3, "replicate"), (3, "reflect")],
)
def test_convolutions_with_uneven_padding(axes, mode):
    options, (x, w, g), want = convolution(axes, mode)
    op = functools.partial(getattr(jaxops, f"conv{axes}d"), padding_mode=mode, **options)
    with x64():
        assert_close(value_and_pullback(op, g, x, w), want)


@pytest.mark.parametrize("axes", [1, 3])
def test_transposed_convolutions(axes):
    options, (x, w, g), (y, dx, dw) = convolution(axes, "zeros")
    left_over = (0, 0, 1)[-axes:]
    op = getattr(jaxops, f"conv_transpose{axes}d")
    with x64():
        got = value_and_pullback(
            functools.partial(op, output_padding=left_over, **options), x, g, w
        )
        assert_close(got, (dx, y, dw))


def test_the_patches_for_older_jax_take_volumes(monkeypatch):
    monkeypatch.setattr(patches, "are_needed", lambda *_, **__: True)
    options, (x, w, g), want = convolution(3, "zeros")
    op = functools.partial(jaxops.conv3d, **options)
    with x64():
        assert "conv_general" not in str(jax.make_jaxpr(op)(x, w))
        assert_close(value_and_pullback(op, g, x, w), want)


@pytest.mark.parametrize("name", ["max_pool", "relu_max_pool", "avg_pool"])
@pytest.mark.parametrize(
    ("size", "window", "stride", "padding"),
    [
        ((9,), (3,), (2,), ((2, 1),)),
        ((3, 4, 5), (2, 1, 2), (1, 2, 2), ((0, 0),) * 3),
    ],
    ids=["sequence", "volume"],
)
def test_pools(name, size, window, stride, padding):
    shape = (1, *size, 2)
    at = sources(shape, window, stride, padding, [1] * len(size))
    x, g = noise(shape, at.shape[:-1])
    x = np.round(2 * x - 3)  # So that there are ties, and windows with nothing positive.
    if name == "avg_pool":
        y, dx = np.append(0, x)[at].mean(-1), sent_back(at, g[..., None] / at.shape[-1], shape)
    else:
        cells = np.append(-np.inf, x)[at]
        floor = 0 if name == "relu_max_pool" else -np.inf
        y, first = np.maximum(cells.max(-1), floor), cells.argmax(-1, keepdims=True)
        dx = sent_back(np.take_along_axis(at, first, -1)[..., 0], g * (y > floor), shape)
    op = functools.partial(getattr(jaxops, name), window=window, stride=stride, padding=padding)
    with x64():
        assert_close(value_and_pullback(op, g, x), (y, dx))


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_sequences_get_the_fast_paths_of_images(name):
    x, w = np.ones((2, 64, 8), "float32"), np.ones((3, 1, 8), "float32")
    lowered = jax.jit(functools.partial(getattr(jaxops, name), groups=8)).trace(x, w)
    assert "stablehlo.convolution" not in lowered.lower(lowering_platforms=("cpu",)).as_text()
