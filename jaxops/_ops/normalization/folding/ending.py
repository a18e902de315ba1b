"""The activation at the end of a fold. One that only clips is part of the product before it."""

from jax import Array

from jaxops._core.dtypes import cast, widen
from jaxops._kernels.formulas import batch_norm as kernels
from jaxops._ops.normalization.clips import CLIPS
from jaxops._ops.normalization.passes import Mode, NormOutput, both_gradients


def finish(z: Array, mode: Mode) -> NormOutput:
    """Return y, from a z that the product has already clipped if the activation is a clip."""
    if mode.activation is None or mode.activation in CLIPS:
        return mode.forked(z)
    return mode.forked(cast(mode.activation.value(widen(z)), z.dtype))


def gradient_of_z(
    g: NormOutput, z: Array | None, mode: Mode, *, summed: bool
) -> tuple[Array, Array | None]:
    """Return dz, which is also the residual's gradient, and perhaps its sum for each channel."""
    dz, total = kernels.folded_gradient(
        mode.sweep, *both_gradients(g), z, mode.activation, summed=summed
    )
    return mode.sweep.stored(dz), total
