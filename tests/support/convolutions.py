"""A convolution's three passes in NumPy float64, one tap and one group at a time."""

import numpy as np

from tests.support.reference import f64


def passes_in_float64(arrays, slides):
    """Return y from x and w, and their gradients given `arrays["y"]`. Channels are last."""
    x, w, g = (f64(arrays[role]) for role in "xwy")
    padded = np.pad(x, [(0, 0), *((s.before, s.after) for s in slides), (0, 0)])
    y, dx, dw = map(np.zeros_like, (g, padded, w))
    inputs, groups = w.shape[-2], x.shape[-1] // w.shape[-2]
    outputs, pixels = w.shape[-1] // groups, list(range(x.ndim - 1))
    for *tap, group in np.ndindex(*w.shape[:-2], groups):
        axes = zip(tap, slides, g.shape[1:-1], strict=True)
        cells = [slice(t * s.dilation, t * s.dilation + n * s.stride, s.stride) for t, s, n in axes]
        seen = (slice(None), *cells, slice(group * inputs, (group + 1) * inputs))
        own = slice(group * outputs, (group + 1) * outputs)
        weights = (*tap, slice(None), own)
        y[..., own] += padded[seen] @ w[weights]
        dx[seen] += g[..., own] @ w[weights].T
        dw[weights] = np.tensordot(padded[seen], g[..., own], (pixels, pixels))
    inside = (slice(s.before, s.before + s.size) for s in slides)
    return {"y": y, "x": dx[(slice(None), *inside)], "w": dw}
