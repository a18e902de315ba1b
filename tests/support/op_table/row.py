import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxops

IMAGE, MATRIX, VECTOR = ("b", 3, 4, 2), ("b", 3), (3,)
VALUES = np.int8([[3, -100, 27]])


class Row(NamedTuple):
    function: Callable
    shapes: tuple
    stand_in: Callable | None = None
    """The smooth function whose derivatives this one's should be."""

    def arguments(self, seed=0, batch=4):
        """Values that are apart from each other and from the kinks, so that differences hold."""
        rng = np.random.default_rng(seed)
        arrays = []
        for shape in self.shapes:
            shape = tuple(batch if size == "b" else size for size in shape)
            size = int(np.prod(shape))
            magnitudes = 0.3 + 1.2 * (rng.permutation(size) + rng.uniform(0.3, 0.7)) / size
            arrays.append(
                (magnitudes * rng.choice([-1, 1], size)).reshape(shape).astype(np.float32)
            )
        return arrays


def like_rows(x, row, dtype):
    return jnp.broadcast_to(jnp.asarray(row, dtype), (x.shape[0], 3))


def with_options(op, **options):
    return functools.partial(getattr(jaxops, op), **options)
