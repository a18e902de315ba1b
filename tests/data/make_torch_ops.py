"""Record what PyTorch gives, in float64, for the ops whose conventions follow it.

python tests/data/make_torch_ops.py
"""

import json
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

IMAGE, VOLUME = (2, 4, 3, 4), (1, 2, 3, 4, 5)
CALLS = [
    ("conv1d", [(2, 4, 9), (6, 2, 3), (6,)], dict(stride=2, padding=1, dilation=2, groups=2)),
    (
        "conv_transpose2d",
        [IMAGE, (4, 3, 3, 2), (6,)],
        dict(stride=(2, 3), padding=(1, 0), output_padding=(1, 2), groups=2),
    ),
    # The output's padding is past the stride, and each group has one channel.
    (
        "conv_transpose2d",
        [IMAGE, (4, 1, 2, 2), (4,)],
        dict(stride=(1, 2), padding=(0, 2), output_padding=2, dilation=3, groups=4),
    ),
    # The rows gain a window. The columns do not, since it would start in the padding.
    ("max_pool2d", [(2, 2, 6, 5)], dict(kernel_size=(3, 2), stride=2, padding=1, ceil_mode=True)),
    ("avg_pool2d", [(2, 2, 6, 5)], dict(kernel_size=(3, 2), stride=2, padding=1, ceil_mode=True)),
    ("avg_pool2d", [(2, 2, 2, 7)], dict(kernel_size=3, stride=3, ceil_mode=True)),
    (
        "conv3d",
        [VOLUME, (4, 1, 2, 3, 2), (4,)],
        dict(stride=(1, 2, 1), padding=(1, 0, 2), dilation=(2, 1, 1), groups=2),
    ),
    (
        "conv_transpose1d",
        [(2, 4, 5), (4, 3, 3), (6,)],
        dict(stride=3, padding=1, output_padding=2, dilation=2, groups=2),
    ),
    (
        "conv_transpose3d",
        [(1, 4, 2, 3, 2), (4, 1, 2, 1, 3), (2,)],
        dict(stride=(2, 1, 2), padding=(0, 1, 1), output_padding=(1, 0, 0), groups=2),
    ),
    # The widest padding that each mode allows, or one that is wider than the input.
    ("conv2d", [IMAGE, (2, 4, 3, 3), (2,)], dict(padding=(2, 1), padding_mode="reflect")),
    ("conv1d", [(2, 2, 3), (2, 1, 3), (2,)], dict(padding=4, groups=2, padding_mode="replicate")),
    (
        "conv3d",
        [VOLUME, (1, 2, 2, 2, 2), (1,)],
        dict(stride=2, padding=(3, 0, 1), padding_mode="circular"),
    ),
    ("max_pool1d", [(2, 2, 8)], dict(kernel_size=3, stride=2, padding=1, ceil_mode=True)),
    ("max_pool1d", [(2, 2, 7)], dict(kernel_size=2)),
    ("avg_pool1d", [(2, 2, 8)], dict(kernel_size=3, stride=2, padding=1, ceil_mode=True)),
    ("max_pool3d", [VOLUME], dict(kernel_size=(2, 3, 2), stride=(1, 2, 2), padding=(0, 1, 1))),
    (
        "avg_pool3d",
        [VOLUME],
        dict(kernel_size=(2, 3, 2), stride=2, padding=(0, 1, 0), ceil_mode=True),
    ),
    ("interpolate", [IMAGE], dict(size=(7, 3), mode="nearest")),
    ("interpolate", [IMAGE], dict(size=(7, 3), mode="bicubic")),
    ("interpolate", [VOLUME], dict(size=(5, 1, 7), mode="trilinear", align_corners=True)),
    ("adaptive_avg_pool2d", [(1, 2, 4, 6)], dict(output_size=(2, 1))),
    ("adaptive_avg_pool3d", [VOLUME], dict(output_size=(2, 6, 3))),
]


def call(name, x, *parameters, **options):
    if "padding_mode" not in options:
        return getattr(functional, name)(x, *parameters, **options)
    w, bias = parameters  # Only the layers have this option.
    layer = getattr(torch.nn, name.capitalize())(x.shape[1], len(w), w.shape[2:], **options)
    return torch.func.functional_call(layer, {"weight": w, "bias": bias}, x)


def main():
    torch.manual_seed(0)
    arrays = {"calls": np.array(json.dumps([(name, options) for name, _, options in CALLS]))}
    for index, (name, shapes, options) in enumerate(CALLS):
        args = [torch.randn(shape).double().requires_grad_() for shape in shapes]
        y = call(name, *args, **options)
        g = torch.randn(y.shape).double()
        named = {"y": y, "g": g}
        for i, (arg, grad) in enumerate(zip(args, torch.autograd.grad(y, args, g), strict=True)):
            named |= {f"arg{i}": arg, f"grad{i}": grad}
        arrays |= {f"{index}/{key}": a.detach().float().numpy() for key, a in named.items()}
    np.savez_compressed(Path(__file__).with_name("torch_ops.npz"), **arrays)


if __name__ == "__main__":
    main()
