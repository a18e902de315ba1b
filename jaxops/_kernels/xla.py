"""A sweep as ordinary JAX code, which XLA fuses."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.sums import sum_together
from jaxops._kernels.formula import Formula, Named, Results


def along(vector: Array, axis: int, ndim: int) -> Array:
    """Shape a per-channel vector to broadcast against arrays with channels on `axis`."""
    return jnp.expand_dims(vector, [i for i in range(ndim) if i != axis])


def xla_sweep(
    formula: Formula,
    shape: tuple[int, ...],
    axis: int | None,
    elements: Named,
    per_channel: Named,
    per_row: Named,
) -> Results:
    results, terms = formula(
        **{name: jnp.broadcast_to(a, shape) for name, a in elements.items()},
        **{name: along(a, axis or 0, len(shape)) for name, a in per_channel.items()},
        **{name: a[..., None] for name, a in per_row.items()},
    )
    others = tuple(i for i in range(len(shape)) if i != axis)
    return results, sum_together(terms, others)
