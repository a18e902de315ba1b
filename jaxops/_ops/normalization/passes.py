"""Batch norm's forward and backward passes, as sweeps that XLA or a kernel runs."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.autodiff.collectives import psum
from jaxops._core.autodiff.mapping import mapped_with
from jaxops._core.autodiff.rule import differentiable
from jaxops._core.autodiff.tangents import jvp_of_perturbed
from jaxops._core.dtypes import cast, compute_dtype, widen
from jaxops._core.platforms import by_platform
from jaxops._kernels.formulas import batch_norm as kernels
from jaxops._kernels.formulas.activation_table import ACTIVATIONS, ActivationRule
from jaxops._kernels.formulas.batch_norm import Affine, Upstream
from jaxops._kernels.sweeper import Gate, Sweeper
from jaxops._ops.normalization.clips import CLIPS
from jaxops._ops.normalization.moments import Moments, batch_moments

NormOutput = Array | tuple[Array, Array]
"""y or its gradient: a pair with `fork`."""


@dataclasses.dataclass(frozen=True)
class Mode:
    sweep: Sweeper
    training: bool
    axis_name: Hashable | None
    activation: ActivationRule | None = None
    fork: bool = False
    zero_on_overflow: bool = False
    """An infinite variance normalises to 0, as in the libraries that `accelerate` stands in for."""

    @property
    def channel_axis(self) -> int:
        assert self.sweep.channel_axis is not None
        return self.sweep.channel_axis

    def forked(self, y: Array) -> NormOutput:
        return (y, y) if self.fork else y


class NormResiduals(NamedTuple):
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
    gate: Gate | None = None


class Gradients(NamedTuple):
    """Those per channel are not summed over `axis_name`."""

    x: Array
    scale: Array
    bias: Array
    residual: Array | None


def inverse_std(variance: Array, eps: Array) -> Array:
    return 1 / jnp.sqrt(variance + cast(eps, variance.dtype))


def both_gradients(g: NormOutput) -> tuple[Array, Array | None]:
    return g if isinstance(g, tuple) else (g, None)


# Under jit, so that the value and the forward rule share one trace.
@functools.partial(jax.jit, static_argnames=("mode", "keep_gate"))
def _forward_pass(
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
    keep_gate: bool,
) -> tuple[tuple[NormOutput, Moments], NormResiduals]:
    dtype = compute_dtype(x.dtype)
    if mode.training:
        moments = batch_moments(x, mask, mode.sweep, mode.axis_name, mode.zero_on_overflow)
    else:
        moments = Moments.fixed(running_mean, running_var, dtype)
    shift, correction, variance, count = moments
    scale, inv_std = scale.astype(dtype), inverse_std(variance, eps)
    gain = scale * inv_std
    offset = bias.astype(dtype) - correction * gain
    y, gate = kernels.normalize(
        mode.sweep,
        x,
        Affine(shift, gain, offset),
        residual,
        mask,
        mode.activation,
        keep_gate=keep_gate,
        after_statistics=mode.training,
    )
    if gate is not None and _output_shows_gate(y, mode):
        y = mode.sweep.stored(y)
        gate = y > 0
    elif residual is not None:
        y, gate = mode.sweep.stored((y, gate))
    kept = NormResiduals(x, scale, shift, correction, inv_std, count, mask, offset, residual, gate)
    return (mode.forked(y), moments), kept


def _output_shows_gate(y: Array, mode: Mode) -> bool:
    """XLA spends a byte on each boolean, whereas the next layer keeps `y` in any case."""
    is_relu = mode.activation is ACTIVATIONS["relu"]
    # float16 rounds small positive numbers to 0.
    return is_relu and mode.sweep.implementation == "xla" and y.dtype != jnp.float16


class _BackwardInputs(NamedTuple):
    """How the backward passes get at dz, the gradient at the activation's input."""

    affine: Affine
    upstream: Upstream
    dz_dtype: Any
    """The narrowest type in which to store dz for the residual, or `None` without one."""
    rereads_dz: bool
    """The stored dz is exact, so the input pass reads it in place of all that it was made from."""


def _backward_inputs(
    mode: Mode, kept: NormResiduals, output_gradient: NormOutput
) -> _BackwardInputs:
    g, g_fork = both_gradients(output_gradient)
    activation, residual = mode.activation, kept.residual
    recomputes_z = activation is not None and kept.gate is None
    affine = Affine(kept.shift, kept.scale * kept.inv_std, kept.offset if recomputes_z else None)
    upstream = Upstream(g, g_fork, activation, kept.gate, residual if recomputes_z else None)
    if residual is None:
        return _BackwardInputs(affine, upstream, None, rereads_dz=False)
    if activation is None or (activation.only_selects and not recomputes_z):
        return _BackwardInputs(affine, upstream, g.dtype, rereads_dz=True)
    is_summed = residual.shape != kept.x.shape
    dz_dtype = compute_dtype(kept.x.dtype) if is_summed else residual.dtype
    return _BackwardInputs(affine, upstream, dz_dtype, rereads_dz=False)


def _reducing_pass(
    mode: Mode, kept: NormResiduals, inputs: _BackwardInputs
) -> tuple[Array | None, Array, Array, Array | None]:
    """`dbias = sum(dz)` and `dscale = sum(dz * x_hat)`. In evaluation, also `dx = dz * gain`."""
    upstream, sweep = inputs.upstream, mode.sweep
    clips = sweep.implementation == "xla" and upstream.gate is None and mode.activation in CLIPS
    if clips:
        upstream = upstream._replace(activation=CLIPS[mode.activation])
    x = sweep.stored(kept.x)
    options: dict[str, Any] = {"mask": kept.mask, "dz_dtype": inputs.dz_dtype}
    with_dx = not mode.training and not clips
    sums = kernels.gradient_sums(sweep, x, inputs.affine, upstream, **options, with_dx=with_dx)
    dx = sums.dx
    if clips and not mode.training:
        # In a pass of its own, or XLA would store the clip's integers for both to read.
        x = sweep.stored(x)
        dx = kernels.gradient_sums(
            sweep, x, inputs.affine, inputs.upstream, **options, with_dx=True
        ).dx
    dscale = (sums.dz_deviation_sum - kept.correction * sums.dz_sum) * kept.inv_std
    dz = None if sums.dz is None else mode.sweep.stored(sums.dz)
    return dx, dscale, sums.dz_sum, dz


def _input_pass(
    mode: Mode,
    kept: NormResiduals,
    inputs: _BackwardInputs,
    dscale: Array,
    dbias: Array,
    dz: Array | None,
) -> Array:
    """`dx = gain * (dz - (dbias + x_hat * dscale) / n)`."""
    gain, count = inputs.affine.gain, jnp.maximum(kept.n_values, 1)
    slope = psum(gain * dscale, mode.axis_name) * kept.inv_std / count
    intercept = psum(gain * dbias, mode.axis_name) / count - kept.correction * slope
    # Tied to the slope, or XLA would store the first pass's dz in float32 to use it again here.
    x, slope = mode.sweep.stored((kept.x, slope))
    return kernels.input_gradient(
        mode.sweep,
        x,
        inputs.affine,
        Upstream(dz) if dz is not None and inputs.rereads_dz else inputs.upstream,
        kept.mask,
        slope=slope,
        intercept=intercept,
    )


def _gradients(mode: Mode, kept: NormResiduals, g: NormOutput) -> Gradients:
    inputs = _backward_inputs(mode, kept, g)
    dx, dscale, dbias, dz = _reducing_pass(mode, kept, inputs)
    if dx is None:
        dx = _input_pass(mode, kept, inputs, dscale, dbias, dz)
    return Gradients(dx, dscale, dbias, dz)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _half_gradients(mode: Mode, kept: NormResiduals, g: NormOutput) -> Gradients:
    return mapped_with(_gradients(mode, kept, g), (kept, g))


@functools.partial(_half_gradients.defjvp, symbolic_zeros=True)
def _widened_once(mode: Mode, primals: Any, tangents: Any) -> Any:
    """Forward mode transposes both sweeps, whose terms must cancel before they are rounded."""

    def in_float32(kept: NormResiduals, g: NormOutput) -> Gradients:
        wide = mapped_with(_gradients(mode, kept, jax.tree.map(widen, g)), (kept, g))
        if wide.residual is None:
            return wide
        return wide._replace(residual=cast(wide.residual, _backward_inputs(mode, kept, g).dz_dtype))

    return jvp_of_perturbed(in_float32, primals, tangents)


def gradients(kept: NormResiduals, g: NormOutput, mode: Mode) -> Gradients:
    direct = functools.partial(_gradients, mode)
    if both_gradients(g)[0].dtype.itemsize >= 4:
        return direct(kept, g)
    return by_platform(kept, g, plain=direct, default=functools.partial(_half_gradients, mode))


def _batch_norm(*arrays: Any, mode: Mode) -> tuple[NormOutput, Moments]:
    return _forward_pass(*arrays, mode=mode, keep_gate=False)[0]


def _forward(
    x: Array, scale: Array, bias: Array, residual: Array | None, *others: Any, mode: Mode
) -> tuple[tuple[NormOutput, Moments], NormResiduals]:
    # Without a residual, the backward pass gets the gate from x, which it reads anyway.
    has_gate = mode.activation is not None and mode.activation.gate is not None
    keep_gate = has_gate and residual is not None
    return _forward_pass(x, scale, bias, residual, *others, mode=mode, keep_gate=keep_gate)


def _backward(kept: NormResiduals, g: NormOutput, *, mode: Mode) -> tuple[Array | None, ...]:
    grads = gradients(kept, g, mode)
    deps = -0.5 * kept.inv_std * kept.inv_std * kept.scale * grads.scale
    return *grads, deps, None, None, None


normalize = differentiable(
    _batch_norm, _backward, forward=_forward, has_aux=True, name="batch_norm"
)
