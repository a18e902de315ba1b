"""Compare every model with timm's, with random weights, through the folder that jaxops saves.

python tests/data/check_timm_variants.py [PATTERN]

It needs jaxops, torch and timm in one environment.
"""

import math
import re
import sys
import tempfile
from unittest import mock

import jax
import numpy as np
import timm
import torch

from jaxops import nn
from jaxops.nn.models import VARIANTS
from jaxops.nn.models.family import Options
from jaxops.nn.pretrained.tensors import template

WITH_OPTIONS = [
    ("resnet18", Options(5, in_channels=1, drop_path=0.1, output_stride=8)),
    ("resnet18d", Options(0, output_stride=8)),
    ("seresnext26d_32x4d", Options(5, in_channels=4, drop_path=0.1, output_stride=16)),
    ("efficientnet_b1", Options(5, in_channels=1, drop_path=0.1, output_stride=8)),
    ("mobilenetv2_050", Options(0, output_stride=16)),
    ("mobilenetv3_small_050", Options(0, in_channels=1, drop_path=0.1)),
    ("mobilenetv4_conv_small_035", Options(0, in_channels=6, drop_path=0.1)),
    ("convnext_atto", Options(5, in_channels=1, drop_path=0.1, output_stride=8)),
    ("convnextv2_atto", Options(0, output_stride=16)),
]
rng = np.random.default_rng(0)
NOISE = rng.standard_normal(1_000_003, np.float32)
run = jax.jit(lambda layer, x, state: layer(x, state, training=False))


class Jitted(nn.Layer):
    """Alike blocks, in this model and in others, are then compiled once."""

    layer: nn.Layer

    def __call__(self, x, state, **mode):
        return run(self.layer, x, state)


def noise(path, like):
    values = np.resize(np.roll(NOISE, rng.integers(NOISE.size))[: like.size], like.shape)
    if path[-1].name == "weight":
        return values / np.float32(math.sqrt(math.prod(like.shape[:-1])))
    return np.exp(values / 4) if path[-1].name in ("scale", "var") else values / 4


def timms_results(folder, x):
    """timm loads strictly, so its own random weights need not be drawn."""
    skipped = dict.fromkeys(["uniform_", "normal_", "erfinv_"], lambda self, *_, **__: self)
    with mock.patch.multiple(torch.Tensor, **skipped):
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    with torch.no_grad():
        x = torch.from_numpy(x).permute(0, 3, 1, 2)
        maps = model.forward_intermediates(x, intermediates_only=True)
        results = [*(y.permute(0, 2, 3, 1).numpy() for y in maps), model(x).numpy()]
    return model.pretrained_cfg["architecture"], results


def largest_error(name, options):
    like = template(name, options)
    model, state = jax.tree.map_with_path(noise, (like, like.init_state()))
    channels = options.in_channels
    # Other sides than 64 make the pools meet odd sizes.
    sides = (64, 64) if options == Options() else (70, 52)
    x = rng.standard_normal((1, *sides, channels), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        nn.save_pretrained(folder, model, state, nn.Preprocess(64, 0.5, 0.5, channels=channels))
        saved_as, wanted = timms_results(folder, x)
        model, state, _ = nn.load_pretrained(folder)
    assert saved_as == name and jax.tree.structure(model) == jax.tree.structure(like)
    model = jax.tree.map(
        Jitted, model, is_leaf=lambda node: node is not model and isinstance(node, nn.Layer)
    )
    maps, _ = model.feature_maps(x, state, training=False)
    got = [*maps, model(x, state, training=False)[0]]
    assert [y.shape for y in got] == [y.shape for y in wanted]
    return np.max(
        [abs(np.array(y) - z).max() / abs(z).max() for y, z in zip(got, wanted, strict=True)]
    )


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    torch.set_num_threads(1)
    errors = []
    for name, options in [*((name, Options()) for name in VARIANTS), *WITH_OPTIONS]:
        label = name if options == Options() else f"{name} with {options}"
        if re.search("".join(sys.argv[1:]), label):
            errors.append(largest_error(name, options))
            print(f"{errors[-1]:.1e} {label}", flush=True)
    assert np.max(errors) < 1e-4
