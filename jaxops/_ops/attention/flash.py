"""cuDNN's flash attention, through JAX's public call.

It has a value and a first gradient. The blocks stand in for every other derivative.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, export, lax
from jax.custom_batching import sequential_vmap

from jaxops._core.autodiff.label import label
from jaxops._core.autodiff.mapping import mapped_with
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.autodiff.stand_in import standing_for
from jaxops._core.dtypes import widen
from jaxops._kernels.library_calls import LibraryCall
from jaxops._ops.attention.band import Band
from jaxops._ops.attention.blocks import Scoring, attention_in_blocks

_AMPERE, _HOPPER = (8, 0), (9, 0)
_LARGE_BIAS = 8192.0  # A quarter of what JAX subtracts, in float16, to hide a score from cuDNN.
_ABSORBING_BIAS = 1e9  # Adding this in float32 leaves nothing of a score.


def compute_capability() -> tuple[int, ...] | None:
    """Return that of the card which JAX checks its call against, if there is one."""
    device = jax.local_devices()[0]
    if "cuda" not in device.client.platform_version:
        return None
    return tuple(map(int, device.compute_capability.split(".")))


@dataclasses.dataclass(frozen=True)
class FlashCall(LibraryCall):
    """The types and settings of one call. Its operands are q, k, v, the mask and the bias."""

    q: ShapeDtypeStruct
    k: ShapeDtypeStruct
    v: ShapeDtypeStruct
    mask: ShapeDtypeStruct | None
    bias: ShapeDtypeStruct | None
    scoring: Scoring
    interpret: bool
    """JAX's own formula takes cuDNN's place, so that the rest can be tested anywhere."""

    @classmethod
    def of(cls, operands: Any, scoring: Scoring, *, interpret: bool) -> Self:
        q, k, v, mask, bias = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), operands)
        return cls(q, k, v, mask, bias, scoring, interpret)

    def __repr__(self) -> str:
        return f"cuDNN's attention on {self.q.shape} and {self.k.shape} {self.q.dtype}"

    def make_operands(self, make: Callable[..., Array]) -> tuple[Any, ...]:
        types = {name: getattr(self, name) for name in ("q", "k", "v", "mask", "bias")}
        return tuple(None if t is None else make(n, t.shape, t.dtype) for n, t in types.items())

    def through_library(self, *operands: Any) -> Array:
        return label(_flash(*operands, call=self), self)

    def through_xla(self, *operands: Any) -> Array:
        return attention_in_blocks(*operands, scoring=self.scoring)

    @property
    def is_causal(self) -> bool:
        """Whether cuDNN's own causal mask applies, with which it skips the hidden scores."""
        return self.scoring.band.after == 0 and self.q.shape[1] == self.k.shape[1]

    @property
    def has_table(self) -> bool:
        """Whether cuDNN reads a number for each pair of positions, as it does for any mask."""
        is_built_in = self.is_causal or self.scoring.band == Band()
        return self.mask is not None or self.bias is not None or not is_built_in

    def obstacle(self) -> str | None:
        """Say why cuDNN cannot run the call, and what would let it."""
        q, k, card = self.q, self.k, _HOPPER if self.interpret else compute_capability()
        if card is None:
            return 'needs an NVIDIA GPU; use implementation="interpret" to test its route here'
        if card < _AMPERE:
            return f"needs compute capability 8.0, got {card[0]}.{card[1]}; use a newer card"
        if q.dtype not in ("bfloat16", "float16"):
            return f"takes bfloat16 or float16, got {q.dtype}; cast the arguments"
        if any(export.is_symbolic_dim(size) or size == 0 for size in (*q.shape, *k.shape)):
            return f"needs fixed sizes above 0, got {q.shape} and {k.shape}; use other shapes"
        most = 256 if card >= _HOPPER else 128
        if q.shape[3] % 8 or q.shape[3] > most or self.v.shape[3] != q.shape[3]:
            return (
                f"takes heads of one size, a multiple of 8 up to {most}, got {q.shape[3]} for q "
                f"and {self.v.shape[3]} for v; use such heads"
            )
        if self.scoring.soft_cap is not None:
            return "has no soft cap; leave soft_cap out"
        if self.bias is not None and self.bias.dtype != q.dtype:
            return f"takes a bias in {q.dtype}, got {self.bias.dtype}; cast it"
        if self.has_table and (q.shape[1] % 2 or k.shape[1] % 2):
            return (
                "needs even numbers of positions for this mask, bias or window, got "
                f"{q.shape[1]} and {k.shape[1]}; pad them"
            )
        return None


def _in_cudnn(*arrays: Any, **options: Any) -> Any:
    return jax.nn.dot_product_attention(*arrays, implementation="cudnn", **options)


def _in_float32(q: Array, k: Array, v: Array, *others: Any, **options: Any) -> Any:
    """Some versions of JAX cannot run their own float16 attention on a CPU."""
    y = jax.nn.dot_product_attention(widen(q), widen(k), widen(v), *others, **options)
    return y.astype(q.dtype)


def _through_jax(call: FlashCall, q: Array, k: Array, v: Array, mask: Any, bias: Any) -> Array:
    band, positions = call.scoring.band, (q.shape[1], k.shape[1])
    attend: Any = functools.partial(
        _in_float32 if call.interpret else _in_cudnn,
        scale=call.scoring.scale,
        is_causal=call.is_causal,
    )
    if not call.has_table:
        return attend(q, k, v, local_window_size=None if band.before is None else (band.before, 0))
    mask = band.applied(mask, *(slice(0, size) for size in positions))
    if bias is not None:
        mask = bias != -jnp.inf if mask is None else mask & (bias != -jnp.inf)
        q, bias = _with_a_small_bias(q, jnp.where(mask, bias, -jnp.inf))
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], *positions))
    # A large number hides a score from cuDNN, and spoils the gradient of a row that is all hidden.
    sees = mask.any(3, keepdims=True)
    y = attend(q, k, v, bias, jnp.broadcast_to(mask | ~sees, (*mask.shape[:2], *positions)))
    return jnp.where(sees.swapaxes(1, 2), y, 0)


def _with_a_small_bias(q: Array, bias: Array) -> tuple[Array, Array]:
    """Give the same weights with a bias that cannot outweigh the number which hides a score."""
    top = lax.stop_gradient(bias.max(3, keepdims=True))
    shift = jnp.where(jnp.isfinite(top) & (jnp.abs(top) > _LARGE_BIAS), top, 0)
    is_absorbed = jnp.abs(shift.astype(jnp.float32)).swapaxes(1, 2) >= _ABSORBING_BIAS
    q = jnp.where(is_absorbed, q - lax.stop_gradient(q), q)
    return q, jnp.maximum(bias - shift, -2 * _LARGE_BIAS)


def _mappable(call: FlashCall, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, in a way that suits JAX's vmap rule for cuDNN.

    That wants every operand mapped along axis 0. It fails on a table that the heads share, so such
    examples take turns.
    """
    if not call.has_table:
        return function(*mapped_with(args, args))
    structures = []  # That of a pullback differs from one trace to the next.

    @sequential_vmap
    def flat(*args: Any) -> list[Array]:
        leaves, structure = jax.tree.flatten(function(*args))
        structures.append(structure)
        return leaves

    leaves = flat(*args)
    return jax.tree.unflatten(structures[0], leaves)


def _vjp(function: Callable[..., Array], q: Array, k: Array, v: Array, mask: Any, bias: Any) -> Any:
    return jax.vjp(lambda q, k, v, bias: function(q, k, v, mask, bias), q, k, v, bias)


def _value(*operands: Any, call: FlashCall) -> Array:
    return _mappable(call, functools.partial(_through_jax, call), *operands)


def _forward(*operands: Any, call: FlashCall) -> tuple[Array, Any]:
    both = functools.partial(_vjp, functools.partial(_through_jax, call))
    y, pullback = _mappable(call, both, *lax.stop_gradient(operands))
    return standing_for(call.through_xla, y, *operands), (pullback, operands)


def _backward(saved: Any, g: Array, *, call: FlashCall) -> tuple[Array | None, ...]:
    def through_xla(operands: Any, g: Array) -> Any:
        return _vjp(call.through_xla, *operands)[1](g)

    pullback, operands = saved
    gradients = _mappable(call, lambda pullback, g: pullback(g), pullback, lax.stop_gradient(g))
    dq, dk, dv, dbias = standing_for(through_xla, gradients, operands, g)
    return dq, dk, dv, None, dbias


_flash = differentiable(_value, _backward, forward=_forward, name="attention")
