"""Recognising `jax.image.resize`, by tracing it for the same shapes and comparing."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._ops.resampling import ResizeMethod, resize
from jaxops._ops.windows.taps import Taps
from jaxops._tools.accelerate.dataflow import Arrays, Equation, Value
from jaxops._tools.accelerate.gradient_only import where_differentiated
from jaxops._tools.accelerate.pools import as_images
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import check_types, typed_as

_METHODS: tuple[ResizeMethod, ...] = ("nearest", "bilinear")


def is_a_resize(equation: Equation) -> bool:
    """The name only picks the calls that are worth comparing."""
    is_named = equation.name == "jit" and equation.params["name"] == "_resize"
    return is_named and len(equation.inputs) == len(equation.outputs) == 1


@dataclasses.dataclass(frozen=True)
class Resize:
    equation: Equation
    method: ResizeMethod
    axes: range
    """From the first axis that changes to the last."""
    original: Callable[[Array], Array]

    @classmethod
    def of(cls, equation: Equation) -> "Resize":
        (x,), (y,) = equation.inputs, equation.outputs
        check_types(y, x)
        if x.aval.ndim != y.aval.ndim or any(map(jax.export.is_symbolic_dim, x.aval.shape[1:])):
            raise Mismatch("an axis other than the batch has a symbolic size")
        sizes = [*zip(x.aval.shape, y.aval.shape, strict=True)]
        changed = [i for i, (old, new) in enumerate(sizes) if old != new]
        if not changed or changed[-1] - changed[0] >= 3:
            raise Mismatch("it does not change one to three neighbouring axes")
        if changed[0] == 0 and (any(x.aval.sharding.spec) or not isinstance(sizes[0][0], int)):
            raise Mismatch("it changes an axis that is explicitly sharded or symbolic")
        if any(sizes[i][1] < sizes[i][0] for i in changed):
            raise Mismatch("it shrinks an axis")
        method, original = _method(equation, changed[0])
        if method == "nearest" and not all(_only_repeats(*sizes[i]) for i in changed):
            raise Mismatch("its factor is not whole, so jaxops would pick other pixels")
        return cls(equation, method, range(changed[0], changed[-1] + 1), original)

    @property
    def name(self) -> str:
        return f"resize, {self.method}"

    @property
    def inputs(self) -> list[Value]:
        return self.equation.inputs

    @property
    def outputs(self) -> list[Value]:
        return self.equation.outputs

    def run(self, arrays: Arrays) -> list[Array]:
        (result,) = self.outputs

        def op(x: Array) -> Array:
            images, axis = as_images(x, self.axes)
            size = [result.aval.shape[i] for i in self.axes]
            y = resize(images, tuple(size), method=self.method, channel_axis=axis)
            return typed_as(y.reshape(result.aval.shape), result)

        return [where_differentiated(op, self.original)(jnp.asarray(arrays[self.inputs[0]]))]


def _method(equation: Equation, leading_axes: int) -> tuple[ResizeMethod, Callable[[Array], Array]]:
    """Any of the leading axes may come from a vmap. Smoothing does not change an enlargement."""
    x, y, text = equation.inputs[0].aval, equation.outputs[0].aval, str(equation.params["jaxpr"])
    for mapped in range(leading_axes + 1):
        for method in _METHODS:
            for antialias in (True, False):
                function: Any = functools.partial(
                    jax.image.resize, shape=y.shape[mapped:], method=method, antialias=antialias
                )
                for _ in range(mapped):
                    function = jax.vmap(function)
                if any(
                    str(e.params.get("jaxpr")) == text for e in jax.make_jaxpr(function)(x).eqns
                ):
                    return method, function
    raise Mismatch("it is neither nearest nor bilinear, or states its own precision")


def _only_repeats(old: int, new: int) -> bool:
    repeated = np.arange(old).repeat(new // old)
    return np.array_equal(Taps.nearest(old, new).sources.ravel(), repeated)
