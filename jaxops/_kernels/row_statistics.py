"""Finding the values for each row that a gradient need not work out again, such as a mean."""

from jaxops._kernels.inlining import Inlined, InlinedValue
from jaxops._kernels.program import COMPARISONS, EXTREMES, REDUCTIONS

_LEAST_CHANNELS = 256  # With fewer, a row's few floats would add more than 2% to the bytes.


def row_statistics(gradient: Inlined, shape: tuple[int, ...], saved: int) -> list[InlinedValue]:
    """Return the last values that it makes from reductions of its first `saved` arguments alone."""
    if shape[-1] < _LEAST_CHANNELS or len(shape) < 2:
        return []
    values = gradient.needed_for(gradient.outputs)
    # A search for the values that equal a maximum needs both from one pass, to the last bit.
    after_extremes = _following(values, {value for value in values if value.name in EXTREMES})
    if any(value.name in COMPARISONS and value.sizes == shape for value in after_extremes):
        return []
    later = _following(
        values, {v for v in values if v.position is not None and v.position >= saved}
    )
    statistics: set[InlinedValue] = set()
    for value in values:
        is_reduced = value.name in REDUCTIONS and value.operands[0].sizes == shape
        is_made = is_reduced or not statistics.isdisjoint(value.operands)
        if is_made and value.sizes == shape[:-1] and value not in later:
            statistics.add(value)
    needed = gradient.needed_for(gradient.outputs, statistics)
    return [value for value in needed if value in statistics]


def _following(values: list[InlinedValue], starts: set[InlinedValue]) -> set[InlinedValue]:
    found = set(starts)
    for value in values:
        if not found.isdisjoint(value.operands):
            found.add(value)
    return found
