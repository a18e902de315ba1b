"""Record what PyTorch gives, in float64, for the ops whose conventions follow it.

python tests/data/make_torch_ops.py
"""

import json
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

IMAGE = (2, 4, 3, 4)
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
]


def main():
    torch.manual_seed(0)
    arrays = {"calls": np.array(json.dumps([(name, options) for name, _, options in CALLS]))}
    for index, (name, shapes, options) in enumerate(CALLS):
        args = [torch.randn(shape).double().requires_grad_() for shape in shapes]
        y = getattr(functional, name)(*args, **options)
        g = torch.randn(y.shape).double()
        named = {"y": y, "g": g}
        for i, (arg, grad) in enumerate(zip(args, torch.autograd.grad(y, args, g), strict=True)):
            named |= {f"arg{i}": arg, f"grad{i}": grad}
        arrays |= {f"{index}/{key}": a.detach().float().numpy() for key, a in named.items()}
    np.savez_compressed(Path(__file__).with_name("torch_ops.npz"), **arrays)


if __name__ == "__main__":
    main()
