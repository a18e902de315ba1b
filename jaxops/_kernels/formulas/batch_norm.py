"""The batch-norm kernels: statistics, normalise, gradient sums and input gradient.

Each works on `x - shift`, with everything else folded into per-channel coefficients. Where `mask`
is false, operands are ignored whatever they hold, and results are 0.
"""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import cast, widen
from jaxops._kernels.formulas.activation_table import ActivationRule
from jaxops._kernels.sweeper import Formula, Gate, Results, Sweeper


class Affine(NamedTuple):
    """`z = (x - shift) * gain + offset`, with one of each for a channel."""

    shift: Array
    gain: Array
    offset: Array | None
    """`None` in a backward pass that does not recompute z."""


class Slope(Protocol):
    """An `ActivationRule`, or another way to write its gradient."""

    def pull_back(self, g: Array, z: Array) -> Array: ...


class Upstream(NamedTuple):
    """What `dz`, the gradient at the activation's input, is made from."""

    g: Array
    g_fork: Array | None = None
    """The gradient from a second consumer of y."""
    activation: Slope | None = None
    gate: Gate | None = None
    """Without it, the activation's slope comes from z, which is recomputed."""
    residual: Array | None = None
    """Only for recomputing z."""

    def elements(self) -> dict[str, Gate | None]:
        return {"g": self.g, "g_fork": self.g_fork, "gate": self.gate, "residual": self.residual}


class GradientSums(NamedTuple):
    dz_sum: Array
    dz_deviation_sum: Array
    dz: Array | None
    dx: Array | None


def statistics(sweep: Sweeper, x: Array, shift: Array, mask: Array | None) -> tuple[Array, Array]:
    """Return each channel's sums of `x - shift` and of its square."""
    formula = Formula.of(_batch_norm_statistics)
    _, sums = sweep(formula, x.shape, {"x": x, "mask": mask}, {"shift": shift})
    return sums["first"], sums["second"]


def _batch_norm_statistics(x: Array, shift: Array, mask: Array | None = None) -> Results:
    deviation = centred(x, shift, mask)
    return {}, {"first": deviation, "second": deviation * deviation}


def normalize(
    sweep: Sweeper,
    x: Array,
    affine: Affine,
    residual: Array | None,
    mask: Array | None,
    activation: ActivationRule | None,
    *,
    keep_gate: bool,
    after_statistics: bool,
) -> tuple[Array, Gate | None]:
    """Return `activation(z + residual)`, and the gate if there is one and it is wanted."""
    results, _ = sweep(
        Formula.of(_batch_norm_normalize, activation=activation, keep_gate=keep_gate),
        x.shape,
        {"x": x, "residual": residual, "mask": mask},
        affine._asdict(),
        second=after_statistics,
    )
    return results["y"], results.get("gate")


def _batch_norm_normalize(
    x: Array,
    shift: Array,
    gain: Array,
    offset: Array,
    residual: Array | None = None,
    mask: Array | None = None,
    *,
    activation: ActivationRule | None,
    keep_gate: bool,
) -> Results:
    z = _pre_activation(centred(x, shift, mask), gain, offset, residual, mask)
    results = {"y": cast(masked(activation.value(z) if activation else z, mask), x.dtype)}
    if keep_gate and activation and activation.gate:
        results["gate"] = activation.gate(z)
    return results, {}


def gradient_sums(
    sweep: Sweeper,
    x: Array,
    affine: Affine,
    upstream: Upstream,
    mask: Array | None,
    *,
    dz_dtype: Any,
    with_dx: bool,
) -> GradientSums:
    """Sum `dz` and `dz * (x - shift)` for each channel.

    The same pass stores dz if `dz_dtype` is given, and with `with_dx` also `dz * gain`, which is
    the whole of dx when the statistics are fixed.
    """
    options = {"activation": upstream.activation, "dz_dtype": dz_dtype, "with_dx": with_dx}
    results, sums = sweep(
        Formula.of(_batch_norm_gradient_sums, **options),
        x.shape,
        {"x": x, "mask": mask, **upstream.elements()},
        affine._asdict(),
    )
    return GradientSums(sums["dz"], sums["dz_deviation"], results.get("dz"), results.get("dx"))


def _batch_norm_gradient_sums(
    x: Array, shift: Array, gain: Array, *, dz_dtype: Any, with_dx: bool, **rest: Any
) -> Results:
    deviation = centred(x, shift, rest.get("mask"))
    dz = _dz(deviation, gain, **rest)
    results = {} if dz_dtype is None else {"dz": cast(dz, dz_dtype)}
    if with_dx:
        results["dx"] = cast(dz * gain, x.dtype)
    return results, {"dz": dz, "dz_deviation": dz * deviation}


def input_gradient(
    sweep: Sweeper,
    x: Array,
    affine: Affine,
    upstream: Upstream,
    mask: Array | None,
    *,
    slope: Array,
    intercept: Array,
) -> Array:
    """Return `dx = dz * gain - ((x - shift) * slope + intercept)`."""
    results, _ = sweep(
        Formula.of(_batch_norm_input_gradient, activation=upstream.activation),
        x.shape,
        {"x": x, "mask": mask, **upstream.elements()},
        {"slope": slope, "intercept": intercept, **affine._asdict()},
        second=True,
    )
    return results["dx"]


def _batch_norm_input_gradient(
    x: Array, shift: Array, gain: Array, slope: Array, intercept: Array, **rest: Any
) -> Results:
    deviation = centred(x, shift, rest.get("mask"))
    dx = _dz(deviation, gain, **rest) * gain - (deviation * slope + intercept)
    return {"dx": cast(masked(dx, rest.get("mask")), x.dtype)}, {}


def folded_gradient(
    sweep: Sweeper,
    g: Array,
    g_fork: Array | None,
    z: Array | None,
    activation: ActivationRule | None,
    *,
    summed: bool,
) -> tuple[Array, Array | None]:
    """Return dz in g's dtype, and perhaps its sums: the one sweep that a folded norm leaves.

    An activation that only clips may be given its result as `z`.
    """
    stored = activation is not None or g_fork is not None
    if not stored and not summed:
        return g, None
    results, sums = sweep(
        Formula.of(
            _batch_norm_folded_gradient, activation=activation, stored=stored, summed=summed
        ),
        g.shape,
        {"g": g, "g_fork": g_fork, "z": z if activation else None},
    )
    return results.get("dz", g), sums.get("dz")


def _batch_norm_folded_gradient(
    g: Array,
    g_fork: Array | None = None,
    z: Array | None = None,
    *,
    activation: ActivationRule | None,
    stored: bool,
    summed: bool,
) -> Results:
    dz = widen(_joined(g, g_fork))
    if activation:
        assert z is not None
        dz = activation.pull_back(dz, widen(z))
    return {"dz": cast(dz, g.dtype)} if stored else {}, {"dz": dz} if summed else {}


def masked(values: Array, mask: Array | None) -> Array:
    return values if mask is None else jnp.where(mask, values, 0)


def centred(x: Array, shift: Array, mask: Array | None) -> Array:
    return masked(cast(x, shift.dtype) - shift, mask)


def _pre_activation(
    deviation: Array, gain: Array, offset: Array, residual: Array | None, mask: Array | None
) -> Array:
    z = deviation * gain + offset
    return z if residual is None else z + masked(cast(residual, z.dtype), mask)


def _joined(g: Array, g_fork: Array | None) -> Array:
    return g if g_fork is None else (widen(g) + widen(g_fork)).astype(g.dtype)


def _dz(
    deviation: Array,
    gain: Array,
    g: Array,
    g_fork: Array | None = None,
    offset: Array | None = None,
    residual: Array | None = None,
    gate: Array | None = None,
    mask: Array | None = None,
    *,
    activation: Slope | None,
) -> Array:
    g = masked(cast(_joined(g, g_fork), deviation.dtype), mask)
    if activation is None:
        return g
    if gate is not None:
        assert isinstance(activation, ActivationRule)
        return activation.through_gate(gate, g)
    assert offset is not None
    return activation.pull_back(g, _pre_activation(deviation, gain, offset, residual, mask))
