"""Working out in NumPy the values that depend on no argument, such as a causal mask."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops._core.dtypes import is_float
from jaxops._tools.accelerate.dataflow import Equation, Value

_MOST_ELEMENTS = 1 << 30
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,  # The cast back to integers truncates, as JAX does.
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "select_n": lambda which, *cases: np.select(
        [which == i for i in range(len(cases))], cases, cases[0]
    ),
    "convert_element_type": np.asarray,
    "copy": np.asarray,
    "pvary": np.asarray,
}
_BY_POSITION = {"iota", "broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "cumsum"}
EVALUATED = {*_ELEMENTWISE, *_BY_POSITION}


def evaluated(value: Value, *, literals_only: bool = False) -> np.ndarray | None:
    """Return the array, less its repeats: an axis along which it was broadcast has size 1.

    Without `literals_only`, it may be made from concrete arrays that the program closes over.
    """
    steps, arrays, stack = dict[Equation, None](), dict[Value, Any](), [value]
    while stack:
        equation = (current := stack.pop()).equation
        if equation is None:
            arrays[current] = current.literal if literals_only else current.known
            if not _is_at_hand(arrays[current]):
                return None
        elif equation.name not in EVALUATED or not _is_fixed(current.aval.shape):
            return None
        elif equation not in steps:
            steps[equation] = None
            stack += equation.inputs
    arrays = {leaf: np.asarray(array).astype(leaf.aval.dtype) for leaf, array in arrays.items()}
    for step in sorted(steps, key=lambda step: step.depth):
        operands, (output,) = [arrays[operand] for operand in step.inputs], step.outputs
        if step.name in _ELEMENTWISE:
            operands = [*map(_without_repeats, operands)]
            if np.broadcast(*operands).size > _MOST_ELEMENTS:
                return None
            with np.errstate(all="ignore"):
                result = _ELEMENTWISE[step.name](*operands).astype(output.aval.dtype, copy=False)
        elif (result := _by_position(step, *operands)) is None:
            return None
        arrays[output] = np.broadcast_to(result, output.aval.shape)
    return _without_repeats(arrays[value])


def largest_constant_in(value: Value) -> float:
    """Return the largest size of a known number that simple steps take into a float array."""
    found, largest = [value], 0.0
    for current in found:
        if equation := current.equation:
            inputs = equation.inputs if equation.name in EVALUATED else []
            found += [v for v in inputs if is_float(v.aval.dtype) and v not in found]
        elif (array := evaluated(current)) is not None:
            largest = max(largest, float(np.abs(array).max(initial=0)))
    return largest


def _is_at_hand(array: Any) -> bool:
    if isinstance(array, jax.Array):
        return not isinstance(array, jax.core.Tracer) and array.is_fully_addressable
    return array is not None


def _is_fixed(shape: tuple[Any, ...]) -> bool:
    return all(isinstance(size, int) for size in shape)


def _without_repeats(x: np.ndarray) -> np.ndarray:
    return np.asarray(x[tuple(slice(None) if stride else slice(1) for stride in x.strides)])


def _by_position(step: Equation, x: Any = None) -> np.ndarray | None:
    params, aval = step.params, step.outputs[0].aval

    def along(axes: Any, x: np.ndarray) -> np.ndarray:
        return np.expand_dims(x, [axis for axis in range(aval.ndim) if axis not in axes])

    match step.name:
        case "iota":
            axis = params["dimension"]
            return along([axis], np.arange(aval.shape[axis]).astype(aval.dtype))
        case "broadcast_in_dim" if [*(axes := params["broadcast_dimensions"])] == sorted(axes):
            return along(axes, x)
        case "reshape" | "squeeze" if params["dimensions"] is None or step.name == "squeeze":
            return x.reshape(aval.shape)
        case "transpose":
            return x.transpose(params["permutation"])
        case "slice":
            strides = params["strides"] or [1] * x.ndim
            return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
        case "cumsum" if not params["reverse"]:
            whole, x = x.shape[axis := params["axis"]], _without_repeats(x)
            x = np.broadcast_to(x, (*x.shape[:axis], whole, *x.shape[axis + 1 :]))
            return np.cumsum(x, axis, aval.dtype)
    return None
