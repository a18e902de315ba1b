"""The activation kernels: `activation(x + bias)`, and both of its gradients from one pass."""

from typing import Any

from jax import Array

from jaxops._core.dtypes import cast, widen
from jaxops._kernels.formulas.activation_table import ActivationRule
from jaxops._kernels.sweeper import Formula, Gate, Results, Sweeper


def forward(
    sweep: Sweeper,
    x: Array,
    bias: Array | None,
    activation: ActivationRule,
    dtype: Any,
    *,
    keep_gate: bool,
) -> tuple[Array, Gate | None]:
    """Return y in `dtype`, and the activation's gate if it has one and it is wanted."""
    formula = Formula.of(
        _activation_forward, activation=activation, dtype=dtype, keep_gate=keep_gate
    )
    results, _ = sweep(formula, x.shape, {"x": x}, {"bias": bias})
    return results["y"], results.get("gate")


def backward_from_gate(
    sweep: Sweeper, g: Array, gate: Gate, activation: ActivationRule, dtype: Any, *, has_bias: bool
) -> tuple[Array, Array | None]:
    """Return dx in `dtype`, and dbias."""
    formula = Formula.of(_activation_backward, activation=activation, dtype=dtype, summed=has_bias)
    results, sums = sweep(formula, g.shape, {"g": g, "gate": gate})
    return results["dx"], sums.get("dbias")


def backward_from_input(
    sweep: Sweeper, g: Array, x: Array, bias: Array | None, activation: ActivationRule
) -> tuple[Array, Array | None]:
    """Return dx and dbias."""
    formula = Formula.of(
        _activation_backward, activation=activation, dtype=x.dtype, summed=bias is not None
    )
    results, sums = sweep(formula, g.shape, {"g": g, "x": x}, {"bias": bias})
    return results["dx"], sums.get("dbias")


def _biased(x: Array, bias: Array | None) -> Array:
    return widen(x) if bias is None else cast(x, bias.dtype) + bias


def _activation_forward(
    x: Array, bias: Array | None = None, *, activation: ActivationRule, dtype: Any, keep_gate: bool
) -> Results:
    z = _biased(x, bias)
    results = {"y": cast(activation.value(z), dtype)}
    if keep_gate and activation.gate:
        results["gate"] = activation.gate(z)
    return results, {}


def _activation_backward(
    g: Array,
    x: Array | None = None,
    bias: Array | None = None,
    gate: Array | None = None,
    *,
    activation: ActivationRule,
    dtype: Any,
    summed: bool,
) -> Results:
    if gate is not None:
        dz = activation.through_gate(gate, widen(g))
    else:
        assert x is not None
        dz = activation.pull_back(widen(g), _biased(x, bias))
    return {"dx": cast(dz, dtype)}, {"dbias": dz} if summed else {}
