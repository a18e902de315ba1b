"""Layers over one, two and three spatial axes."""

import json

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn
from tests.support.basics import DATA, assert_close, normal
from tests.support.layers import KEY, norm, normalized, run
from tests.support.models import layers_in, predict, with_noisy_state

pytestmark = pytest.mark.usefixtures("quick_compiles")

TORCH = np.load(DATA / "torch_ops.npz")
CALLS = json.loads(str(TORCH["calls"]))
CONVOLUTIONS = {
    "conv1d": nn.Conv1d,
    "conv2d": nn.Conv2d,
    "conv3d": nn.Conv3d,
    "conv_transpose1d": nn.ConvTranspose1d,
    "conv_transpose2d": nn.ConvTranspose2d,
    "conv_transpose3d": nn.ConvTranspose3d,
}


def recorded(index):
    """Return the layer for one of PyTorch's calls, with the input and the result."""
    name, options = CALLS[index]
    options = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
    x, y = (np.moveaxis(TORCH[f"{index}/{array}"], 1, -1) for array in ("arg0", "y"))
    if name in CONVOLUTIONS:
        weight = np.moveaxis(TORCH[f"{index}/arg1"], (0, 1), (-1, -2))
        return CONVOLUTIONS[name](weight, TORCH[f"{index}/arg2"], **options), x, y
    if name == "interpolate":
        return nn.Upsample(method=options.pop("mode").replace("tri", "bi"), **options), x, y
    if name.startswith("adaptive"):
        return nn.AdaptiveAvgPool(options["output_size"]), x, y
    pool = nn.MaxPool if name.startswith("max") else nn.AvgPool
    return pool(options.pop("kernel_size"), **options), x, y


def test_each_layer_gives_pytorchs_values():
    layers, inputs, wanted = zip(*map(recorded, range(len(CALLS))), strict=True)
    each = jax.jit(lambda *both: [layer(x)[0] for layer, x in zip(*both, strict=True)])
    assert_close(each(layers, inputs), list(wanted))


@pytest.mark.parametrize("shape", [(2, 5, 4), (2, 2, 3, 2, 4)])
def test_means_are_over_all_spatial_axes(shape):
    x, layer = np.asarray(normal("x", shape)), nn.SqueezeExcite.init(KEY, 4, 3)
    mean = x.astype(float).reshape(2, -1, 4).mean(1)
    first, second = (np.asarray(conv.weight)[0, 0] for conv in (layer.reduce, layer.expand))
    gate = 1 / (1 + np.exp(-np.maximum(mean @ first, 0) @ second))
    assert_close(run(nn.Sequential([layer, nn.GlobalAvgPool()]), x)[0], mean * gate)


@pytest.mark.parametrize(
    ("cls", "axes", "mode"),
    [(nn.Conv1d, 1, "edge"), (nn.Conv2d, 2, "reflect"), (nn.Conv3d, 3, "wrap")],
)
def test_a_unit_in_a_block_keeps_its_rank_and_its_padding_mode(cls, axes, mode):
    x = np.asarray(normal("x", (2, *[3] * axes, 4)))
    weight = np.asarray(normal("w", (*[3] * axes, 4, 4)))
    padding_mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    unit = nn.ConvNorm(cls(weight, padding=1, padding_mode=padding_mode), norm())
    padded = np.pad(x.astype(float), [(0, 0), *[(1, 1)] * axes, (0, 0)], mode)
    windows = np.lib.stride_tricks.sliding_window_view(padded, [3] * axes, range(1, axes + 1))
    z = np.tensordot(windows, np.moveaxis(weight, -2, 0), axes + 1)
    want = 2 * normalized(unit.norm, z, tuple(range(axes + 1)))
    assert_close(run(nn.ResidualBlock([unit], unit), x)[0], want)


@pytest.mark.parametrize(
    ("conv", "transposed", "axes"),
    [(nn.Conv1d, nn.ConvTranspose1d, 1), (nn.Conv3d, nn.ConvTranspose3d, 3)],
)
def test_for_inference_keeps_the_rank_and_the_padding_mode(conv, transposed, axes):
    down = conv.init(KEY, 4, 4, 3, padding=1, padding_mode="reflect")
    up = transposed.init(KEY, 4, 4, 2, stride=2, groups=2)
    pair = with_noisy_state(nn.Sequential([nn.ConvNorm(c, norm()) for c in (down, up, down)]))
    x = normal("x", (2, *[2] * axes, 4))
    folded, small, want = (
        *(nn.for_inference(*pair, int8) for int8 in (False, True)),
        predict(*pair, x),
    )
    assert not layers_in(folded, nn.BatchNorm)
    assert all(isinstance(unit.conv.weight, jaxops.Quantized) for unit in small[0].layers[1:])
    assert_close(predict(*folded, x), want)
    assert_close(predict(*small, x), want, 0.02)


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_a_whole_scale_exports_with_symbolic_sizes(method):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, h, w, 2"), np.float32)
    exported = jax.export.export(jax.jit(nn.Upsample((2, 3), method).apply))(shape)
    x = normal("x", (1, 3, 4, 2))
    assert_close(exported.call(x), jax.jit(lambda x: jax.image.resize(x, (1, 6, 12, 2), method))(x))


def test_a_whole_scale_repeats_every_pixel_as_often():
    x = np.arange(500).reshape(1, -1, 1)
    np.testing.assert_array_equal(run(nn.Upsample(41), x)[0], x.repeat(41, 1))


def test_new_settings_leave_the_positional_ones_in_place():
    class Tagged(nn.Conv2d):
        tag: str = nn.static("")

    layer = Tagged(np.ones((1, 1, 1, 1)), None, 1, 0, 1, 1, "mine")
    assert (layer.tag, layer.padding_mode, nn.Upsample().scale) == ("mine", "zeros", 2)
