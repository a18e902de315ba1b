"""Estimating whether attention in blocks moves fewer bytes than the code that it would replace.

The factors are how often XLA reads or writes each array for an H100, in a value and a gradient.
"""

from jax import Array

from jaxops._ops.attention.band import Band
from jaxops._ops.attention.blocks import Scoring, score_blocks
from jaxops._tools.accelerate.matching import default_platform
from jaxops._tools.accelerate.report import Mismatch

_FEWEST_QUERIES = 128  # With fewer, the scores are hardly larger than the keys.
_MARGIN = 0.98
# A product with fewer results cannot fill a large card, so XLA splits and stores its sums.
_FILLS_A_CARD, _BYTES_OF_SPLIT_SUMS = 1 << 21, 110e6


def require_of_blocks(q: Array, k: Array, has_mask: bool, scoring: Scoring) -> None:
    """Raise a `Mismatch` unless they gain."""
    (batch, queries, heads, features), (keys, kv_heads) = q.shape, k.shape[1:3]
    if queries < _FEWEST_QUERIES:
        raise Mismatch(f"with {queries} queries, its scores are too few to matter")
    weight = q.dtype.itemsize
    score = weight if scoring.rounds_products else max(weight, 4)
    allowed = _MARGIN * batch * heads * queries * keys * (7 * score + 6 * weight)

    moved, split = 8 * weight * (q.size + k.size) if has_mask else 0, 0.0
    blocks = score_blocks(queries, keys, features, scoring.band)
    for block in blocks:
        rows, columns = (part.stop - part.start for part in block)
        moved += batch * heads * rows * columns * (4 * score + 10 * weight)
        if len(blocks) > 1:
            own_queries, own_keys = (
                batch * features * n for n in (heads * rows, kv_heads * columns)
            )
            moved += weight * (10 * own_queries + (10 if columns == keys else 20) * own_keys)
            split += _BYTES_OF_SPLIT_SUMS if own_keys < _FILLS_A_CARD else 0
    if moved >= allowed:
        share = "none" if scoring.band == Band() else "too few"
        raise Mismatch(
            f"blocks would move no fewer bytes, as {share} of its scores are known to be hidden; "
            "cuDNN, which autotune can choose on a recent card, may still gain"
        )
    if moved + split >= allowed and default_platform() != "cpu":
        raise Mismatch("with so few sequences and heads, blocks would move more bytes on a GPU")
