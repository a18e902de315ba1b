"""The one reader of JAX's call primitives: what kind of call an equation is, and what is in it.

Their names and parameters change between versions of JAX. Under its upgrade flags, such as
`jax_remat3`, several of them are one primitive that holds a private object, for which there is no
public reader. So no other file names them.
"""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal
from jax.sharding import Sharding

T = TypeVar("T")


class CallKind(enum.Enum):
    """Each value is what messages call that kind."""

    JIT = "jit"
    FUNCTION = "call"
    CHECKPOINT = "checkpoint"
    CUSTOM_JVP = "custom_jvp"
    CUSTOM_VJP = "custom_vjp"
    COMPOSITE = "composite"
    """A function that JAX keeps whole while tracing, with its own derivatives, such as frexp."""
    PLATFORM = "platform_dependent"
    COND = "cond"
    SCAN = "scan"
    WHILE = "while_loop"
    SHARD_MAP = "shard_map"
    UNKNOWN = "unknown"
    """It holds programs, but what it does with them is not known here."""


_HIGH_LEVEL = "call_hi_primitive"
_KERNEL = "kernel_call"
_KINDS = {
    "jit": CallKind.JIT,
    "closed_call": CallKind.FUNCTION,
    "eval_jaxpr": CallKind.FUNCTION,
    "gradient_rule": CallKind.FUNCTION,  # jaxops' own, in autodiff/linear.py.
    _KERNEL: CallKind.COMPOSITE,
    "remat2": CallKind.CHECKPOINT,
    "RematTraced": CallKind.CHECKPOINT,
    "custom_jvp_call": CallKind.CUSTOM_JVP,
    "CustomJVPTraced": CallKind.CUSTOM_JVP,
    "custom_vjp_call": CallKind.CUSTOM_VJP,
    "CustomVJPTraced": CallKind.CUSTOM_VJP,
    "cond": CallKind.COND,
    "scan": CallKind.SCAN,
    "Scan3": CallKind.SCAN,
    "while": CallKind.WHILE,
    "shard_map": CallKind.SHARD_MAP,
}
_WITH_A_RULE = (CallKind.CUSTOM_JVP, CallKind.CUSTOM_VJP, CallKind.COMPOSITE)
_RUN_ONCE = (CallKind.JIT, CallKind.FUNCTION, CallKind.CHECKPOINT, *_WITH_A_RULE)


class Loop(NamedTuple):
    """A scan. Its operands and its body's arguments are constants, then carries, then slices.

    Under `jax_scan3` nothing is carried: the body reads and writes references among its constants.
    """

    body: Any
    length: Any
    reverse: bool
    constants: int
    carries: int


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """An equation that holds programs. Each program is closed: it has `jaxpr` and `consts`."""

    kind: CallKind
    name: str
    """A jitted function's name, or else the kind's or the unknown primitive's."""
    programs: tuple[Any, ...]
    """All that it holds. Those of a `cond` are its branches, in order."""
    equation: Any
    _params: dict[str, Any]

    @property
    def body(self) -> Any:
        """The program that gives the call's results from `arguments(operands)`, or `None`.

        Putting it in the call's place keeps the values, but drops a gradient rule or a checkpoint.
        The branches of `platform_dependent` all compute the same, so its body is the default one.
        """
        if self.kind is CallKind.PLATFORM:
            platforms = self._params["branches_platforms"]
            return self.programs[platforms.index(None)] if None in platforms else None
        return self.programs[0] if self.kind in _RUN_ONCE else None

    def arguments(self, operands: Sequence[T]) -> list[T]:
        """Pick from the equation's operands those that its body or its branches take."""
        if self.kind in (CallKind.PLATFORM, CallKind.COND):
            return list(operands[1:])
        if self.kind is CallKind.CUSTOM_VJP and self.equation.primitive.name == _HIGH_LEVEL:
            # The second group of operands is for the forward rule alone.
            groups = self.equation.params["_prim"].in_avals[:2]
            start, count = (len(jax.tree.leaves(group)) for group in groups)
            return [*operands[:start], *operands[start + count :]]
        return list(operands)

    @property
    def has_a_rule(self) -> bool:
        """Whether its derivatives may differ from its body's."""
        return self.kind in _WITH_A_RULE

    @property
    def is_our_op(self) -> bool:
        """The rules of jaxops' own ops end in `mapped_with`."""
        return self.name == _KERNEL or (self.has_a_rule and uses(self.body, ["mapped_with"]))

    @property
    def is_plain_jit(self) -> bool:
        """Whether it is a jit with no shardings, layouts or compiler options of its own."""
        if self.kind is not CallKind.JIT:
            return False
        params = self._params
        shardings = (*params["in_shardings"], *params["out_shardings"])
        options = (*params["in_layouts"], *params["out_layouts"], params["compiler_options_kvs"])
        return not any(options) and not any(isinstance(s, Sharding) for s in shardings)

    @property
    def is_recomputation(self) -> bool:
        """Whether it is a checkpoint's second run, in a gradient."""
        return bool(self._params.get("differentiated"))

    @property
    def loop(self) -> Loop:
        assert self.kind is CallKind.SCAN
        (body,), equation = self.programs, self.equation

        def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            pairs = zip(outer, inner, strict=True)
            return sum(var.aval.ndim == aval.ndim for var, aval in pairs)

        carries = unsliced(equation.outvars, body.out_avals)
        constants = unsliced(equation.invars, body.in_avals) - carries
        return Loop(body, self._params["length"], self._params["reverse"], constants, carries)

    @property
    def can_be_rebuilt(self) -> bool:
        return not (self.has_a_rule or self.kind in (CallKind.UNKNOWN, CallKind.FUNCTION))

    def rebuilt(self, within: Any, functions: Sequence[Any]) -> Callable[..., Sequence[Any]]:
        """Return this call, of the program `within`, with a jitted function for each program."""
        params, first = self._params, functions[0]
        if self.kind is CallKind.SHARD_MAP:
            options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
            axes: Any = params.get("newly_manual_axes", params.get("manual_axes"))
            return jax.shard_map(lambda *a: _leaves(first, a), axis_names=axes, **options)
        if self.kind is CallKind.CHECKPOINT:
            options = {key: params[key] for key in ("prevent_cse", "policy")}
            return jax.checkpoint(lambda *a: _leaves(first, a), **options)
        if self.equation.primitive.name == _HIGH_LEVEL:
            return functools.partial(self._scan_without_carry, first)
        pairs = zip(functions, self.programs, strict=True)
        traces = iter([f.trace(*program.in_avals).jaxpr for f, program in pairs])
        new = jax.tree.map(lambda p: next(traces) if _is_program(p) else p, _holders(params))
        equation = self.equation.replace(params=params | new)
        return lambda *operands: bind(within, equation, operands)

    def _scan_without_carry(self, body: Any, *operands: Any) -> Sequence[Any]:
        count = self.loop.constants
        options = {key: self._params[key] for key in ("length", "reverse", "unroll")}

        def step(_: None, slices: Any) -> tuple[None, Sequence[Any]]:
            return None, _leaves(body, (*operands[:count], *slices))

        return lax.scan(step, None, operands[count:], **options)[1]


def _leaves(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(jax.tree.leaves(function(*arguments)))


def call_of(equation: Any) -> Call | None:
    """Read an equation as a call. Return `None` only if it holds no program."""
    name, params = equation.primitive.name, equation.params
    if is_high_level := name == _HIGH_LEVEL:
        name, params = type(params["_prim"]).__name__, params["_prim"].params
        if "traced" in params:
            params = params | {"traced": params["traced"].jaxpr}
    programs = [closed(p) for p in jax.tree.leaves(_holders(params)) if _is_program(p)]
    kind = _KINDS.get(name, CallKind.UNKNOWN)
    if is_high_level and kind is CallKind.UNKNOWN:
        if (expansion := _expansion(equation)) is not None:
            kind, programs = CallKind.COMPOSITE, [expansion]
    elif not programs:
        return None
    elif params.get("branches_platforms"):
        kind = CallKind.PLATFORM
    if kind is CallKind.JIT:
        name = params["name"]
    elif kind not in (CallKind.UNKNOWN, CallKind.COMPOSITE):
        name = kind.value
    return Call(kind, name, tuple(programs), equation, params)


def _is_program(value: Any) -> bool:
    return hasattr(value, "eqns")


def _holders(params: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters that are a program or a tuple of programs."""
    return {
        key: value
        for key, value in params.items()
        if _is_program(value) or (isinstance(value, tuple) and any(map(_is_program, value)))
    }


def _expansion(equation: Any) -> Any:
    """Trace a high-level primitive into ordinary ones, unless it has no such form."""
    expand = functools.partial(equation.primitive.to_lojax, **equation.params)
    try:
        with equation.ctx.manager:
            return jax.make_jaxpr(expand)(*(var.aval for var in equation.invars))
    except NotImplementedError:
        return None


def closed(program: Any) -> Any:
    """Older versions of JAX have one type for a program and another for it with its constants."""
    return program if hasattr(program, "consts") else ClosedJaxpr(program, ())


def bind(within: Any, equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Run one equation of the jaxpr `within`, with the settings that it was traced under."""
    pairs = zip(equation.invars, operands, strict=True)
    given = {var: array for var, array in pairs if not isinstance(var, Literal)}
    alone = within.replace(constvars=[], invars=[*given], outvars=equation.outvars, eqns=[equation])
    return jax.core.eval_jaxpr(alone, (), *given.values())


def program_key(program: Any) -> Hashable:
    """Equal for programs of the same equations, whatever gradient rules their calls have."""
    jaxpr = program.jaxpr
    made = (var for equation in jaxpr.eqns for var in equation.outvars)
    places = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}

    def wiring(atoms: Sequence[Any]) -> Hashable:
        return tuple(literal_key(a.val) if isinstance(a, Literal) else places[a] for a in atoms)

    steps = tuple((operation_key(equation), wiring(equation.invars)) for equation in jaxpr.eqns)
    constants = tuple(map(literal_key, program.consts))
    return tuple(var.aval for var in places), constants, steps, wiring(jaxpr.outvars)


def operation_key(equation: Any) -> Hashable:
    """The same for one equation, without its operands."""
    if (call := call_of(equation)) is None:
        return equation.primitive, *equation.params.items()
    is_all_said = call.has_a_rule or call.is_plain_jit
    settings = {} if is_all_said else call._params.keys() - _holders(call._params).keys()
    programs = map(program_key, call.programs)
    return call.kind, call.name, *programs, *((key, call._params[key]) for key in sorted(settings))


def literal_key(value: Any) -> Hashable:
    """A constant's bits, or on a device its identity, so keep it as long as the key."""
    if isinstance(value, jax.Array):
        return ("array", id(value))
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def trace_with_any_named_axes(function: Callable[..., None], arrays: Sequence[Any]) -> None:
    """Trace a function that may name the axes of a vmap or shard_map that it is not inside.

    JAX has no way to ask which axes a function names. Only the text of its error tells.
    """
    axes: dict[str, int] = {}
    while True:
        try:
            jax.make_jaxpr(lambda *a: function(*a), axis_env=[*axes.items()])(*arrays)
            return
        except NameError as error:
            found = re.search(r"unbound axis name: (.+?)(\. To fix|$)", str(error), re.MULTILINE)
            if found is None or found[1] in axes:
                raise
            axes[found[1]] = 2


def equations_in(program: Any) -> Iterator[Any]:
    """Yield each equation, and after a call those of its programs."""
    for equation in program.eqns:
        yield equation
        if call := call_of(equation):
            for inner in call.programs:
                yield from equations_in(inner)


def calls_in(program: Any) -> Iterator[Call]:
    """Yield the calls at every depth."""
    return filter(None, map(call_of, equations_in(program)))


def uses(program: Any, primitives: Container[str]) -> bool:
    return any(equation.primitive.name in primitives for equation in equations_in(program))
