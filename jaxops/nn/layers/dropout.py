"""Layers that drop values at random in training."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import checks
from jaxops._core.compat import varying_axes
from jaxops._core.dtypes import cast, widen
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName, Layer, static
from jaxops.nn.layers.calls import own_key


class Dropout(Layer):
    """In training, zero each value with probability `rate`, and divide the rest by `1 - rate`.

    It then needs `key=`, given to it or to the model that it is in. The parts of a batch under
    `shard_map`, or along `axis_name`, draw different masks from one key.

    >>> layer = jaxops.nn.Dropout(0.5)
    >>> print(jnp.unique(layer(jnp.ones(100), training=True, key=jax.random.key(0))[0]))
    [0. 2.]
    """

    rate: float = static(saved=False)

    def __check_init__(self) -> None:
        check.number(self, "rate", 1)

    def _draws(self) -> bool:
        return True

    def _saved_settings(self) -> None:
        return None

    def _mask_shape(self, x: Array) -> tuple[int, ...]:
        return x.shape

    def __call__(
        self,
        x: Any,
        state: Any = None,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Array, Any]:
        name, rate = check.name(self), self.rate
        is_off = not isinstance(rate, Array) and rate == 0  # An array may be a traced schedule.
        if not checks.flag(name, "training", training) or is_off:
            return x, state
        x = checks.floats(name, "x", x)
        key = own_key()
        named = axis_name if isinstance(axis_name, tuple | list) else [axis_name]
        for axis in sorted({*named, *varying_axes(x)} - {None}, key=str):
            key = jax.random.fold_in(key, lax.axis_index(axis))
        keep = jax.random.uniform(key, self._mask_shape(x), jnp.float32) >= rate
        wide = widen(x)
        gain = 1 / jnp.asarray(1 - rate + (rate == 1), wide.dtype)
        return cast(jnp.where(keep, wide * gain, 0), x.dtype), state


class DropPath(Dropout):
    """`Dropout` of whole examples, along the first axis. It ends the `path` of a residual block.

    >>> y, _ = jaxops.nn.DropPath(0.5)(jnp.ones((50, 3)), training=True, key=jax.random.key(0))
    >>> print(jnp.unique(y.sum(axis=1)))
    [0. 6.]
    """

    def _mask_shape(self, x: Array) -> tuple[int, ...]:
        return x.shape[:1] + (1,) * (x.ndim - 1)
