"""The error that `tolerance` limits."""

import math

import numpy as np

_FALSE_ALARMS = 0.01
_LARGEST_SHARE = 1 / 4
_MOST_ROWS = 256


class ErrorMeasure:
    """The norm of the change in a result over the norm of that result.

    Large channels would hide all of a small one's error. So a channel that has a scale of its own
    is also measured by itself, and the worst of these counts.
    """

    def __init__(self, exact: np.ndarray) -> None:
        self._exact = exact.reshape(-1, exact.shape[-1] if exact.ndim > 1 and exact.size else 1)
        self.small_channels = _with_own_scales(self._exact)

    def __call__(self, got: np.ndarray) -> float:
        change = got.reshape(self._exact.shape) - self._exact
        if not change.any():
            return 0.0
        changes, sizes = np.linalg.norm(change, axis=0), np.linalg.norm(self._exact, axis=0)
        if not sizes.any() or not np.isfinite(changes).all():
            return math.inf
        whole, small = np.linalg.norm(changes) / np.linalg.norm(sizes), self.small_channels
        return float(np.max(changes[small] / sizes[small], initial=whole))


def _with_own_scales(rows: np.ndarray) -> np.ndarray:
    """Return the channels that are much smaller than the rest, and not just by chance.

    Those that a ReLU mostly switches off are small for that reason, and not by their scale.
    """
    live = np.flatnonzero(np.count_nonzero(rows, axis=0) > len(rows) / 2)
    if live.size < 2:
        return live[:0]
    rows = rows[:, live]
    is_unlikely = _is_smaller_than_by_chance(rows) | _is_smaller_than_by_chance(rows - rows.mean(0))
    return live[is_unlikely & (_shares(rows) < _LARGEST_SHARE)]


def _shares(rows: np.ndarray) -> np.ndarray:
    """Return each channel's size over the usual one."""
    squares = (rows**2).sum(0)
    return np.sqrt(squares / (squares.mean() or 1))


def _is_smaller_than_by_chance(rows: np.ndarray) -> np.ndarray:
    """Among many logits, some are near 0 on all of a few examples.

    With k independent rows, the chance that a channel is under a share s of the usual size is about
    s ** k. Correlations between channels show k, since their mean square is 1 / k.
    """
    sample, count = rows[:: len(rows) // _MOST_ROWS + 1], rows.shape[1]
    sample = sample / np.linalg.norm(sample, axis=0).clip(1e-300)
    between = ((sample @ sample.T) ** 2).sum() - (sample**2).sum()
    independent = 1 / np.clip(between / (count * (count - 1)), 1 / len(sample), 1)
    ranks, shares = np.arange(1, count + 1), _shares(rows)
    ordered = np.sort(shares)
    unlikely = ordered[ordered < (_FALSE_ALARMS * ranks / count) ** (1 / independent)]
    return (shares <= unlikely.max(initial=-1)) & shares.any()
