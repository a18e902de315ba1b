"""The dense layer."""

import math
from typing import Any, Self, TypedDict, Unpack

import jax
import numpy as np
from jax import Array
from jax.nn.initializers import Initializer

from jaxops._core.dtypes import compute_dtype
from jaxops._kernels.choice import Implementation
from jaxops._ops.activation_lookup import ActivationLike
from jaxops._ops.activations import bias_activation
from jaxops._ops.arithmetic import bias_add
from jaxops._ops.int8 import Balanced, Int8Weight, Quantized, hybrid_dense, library_for
from jaxops._ops.linalg import matmul
from jaxops.nn.layers import checks as check
from jaxops.nn.layers import initial
from jaxops.nn.layers.base import Stateless, static
from jaxops.nn.layers.functions import activated

_BALANCING_ROUNDS = 4


class DenseOptions(TypedDict, total=False):
    """The settings that `Dense.init` passes on to the layer.

    >>> options = jaxops.nn.DenseOptions(activation="relu")
    >>> print(jaxops.nn.Dense.init(jax.random.key(0), 4, 2, **options))
    Dense(weight=f32[4,2], bias=f32[2], activation='relu')
    """

    activation: ActivationLike | None
    implementation: Implementation | None


class Dense(Stateless):
    """`activation(x @ weight + bias)`, where the bias and the activation may be `None`.

    With a `Quantized` weight it is `hybrid_dense`.

    >>> layer = jaxops.nn.Dense.init(jax.random.key(0), 4, 2, activation="relu")
    >>> print(layer.quantized()(jnp.ones((3, 4)))[0].shape)
    (3, 2)
    """

    weight: Array | Quantized | Balanced
    bias: Array | None = None
    activation: ActivationLike | None = static(None)
    implementation: Implementation | None = static(None, saved=False)

    def __check_init__(self) -> None:
        check.activation(self)
        check.implementation(self)

    @classmethod
    def init(
        cls,
        key: Array,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        weight_init: Initializer | None = None,
        **options: Unpack[DenseOptions],
    ) -> Self:
        """Draw the weight with `weight_init`, or uniformly within `1 / sqrt(in_features)`."""
        check.sizes(cls, in_features=in_features, out_features=out_features)
        check.options(cls, dict(options), DenseOptions)
        if weight_init is None:
            weight = initial.uniform(key, (in_features, out_features), 1 / math.sqrt(in_features))
        else:
            weight = initial.chosen(cls, weight_init, key, (in_features, out_features))
        return cls(weight, initial.full(out_features, 0) if use_bias else None, **options)

    def quantized(self) -> Self:
        """Return the layer that stores its weight in int8, for inference.

        It still multiplies in floats, so its features may be in any units. `for_inference` gives
        int8 products to the layers whose input suits them.
        """
        if isinstance(self.weight, Int8Weight):
            return self
        xp = library_for(self.weight)
        weight = xp.asarray(self.weight, compute_dtype(self.weight.dtype))

        def divided(weight: Any, scale: Any) -> Any:
            return weight / xp.where(scale == 0, 1, scale)

        # Evening out the columns and the rows in turn ends up the same whatever their units.
        sizes, input_scale = xp.abs(weight), xp.ones_like(weight[..., :1])
        for _ in range(_BALANCING_ROUNDS):
            columns = divided(sizes, input_scale).mean(-2, keepdims=True)
            input_scale = divided(sizes, columns).mean(-1, keepdims=True)
        weight = divided(weight, input_scale)
        scale = xp.abs(weight).max(-2, keepdims=True) / 127
        balanced = Balanced(divided(weight, scale).round().astype(np.int8), scale, input_scale)
        return self.replace(weight=jax.device_put(balanced))

    def apply(self, x: Array) -> Array:
        options: Any = {"activation": self.activation, "implementation": self.implementation}
        if isinstance(self.weight, Quantized):
            return hybrid_dense(x, self.weight, self.bias, **options)
        x, weight = check.after_input(x, self.weight)
        y = matmul(x, check.like_input(self, x, weight))
        if self.bias is None:
            return activated(y, **options)
        bias = check.like_input(self, x, self.bias)
        return bias_add(y, bias) if self.activation is None else bias_activation(y, bias, **options)
