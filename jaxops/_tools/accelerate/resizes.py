"""Recognising `jax.image.resize`, by tracing it for the same shapes and comparing."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.jaxprs import operation_key
from jaxops._ops.resampling import ResizeMethod, resize
from jaxops._ops.windows.taps import Taps
from jaxops._tools.accelerate.dataflow import Arrays, Equation, Value
from jaxops._tools.accelerate.pools import as_images
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import check_types, typed_as

_METHODS: tuple[ResizeMethod, ...] = ("nearest", "bilinear")


def is_a_resize(equation: Equation) -> bool:
    """The name only picks the calls that are worth comparing."""
    is_named = equation.call is not None and equation.call.name == "_resize"
    return is_named and len(equation.inputs) == len(equation.outputs) == 1


class _Request(NamedTuple):
    """A call of `jax.image.resize`, perhaps under vmaps."""

    method: ResizeMethod
    shape: tuple[int, ...]
    """That of its result."""
    order: list[int]
    """For each axis of the equation's result, the call's. A vmap moves its axis only afterwards."""


@dataclasses.dataclass(frozen=True)
class Resize:
    equation: Equation
    call: _Request
    axes: range
    """From the first axis that changes to the last."""

    @classmethod
    def of(cls, equation: Equation) -> "Resize":
        (x,), (y,) = equation.inputs, equation.outputs
        check_types(y, x)
        if any(map(jax.export.is_symbolic_dim, x.aval.shape[1:])):
            raise Mismatch("an axis other than the batch has a symbolic size")
        call = _call_behind(equation)
        sizes = [*zip(x.aval.shape, call.shape, strict=True)]
        changed = [i for i, (old, new) in enumerate(sizes) if old != new]
        if not changed or changed[-1] - changed[0] >= 3:
            raise Mismatch("it does not change one to three neighbouring axes")
        if changed[0] == 0 and any(x.aval.sharding.spec):
            raise Mismatch("it changes an axis that is explicitly sharded")
        if any(jax.export.is_symbolic_dim(size) for i in changed for size in sizes[i]):
            raise Mismatch("it resizes from or to a symbolic size")
        if any(sizes[i][1] < sizes[i][0] for i in changed):
            raise Mismatch("it shrinks an axis")
        if call.method == "nearest" and not all(_only_repeats(*sizes[i]) for i in changed):
            raise Mismatch("its factor is not whole, so jaxops would pick other pixels")
        return cls(equation, call, range(changed[0], changed[-1] + 1))

    @property
    def name(self) -> str:
        return f"resize, {self.call.method}"

    @property
    def inputs(self) -> list[Value]:
        return self.equation.inputs

    @property
    def outputs(self) -> list[Value]:
        return self.equation.outputs

    def run(self, arrays: Arrays) -> list[Array]:
        (result,), call = self.outputs, self.call
        images, axis = as_images(jnp.asarray(arrays[self.inputs[0]]), self.axes)
        size = tuple(call.shape[i] for i in self.axes)
        y = resize(images, size, method=call.method, channel_axis=axis)
        return [typed_as(y.reshape(call.shape).transpose(call.order), result)]


def _call_behind(equation: Equation) -> _Request:
    """Smoothing, which is on by default, does not change an enlargement."""
    x, y, key = equation.inputs[0].aval, equation.outputs[0].aval, operation_key(equation.eqn)
    choices = itertools.product((True, False), _asked_shapes(x.shape, y.shape), _METHODS)
    for antialias, shape, method in choices:
        function: Any = functools.partial(
            jax.image.resize, shape=shape, method=method, antialias=antialias
        )
        for _ in range(x.ndim - len(shape)):
            function = jax.vmap(function)
        traced = jax.make_jaxpr(function)(x)
        match traced.eqns:
            case [first, *moves] if operation_key(first) == key:
                axes = np.arange(y.ndim)
                for move in moves:
                    axes = axes[list(move.params["permutation"])]
                return _Request(method, traced.out_avals[0].shape, np.argsort(axes).tolist())
    raise Mismatch("it is neither nearest nor bilinear, or states its own precision")


def _asked_shapes(old: tuple[int, ...], new: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Any of the input's leading axes may come from vmaps, and lie anywhere in the result."""
    shapes = (
        new[:at] + new[at + mapped :]
        for mapped in range(len(old) if len(old) == len(new) else 0)
        for at in range(len(new) - mapped + 1)
        if new[at : at + mapped] == old[:mapped]
    )
    return [*dict.fromkeys(shapes)]


def _only_repeats(old: int, new: int) -> bool:
    repeated = np.arange(old).repeat(new // old)
    return np.array_equal(Taps.nearest(old, new).sources.ravel(), repeated)
