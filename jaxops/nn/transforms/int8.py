"""Choosing the layers whose weights go to int8: by a rule, or by their errors on examples."""

import math
import warnings
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import keystr

from jaxops._core.tensor_files import listed
from jaxops._ops.int8 import MAX_INPUTS, Quantized
from jaxops.nn.layers.base import Layer, Stateless
from jaxops.nn.layers.convolution import ConvLayer
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm
from jaxops.nn.layers.parts import parts, walk, with_parts
from jaxops.nn.layers.plan import follows_plan, links
from jaxops.nn.transforms import surgery
from jaxops.nn.transforms.rounding import LINEAR, in_int8, library_for

_OP = "for_inference"


class Int8Report(NamedTuple):
    """What `for_inference` measured on the examples. Layers go by their paths.

    An error is the norm of the change in the model's result over the norm of that result, or the
    largest such ratio if there are several results.

    Attributes:
        error: That of the model that was returned.
        by_layer: For each layer that was tried, the error with only that one in int8, worst first.
        in_floats: The convolutions and dense layers that stayed in floats, for whatever reason.

    >>> print(jaxops.nn.Int8Report(0.004, {"stem": 0.5, "head": 0.004}, ["stem"]))
    int8 error: 0.4%; worst layers alone: stem 50.0%, head 0.4%; in floats: stem
    """

    error: float
    by_layer: dict[str, float]
    in_floats: list[str]

    def __str__(self) -> str:
        worst = [f"{path} {error:.1%}" for path, error in self.by_layer.items()][:3]
        return (
            f"int8 error: {self.error:.1%}; worst layers alone: {', '.join(worst) or 'none'}; "
            f"in floats: {listed(self.in_floats)}"
        )


def by_rule(model: Layer, left_out: set[str], input_means: dict[str, Any]) -> Any:
    """Round all layers but those that may read raw input. No value decides, so it can be traced."""
    raw: set[Layer] = set()
    _is_raw_after(model, True, raw)
    chosen = {
        path: layer for path, layer in _candidates(model, left_out).items() if layer not in raw
    }
    sizes = {path: layer.weight.size for path, layer in _float_layers(model, left_out).items()}
    kept = sorted(sizes.keys() - chosen.keys(), key=lambda path: -sizes[path])
    total = sum(map(np.size, jax.tree.leaves(model)))
    if kept and (share := sum(sizes[path] for path in kept) / total) > 0.5:
        warnings.warn(
            f"{_OP}: {share:.0%} of the weights stay in floats: {listed(kept)}. Pass examples= to "
            "try the layers that may read raw input, and set only_calls_parts in layers of yours",
            stacklevel=3,
        )
    return _with(model, {path: in_int8(c, input_means.get(path)) for path, c in chosen.items()})


def by_measure(
    model: Layer,
    left_out: set[str],
    input_means: dict[str, Any],
    results_of: Callable[[Layer], Any],
    tolerance: float,
) -> tuple[Any, Int8Report]:
    """Round all layers, and take back the most harmful until the error is within `tolerance`."""
    floats = _candidates(model, left_out)
    rounded = {path: in_int8(layer, input_means.get(path)) for path, layer in floats.items()}

    def results(chosen: Any) -> list[np.ndarray]:
        trials = {p: _Trial.of(floats[p], rounded[p], p in chosen) for p in floats}
        arrays = jax.tree.leaves(results_of(_with(model, trials)))
        if library_for(arrays) is not np:
            raise TypeError(f"{_OP}: examples must be measured outside jit, got traced results")
        return [np.asarray(y, np.float64) for y in arrays]

    exact = results([])
    if not all(np.isfinite(y).all() for y in exact) or not any(y.any() for y in exact):
        raise ValueError(
            f"{_OP}: the results on examples must be finite and not all 0, or no error can be "
            "measured; look at what the model gives for them"
        )

    def error(chosen: Any) -> float:
        return max(map(_relative_error, results(chosen), exact))

    by_layer = dict(sorted(((path, error([path])) for path in floats), key=lambda pair: -pair[1]))

    def harm(path: str) -> tuple[bool, float]:
        # Errors add up as squares, and a small layer costs little in floats.
        return by_layer[path] > tolerance, by_layer[path] ** 2 / floats[path].weight.size

    chosen = sorted(floats, key=harm)
    while (total := error(chosen)) > tolerance and chosen:
        chosen.pop()
    model = _with(model, {path: rounded[path] for path in chosen})
    return model, Int8Report(total, by_layer, list(_float_layers(model)))


def _relative_error(got: np.ndarray, exact: np.ndarray) -> float:
    change, size = float(np.linalg.norm(got - exact)), float(np.linalg.norm(exact))
    return 0.0 if change == 0 else change / size if size and math.isfinite(change) else math.inf


class _Trial(Stateless):
    """A layer in both forms, with a switch that is an array, so that one compile tries them all."""

    exact: Any
    rounded: Any
    is_rounded: Any

    @classmethod
    def of(cls, exact: Any, rounded: Any, is_rounded: bool) -> "_Trial":
        stack = exact.weight.shape[: -2 - getattr(exact, "_axes", 0)]
        return cls(exact, rounded, np.full(stack, is_rounded))

    @property
    def _axes(self) -> int:
        return self.exact._axes

    def apply(self, x: Array) -> Array:
        return lax.cond(jnp.all(self.is_rounded), self.rounded.apply, self.exact.apply, x)


def _float_layers(model: Layer, left_out: Container[str] = ()) -> dict[str, Any]:
    linear = {path: layer for path, layer in walk(model) if type(layer) in LINEAR}
    floats = {path: c for path, c in linear.items() if not isinstance(c.weight, Quantized)}
    return {path: layer for path, layer in floats.items() if path not in left_out}


def _candidates(model: Layer, left_out: Container[str]) -> dict[str, Any]:
    """A layer that may look inside its parts expects floats there."""
    reached = dict(walk(model, enters=surgery.only_calls_parts))
    return {
        path: layer
        for path, layer in _float_layers(model, left_out).items()
        if path in reached and (layer.weight.shape[-2] <= MAX_INPUTS or type(layer) is not Dense)
    }


def _is_raw_after(layer: Any, is_raw: bool, readers: set[Layer]) -> bool:
    """Follow the model's input, and add the layers that get it raw to `readers`.

    Raw features may be in units thousands of times apart, and one step of int8 then wipes out the
    small ones. That lasts until a batch norm, or a convolution that mixes all channels.
    """
    if not is_raw or isinstance(layer, BatchNorm | FoldedNorm):
        return False
    if isinstance(layer, ConvLayer | Dense):
        readers.add(layer)
        return getattr(layer, "groups", None) != 1

    def is_raw_after(chain: Any) -> bool:
        return all(_is_raw_after(link, True, readers) for link in chain)

    if follows_plan(layer):
        plan = layer._plan()
        shortcut = bool(plan.add) and is_raw_after(links(plan.shortcut))
        return is_raw_after(plan.path) or shortcut
    # The order is not known, so any part may get the input, and the input may be passed on.
    for _, part in parts(layer):
        _is_raw_after(part, True, readers)
    return True


def _with(layer: Any, changed: dict[str, Any], path: str = "") -> Any:
    if (name := path.removeprefix(".")) in changed:
        return changed[name]
    return with_parts(layer, lambda place, part: _with(part, changed, path + keystr(place)))
