"""Write `release_0_4_0.zip`: a checkpoint and an export of what that release added, with results.

It was run once, with release 0.4.0 on JAX 0.11.1. The tests rebuild `small_models`.
"""

import runpy
import sys
import tempfile
import zipfile
from pathlib import Path

import jax
import numpy as np

import jaxops
from jaxops import nn

EARLIER = runpy.run_path(str(Path(__file__).with_name("make_release_files.py")))
KEY, filled = EARLIER["KEY"], EARLIER["filled"]
IDS = np.random.default_rng(0).integers(5, size=(2, 3, 3))


def small_models(seed):
    def layers():
        attention = nn.Attention.init(KEY, 16, heads=2, causal=True)
        return [
            nn.Embedding.init(KEY, 5, 16),
            nn.ResidualBlock([nn.RMSNorm.init(16), attention]),
            nn.LayerNorm.init(16),
            nn.Activation("gelu"),
            *(nn.Conv2d.init(KEY, 16, 16, 1, use_bias=True) for _ in range(2)),
        ]

    model, state = filled(lambda: nn.Sequential(layers()), seed)
    weight = jaxops.quantize(model[-1].weight, axis=(0, 1, 2))
    calibrated = model[-1].replace(weight=jaxops.Calibrated.of(weight, np.float32([-4, 4])))
    return nn.Sequential([*model.layers[:-1], calibrated]), state


def results(model, state):
    return model(IDS, state, training=False)[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(sys.argv[1], "x") as archive:
        folder, models = Path(name), small_models(0)
        jaxops.save(folder / "small.safetensors", models)
        jaxops.save(folder / "results.safetensors", jax.jit(results)(*models))
        program = jax.export.export(jax.jit(EARLIER["first_leaf"]))(*models)
        (folder / "small.export").write_bytes(program.serialize())
        for path in sorted(folder.iterdir()):
            archive.write(path, path.name, zipfile.ZIP_LZMA)
