"""Reading a `conv_general_dilated` of any layout as one of jaxops' convolutions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.dtypes import cast, compute_dtype
from jaxops._ops import convolution
from jaxops._tools.accelerate.dataflow import Arrays, Equation, Value
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import View, check_types, constant, labelled, typed_as

PerAxis = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class ConvGeometry:
    """A convolution's options, in jaxops' terms."""

    stride: PerAxis
    padding: tuple[tuple[int, int], ...]
    dilation: PerAxis
    groups: int
    channel_axis: int

    @property
    def layouts(self) -> tuple[PerAxis, PerAxis]:
        """Where images and filters have their axes: batch or outputs, channels, then space."""
        rank = len(self.stride) + 2
        if self.channel_axis == 1:
            return tuple(range(rank)), tuple(range(rank))
        return (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))

    def plainly(self, x: Array, w: Array) -> Array:
        image, filter_ = self.layouts
        numbers = lax.ConvDimensionNumbers(image, filter_, image)
        options = (self.stride, self.padding, None, self.dilation, numbers, self.groups)
        return lax.conv_general_dilated(x, cast(w, x.dtype), *options)


@dataclasses.dataclass(frozen=True)
class Conv:
    equation: Equation
    x: Value
    w: View
    geometry: ConvGeometry
    output_padding: PerAxis | None
    """Only a transposed convolution has it."""

    @classmethod
    def of(cls, equation: Equation) -> "Conv":
        (x, w), params = equation.inputs, equation.params
        _check(equation)
        lhs, rhs, _ = params["dimension_numbers"]
        axis = 1 if tuple(lhs[:2]) == (0, 1) else -1
        stride, spread, dilation, *padding = (
            tuple(map(int, numbers))
            for numbers in (
                *(params[name] for name in ("window_strides", "lhs_dilation", "rhs_dilation")),
                *params["padding"],
            )
        )
        extra, pads = None, np.array(padding)
        if max(spread) > 1:
            if max(stride) > 1:
                raise Mismatch("it both spreads its input out and has a stride")
            # What jaxops cuts from the full result is what this does not pad.
            pads = ((np.array([w.aval.shape[i] for i in rhs[2:]]) - 1) * dilation)[:, None] - pads
            stride, extra = spread, tuple(np.maximum(-pads[:, 1], 0).tolist())
            pads[:, 1] += extra
            if pads.min() < 0 or (extra >= np.maximum(stride, dilation)).any():
                raise Mismatch("it pads further than its filter reaches")
        elif pads.min() < 0:
            raise Mismatch("its padding is negative")
        elif zeros := _zero_padding(x, lhs):
            x, pads = zeros[0], pads + zeros[1]
        sides = tuple((before, after) for before, after in pads.tolist())
        geometry = ConvGeometry(stride, sides, dilation, params["feature_group_count"], axis)
        return cls(equation, x, _unrounded(w), geometry, extra)

    @property
    def name(self) -> str:
        kind = "conv" if self.output_padding is None else "conv_transpose"
        return f"{kind}{len(self.geometry.stride)}d"

    @property
    def inputs(self) -> list[Value]:
        return [self.x, self.w.value]

    @property
    def outputs(self) -> list[Value]:
        return self.equation.outputs

    @property
    def result_axes(self) -> PerAxis:
        """For each axis of jaxops' result, the axis of the original's."""
        return _order(self.equation.params["dimension_numbers"].out_spec, self.geometry.layouts[0])

    def operands(self, arrays: Arrays) -> tuple[Array, Array]:
        """Return x and w in jaxops' layout. w may be wider than x."""
        lhs, rhs, _ = self.equation.params["dimension_numbers"]
        image, filter_ = self.geometry.layouts
        order = _order(rhs, filter_)
        shape = [self.equation.inputs[1].aval.shape[i] for i in order]
        w = self.w.read(arrays, labelled(shape, order), shape)
        return jnp.transpose(arrays[self.x], _order(lhs, image)), w

    def run(self, arrays: Arrays) -> list[Array]:
        x, w = self.operands(arrays)
        options = dataclasses.asdict(self.geometry)
        if self.output_padding is not None:
            w, options["output_padding"] = self._transposed(w), self.output_padding
        y = getattr(convolution, self.name)(x, cast(w, x.dtype), **options)
        return [typed_as(y.transpose(np.argsort(self.result_axes)), self.equation.outputs[0])]

    def _transposed(self, w: Array) -> Array:
        """Flip the filter, and exchange each group's inputs with its outputs."""
        layout, groups = self.geometry.layouts[1], self.geometry.groups
        if groups == 1:  # In this form, XLA cancels the flip against the one in the original.
            return jnp.flip(w.swapaxes(*layout[:2]), layout[2:])
        w = w.transpose(layout)
        outputs, inputs, *window = w.shape
        w = w.reshape(groups, outputs // groups, inputs, *window).swapaxes(1, 2)
        w = w.reshape(groups * inputs, outputs // groups, *window)
        return jnp.flip(w, range(2, w.ndim)).transpose(np.argsort(layout))


def _order(old: PerAxis, new: PerAxis) -> PerAxis:
    """Return the transposition that takes the axes at `old` to `new`."""
    return tuple(int(old[i]) for i in np.argsort(new))


def _check(equation: Equation) -> None:
    (x, w), (y,), params = equation.inputs, equation.outputs, equation.params
    check_types(y, x, w)
    if not 3 <= y.aval.ndim <= 5:
        raise Mismatch(f"it has {y.aval.ndim - 2} spatial axes")
    if params["precision"] != _default_precision(jax.config.jax_default_matmul_precision):
        raise Mismatch("it states its own precision")
    if not x.aval.dtype == w.aval.dtype == y.aval.dtype:
        raise Mismatch("its result has another dtype than its operands")
    if params["batch_group_count"] != 1:
        raise Mismatch("it groups its batch")
    lhs = params["dimension_numbers"].lhs_spec
    if any(w.aval.sharding.spec) or (any(x.aval.sharding.spec) and lhs[0] != 0):
        raise Mismatch("an axis other than the batch is explicitly sharded")
    sizes = [*w.aval.shape, *(x.aval.shape[i] for i in lhs[1:])]
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise Mismatch("an axis other than the batch has a symbolic size")


def _default_precision(setting: str | None) -> Any:
    """JAX writes `jax_default_matmul_precision` into each convolution, as it will into jaxops'."""
    if setting is None:
        return None
    pixel = jax.ShapeDtypeStruct((1, 1, 1), "float32")
    return jax.make_jaxpr(_smallest)(pixel).eqns[-1].params["precision"]


def _smallest(x: Array) -> Array:
    return lax.conv(x, x, (1,), "VALID")


def _zero_padding(x: Value, lhs: PerAxis) -> tuple[Value, np.ndarray] | None:
    """Find the zeros that a layer of its own has put around the image, as Keras' models do."""
    equation = x.equation
    if equation is None or equation.name != "pad" or constant(equation.inputs[1]) != 0:
        return None
    config = np.array([equation.params["padding_config"][i] for i in lhs])
    is_plain = (
        config.dtype != object and config.min() >= 0 and 0 not in equation.inputs[0].aval.shape
    )
    if not is_plain or config[:2].any() or config[:, 2].any():
        return None
    return equation.inputs[0], config[2:, :2]


def _unrounded(w: Value) -> View:
    """Find the float32 filter behind a half-precision one, which the fold needs."""
    view, dtype = View.of(w, range(w.aval.ndim)), w.aval.dtype
    rounding = view.made_by("convert_element_type")
    if rounding and view.value.aval.dtype == dtype:
        (wide,) = view.operands("convert_element_type")
        view = wide if wide.value.aval.dtype == compute_dtype(dtype) else view
    is_sharded = any(view.value.aval.sharding.spec)
    return View(w, labelled(w.aval.shape, range(w.aval.ndim))) if is_sharded else view
