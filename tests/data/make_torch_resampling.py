"""Record the matrices by which PyTorch resamples one axis, and how far it spreads a NaN.

python tests/data/make_torch_resampling.py
"""

from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

# From 26 to 22, "nearest" has an output that float32 rounding moves to the pixel before.
SIZES = [(1, 3), (5, 1), (4, 4), (3, 9), (4, 7), (7, 3), (6, 2), (26, 22), (2, 71), (71, 2)]
KINDS = ["nearest", "bilinear", "bilinear aligned", "bicubic", "bicubic aligned", "average"]


def resampled(kind, rows, size):
    """Resample each row of a matrix, and return the results as columns."""
    x, (mode, *aligned) = rows[:, None, None], kind.split()
    if kind == "average":
        y = functional.adaptive_avg_pool2d(x, (1, size))
    elif kind == "nearest":
        y = functional.interpolate(x.float(), (1, size), mode=mode)
    else:
        y = functional.interpolate(x, (1, size), mode=mode, align_corners=bool(aligned))
    return y[:, 0, 0].T.double().numpy()


def main():
    arrays = {}
    for kind in KINDS:
        for n, m in SIZES:
            units = torch.eye(n, dtype=torch.float64)
            bad = [resampled(kind, units.where(units == 0, v), m) for v in (np.nan, np.inf)]
            arrays[f"{kind}/{n}/{m}"] = np.stack([resampled(kind, units, m), *np.isnan(bad)])
    np.savez_compressed(Path(__file__).with_name("torch_resampling.npz"), **arrays)


if __name__ == "__main__":
    main()
