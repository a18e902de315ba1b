"""Folding batch norms into the layers that run straight into them."""

import itertools
from collections.abc import Container
from typing import Any

import jax
from jax.tree_util import keystr

from jaxops._core import checks
from jaxops._core.dtypes import compute_dtype
from jaxops._ops.int8 import Balanced, Calibrated, Quantized, library_for
from jaxops._ops.normalization.running_stats import checked_stats
from jaxops._ops.normalization.stand_ins import is_missing
from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.convolution import Transposed
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm
from jaxops.nn.layers.parts import parts, place_of, with_parts
from jaxops.nn.layers.plan import links, plan_of
from jaxops.nn.transforms import surgery
from jaxops.nn.transforms.rounding import LINEAR

_OP = "for_inference"


def fold_all(layer: Any, state: Any, left_out: Container[str], path: str = "") -> tuple[Any, Any]:
    if not surgery.only_calls_parts(layer) or not surgery.contains(layer, BatchNorm):
        return layer, state
    states, new = surgery.checked_states(_OP, layer, state), {}
    for place, part in parts(layer):
        new[place], inner = fold_all(part, states.get(part, place), left_out, path + keystr(place))
        states.set(part, inner, place)
    for linear, norm in _neighbours(layer):
        is_wanted = (path + keystr(norm)).removeprefix(".") not in left_out
        if is_wanted and can_fold(new[linear], new[norm]):
            stats = states.get(new[norm], norm)
            new[linear], new[norm] = _folded(new[linear], new[norm], stats)
            states.set(new[norm], None, norm)
    result = with_parts(layer, lambda place, _: new[place])
    surgery.checked_states(_OP, result, state := result.join_state(states.entries))
    return result, state


def _neighbours(layer: Layer) -> list[tuple[Any, Any]]:
    """Return the places of each two parts of which the second alone reads the first."""
    if (plan := plan_of(layer)) is None:
        return []
    uses: list[Any] = [link._way[0] for link in links([plan.path, plan.shortcut]) if link._way]
    pairs = enumerate(itertools.pairwise(map(place_of, plan.path)), 1)
    return [
        pair
        for done, pair in pairs
        if done not in plan.taps and all(uses.count(p) == 1 for p in pair)
    ]


def can_fold(linear: Any, norm: Any) -> bool:
    if type(linear) not in LINEAR or isinstance(linear.weight, Calibrated | Balanced):
        return False
    return getattr(linear, "activation", None) is None and type(norm) is BatchNorm


def _folded(linear: Any, norm: Any, stats: Any) -> tuple[Layer, FoldedNorm]:
    if is_missing(stats):
        raise stats.refusal(_OP)
    stats = checked_stats(_OP, stats, norm.scale.shape)
    xp = library_for(linear, norm, stats, norm.eps)

    def wide(array: Any) -> Any:
        return xp.asarray(array, compute_dtype(array.dtype))

    gain = wide(norm.scale) / xp.sqrt(wide(stats.var) + xp.asarray(norm.eps, stats.var.dtype))
    offset = -wide(stats.mean) if linear.bias is None else wide(linear.bias) - wide(stats.mean)
    weight = linear.weight
    if isinstance(weight, Quantized):
        weight = weight._replace(scale=wide(weight.scale) * _by_output(linear, weight.values, gain))
    else:
        weight = wide(weight) * _by_output(linear, weight, gain)
    folded = linear.replace(weight=weight, bias=wide(norm.bias) + offset * gain)
    return jax.device_put(folded), FoldedNorm(norm.activation)


def _by_output(linear: Any, weight: Any, gain: Any) -> Any:
    """Shape one value per output channel to fit the weight. A scan stacks both in front."""
    stack, transposed = gain.shape[:-1], isinstance(linear, Transposed)
    channels = weight.shape[-2] * linear.groups if transposed else weight.shape[-1]
    checks.has_shape(
        _OP, f"the scale of the norm after a {type(linear).__name__}", gain, (*stack, channels)
    )
    if transposed:
        gain = gain.reshape(*stack, linear.groups, -1).swapaxes(-1, -2)
        if linear.groups > 1:
            gain = gain.repeat(weight.shape[-1] // linear.groups, axis=-1)
    return gain.reshape(*stack, *[1] * (weight.ndim - gain.ndim), *gain.shape[len(stack) :])
