"""Running a file in ONNX Runtime and comparing it with JAX, before it is written.

The runtime's operators lack some types, and its optimiser rewrites the graph, so a valid file may
still fail. And JAX answers `n == 1` with no for a free size n, so a file holds one such branch.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from jax.experimental import checkify

from jaxops._core.dtypes import is_float
from jaxops._core.jaxprs import equations_in
from jaxops._tools.onnx.graph import Node, where

_ONLY_FATAL = 4
# The error that is always allowed, and how far inputs and weights move to show what rounding does.
_IN_FLOAT32, _IN_FEWER_BITS = (3e-3, 2**-11), (0.05, 2**-7)
_NUDGES = 4
_FEW_BITS = {np.dtype(jnp.bfloat16), np.dtype(np.float16), np.dtype(np.int8)}


def check_against_jax(
    data: bytes,
    inputs: Sequence[Node],
    trials: Iterable[tuple[Any, Sequence[jax.ShapeDtypeStruct]]],
    origins: Mapping[str, tuple[str, str]],
) -> None:
    options, rng = onnxruntime.SessionOptions(), np.random.default_rng(0)
    options.log_severity_level = _ONLY_FATAL
    with _naming_the_operation(origins):
        onnx.checker.check_model(data, full_check=True)
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    for program, types in trials:
        reference = _Reference(program, rng)
        # Positive inputs are for a model that takes a root or a logarithm of them.
        for draw in rng.standard_normal, rng.random:
            reference.evaluate([_drawn(t, draw, rng) for t in types])
            feed = {
                x.options["name"]: a.astype(x.dtype)
                for x, a in zip(inputs, reference.inputs, strict=True)
            }
            with _naming_the_operation(origins):
                results = session.run(None, feed)
            difference = reference.difference(results, [y.name for y in session.get_outputs()])
            is_conclusive = not reference.makes_a_nan() if difference else reference.is_finite
            if is_conclusive:
                break
        if difference:
            raise ValueError(
                f"export_onnx: the file must compute what JAX does, but for random inputs of shape "
                f"{', '.join(str(t.shape) for t in types)}, {difference}. Most often the model "
                "asks about a size, as in `if x.shape[0] == 1`; a file holds only one branch"
            )


def _drawn(like: Any, draw: Callable[..., Any], rng: np.random.Generator) -> np.ndarray:
    values = draw(like.shape) if is_float(like.dtype) else rng.integers(2, size=like.shape)
    return np.asarray(values).astype(like.dtype)


class _Reference:
    """What JAX gives for the inputs that it last evaluated."""

    def __init__(self, program: Any, rng: np.random.Generator) -> None:
        dtypes = {getattr(v.aval, "dtype", None) for e in equations_in(program) for v in e.outvars}
        self._is_coarse = bool(dtypes & _FEW_BITS)
        self._rng, self._weights = rng, program.consts
        self._run = jax.jit(lambda *a: jax.core.eval_jaxpr(program.jaxpr, *a))

    def evaluate(self, inputs: Sequence[np.ndarray]) -> None:
        self.inputs, self._results = inputs, self._results_for(self._weights, inputs)
        self.is_finite = all(np.isfinite(y).all() for y in self._results)

    def makes_a_nan(self) -> bool:
        """Even one that an argmax or a comparison hides, each runtime in its own way."""
        checked = jax.jit(checkify.checkify(self._run, checkify.nan_checks))
        return checked(self._weights, *self.inputs)[0].get() is not None

    def difference(self, results: Sequence[np.ndarray], names: Sequence[str]) -> str | None:
        """Describe a result that is further from JAX's than rounding explains."""
        if len(results) != len(self._results):
            return f"it gives {len(results)} results and JAX {len(self._results)}"
        allowed, nudge = _IN_FEWER_BITS if self._is_coarse else _IN_FLOAT32
        for i, (name, got, want) in enumerate(zip(names, results, self._results, strict=True)):
            if got.shape != want.shape:
                return f"its {name} has shape {got.shape} and JAX's {want.shape}"
            error = _relative_error(got, want)
            if error <= allowed or (self._is_coarse and got.dtype.kind != "f"):
                continue  # In few bits, near ties for an argmax are common.
            nudged = (self._nudged_results(nudge)[i] for _ in range(_NUDGES))
            if not any(error <= 3 * _relative_error(y, want) for y in nudged):
                return f"its {name} is {error:.1%} off"
        return None

    def _results_for(self, weights: Sequence[Any], inputs: Sequence[Any]) -> list[np.ndarray]:
        return [np.asarray(y, np.float64) for y in self._run(weights, *inputs)]

    def _nudged_results(self, share: float) -> list[np.ndarray]:
        def nudged(a: Any) -> Any:
            if not is_float(a.dtype):
                return a
            factors = self._rng.uniform(1 - share, 1 + share, a.shape)
            return np.asarray(np.asarray(a) * factors).astype(a.dtype)

        return self._results_for([*map(nudged, self._weights)], [*map(nudged, self.inputs)])


def _relative_error(got: np.ndarray, want: np.ndarray) -> float:
    """Only JAX's finite values count, since the runtime's maximum may ignore a NaN."""
    is_finite = np.isfinite(want)
    change, size = (np.linalg.norm(a) for a in (got[is_finite] - want[is_finite], want[is_finite]))
    # Beside inputs of size 1, a result that is all but 0 is what is left of a cancellation.
    return float(np.nan_to_num(change / max(size, 1e-3 * want.size**0.5, 1e-3), nan=np.inf))


@contextlib.contextmanager
def _naming_the_operation(origins: Mapping[str, tuple[str, str]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The runtime's errors have no other base class.
        # Only its message says at which of our nodes the runtime stopped.
        named = [name for name in origins if re.search(rf"{re.escape(name)}(?!\d)", str(error))]
        op, layer = origins[max(named, key=len)] if named else ("", "")
        what = f"the operation {op}, in {where(layer)}" if op else "the model"
        raise ValueError(
            f"export_onnx: cannot export {what}, since ONNX Runtime {onnxruntime.__version__} "
            f"refuses it: {error}"
        ) from None
