"""Write `release_0_3_0.zip`: each kind of file that a release saves, with the models' results.

It was run once, with release 0.3.0 on JAX 0.11.1. The tests rebuild `small_models`, which has
every class of layer of that release.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import jax
import numpy as np

import jaxops
from jaxops import nn
from jaxops.nn.models.mobilenet_v4 import BlurPool
from jaxops.nn.models.resnet import UnstridedAvgPool

X = np.random.default_rng(0).normal(size=(2, 8, 8, 2)).astype(np.float32)
KEY = jax.random.key(0)


def filled(make, seed):
    """Make a model and a state whose values repeat, so that the archive stays small."""
    rng = np.random.default_rng(seed)

    def draw(like):
        if like.ndim < 2:
            return np.resize(rng.uniform(0.5, 1, 5), like.shape).astype(like.dtype)
        values = rng.normal(size=13) / np.prod(like.shape[:-1]) ** 0.5
        return np.resize(values - values.mean(), like.shape).astype(like.dtype)

    return jax.tree.map(draw, jax.eval_shape(lambda: (model := make(), model.init_state())))


def small_models(seed):
    def conv(window=1, **options):
        return nn.Conv2d.init(KEY, 2, 2, window, padding=window // 2, **options)

    def unit(activation="relu"):
        return nn.ConvNorm(conv(), nn.BatchNorm.init(2, activation=activation))

    def dense():
        return nn.Dense.init(KEY, 2, 2)

    def layers():
        ones = jax.numpy.ones(2)
        norm, excite = nn.LayerNorm(ones, ones, 0.1), nn.SqueezeExcite(conv(), conv())
        response, scale = nn.GlobalResponseNorm(ones, ones), nn.LayerScale(ones)
        next_block = nn.ConvNeXtBlock(conv(3, groups=2), norm, dense(), response, dense(), scale)
        inverted = nn.InvertedResidual(unit(), unit(), excite, unit(None), True, 0.25)
        blocks = [
            nn.ResidualBlock([unit(), unit()], unit(None)),
            nn.ResidualBlock([unit(None), nn.DropPath(0.5)], activation="relu"),
        ]
        sequence = [
            conv(3, padding_mode="reflect"),
            nn.GroupNorm(ones, ones, 1, "silu"),
            nn.ConvTranspose2d.init(KEY, 2, 2, 2, stride=2),
            *(nn.MaxPool(), UnstridedAvgPool(), BlurPool(), nn.Upsample(2, "bilinear")),
            *(nn.AvgPool(), nn.AdaptiveAvgPool(1), nn.Activation(), nn.Lambda(jax.numpy.sin)),
            *(nn.Dropout(0.5), nn.Flatten(), dense()),
        ]
        return [
            nn.Sequential(sequence),
            nn.ResNet(unit(), [blocks], dense()),
            nn.EfficientNet(unit(), [[inverted]], dense(), unit(), (0,), 0.25),
            nn.MobileNet(conv(), [[]], dense(), dense()),
            nn.ConvNeXt(conv(), [[next_block]], dense(), norm),
        ]

    def other_ranks():
        kinds = nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose3d
        return nn.Sequential([nn.GlobalAvgPool(), *(kind.init(KEY, 2, 2, 1) for kind in kinds)])

    model, state = filled(lambda: nn.Sequential(layers()), seed)
    pairs = list(zip(model.layers, state, strict=True))
    pairs.append(nn.freeze(*pairs[1], lambda m: [m.stem.norm, m.stages[0][0]]))
    pairs.append(nn.for_inference(*pairs[1], int8=True))
    return pairs, filled(other_ranks, seed)


def results(pairs, _):
    """Training is included, since the masks that a key gives are part of what a model computes."""
    evaluated = [model(X, state, training=False)[0] for model, state in pairs]
    return evaluated, [model(X, state, training=True, key=KEY) for model, state in pairs[:-1]]


def logits(model, state):
    return model(X.repeat(4, 1).repeat(4, 2), state, training=False)[0]


def first_leaf(*trees):
    return jax.tree.leaves(trees)[0]


def write(folder):
    def export(name, function, *arguments):
        (folder / name).write_bytes(jax.export.export(jax.jit(function))(*arguments).serialize())

    models, saved = small_models(0), {}
    jaxops.save(folder / "small.safetensors", models)
    jaxops.save(folder / "results.safetensors", jax.jit(results)(*models))
    export("small.export", first_leaf, *models)

    options = {"num_classes": 2, "in_channels": 2}
    pair = filled(lambda: nn.create_model("mobilenetv3_small_050", KEY, **options), 0)
    preprocess = nn.Preprocess(32, 0.5, 0.25, channels=2)
    for name, form in {"floats": pair, "int8": nn.for_inference(*pair, int8=True)}.items():
        nn.save_pretrained(folder / name, *form, preprocess, ["cat", "dog"])
        loaded = nn.load_pretrained(folder / name)[:2]
        export(f"{name}.export", first_leaf, *loaded)
        saved[name] = jax.jit(logits)(*loaded)
    jaxops.save(folder / "logits.safetensors", saved)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(sys.argv[1], "x") as archive:
        write(Path(folder))
        for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
            archive.write(path, path.relative_to(folder), zipfile.ZIP_LZMA)
