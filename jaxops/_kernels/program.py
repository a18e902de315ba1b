"""A formula as a flat list of primitives, which can be compared, checked and run.

Its steps are elementwise, or reduce along a row, which is the last axis. It holds no shapes.
"""

import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxops._kernels.inlining import Inlined, InlinedValue

Substitutes = Mapping[str, Callable[..., Array]]

Axes = tuple[int, ...]
"""Which axes of a formula's full shape a value varies along, leaving out its axes of size 1."""

EXTREMES = frozenset({"reduce_max", "reduce_min"})
REDUCTIONS = EXTREMES | {"reduce_sum"}
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
REARRANGING = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "pvary", "reshard"})
ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp convert_element_type cos cosh digamma div eq erf erf_inv
    erfc exp exp2 expm1 floor fma fmuladd ge gt igamma igammac integer_pow is_finite le lgamma log
    log1p log2 logistic lt max min mul ne neg nextafter not one_minus_square or polygamma polynomial
    pow reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square sub tan tanh xor zeta
    """.split()  # noqa: SIM905
)
ON_BITS = frozenset({"bitcast_convert_type", "nextafter"})
"""The elementwise primitives that would mean something else in a wider dtype."""
HALVES = (np.dtype(np.float16), np.dtype(jax.dtypes.bfloat16))
_FLOAT32 = np.dtype(np.float32)


class NotAFormulaError(ValueError):
    """Its message says what the function does instead, as in "uses reduce_sum"."""


class NothingToDoError(NotAFormulaError):
    """An array is empty. That is never a reason to refuse a call."""


class Input(NamedTuple):
    position: int


class Constant(NamedTuple):
    dtype: np.dtype
    data: bytes  # So that NaN equals itself.

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0]


class Step(NamedTuple):
    primitive: core.Primitive
    operands: tuple[int, ...]
    """Positions of earlier nodes."""
    params: tuple[tuple[str, Any], ...]
    dtype: np.dtype

    @property
    def is_conversion(self) -> bool:
        return self.primitive is lax.convert_element_type_p

    @property
    def is_reduction(self) -> bool:
        return self.primitive.name in REDUCTIONS

    def apply(self, operands: Sequence[Array], substitutes: Substitutes) -> Array:
        if self.is_conversion:
            convert = substitutes.get(self.primitive.name, lax.convert_element_type)
            return convert(operands[0], self.dtype)
        function = substitutes.get(self.primitive.name, self.primitive.bind)
        return function(*operands, **dict(self.params))


Instruction = Input | Constant | Step


@dataclasses.dataclass(frozen=True)
class Program:
    """Only what the outputs need, with calls inlined. Custom derivative rules are left behind."""

    nodes: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, closed: Any) -> "Program":
        """Flatten the trace of a function whose inputs all have one shape."""
        inlined = Inlined.of(closed)
        roots = [(value, (0,) * len(value.sizes)) for value in inlined.outputs]
        return cls.read(inlined, roots, lambda value, _: value.position)

    @classmethod
    def read(
        cls,
        inlined: Inlined,
        roots: Sequence[tuple[InlinedValue, Axes]],
        number: Callable[[InlinedValue, Axes], Any],
        shape: tuple[int, ...] | None = None,
    ) -> "Program":
        """Return the steps that lead to `roots`. `number` says which input an argument or iota is.

        With the formula's full `shape`, it may reduce along its rows, and is meant for a kernel.
        """
        values = inlined.needed_for(value for value, _ in roots)
        allowed = ELEMENTWISE | REARRANGING | (set() if shape is None else {*REDUCTIONS, "iota"})
        if unknown := [v.name for v in values if v.name and v.name not in allowed]:
            raise NotAFormulaError(f"uses {unknown[0]}")

        # A value's axes follow from how it is used, and one value may be used in several ways.
        uses: dict[InlinedValue, dict[Axes, list[tuple[InlinedValue, Axes]]]] = {
            value: {} for value in values
        }
        for value, axes in roots:
            uses[value][axes] = []
        for value in reversed(values):
            for axes in uses[value]:
                uses[value][axes] = _sources(value, axes, shape or ())
                for source, source_axes in uses[value][axes]:
                    uses[source][source_axes] = []

        nodes = _Nodes()
        found: dict[Any, Any] = {}
        for value in values:
            dtype = stored_dtype(value.aval) if shape is not None else value.aval.dtype
            for axes, sources in uses[value].items():
                operands = [found[source] for source in sources]
                if value.position is not None:
                    node = nodes.add(Input(number(value, axes)), dtype)
                elif value.name == "iota":
                    along = axes_by_dimension(value, axes)[value.params["dimension"]]
                    node = nodes.constant(0, dtype)
                    if along is not None:
                        node = nodes.add(Input(number(value, (along,))), dtype)
                elif value.primitive is None:
                    node = nodes.constant(_scalar(value), dtype)
                elif value.name in REARRANGING or (
                    value.name in REDUCTIONS and sources[0][1] == axes
                ):
                    node = operands[0]
                else:
                    node = nodes.step(value, operands, dtype)
                found[value, axes] = node
        return cls(tuple(nodes.nodes), tuple(found[root] for root in roots))._pruned()

    def _pruned(self) -> "Program":
        needed = sorted(self.needed_for(self.outputs))
        moved = {old: new for new, old in enumerate(needed)}
        nodes = (
            node._replace(operands=tuple(map(moved.__getitem__, node.operands)))
            if isinstance(node, Step)
            else node
            for node in map(self.nodes.__getitem__, needed)
        )
        return Program(tuple(nodes), tuple(moved[i] for i in self.outputs))

    def needed_for(self, roots: Iterable[int], known: Container[int] = ()) -> set[int]:
        """Return the nodes that `roots` are made from, going no further back than the `known`."""
        needed = set(roots)
        for position, node in reversed(list(enumerate(self.nodes))):
            if position in needed and position not in known and isinstance(node, Step):
                needed.update(node.operands)
        return needed

    @property
    def steps(self) -> list[Step]:
        return [node for node in self.nodes if isinstance(node, Step)]

    def run(self, inputs: Sequence[Array], substitutes: Substitutes | None = None) -> list[Array]:
        """Apply it to arrays of any one shape.

        `substitutes` stand in for primitives, by name. Each reduction needs one.
        """
        values: list[Array] = []
        for node in self.nodes:
            if isinstance(node, Input):
                values.append(inputs[node.position])
            elif isinstance(node, Constant):
                values.append(lax.full_like(inputs[0], node.value, node.dtype))
            else:
                values.append(node.apply([values[i] for i in node.operands], substitutes or {}))
        return [values[i] for i in self.outputs]


def stored_dtype(aval: Any) -> np.dtype:
    """A Python scalar has 64 bits under `jax_enable_x64`, but a kernel holds it in 32."""
    is_scalar = aval.weak_type and aval.dtype.itemsize == 8
    return np.dtype(f"{aval.dtype.kind}4") if is_scalar else aval.dtype


def axes_by_dimension(value: InlinedValue, axes: Axes) -> list[int | None]:
    """Line `axes` up with the value's own shape, with `None` where its size is 1."""
    labels = iter(axes)
    return [None if size == 1 else next(labels) for size in value.aval.shape]


def _sources(
    value: InlinedValue, axes: Axes, shape: tuple[int, ...]
) -> list[tuple[InlinedValue, Axes]]:
    """Return the operands of a value that varies along `axes`, each with the axes that it has."""
    if not value.operands:
        return []
    of_result = axes_by_dimension(value, axes)
    first = value.operands[0]
    dimensions = [i for i, size in enumerate(first.aval.shape) if size != 1]
    if value.name in REDUCTIONS:
        reduced, row = [i for i in dimensions if i in value.params["axes"]], len(shape) - 1
        if not reduced:
            return [(first, axes)]
        if reduced == dimensions[-1:] and first.sizes[-1] == shape[-1] and row not in axes:
            return [(first, (*axes, row))]
        raise NotAFormulaError(
            f"uses {value.name} over axes {tuple(value.params['axes'])} of shape "
            f"{first.aval.shape}, where only the last axis can be reduced, and the result must "
            "line up with the other axes, as with keepdims=True"
        )
    if value.name == "broadcast_in_dim":
        own = tuple(of_result[value.params["broadcast_dimensions"][i]] for i in dimensions)
        if list(own) == sorted(own):
            return [(first, own)]
    elif value.name in REARRANGING:
        order = value.params.get("permutation") or ()
        if value.name == "reshape":
            order = value.params["dimensions"] or ()
        moved = [i for i in order if i in dimensions]
        if first.sizes == value.sizes and moved == sorted(moved):
            return [(first, axes)]
    elif all(x.aval.ndim in (0, value.aval.ndim) for x in value.operands):
        return [
            (x, tuple(a for a, size in zip(of_result, x.aval.shape, strict=False) if size != 1))  # type: ignore[misc]
            for x in value.operands
        ]
    raise NotAFormulaError(f"uses {value.name}")


def _scalar(value: InlinedValue) -> Any:
    if isinstance(value.constant, jax.core.Tracer):
        raise NotAFormulaError("closes over a traced value")
    if value.sizes:
        raise NotAFormulaError(f"closes over an array of shape {value.aval.shape}")
    if value.aval.dtype == "int64" and abs(int(np.asarray(value.constant).item())) >= 2**31:
        raise NotAFormulaError("uses an integer of 64 bits")
    return value.constant


class _Nodes:
    """A program as it is built. Equal nodes are merged, and half precision is only ever stored."""

    def __init__(self) -> None:
        self.nodes: list[Instruction] = []
        self._dtypes: list[np.dtype] = []
        self._positions: dict[Instruction, int] = {}

    def add(self, node: Instruction, dtype: np.dtype) -> int:
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
            self._dtypes.append(dtype)
        return self._positions[node]

    def constant(self, value: Any, dtype: np.dtype) -> int:
        return self.add(Constant(dtype, np.asarray(value).astype(dtype).tobytes()), dtype)

    def converted(self, position: int, dtype: np.dtype) -> int:
        if self._dtypes[position] == dtype:
            return position
        match self.nodes[position]:
            case Constant() as constant:
                return self.constant(constant.value, dtype)
            case Step(lax.convert_element_type_p, (source,), _, wide) if wide == _FLOAT32:
                if dtype in HALVES and self._dtypes[source] == dtype:
                    return source
        return self.add(Step(lax.convert_element_type_p, (position,), (), dtype), dtype)

    def step(self, value: InlinedValue, operands: list[int], dtype: np.dtype) -> int:
        assert value.primitive
        if value.name == "convert_element_type":
            return self.converted(operands[0], dtype)
        wide = dtype
        if value.name not in ON_BITS:
            wide = _FLOAT32 if dtype in HALVES else dtype
            operands = [
                self.converted(i, _FLOAT32) if self._dtypes[i] in HALVES else i for i in operands
            ]
        if value.params.get("out_dtype") not in (None, wide):
            raise NotAFormulaError(f"uses {value.name} with an out_dtype")
        # Mosaic takes no hint about accuracy, and its default is the accurate one.
        named = ((key, None if key == "accuracy" else x) for key, x in value.params.items())
        params = () if value.name in REDUCTIONS else tuple(named)
        step = Step(value.primitive, tuple(operands), params, wide)
        return self.converted(self.add(step, wide), dtype)
