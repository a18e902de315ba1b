"""Write timm_families.npz. Needs jaxops, torch and timm, and the checkout on PYTHONPATH."""

import json
from pathlib import Path

import numpy as np
import timm
import torch

from jaxops import nn
from tests.support.timm_cases import CASES, FRESH, checksum, images, seeded, statistics

torch.set_grad_enabled(False)
arrays = {}
for case, (name, options) in CASES.items():
    x = torch.from_numpy(images(options)).permute(0, 3, 1, 2)
    arguments = {key.replace("channels", "chans"): value for key, value in options.items()}
    if "." not in name:
        shapes = timm.create_model(name).state_dict()
        tensors = {k: torch.tensor(seeded(k, v.shape)) for k, v in shapes.items() if v.ndim}
        arguments["pretrained_cfg_overlay"] = {"state_dict": shapes | tensors}
    # timm dilates MobileNetV3 and V4 only for their feature maps.
    if not (name.startswith(("mobilenetv3", "mobilenetv4")) and "output_stride" in options):
        model = timm.create_model(name, pretrained=True, **arguments).eval()
        arrays[f"{case}/logits"] = model(x).numpy()
    maps = timm.create_model(name, pretrained=True, features_only=True, **arguments).eval()(x)
    arrays[f"{case}/sides"] = np.array([y.shape[2:] for y in maps])
    arrays |= {f"{case}/{i}": y.mean((0, 2, 3)).numpy() for i, y in enumerate(maps)}

torch.manual_seed(0)
for name in FRESH:
    arrays[f"fresh {name}"] = statistics(timm.create_model(name, num_classes=50).state_dict())

checksums = {}
for name in nn.list_models():
    tensors = timm.create_model(name, device="meta").state_dict()
    checksums[name] = checksum({key: tensor.shape for key, tensor in tensors.items()})
arrays["checksums"] = np.array(json.dumps(checksums))
np.savez_compressed(Path(__file__).with_name("timm_families.npz"), **arrays)
