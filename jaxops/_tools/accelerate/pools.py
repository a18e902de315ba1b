"""Reading a `reduce_window` as one of jaxops' pools."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import widen
from jaxops._ops import pooling
from jaxops._tools.accelerate.dataflow import Arrays, Dataflow, Equation, Value
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import LAYOUT, check_types, typed_as

_NAMES = {"reduce_window_max": "max_pool", "reduce_window_sum": "avg_pool"}
_OPTIONS = {"window": "window_dimensions", "stride": "window_strides", "padding": "padding"}


@dataclasses.dataclass(frozen=True)
class FoundPool:
    equation: Equation
    axes: range
    """From the first axis that the window moves along to the last."""

    @classmethod
    def of(cls, flow: Dataflow, equation: Equation) -> "FoundPool":
        if equation.name not in _NAMES:
            raise Mismatch("it is neither a maximum from -inf nor a sum from 0")
        (x,), (y,), params = equation.inputs, equation.outputs, equation.params
        check_types(y, x)
        if {*params["base_dilation"], *params["window_dilation"]} - {1}:
            raise Mismatch("it is dilated")
        if any(map(jax.export.is_symbolic_dim, x.aval.shape[1:])):
            raise Mismatch("an axis other than the batch has a symbolic size")
        slides = [*zip(*(params[name] for name in _OPTIONS.values()), strict=True)]
        moving = [i for i, slide in enumerate(slides) if slide != (1, 1, (0, 0))]
        if not moving or moving[-1] - moving[0] >= 3:
            raise Mismatch("its window does not span one to three neighbouring axes")
        if moving[0] == 0 and any(x.aval.sharding.spec):
            raise Mismatch("it pools along an explicitly sharded axis")
        if any(not 0 <= side < window for window, _, sides in slides for side in sides):
            raise Mismatch("its padding is negative, or as wide as its window")
        if equation.name == "reduce_window_sum" and not _is_divided(flow, y):
            # An average's gradient times the area is not exact, as that of a sum is.
            raise Mismatch("it is a sum that is not divided into an average")
        return cls(equation, range(moving[0], moving[-1] + 1))

    @property
    def name(self) -> str:
        return _NAMES[self.equation.name]

    @property
    def inputs(self) -> list[Value]:
        return self.equation.inputs

    @property
    def outputs(self) -> list[Value]:
        return self.equation.outputs

    def along(self, axes: range | tuple[int, ...], x: Array, channel_axis: int) -> Array:
        """Pool a batch of images whose spatial axes were `axes` in the original."""
        options = {
            key: [self.equation.params[name][i] for i in axes] for key, name in _OPTIONS.items()
        }
        return getattr(pooling, self.name)(x, **options, channel_axis=channel_axis)

    def first_cells(self, x: Array) -> Array:
        """Return each window's first cell that is not padding. x has the original's layout."""
        params, shape = self.equation.params, self.equation.outputs[0].aval.shape
        x = jnp.pad(x, [(before, 0) for before, _ in params["padding"]], "edge")
        for axis in self.axes:
            stride = params["window_strides"][axis]
            x = lax.slice_in_dim(x, 0, (shape[axis] - 1) * stride + 1, stride, axis)
        return x

    def run(self, arrays: Arrays) -> list[Array]:
        x = jnp.asarray(arrays[self.inputs[0]])
        return [self._pooled(x) if self.name == "max_pool" else self._summed(x)]

    def _summed(self, x: Array) -> Array:
        """Only the gradient is jaxops'. The sums keep their bits, and can still be transposed."""

        @jax.custom_jvp
        def sums(x: Array) -> Array:
            result: Array = self.equation.eqn.primitive.bind(x, **self.equation.params)
            return result

        sums.defjvp(lambda x, t: (sums(*x), jax.jvp(self._pooled, x, t)[1]))
        return sums(x)

    def _pooled(self, x: Array) -> Array:
        (result,) = self.equation.outputs
        x, axis = as_images(x, self.axes)
        if self.name == "max_pool":
            y = self.along(self.axes, x, axis)
        else:
            area = math.prod(map(int, self.equation.params["window_dimensions"]))
            y = self.along(self.axes, widen(x), axis) * area
        return typed_as(y.reshape(result.aval.shape), result)


def as_images(x: Array, spatial: range) -> tuple[Array, int]:
    """Join the other axes into a batch and channels, and return the channels' axis too."""
    before, after = x.shape[: spatial.start], x.shape[spatial.stop :]
    sizes = x.shape[spatial.start : spatial.stop]
    if after:
        return x.reshape(math.prod(before), *sizes, math.prod(after)), -1
    return x.reshape(math.prod(before[:1]), math.prod(before[1:]), *sizes), 1


def _is_divided(flow: Dataflow, total: Value) -> bool:
    equation = flow.sole_reader(total)
    if equation and equation.name in {*LAYOUT, "convert_element_type"}:
        return _is_divided(flow, equation.outputs[0])
    return equation is not None and equation.name == "div" and equation.inputs[0] is total
