"""Where a norm is folded: only where that is possible, as accurate as two ops, and cheaper."""

import math

import jax
import jax.numpy as jnp
from jax import Array, export

from jaxops._dtypes import compute_dtype, is_float
from jaxops._sweep.default import current_default
from jaxops.normalization.clips import CLIPS
from jaxops.normalization.folding.unit import Unit

# With fewer rows for each input channel, the small matrices cost what the fold saves.
_MIN_ROWS_PER_INPUT = 8
# A CPU is short of arithmetic as well as bandwidth, and its caches hold small outputs.
_CPU_MIN_EXPANSION = 4
_CPU_MIN_BYTES = 1 << 23


def folds(*units: Unit, residual: Array | None = None) -> bool:
    """Tell whether to fold one unit, or to make one product of several that are added up."""
    setting, first = current_default.value.folding, units[0]
    if setting == "never" or not all(map(_is_foldable, units)):
        return False
    if residual is not None and (residual.dtype != first.x.dtype or _splits_examples(residual)):
        return False
    if first.norm.mode.training and not all(u.is_pointwise for u in units):
        return False
    return setting == "always" or _pays(units)


def pools_first(unit: Unit) -> bool:
    """Tell whether to put a max pool before the norm that precedes it."""
    mode = unit.norm.mode
    is_rising = mode.activation is None or mode.activation in CLIPS
    return is_rising and (
        current_default.value.folding != "never" if mode.training else folds(unit)
    )


def _is_foldable(unit: Unit) -> bool:
    x, w = unit.x, unit.w
    # A filter in half precision is exact as it is, and would be rounded again with the gain in it.
    is_wide = is_float(w.dtype) and w.dtype == compute_dtype(w.dtype)
    small = (w, unit.norm.scale, unit.norm.bias, *unit.norm.stats)
    is_split = _splits_examples(x) or any(any(jax.typeof(a).sharding.spec) for a in small)
    return is_wide and not is_split and x.dtype.itemsize > 1 and 0 not in x.shape


def _splits_examples(images: Array) -> bool:
    """Tell whether an axis other than the batch is explicitly sharded."""
    return any(jax.typeof(images).sharding.spec[-3:])


def _pays(units: tuple[Unit, ...]) -> bool:
    first, platform = units[0], _platform()
    dtype, outputs = first.x.dtype, first.norm.scale.size
    if not first.norm.mode.training:
        # A float16 filter could underflow, and a float32 dscale lose digits to a large mean.
        return platform == "gpu" and dtype == jnp.bfloat16
    inputs = sum(unit.inputs for unit in units)
    sizes = (1 if export.is_symbolic_dim(n) else n for n in first.conv.y_shape)
    rows = math.prod(sizes) // outputs
    if rows < _MIN_ROWS_PER_INPUT * inputs:
        return False
    if platform == "gpu":
        # float32 needs a check of its accuracy, and a GPU would stall for the answer.
        return dtype.itemsize == 2 and outputs > first.inputs
    if first.norm.mode.channel_axis != 1:
        return False  # With the channels last, a CPU runs the two ops as fast.
    is_large = rows * outputs * dtype.itemsize >= _CPU_MIN_BYTES
    is_native = platform == "cpu" and dtype.itemsize >= 4
    return is_native and is_large and outputs >= _CPU_MIN_EXPANSION * inputs


def _platform() -> str:
    """Guess where the program will run. A wrong guess costs only speed."""
    device = jax.config.jax_default_device or jax.default_backend()
    return device if isinstance(device, str) else device.platform
