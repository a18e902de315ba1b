"""Layers as pytrees whose leaves are all trainable arrays."""

import abc
import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

from jaxops import _checks
from jaxops._activation_lookup import lookup
from jaxops._sweep.choice import Implementation, check_name
from jaxops._windows.geometry import Padding, Pair
from jaxops.activations import activate, bias_activation
from jaxops.arithmetic import bias_add
from jaxops.convolution import conv2d
from jaxops.int8 import Quantized, hybrid_dense, quantize
from jaxops.linalg import matmul
from jaxops.normalization.batch import batch_norm
from jaxops.normalization.running_stats import RunningStats
from jaxops.pooling import avg_pool, max_pool

AxisName = Hashable | None


def static(default: Any) -> Any:
    """Declare a layer's field as a hashable setting that is not a leaf.

    >>> class Scale(jaxops.nn.Layer):
    ...     factor: float = jaxops.nn.static(2.0)
    ...     def __call__(self, x, state=None, *, training=False, axis_name=None):
    ...         return self.factor * x, state
    >>> print(jax.tree.leaves(Scale()))
    []
    """
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True)
class Layer(abc.ABC):
    """The base of all layers. A subclass is a frozen dataclass and a pytree.

    Call it as `y, state = layer(x, state, training=..., axis_name=None)`, starting from
    `layer.init_state()`. Images are NHWC. Parameters are float32, and `y` has x's dtype.

    >>> print(jaxops.nn.MaxPool(2).replace(stride=1).stride)
    1
    """

    def __init_subclass__(cls) -> None:
        # Compared by identity, so that a layer is hashable, as jax.jit(layer) needs.
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))

    def init_state(self) -> Any:
        return None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    @abc.abstractmethod
    def __call__(
        self, x: Array, state: Any, *, training: bool, axis_name: AxisName = None
    ) -> tuple[Any, Any]: ...


class Stateless(Layer):
    """A layer that is the same in training and evaluation. A subclass defines `apply`.

    >>> class Square(jaxops.nn.Stateless):
    ...     def apply(self, x):
    ...         return x * x
    >>> print(Square()(3.0))
    (9.0, None)
    """

    @abc.abstractmethod
    def apply(self, x: Array) -> Array: ...

    def __call__(
        self, x: Array, state: Any = None, *, training: bool = False, axis_name: AxisName = None
    ) -> tuple[Array, Any]:
        return self.apply(x), state


def _like_input(layer: Layer, x: Array, parameter: Array) -> Array:
    name = type(layer).__name__
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name}: x must have a float dtype, got {x.dtype}")
    if jnp.ndim(parameter) == 0:
        raise TypeError(
            f"{name}: weight must be an array, got a scalar; make the layer with {name}.init"
        )
    return jnp.asarray(parameter, jax.dtypes.canonicalize_dtype(x.dtype))


class Conv2d(Stateless):
    """`conv2d` with an HWIO `weight`. `init` draws it from He's normal distribution.

    >>> layer = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 8, 3, padding=1)
    >>> print(layer(jnp.ones((2, 5, 5, 3)))[0].shape)
    (2, 5, 5, 8)
    """

    weight: Array
    bias: Array | None = None
    stride: Pair = static(1)
    padding: Padding = static(0)
    dilation: Pair = static(1)
    groups: int = static(1)

    @classmethod
    def init(
        cls,
        key: Array,
        in_channels: int,
        out_channels: int,
        window: int | tuple[int, int],
        *,
        use_bias: bool = False,
        groups: int = 1,
        **options: Any,
    ) -> Self:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"Conv2d: groups must divide {in_channels} input and {out_channels} output "
                f"channels, got {groups}"
            )
        window = (window, window) if isinstance(window, int) else window
        shape = (*window, in_channels // groups, out_channels)
        weight = jax.random.normal(key, shape, jnp.float32) * math.sqrt(2 / math.prod(shape[:-1]))
        bias = jnp.zeros(out_channels, jnp.float32) if use_bias else None
        return cls(weight, bias, groups=groups, **options)

    def apply(self, x: Array) -> Array:
        return conv2d(
            x,
            _like_input(self, x, self.weight),
            None if self.bias is None else _like_input(self, x, self.bias),
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
        )


class Dense(Stateless):
    """`activation(x @ weight + bias)`. `quantized()` gives the int8 layer, for inference.

    >>> layer = jaxops.nn.Dense.init(jax.random.key(0), 4, 2, activation="relu")
    >>> print(layer.quantized()(jnp.ones((3, 4)))[0].shape)
    (3, 2)
    """

    weight: Array | Quantized
    bias: Array
    activation: str | None = static(None)
    implementation: Implementation | None = static(None)

    @classmethod
    def init(cls, key: Array, in_features: int, out_features: int, **options: Any) -> Self:
        bound = 1 / math.sqrt(in_features)
        weight = jax.random.uniform(key, (in_features, out_features), jnp.float32, -bound, bound)
        return cls(weight, jnp.zeros(out_features, jnp.float32), **options)

    def quantized(self) -> Self:
        if isinstance(self.weight, Quantized):
            return self
        return self.replace(weight=quantize(self.weight, axis=0))

    def apply(self, x: Array) -> Array:
        check_name("Dense", self.implementation)
        options: Any = {"activation": self.activation, "implementation": self.implementation}
        if isinstance(self.weight, Quantized):
            return hybrid_dense(x, self.weight, self.bias, **options)
        y, bias = matmul(x, _like_input(self, x, self.weight)), _like_input(self, x, self.bias)
        return bias_add(y, bias) if self.activation is None else bias_activation(y, bias, **options)


class BatchNorm(Layer):
    """`batch_norm` with a `RunningStats` as state. Calls also take `residual`, `mask`, `fork`.

    >>> layer = jaxops.nn.BatchNorm.init(1, activation="relu")
    >>> y, state = layer(jnp.array([[1.0], [3.0]]), layer.init_state(), training=True)
    >>> print(y.ravel().round(3))
    [0. 1.]
    """

    scale: Array
    bias: Array
    activation: str | None = static(None)
    decay: float = static(0.9)
    eps: float = static(1e-5)
    unbiased: bool = static(False)
    implementation: Implementation | None = static(None)

    @classmethod
    def init(cls, channels: int, **options: Any) -> Self:
        return cls(jnp.ones(channels, jnp.float32), jnp.zeros(channels, jnp.float32), **options)

    def init_state(self) -> RunningStats:
        return RunningStats.init(self.scale.shape[-1], self.scale.dtype)

    def __call__(
        self, x: Array, state: Any, *, training: bool, axis_name: AxisName = None, **extras: Any
    ) -> tuple[Any, RunningStats]:
        return batch_norm(
            x,
            self.scale,
            self.bias,
            state,
            training=training,
            decay=self.decay,
            eps=self.eps,
            unbiased=self.unbiased,
            activation=self.activation,
            axis_name=axis_name,
            implementation=self.implementation,
            **extras,
        )


class Activation(Stateless):
    """One of the six activations, by name. `Dense` and `BatchNorm` can fuse theirs instead.

    >>> print(jaxops.nn.Activation("relu")(jnp.array([-1.0, 2.0]))[0])
    [0. 2.]
    """

    name: str = static("relu")

    def apply(self, x: Array) -> Array:
        lookup("Activation", self.name)
        return activate(self.name, x, None)


class MaxPool(Stateless):
    """`max_pool` as a layer.

    >>> print(jaxops.nn.MaxPool(2)(jnp.ones((1, 4, 4, 3)))[0].shape)
    (1, 2, 2, 3)
    """

    window: Pair = static(2)
    stride: Pair | None = static(None)
    padding: Padding = static(0)

    def apply(self, x: Array) -> Array:
        return max_pool(x, self.window, stride=self.stride, padding=self.padding)


class AvgPool(Stateless):
    """`avg_pool` as a layer.

    >>> print(jaxops.nn.AvgPool(2)(jnp.ones((1, 4, 4, 3)))[0].shape)
    (1, 2, 2, 3)
    """

    window: Pair = static(2)
    stride: Pair | None = static(None)
    padding: Padding = static(0)

    def apply(self, x: Array) -> Array:
        return avg_pool(x, self.window, stride=self.stride, padding=self.padding)


class GlobalAvgPool(Stateless):
    """The mean over height and width: `(N, H, W, C)` gives `(N, C)`.

    >>> print(jaxops.nn.GlobalAvgPool()(jnp.ones((1, 4, 4, 3)))[0].shape)
    (1, 3)
    """

    def apply(self, x: Array) -> Array:
        _checks.has_rank("GlobalAvgPool", "x", x.shape, 4)
        return jnp.mean(x, axis=(1, 2))


class Flatten(Stateless):
    """All axes but the first become one.

    >>> print(jaxops.nn.Flatten()(jnp.ones((1, 4, 4, 3)))[0].shape)
    (1, 48)
    """

    def apply(self, x: Array) -> Array:
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Sequential(Layer):
    """Layers applied in order. The state is a tuple of theirs.

    >>> model = jaxops.nn.Sequential([jaxops.nn.BatchNorm.init(3), jaxops.nn.GlobalAvgPool()])
    >>> print(model(jnp.ones((2, 4, 4, 3)), model.init_state(), training=True)[0].shape)
    (2, 3)
    """

    layers: Sequence[Layer]

    def init_state(self) -> tuple[Any, ...]:
        for layer in self.layers:
            if not isinstance(layer, Layer):
                raise TypeError(
                    f"Sequential: layers must be Layers, got {type(layer).__name__}; "
                    "use Activation, or subclass Stateless"
                )
        return tuple(layer.init_state() for layer in self.layers)

    def __call__(
        self, x: Array, state: Any, *, training: bool, axis_name: AxisName = None
    ) -> tuple[Array, tuple[Any, ...]]:
        if not isinstance(state, tuple | list) or len(state) != len(self.layers):
            raise ValueError(
                f"Sequential: state must come from init_state(), with {len(self.layers)} entries, "
                f"got {jax.tree.structure(state)}"
            )
        new_state = []
        for layer, layer_state in zip(self.layers, state, strict=True):
            x, layer_state = layer(x, layer_state, training=training, axis_name=axis_name)
            new_state.append(layer_state)
        return x, tuple(new_state)
