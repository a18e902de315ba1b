"""Running a layer, RMS or group norm as one op, with the steps before and after it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.barriers import barrier
from jaxops._core.compat import group_norm_gains_on_a_gpu
from jaxops._core.dtypes import cast, compute_dtype
from jaxops._kernels.choice import choose
from jaxops._ops.activation_lookup import ActivationLike, lookup
from jaxops._ops.activations import activate
from jaxops._ops.functional import fuse
from jaxops._ops.normalization.per_example import group_norm, layer_norm, rms_norm, zero_on_overflow
from jaxops._tools.accelerate.activations import FoundActivation, activation_after
from jaxops._tools.accelerate.axes import merged, refined
from jaxops._tools.accelerate.dataflow import Arrays, Dataflow, Value
from jaxops._tools.accelerate.example_norms import ExampleNorm
from jaxops._tools.accelerate.first_order import FirstOrder
from jaxops._tools.accelerate.matching import (
    default_platform,
    require_a_kernel_on_a_gpu,
    why_no_kernel_in,
)
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import View, holds, is_usual_float, typed_as

_MODULATIONS = {"mul": jnp.multiply, "add": jnp.add}
_MOST_MODULATIONS = 4


def example_norm_op(flow: Dataflow, norm: ExampleNorm, is_in_loop: bool) -> FirstOrder:
    """Through XLA, a norm along rows gains only in its gradient: on a CPU, or by storing less."""
    span = ExampleSpan.of(flow, norm)
    if norm.layout.groups and not group_norm_gains_on_a_gpu():
        if default_platform() != "cpu":
            raise Mismatch("on a GPU, this version of JAX may move fewer bytes for it as it is")
        return FirstOrder(flow, span, also_forward=True, platforms=("cpu",))
    if norm.layout.groups or not why_no_kernel_in(span):
        return FirstOrder(flow, span, also_forward=True)
    if not is_in_loop:
        require_a_kernel_on_a_gpu(span)
    return FirstOrder(flow, span, platforms=("cpu",))


@dataclasses.dataclass(frozen=True)
class ExampleSpan:
    """`activation(modulation(norm(x + input_bias + residual)))`, where only the norm must be."""

    norm: ExampleNorm
    summands: list[View]
    """x, and perhaps the residual."""
    input_bias: View | None
    total: Value | None
    """The norm's input, if the op takes in its sum and something else reads that."""
    modulation: list["Modulation"]
    activation: FoundActivation | None
    result: Value

    @classmethod
    def of(cls, flow: Dataflow, norm: ExampleNorm) -> "ExampleSpan":
        summands, input_bias, total = _sum_before(flow, norm)
        modulation = _modulation_after(flow, norm, total)
        result = modulation[-1].result if modulation else norm.y
        result = _rounded(flow, _reshaped(flow, result)) or result
        activation = activation_after(flow, _reshaped(flow, result))
        result = activation.result if activation else result
        if norm.layout.groups:
            result = (activation and _rounded(flow, result)) or result
            if not holds(norm.terms.x.value.aval.dtype, result.aval.dtype):
                raise Mismatch(
                    "its result is wider than its input, and jaxops would move more bytes"
                )
        return cls(norm, summands, input_bias, total, modulation, activation, result)

    @property
    def name(self) -> str:
        parts = ["bias"] * bool(self.input_bias) + ["residual"] * (len(self.summands) - 1)
        return " + ".join(
            [*parts, self.norm.name, *([self.activation.name] if self.activation else [])]
        )

    @property
    def inputs(self) -> list[Value]:
        views = (*self.summands, self.input_bias, self.norm.terms.scale, self.norm.terms.bias)
        return [view.value for view in (*views, *(m.operand for m in self.modulation)) if view]

    @property
    def outputs(self) -> list[Value]:
        return [self.result, *filter(None, [self.total])]

    def run(self, arrays: Arrays) -> list[Array]:
        with zero_on_overflow(True):
            return self._run(arrays)

    def _run(self, arrays: Arrays) -> list[Array]:
        terms, layout = self.norm.terms, self.norm.layout
        summands = [layout.whole(view, arrays) for view in self.summands]
        vectors = [
            layout.vector(view, arrays) for view in (self.input_bias, terms.scale, terms.bias)
        ]
        activation = self.activation and self.activation.argument
        if layout.groups:
            options: Any = {"groups": layout.groups, "channel_axis": layout.channel_axis}
            options |= {"eps": self.norm.eps, "activation": activation}
            results = [group_norm(summands[0], *vectors[1:], **options)]
        else:
            # XLA would store the activation's wide input, unless that is an op of its own.
            is_kernel = (
                choose(self.norm.name, None, summands[0], saves_passes=True, sums_rows=True)
                != "xla"
            )
            modulation = [m.read(arrays) for m in self.modulation]
            y, *total = _ROWS_OPS[self.norm.name](
                *vectors,
                *summands,
                *modulation,
                steps=tuple((m.operation, m.result.aval.dtype) for m in self.modulation),
                eps=self.norm.eps,
                centres=terms.mean is not None,
                activation=activation if is_kernel else None,
                dtypes=(terms.x.value.aval.dtype, self.result.aval.dtype),
                with_total=self.total is not None,
            )
            results = [y if is_kernel else _activated(y, activation), *total]
        pairs = zip(results, self.outputs, strict=True)
        return [typed_as(array.reshape(value.aval.shape), value) for array, value in pairs]


def _rows(
    input_bias: Array | None,
    scale: Array | None,
    bias: Array | None,
    *others: Array,
    steps: tuple[tuple[str, Any], ...],
    eps: float,
    centres: bool,
    activation: ActivationLike | None,
    dtypes: tuple[Any, Any],
    with_total: bool,
) -> list[Array]:
    summands, operands = others[: len(others) - len(steps)], others[len(others) - len(steps) :]
    wide = compute_dtype(jnp.promote_types(*dtypes))
    terms = [*summands] if input_bias is None else [*summands, _along_rows(input_bias, summands[0])]
    total = functools.reduce(jnp.add, (cast(term, wide) for term in terms))
    total = cast(total, dtypes[0])
    if with_total:  # Or a CPU would add up all earlier layers' results again in each later one.
        total = barrier(total)
    x = cast(total, wide)
    if centres:
        y = layer_norm(x, scale, bias, eps=eps)
    else:
        y = rms_norm(x, scale, eps=eps)
        y = y if bias is None else y + _along_rows(cast(bias, wide), y)
    for (operation, dtype), operand in zip(steps, operands, strict=True):
        y = cast(cast(y, dtype), wide)
        y = y if operand is None else _MODULATIONS[operation](y, cast(operand, wide))
    return [cast(_activated(y, activation), dtypes[1]), *[total] * with_total]


def _named(name: str) -> Any:
    """A card's recorded run picks kernels by their ops' names."""

    def function(*arrays: Any, **options: Any) -> list[Array]:
        return _rows(*arrays, **options)

    function.__name__ = name
    return fuse(function)


_ROWS_OPS = {name: _named(name) for name in ("layer_norm", "rms_norm")}


def _activated(y: Array, activation: ActivationLike | None) -> Array:
    return (
        activate("activation", y, None, row=lookup("accelerate", activation)) if activation else y
    )


def _along_rows(vector: Array, like: Array) -> Array:
    return lax.broadcast_to_rank(vector, like.ndim)


def _reshaped(flow: Dataflow, value: Value) -> Value:
    """Follow the reshapes that are a value's only use, unless they are explicitly sharded."""
    reader = flow.sole_reader(value)
    if reader is None or reader.name != "reshape" or reader.params["dimensions"] is not None:
        return value
    (new,) = reader.outputs
    is_sharded = any(value.aval.sharding.spec) or any(new.aval.sharding.spec)
    return value if is_sharded else _reshaped(flow, new)


def _rounded(flow: Dataflow, value: Value) -> Value | None:
    """Return the value in a narrower float type, if that is its only use."""
    reader = flow.sole_reader(value)
    if reader is None or reader.name != "convert_element_type":
        return None
    (new,) = reader.outputs
    is_usual = is_usual_float(new.aval.dtype) and holds(value.aval.dtype, new.aval.dtype)
    return new if is_usual and not new.aval.weak_type else None


class Modulation(NamedTuple):
    """A step after a norm that XLA would merge into it: a cast, or a small factor or summand."""

    operation: str
    operand: View | None
    result: Value

    def read(self, arrays: Arrays) -> Array | None:
        if self.operand is None:
            return None
        sizes = {i: n for i, n in enumerate(self.result.aval.shape) if n != 1}
        shape = [n if i in self.operand.axes else 1 for i, n in sizes.items()]
        return self.operand.read(arrays, tuple(sizes), shape)


def _modulation_after(flow: Dataflow, norm: ExampleNorm, total: Value | None) -> list[Modulation]:
    """Llama scales after it has rounded, and a DiT scales and shifts each example."""
    value, shape = norm.y, norm.y.aval.shape
    if norm.layout.groups or norm.layout.shape != tuple(n for n in shape if n != 1):
        return []
    steps: list[Modulation] = []
    while len(steps) < _MOST_MODULATIONS and (reader := flow.sole_reader(value)):
        if reader.name not in (*_MODULATIONS, "convert_element_type"):
            break
        others, (result,) = [v for v in reader.inputs if v is not value], reader.outputs
        if reader.name in _MODULATIONS and len(others) == 1:
            operand = View.of(others[0], range(len(shape)))
            # The op cannot wait for an operand that is made from the sum that it provides.
            if norm.layout.covers(operand) or (total and operand.value.depth >= total.depth):
                break
            steps.append(Modulation(reader.name, operand, result))
        elif reader.name == "convert_element_type" and is_usual_float(result.aval.dtype):
            steps.append(Modulation(reader.name, None, result))
        else:
            break
        value = result
    while steps and steps[-1].operand is None:
        steps.pop()
    return steps


def _sum_before(flow: Dataflow, norm: ExampleNorm) -> tuple[list[View], View | None, Value | None]:
    """Return the summands, the bias among them, and the sum if it has other readers."""
    x, layout = norm.terms.x, norm.layout

    def summands(view: View, depth: int) -> Sequence[View]:
        is_original = flow.source(view.value) is view.value.equation
        is_inner = view is x or flow.sole_reader(view.value) is not None
        pair = view.operands("add") if depth and is_original and is_inner else []
        if not pair or not layout.covers(view):
            return [view]
        return [term for operand in pair for term in summands(operand, depth - 1)]

    is_shared = flow.escapes(x.value, [norm.y])
    vectors = filter(None, (norm.terms.scale, norm.terms.bias))
    # The op can provide the sum only in its own order, and only if it need not wait for it.
    can_provide = merged(x.parts) == merged(layout.parts) and all(
        view.value.depth < x.value.depth for view in vectors
    )
    for depth in (2, 1) if not layout.groups and (can_provide or not is_shared) else ():
        terms = summands(x, depth)
        if any(refined(layout.parts, term.parts) != layout.parts for term in terms):
            terms = [x]
        whole = [term for term in terms if layout.covers(term)]
        biases = [
            term for term in terms if {*refined(term.parts, layout.parts)} <= {*layout.channels}
        ]
        fits = len(whole) + len(biases) == len(terms) and len(biases) < 2 and 0 < len(whole) < 3
        if fits and (len(whole) == 2 or not is_shared):
            return whole, next(iter(biases), None), x.value if is_shared else None
    return [x], None, None
