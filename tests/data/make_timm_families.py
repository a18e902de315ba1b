"""Write timm_families.npz. Needs jaxops, torch and timm, and the checkout on PYTHONPATH."""

import json
from pathlib import Path

import numpy as np
import timm
import torch

from jaxops import nn
from tests.support.timm_cases import CASES, checksum, images, seeded

torch.set_grad_enabled(False)
arrays = {}
for case, (name, options) in CASES.items():
    x = torch.from_numpy(images(options)).permute(0, 3, 1, 2)
    arguments = {key.replace("channels", "chans"): value for key, value in options.items()}
    if "." not in name:
        shapes = timm.create_model(name).state_dict()
        tensors = {k: torch.tensor(seeded(k, v.shape)) for k, v in shapes.items() if v.ndim}
        arguments["pretrained_cfg_overlay"] = {"state_dict": shapes | tensors}
    logits = timm.create_model(name, pretrained=True, **arguments).eval()(x)
    maps = timm.create_model(name, pretrained=True, features_only=True, **arguments).eval()(x)
    arrays[f"{case}/logits"] = logits.numpy()
    arrays[f"{case}/sides"] = np.array([y.shape[2:] for y in maps])
    arrays |= {f"{case}/{i}": y.mean((0, 2, 3)).numpy() for i, y in enumerate(maps)}

checksums = {}
for name in nn.list_models():
    tensors = timm.create_model(name, device="meta").state_dict()
    checksums[name] = checksum({key: tensor.shape for key, tensor in tensors.items()})
arrays["checksums"] = np.array(json.dumps(checksums))
np.savez_compressed(Path(__file__).with_name("timm_families.npz"), **arrays)
