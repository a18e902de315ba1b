"""Scaled dot-product attention: its arguments, and the choice between its two routes."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.dtypes import cast, widen
from jaxops._core.sharding import explicit_sharding
from jaxops._kernels.choice import Choice, Implementation, choose, insists, refusal, verdicts
from jaxops._ops.attention.band import Band
from jaxops._ops.attention.blocks import Scoring, attention_in_blocks
from jaxops._ops.attention.flash import FlashCall

_OP = "attention"


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`softmax(scale * q @ k.T + bias) @ v` for each head, without keeping the scores.

    A query that sees nothing gives zeros. Such a query, and a key or a value that `mask`, `causal`
    and `window` hide from every query, may hold anything, even NaN. In half precision the scores
    are float32, and the weights are rounded before they meet `v`.

    Gradient: with weights `p` and `h = g @ v.T`, the scores get `p * (h - sum(p * h))`. The weights
    are made again from the arguments.

    Args:
        q: `(batch, positions, heads, features)`. The batch axis may be left out of all three.
        k: The same, with its own positions. It may have fewer heads, by a whole factor.
        v: As `k`, with its own number of features.
        mask: True where a query may see a key. It broadcasts to `(batch, heads, queries, keys)`.
        bias: Added to the scores. It broadcasts as `mask` does, and may hold `-inf`.
        causal: Query i sees only the keys up to i.
        window: A query sees nothing that is this many places away, or more.
        scale: A scalar. The default is `1 / sqrt(features)`.
        soft_cap: Turns the scaled products `s` into `soft_cap * tanh(s / soft_cap)`.
        implementation: `"pallas"` is cuDNN's flash attention. `"interpret"` tests that route on any
            machine, with `jax.nn.dot_product_attention`'s own formula in cuDNN's place.

    >>> x, v = jnp.ones((1, 3, 1, 1)), jnp.array([3.0, 5.0, 10.0]).reshape(1, 3, 1, 1)
    >>> print(jaxops.attention(x, x, v, causal=True).ravel())
    [3. 4. 6.]
    """
    q, k, v = _checked(q, k, v)
    scores = (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])
    if mask is not None:
        mask = _over_scores("mask", checked_mask(_OP, mask), scores)
    if bias is not None:
        bias = _over_scores("bias", checks.floats(_OP, "bias", bias), scores)
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    elif not isinstance(scale, numbers.Real):
        wide = widen(q)
        q, scale = cast(wide * cast(checks.scalar(_OP, "scale", scale), wide.dtype), q.dtype), 1
    if soft_cap is not None:
        soft_cap = positive_number(_OP, "soft_cap", soft_cap)
    scoring = Scoring(float(scale), soft_cap, checked_band(_OP, causal, window))
    if q.ndim == 3:
        return attend(q[None], k[None], v[None], mask, bias, scoring, implementation)[0]
    return attend(q, k, v, mask, bias, scoring, implementation)


def attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    scoring: Scoring,
    implementation: Implementation | None = None,
) -> Array:
    """`attention`, on checked arrays of rank 4."""
    choice = choose_route(q, k, v, mask, bias, scoring, implementation)
    run = functools.partial(_attend, scoring=scoring, choice=choice)
    return laid_out_by_xla(run, jax.typeof(q), q, k, v, mask, bias)


def laid_out_by_xla(function: Callable[..., Array], like: Any, *args: Any) -> Array:
    """Return `function(*args)`, sharded as the type `like`.

    Explicit sharding has no rule for splitting heads into groups, or for cuDNN's call.
    """
    if sharding := explicit_sharding(like, *jax.tree.leaves(args)):
        function = jax.sharding.auto_axes(function, out_sharding=sharding)
    return function(*args)


def choose_route(
    q: Any, k: Any, v: Any, mask: Any, bias: Any, scoring: Scoring, requested: Implementation | None
) -> Choice:
    """Choose as for a kernel, where the kernel is cuDNN's."""
    choice = choose(_OP, requested, q, saves_passes=True)
    if choice == "xla":
        return choice
    call = FlashCall.of((q, k, v, mask, bias), scoring, interpret=choice == "interpret")
    obstacle = call.obstacle()
    if obstacle and insists(requested):
        raise refusal(_OP, str(requested), obstacle)
    if obstacle and (log := verdicts.get()):
        log[-1] = f"cuDNN {obstacle}"
    return "xla" if obstacle else choice


def _attend(
    q: Array, k: Array, v: Array, mask: Any, bias: Any, *, scoring: Scoring, choice: Choice
) -> Array:
    # A weight of 0 would not hide a NaN.
    sees, is_seen = scoring.band.in_use(mask, q.shape[1], k.shape[1])
    arrays = (_only(sees, q), _only(is_seen, k), _only(is_seen, v), mask, bias)
    blocks = functools.partial(attention_in_blocks, scoring=scoring)
    flash = FlashCall.of(arrays, scoring, interpret=choice == "interpret").through_library
    if choice == "pallas_on_cuda":
        return _only(sees, lax.platform_dependent(*arrays, cuda=flash, default=blocks))
    return _only(sees, (blocks if choice == "xla" else flash)(*arrays))


def _only(used: Array | None, x: Array) -> Array:
    """Zero what is not used. A head of the keys is used if any head of its group is."""
    if used is None:
        return x
    n, positions, heads = used.shape
    if heads not in (1, x.shape[2]):
        used = used.reshape(n, positions, x.shape[2], heads // x.shape[2]).any(3)
    return jnp.where(used[..., None], x, 0)


def _checked(*arrays: ArrayLike) -> list[Array]:
    q, k, v = (checks.floats(_OP, name, x) for name, x in zip("qkv", arrays, strict=True))
    if q.ndim not in (3, 4):
        raise ValueError(
            f"{_OP}: q must have shape (batch, positions, heads, features), with or without the "
            f"batch, got {q.shape}"
        )
    if k.ndim != q.ndim or (k.shape[:-3], k.shape[-1]) != (q.shape[:-3], q.shape[-1]):
        raise ValueError(
            f"{_OP}: k must have the batch and the features of q, whose shape is {q.shape}, "
            f"got {k.shape}"
        )
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"{_OP}: k must have a number of heads that divides q's {q.shape[-2]}, "
            f"got {k.shape[-2]} in shape {k.shape}"
        )
    checks.has_shape(_OP, "v", v, (*k.shape[:-1], *v.shape[-1:]))
    return [x.astype(jnp.result_type(q, k, v)) for x in (q, k, v)]


def _over_scores(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    checks.broadcasts_to(_OP, name, x, shape)
    return jnp.expand_dims(x, range(4 - x.ndim))


def checked_mask(op: str, mask: ArrayLike) -> Array:
    mask = checks.array(op, "mask", mask)
    if mask.dtype != jnp.bool:
        raise TypeError(f"{op}: mask must be bool, got {mask.dtype}")
    return mask


def checked_band(op: str, causal: bool, window: int | None) -> Band:
    reach = None if window is None else checks.integer(op, "window", window, 1) - 1
    return Band(reach, 0 if checks.flag(op, "causal", causal) else reach)


def positive_number(op: str, name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a Python number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{op}: {name} must be finite and above 0, got {value}")
    return float(value)
