"""Normalisation layers."""

from dataclasses import field
from typing import Any, Self, TypedDict, Unpack

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

from jaxops._core import checks
from jaxops._core.dtypes import cast, compute_dtype, widen
from jaxops._kernels.choice import Implementation
from jaxops._ops.activation_lookup import ActivationLike
from jaxops._ops.normalization.batch import batch_norm
from jaxops._ops.normalization.per_example import group_norm, layer_norm, rms_norm
from jaxops._ops.normalization.running_stats import RunningStats
from jaxops._ops.normalization.stand_ins import MissingStats, StandIn
from jaxops.nn.layers import checks as check
from jaxops.nn.layers import initial
from jaxops.nn.layers.base import AxisName, Layer, Stateless, static
from jaxops.nn.layers.calls import draws_nothing
from jaxops.nn.layers.functions import activated


class BatchNormOptions(TypedDict, total=False):
    """The settings that `BatchNorm.init` passes on to the layer.

    >>> print(jaxops.nn.BatchNorm.init(8, **jaxops.nn.BatchNormOptions(decay=0.99)))
    BatchNorm(scale=f32[8], bias=f32[8], decay=0.99)
    """

    activation: ActivationLike | None
    decay: float
    eps: float
    unbiased: bool
    implementation: Implementation | None


class BatchNorm(Layer):
    """`batch_norm` with a `RunningStats` as state. Calls also take `residual`, `mask`, `fork`.

    The loaders of pretrained models set `pretrained`, with which `init_state()` gives a blank that
    refuses to run, so that the loaded statistics cannot be lost by mistake.

    >>> layer = jaxops.nn.BatchNorm.init(1, activation="relu")
    >>> y, state = layer(jnp.array([[1.0], [3.0]]), layer.init_state(), training=True)
    >>> print(y.ravel().round(3))
    [0. 1.]
    """

    scale: Array
    bias: Array
    activation: ActivationLike | None = static(None)
    decay: float = static(0.9, saved=False)
    eps: float = static(1e-5)
    unbiased: bool = static(False, saved=False)
    implementation: Implementation | None = static(None, saved=False)
    pretrained: bool = field(
        default=False, kw_only=True, metadata={"static": True, "exported": False}
    )

    def __check_init__(self) -> None:
        check.activation(self)
        check.number(self, "decay", 1)
        check.number(self, "eps")
        checks.flag(check.name(self), "unbiased", self.unbiased)
        check.implementation(self)

    @classmethod
    def init(
        cls,
        channels: int,
        *,
        weight_init: Initializer | None = None,
        key: Array | None = None,
        **options: Unpack[BatchNormOptions],
    ) -> Self:
        """Start with bias 0, and with scale 1 or that of `weight_init`, which may need `key`."""
        check.options(cls, dict(options), BatchNormOptions)
        return cls(*_scale_and_bias(cls, channels, weight_init, key), **options)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of the op."""
        return {name: getattr(self, name) for name in BatchNormOptions.__annotations__}

    def init_state(self) -> Any:
        """Return mean 0 and variance 1, or for a pretrained norm a blank that refuses to run."""
        channels, dtype = self.scale.shape[-1], compute_dtype(self.scale.dtype)
        if self.pretrained:
            return MissingStats(*(initial.full(channels, jnp.nan, dtype) for _ in range(2)))
        return RunningStats(initial.full(channels, 0, dtype), initial.full(channels, 1, dtype))

    @draws_nothing
    def __call__(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
        residual: Array | None = None,
        fork: bool = False,
        **extras: Any,
    ) -> tuple[Any, Any]:
        options = {"training": training, "axis_name": axis_name, **self.options, **extras}
        options |= {"residual": residual, "fork": fork}
        if isinstance(state, StandIn):
            return state.batch_norm(x, self.scale, self.bias, **options)
        return batch_norm(x, self.scale, self.bias, state, **options)


class FoldedNorm(Layer):
    """What `for_inference` leaves of a `BatchNorm`: its activation, `residual`, `mask` and `fork`.

    >>> print(jaxops.nn.FoldedNorm("relu")(jnp.array([-3.0, 1.0]), residual=jnp.ones(2))[0])
    [0. 2.]
    """

    activation: ActivationLike | None = static(None)

    def __check_init__(self) -> None:
        check.activation(self)

    @draws_nothing
    def __call__(
        self,
        x: Any,
        state: Any = None,
        *,
        training: bool = False,
        axis_name: AxisName = None,
        key: Array | None = None,
        residual: Array | None = None,
        mask: Array | None = None,
        fork: bool = False,
    ) -> tuple[Any, Any]:
        y = activated(plus_residual(self, x, residual), self.activation)
        y = y if mask is None else jnp.where(mask, y, 0)
        return (y, y) if fork else y, state


class GroupNorm(Stateless):
    """`group_norm` over the last axis in `groups` runs. Calls also take `residual` and `fork`.

    >>> layer = jaxops.nn.GroupNorm.init(4, groups=2, activation="relu")
    >>> print(layer(jnp.array([[1.0, 3.0, 50.0, 10.0]]))[0].round(3))
    [[0. 1. 1. 0.]]
    """

    scale: Array
    bias: Array
    groups: int = static()
    activation: ActivationLike | None = static(None)
    eps: float = static(1e-5)

    def __check_init__(self) -> None:
        checks.integer(check.name(self), "groups", self.groups, 1)
        if any(channels % self.groups for channels in getattr(self.scale, "shape", ())[-1:]):
            raise ValueError(
                f"{check.name(self)}: groups must divide the {self.scale.shape[-1]} channels, "
                f"got {self.groups}"
            )
        check.activation(self)
        check.number(self, "eps")

    @classmethod
    def init(
        cls,
        channels: int,
        groups: int,
        *,
        activation: ActivationLike | None = None,
        eps: float = 1e-5,
        weight_init: Initializer | None = None,
        key: Array | None = None,
    ) -> Self:
        """Start as `BatchNorm.init` does."""
        return cls(*_scale_and_bias(cls, channels, weight_init, key), groups, activation, eps)

    def apply(self, x: Array) -> Array:
        options: Any = {"groups": self.groups, "eps": self.eps, "activation": self.activation}
        return group_norm(x, self.scale, self.bias, **options)

    @draws_nothing
    def __call__(
        self,
        x: Any,
        state: Any = None,
        *,
        training: bool = False,
        axis_name: AxisName = None,
        key: Array | None = None,
        residual: Array | None = None,
        fork: bool = False,
    ) -> tuple[Any, Any]:
        if residual is None:
            y = self.apply(x)
        else:
            y = self.replace(activation=None).apply(x)
            y = activated(plus_residual(self, y, residual), self.activation)
        return (y, y) if fork else y, state


class LayerNorm(Stateless):
    """`layer_norm`, over the last axis.

    >>> print(jaxops.nn.LayerNorm.init(2)(jnp.array([[1.0, 3.0]]))[0].round(3))
    [[-1.  1.]]
    """

    scale: Array
    bias: Array
    eps: float = static(1e-5)
    implementation: Implementation | None = static(None, saved=False)

    def __check_init__(self) -> None:
        check.number(self, "eps")
        check.implementation(self)

    @classmethod
    def init(
        cls,
        channels: int,
        *,
        eps: float = 1e-5,
        implementation: Implementation | None = None,
        weight_init: Initializer | None = None,
        key: Array | None = None,
    ) -> Self:
        """Start as `BatchNorm.init` does."""
        return cls(*_scale_and_bias(cls, channels, weight_init, key), eps, implementation)

    def apply(self, x: Array) -> Array:
        return layer_norm(
            x, self.scale, self.bias, eps=self.eps, implementation=self.implementation
        )


class RMSNorm(Stateless):
    """`rms_norm`, over the last axis.

    >>> print(jaxops.nn.RMSNorm.init(2)(jnp.array([[-3.0, 3.0]]))[0].round(3))
    [[-1.  1.]]
    """

    scale: Array
    eps: float = static(1e-6)
    implementation: Implementation | None = static(None, saved=False)

    def __check_init__(self) -> None:
        check.number(self, "eps")
        check.implementation(self)

    @classmethod
    def init(
        cls,
        channels: int,
        *,
        eps: float = 1e-6,
        implementation: Implementation | None = None,
        weight_init: Initializer | None = None,
        key: Array | None = None,
    ) -> Self:
        """Start with scale 1 or that of `weight_init`, which may need `key`."""
        check.sizes(cls, channels=channels)
        return cls(initial.scale(cls, channels, weight_init, key), eps, implementation)

    def apply(self, x: Array) -> Array:
        return rms_norm(x, self.scale, eps=self.eps, implementation=self.implementation)


def plus_residual(layer: Layer, x: Array, residual: Array | None) -> Array:
    if residual is None:
        return x
    checks.broadcasts_to(check.name(layer), "residual", jnp.asarray(residual), x.shape)
    return cast(widen(x) + widen(jnp.broadcast_to(residual, x.shape)), x.dtype)


def _scale_and_bias(
    cls: type, channels: int, weight_init: Initializer | None, key: Array | None
) -> tuple[Array, Array]:
    check.sizes(cls, channels=channels)
    return initial.scale(cls, channels, weight_init, key), initial.full(channels, 0)
