"""The note that a fold leaves in a traced program, from which `autotune` can repeat it."""

import dataclasses
from typing import Any

from jax import Array

from jaxops._core.autodiff.label import labels
from jaxops._kernels.formulas.activation_table import ActivationRule
from jaxops._ops.normalization.folding.conv_bn import ConvBN
from jaxops._ops.windows.convolving import Convolution


@dataclasses.dataclass(frozen=True)
class Site:
    convolutions: tuple[Convolution, ...]
    """One, or one and its projection shortcut."""
    dtype: Any
    training: bool
    activation: ActivationRule | None
    has_residual: bool

    @classmethod
    def of(cls, layers: tuple[ConvBN, ...], residual: Array | None) -> "Site":
        x, mode = layers[0].x, layers[0].norm.mode
        convolutions = tuple(layer.conv for layer in layers)
        return cls(convolutions, x.dtype, mode.training, mode.activation, residual is not None)

    def __repr__(self) -> str:
        inputs = " and ".join(str(conv.x_shape) for conv in self.convolutions)
        return f"from {inputs} to {self.convolutions[0].y_shape} {self.dtype}"


def sites_in(jaxpr: Any) -> list[Site]:
    """List the distinct folds of a traced program, in order."""
    return list(dict.fromkeys(site for site, _ in labels(jaxpr, Site)))
