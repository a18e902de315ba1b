"""Running a unit folded or as two ops."""

from jax import Array

from jaxops.normalization.folding.unit import Unit
from jaxops.normalization.passes import Output
from jaxops.normalization.running_stats import RunningStats


def apply(
    unit: Unit, residual: Array | None = None, mask: Array | None = None
) -> tuple[Output, RunningStats]:
    y, moments = unit.norm.apply(unit.convolved(), residual, mask)
    return y, unit.norm.stats_after(moments)
