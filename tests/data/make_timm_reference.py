"""Write timm.npz. Needs torch and timm, and downloads the weights."""

from pathlib import Path

import numpy as np
import timm
import torch

images = np.random.default_rng(0).normal(size=(2, 96, 96, 3)).astype(np.float32)
batch, arrays = torch.tensor(images).permute(0, 3, 1, 2), {}
for name in ("resnet18", "resnet50"):
    model = timm.create_model(f"{name}.a1_in1k", pretrained=True).requires_grad_(False)
    arrays[f"{name}/evaluation"] = model.eval()(batch).numpy()
    arrays[f"{name}/training"] = model.train()(batch).numpy()
    for layer in ("bn1", "layer2.0.downsample.1", "layer4.1.bn2"):
        norm = model.get_submodule(layer)
        arrays[f"{name}/{layer}"] = np.stack([norm.running_mean, norm.running_var])
np.savez_compressed(Path(__file__).with_name("timm.npz"), **arrays)
