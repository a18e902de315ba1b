"""Write timm.npz. Needs torch and timm, and downloads the weights."""

import json
import zlib
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

images = np.random.default_rng(0).normal(size=(2, 96, 96, 3)).astype(np.float32)
batch, arrays = torch.tensor(images).permute(0, 3, 1, 2), {}
for tagged in (
    "resnet18.a1_in1k",
    "resnet34.a1_in1k",
    "resnet50.a1_in1k",
    "mobilenetv2_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
):
    name = tagged.partition(".")[0]
    model = timm.create_model(tagged, pretrained=True).requires_grad_(False)
    arrays[f"{name}/evaluation"] = model.eval()(batch).numpy()
    if name in ("resnet18", "resnet50"):
        arrays[f"{name}/training"] = model.train()(batch).numpy()
        for layer in ("bn1", "layer2.0.downsample.1", "layer4.1.bn2"):
            norm = model.get_submodule(layer)
            arrays[f"{name}/{layer}"] = np.stack([norm.running_mean, norm.running_var])

# The evaluation transform on noise, where a shift by one pixel changes everything.
rng, cases = np.random.default_rng(0), []
for i in range(120):
    height, width = (int(side) for side in rng.integers(5, 90, 2))
    side = int(rng.integers(8, 40))
    config = {
        "input_size": [3, side, side if i % 3 else int(rng.integers(8, 40))],
        "crop_pct": float(rng.choice([0.875, 0.9, 0.95, 1.0, 1.15])),
        "crop_mode": "center" if i % 5 else "squash",
        "interpolation": str(rng.choice(["bicubic", "bilinear", "nearest", "lanczos"])),
        "mean": [0.485, 0.456, 0.406] if i % 2 else [0.5] * 3,
        "std": [0.229, 0.224, 0.225] if i % 2 else [0.5] * 3,
    }
    pixels = np.random.default_rng(i).integers(256, size=(height, width, 3), dtype=np.uint8)
    x = timm.data.create_transform(**config)(Image.fromarray(pixels)).permute(1, 2, 0).numpy()
    cases.append({"config": config, "shape": [height, width], "crc32": zlib.crc32(x.tobytes())})
arrays["transforms"] = np.array(json.dumps(cases))
np.savez_compressed(Path(__file__).with_name("timm.npz"), **arrays)
