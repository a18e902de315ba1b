"""Writes timm_maps.npz: each channel's mean in timm's feature maps. Needs torch and timm."""

from pathlib import Path

import numpy as np
import timm
import torch

images = np.random.default_rng(0).normal(size=(1, 64, 64, 3)).astype(np.float32)
means = {}
for name in ("resnet18.a1_in1k", "mobilenetv2_100.ra_in1k"):
    model = timm.create_model(name, pretrained=True, features_only=True).eval()
    with torch.no_grad():
        maps = model(torch.from_numpy(images).permute(0, 3, 1, 2))
    means[name] = np.concatenate([y.mean((0, 2, 3)).numpy() for y in maps])
np.savez(Path(__file__).with_name("timm_maps.npz"), **means)
