"""The activation at the end of a fold. One that only clips is part of the product before it."""

import math

from jax import Array

from custom_kernels import batch_norm as kernels
from custom_kernels.activation_table import ACTIVATIONS, Activation
from jaxops._dtypes import cast, widen
from jaxops.normalization.folding.products import UNBOUNDED, Bounds
from jaxops.normalization.passes import Mode, Output, both_gradients

_CLIPS: dict[Activation | None, Bounds] = {
    None: UNBOUNDED,
    ACTIVATIONS["relu"]: (0, math.inf),
    ACTIVATIONS["relu6"]: (0, 6),
    ACTIVATIONS["hard_tanh"]: (-1, 1),
}


def bounds_of(mode: Mode) -> Bounds:
    return _CLIPS.get(mode.activation, UNBOUNDED)


def finish(z: Array, mode: Mode) -> Output:
    """Return y, from a z that is already clipped to `bounds_of(mode)`."""
    if mode.activation is None or mode.activation in _CLIPS:
        return mode.forked(z)
    return mode.forked(cast(mode.activation.value(widen(z)), z.dtype))


def gradient_of_z(g: Output, z: Array, mode: Mode, *, summed: bool) -> tuple[Array, Array | None]:
    """Return dz, which is also the residual's gradient, and perhaps its sum for each channel."""
    dz, total = kernels.folded_gradient(
        mode.sweep, *both_gradients(g), z, mode.activation, summed=summed
    )
    return mode.sweep.stored(dz), total
