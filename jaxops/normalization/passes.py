"""Batch norm's forward and backward passes, as sweeps that XLA or a kernel runs.

Each sweep works on `x - shift`, with everything else folded into per-channel coefficients.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from custom_kernels.activation_table import ACTIVATIONS, Activation
from custom_kernels.formula import Formula, Results
from jaxops._autodiff.collectives import pooled
from jaxops._autodiff.rule import differentiable
from jaxops._autodiff.tangents import jvp_of_perturbed
from jaxops._dtypes import cast, compute_dtype, widen
from jaxops._sweep.sweeper import Sweeper
from jaxops.normalization.moments import Moments, batch_moments, centred, masked

Gradients = tuple[Array, Array, Array, Array | None]


@dataclasses.dataclass(frozen=True)
class Mode:
    sweep: Sweeper
    training: bool
    axis_name: Hashable | None
    activation: Activation | None = None
    fork: bool = False


class Kept(NamedTuple):
    """What the backward pass reads."""

    x: Array
    scale: Array
    shift: Array
    correction: Array
    inv_std: Array
    n_values: Array
    mask: Array | None
    offset: Array | None = None
    residual: Array | None = None
    gate: Any = None


def inverse_std(variance: Array, eps: Array) -> Array:
    return 1 / jnp.sqrt(variance + cast(eps, variance.dtype))


def _pre_activation(
    deviation: Array, gain: Array, offset: Array, residual: Array | None, mask: Array | None
) -> Array:
    z = deviation * gain + offset
    return z if residual is None else z + masked(cast(residual, z.dtype), mask)


def _batch_norm_normalize(
    x: Array,
    shift: Array,
    gain: Array,
    offset: Array,
    residual: Array | None = None,
    mask: Array | None = None,
    *,
    activation: Activation | None,
    keep_gate: bool,
) -> Results:
    z = _pre_activation(centred(x, shift, mask), gain, offset, residual, mask)
    results = {"y": cast(masked(activation.value(z) if activation else z, mask), x.dtype)}
    if keep_gate and activation and activation.gate:
        results["gate"] = activation.gate(z)
    return results, {}


def _forward(
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    eps: Array,
    mask: Array | None,
    running_mean: Array,
    running_var: Array,
    *,
    mode: Mode,
    keep_gate: bool = True,
) -> tuple[tuple[Any, Moments], Kept]:
    dtype = compute_dtype(x.dtype)
    if mode.training:
        moments = batch_moments(x, mask, mode.sweep, mode.axis_name)
    else:
        mean = running_mean.astype(dtype)
        moments = Moments(
            mean, jnp.zeros_like(mean), running_var.astype(dtype), jnp.ones((), dtype)
        )
    scale, inv_std = scale.astype(dtype), inverse_std(moments.variance, eps)
    gain = scale * inv_std
    offset = bias.astype(dtype) - moments.correction * gain
    # Without a residual, the backward pass gets the gate for free from x, which it reads anyway.
    keep_gate = keep_gate and residual is not None
    results, _ = mode.sweep(
        Formula.of(_batch_norm_normalize, activation=mode.activation, keep_gate=keep_gate),
        x.shape,
        {"x": x, "residual": residual, "mask": mask},
        {"shift": moments.shift, "gain": gain, "offset": offset},
        second=mode.training,
    )
    y, gate = results["y"], results.get("gate")
    if gate is not None and _output_shows_gate(y, mode):
        y = mode.sweep.stored(y)
        gate = y > 0
    elif residual is not None:
        y, gate = mode.sweep.stored((y, gate))
    shift, correction, _, count = moments
    kept = Kept(x, scale, shift, correction, inv_std, count, mask, offset, residual, gate)
    return ((y, y) if mode.fork else y, moments), kept


def _output_shows_gate(y: Array, mode: Mode) -> bool:
    """XLA spends a byte on each boolean, whereas the next layer keeps `y` in any case."""
    is_relu = mode.activation is ACTIVATIONS["relu"]
    # float16 rounds small positive numbers to 0.
    return is_relu and mode.sweep.implementation == "xla" and y.dtype != jnp.float16


def _before_activation(
    g: Array,
    x: Array,
    shift: Array,
    gain: Array | None = None,
    g_fork: Array | None = None,
    offset: Array | None = None,
    residual: Array | None = None,
    gate: Array | None = None,
    mask: Array | None = None,
    *,
    activation: Activation | None,
) -> tuple[Array, Array]:
    """Return the gradient at the activation's input, and `x - shift`."""
    deviation = centred(x, shift, mask)
    dz = cast(g if g_fork is None else (widen(g) + widen(g_fork)).astype(g.dtype), shift.dtype)
    dz = masked(dz, mask)
    if gate is not None:
        assert activation
        dz = activation.through_gate(gate, dz)
    elif activation:
        assert gain is not None and offset is not None
        dz = activation.pull_back(dz, _pre_activation(deviation, gain, offset, residual, mask))
    return dz, deviation


def _batch_norm_gradient_sums(*, dz_dtype: Any, dx_dtype: Any, **operands: Any) -> Results:
    dz, deviation = _before_activation(**operands)
    results = {} if dz_dtype is None else {"dz": cast(dz, dz_dtype)}
    if dx_dtype is not None:
        results["dx"] = cast(dz * operands["gain"], dx_dtype)
    return results, {"dz": dz, "dz_deviation": dz * deviation}


def _batch_norm_input_gradient(slope: Array, intercept: Array, **operands: Any) -> Results:
    dz, deviation = _before_activation(**operands)
    dx = dz * operands["gain"] - (deviation * slope + intercept)
    return {"dx": cast(masked(dx, operands.get("mask")), operands["x"].dtype)}, {}


def gradients(kept: Kept, g: Any, mode: Mode) -> Gradients:
    """Return the gradients of x, scale, bias and residual. Those per channel are not pooled."""
    is_half = jax.tree.leaves(g)[0].dtype.itemsize < 4
    return _half_gradients(mode, kept, g) if is_half else _gradients(mode, kept, g)


def _recomputes_slope(kept: Kept, mode: Mode) -> bool:
    return mode.activation is not None and kept.gate is None


def _dz_dtype(kept: Kept, g: Array, mode: Mode) -> Any:
    """Return the narrowest type in which to store the residual's gradient."""
    if kept.residual is None:
        return None
    if not _recomputes_slope(kept, mode):
        return g.dtype  # dz holds g's own values, and the second sweep can read it.
    is_summed = kept.residual.shape != kept.x.shape
    return compute_dtype(kept.x.dtype) if is_summed else kept.residual.dtype


def _gradients(mode: Mode, kept: Kept, g: Any) -> Gradients:
    x, residual, activation = kept.x, kept.residual, mode.activation
    g, g_fork = g if mode.fork else (g, None)
    gain = kept.scale * kept.inv_std
    recompute = _recomputes_slope(kept, mode)
    elements = {"x": mode.sweep.stored(x), "g": g, "g_fork": g_fork, "mask": kept.mask}
    elements |= {"residual": residual} if recompute else {"gate": kept.gate}
    per_channel = {"shift": kept.shift, "gain": gain, "offset": kept.offset if recompute else None}

    formula = Formula.of(
        _batch_norm_gradient_sums,
        activation=activation,
        dz_dtype=_dz_dtype(kept, g, mode),
        dx_dtype=None if mode.training else x.dtype,
    )
    results, sums = mode.sweep(formula, x.shape, elements, per_channel)
    dz, dbias = results.get("dz"), sums["dz"]
    dz = dz if dz is None else mode.sweep.stored(dz)
    dscale = (sums["dz_deviation"] - kept.correction * dbias) * kept.inv_std
    if not mode.training:
        return results["dx"], dscale, dbias, dz

    count = jnp.maximum(kept.n_values, 1)
    slope = pooled(gain * dscale, mode.axis_name) * kept.inv_std / count
    intercept = pooled(gain * dbias, mode.axis_name) / count - kept.correction * slope
    if dz is not None and not recompute:
        elements, activation = {"x": x, "g": dz, "mask": kept.mask}, None
    results, _ = mode.sweep(
        Formula.of(_batch_norm_input_gradient, activation=activation),
        x.shape,
        elements | {"x": mode.sweep.stored(elements["x"])},
        per_channel | {"slope": slope, "intercept": intercept},
        second=True,
    )
    return results["dx"], dscale, dbias, dz


_half_gradients = jax.custom_jvp(_gradients, nondiff_argnums=(0,))


@functools.partial(_half_gradients.defjvp, symbolic_zeros=True)
def _widened_once(mode: Mode, primals: Any, tangents: Any) -> Any:
    """Forward mode transposes both sweeps, whose terms must cancel before they are rounded."""

    def in_float32(kept: Kept, g: Any) -> Gradients:
        dx, dscale, dbias, dz = _gradients(mode, kept, jax.tree.map(widen, g))
        dtype = _dz_dtype(kept, jax.tree.leaves(g)[0], mode)
        return dx, dscale, dbias, None if dz is None else cast(dz, dtype)

    return jvp_of_perturbed(in_float32, primals, tangents)


def _batch_norm(*arrays: Any, mode: Mode) -> tuple[Any, Moments]:
    return _forward(*arrays, mode=mode, keep_gate=False)[0]


def _backward(kept: Kept, g: Any, *, mode: Mode) -> tuple[Array | None, ...]:
    dx, dscale, dbias, dresidual = gradients(kept, g, mode)
    deps = -0.5 * kept.inv_std * kept.inv_std * kept.scale * dscale
    return dx, dscale, dbias, dresidual, deps, None, None, None


normalize = differentiable(_batch_norm, _backward, forward=_forward, has_aux=True)
