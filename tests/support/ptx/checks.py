"""Calls of the ops that have kernels, each with its float64 answer for every element."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.support import reference
from tests.support.elementwise_checks import FUSED, HARD, MISH, alone, expect, sensitivity
from tests.support.reference import f64, relative_error

ACTIVATIONS = FUSED | {"mish": MISH, None: (None, reference.ACTIVATIONS[None])}


class Check(NamedTuple):
    function: Callable
    args: tuple
    verify: Callable
    """Takes the function's result, and raises if it is wrong."""


def normal(seed, shape, dtype="float32", scale=1):
    return (scale * np.random.default_rng(seed).normal(size=shape)).astype(jnp.dtype(dtype))


def with_gradients(function, vmap=False):
    def both(g, *args):
        y, pullback, aux = jax.vjp(function, *args, has_aux=True)
        return y, aux, *pullback(g)

    return jax.vmap(both) if vmap else both


def scale_factor(shape, dtype, vmap=False):
    acc = np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32)
    acc.flat[:3] = -(2**31), 2**31 - 1, 0
    scale, multiplier = normal(1, shape[:-1], dtype), normal(2, shape[-1:], scale=2e-5)
    scale.flat[1:4] = np.nan, np.inf, 0
    function = functools.partial(jaxops.multiply_scale_factor, multiplier=multiplier)

    def verify(y):
        expect("y", y, reference.scale_factor(acc, scale, multiplier))

    return Check(jax.vmap(function) if vmap else function, (acc, scale), verify)


def activation(name, shape, dtype, bias, vmap=False):
    """Channel 0 has the hard values and no bias, so the other channels' sums stay finite."""
    argument, (value, slope) = ACTIVATIONS[name]
    x, g, b = normal(0, shape, dtype, 4), normal(1, shape, dtype), normal(2, shape[-1:], dtype)
    column, b[0] = x.reshape(-1, shape[-1])[:, 0], 0
    # jax.nn.mish itself cancels on the right, and is NaN at the infinities.
    column[:] = np.resize(HARD[abs(HARD) < 3] if name == "mish" else HARD, column.size)
    b = np.stack([b * 2**i for i in range(shape[0])]).astype(b.dtype) if vmap else b

    def function(x, b):
        return jaxops.bias_activation(x, b, argument) if bias else alone(argument)(x), ()

    def verify(outputs):
        y, _, dx, db = outputs
        axes = tuple(range(vmap, len(shape) - 1))
        z = f64(x.astype("float32") + np.expand_dims(b, axes).astype("float32") if bias else x)
        dz, dz_size = f64(g) * slope(z), abs(f64(g)) * sensitivity(slope, z)
        expect("y", y, value(z), sensitivity(value, z))
        # An activation with a gate gives NaN the gradient of one of its sides.
        dz = np.where(np.isnan(z), f64(dx), dz)
        expect("dx", dx, dz, dz_size + (abs(f64(g) * z) if name == "mish" else 0))
        if bias:
            expect("dbias", db, dz.sum(axes), (abs(dz) + dz_size).sum(axes))

    return Check(with_gradients(function, vmap), (g, x, b), verify)


def _near_a_kink(slope, z, distance):
    """Rounding decides on which side of the kink these fall. No smooth slope changes so fast."""
    return abs(slope(z + distance) - slope(z - distance)) > 4 * distance


def batch_norm(name, shape, dtype, options=""):
    """`options` may hold: residual, mask, fork, eval, vmap, and nan (in x's channel 0)."""
    argument, (value, slope) = ACTIVATIONS[name]
    has = set(options.split()).__contains__
    axes = tuple(range(has("vmap"), len(shape) - 1))
    vector = tuple(n for i, n in enumerate(shape) if i not in axes)
    x = (normal(0, shape, scale=2) + normal(1, shape[-1:], scale=5)).astype(jnp.dtype(dtype))
    scale, bias, mean, var = (normal(seed, vector, scale=2) for seed in (2, 3, 4, 5))
    var, residual = 1 + abs(var), normal(6, shape, dtype)
    mask = normal(7, shape) > -1 if has("mask") else np.ones(shape, bool)
    x[~mask], residual[~mask] = np.nan, np.inf
    if has("nan"):
        x.flat[0], mask.flat[0] = np.nan, True

    def total(a):
        return np.where(mask, a, 0).sum(axes, keepdims=True)

    def spread(a):
        return np.expand_dims(f64(a), axes)

    n = total(np.ones(shape))
    centre = spread(mean) if has("eval") else total(f64(x)) / n
    variance = spread(var) if has("eval") else total((f64(x) - centre) ** 2) / n
    std = np.sqrt(variance + 1e-5)
    x_hat, gain = (f64(x) - centre) / std, spread(scale) / std
    z = spread(scale) * x_hat + spread(bias) + (f64(residual) if has("residual") else 0)
    gs = [normal(seed, shape, dtype) for seed in (8, 9)[: 1 + has("fork")]]
    for g in gs:
        g[_near_a_kink(slope, z, 1e-4)] = 0

    def function(x, scale, bias, residual, stats, mask):
        return jaxops.batch_norm(
            x,
            scale,
            bias,
            jaxops.RunningStats(*stats),
            training=not has("eval"),
            activation=argument,
            residual=residual if has("residual") else None,
            mask=mask if has("mask") else None,
            fork=has("fork"),
        )

    def verify(outputs):
        y, stats, *got = outputs
        g = f64(np.sum([a.astype("float32") for a in gs], axis=0).astype(x.dtype))
        dz = np.where(mask, g * slope(z), 0)
        dbias, dscale = total(dz), total(dz * x_hat)
        dx = gain * (dz if has("eval") else dz - (dbias + x_hat * dscale) / n)
        size = 1 + abs(spread(scale)) * (1 + abs(np.nan_to_num(x_hat))) + abs(spread(bias))
        slack = 2 * (1 + abs(g)) * size
        expect("y", y[0] if has("fork") else y, np.where(mask, value(z), 0), 2 * size)
        expect("dx", got[0], np.where(mask, dx, 0), np.nan_to_num(abs(gain)) * slack)
        expect("dscale", got[1], dscale.squeeze(axes), total(abs(g * x_hat)).squeeze(axes))
        expect("dbias", got[2], dbias.squeeze(axes), total(abs(g)).squeeze(axes))
        if has("residual"):
            expect("dresidual", got[3], dz, slack)
        for what, old, batch in [("mean", mean, centre), ("var", var, variance)]:
            new = 0.9 * f64(old) + 0.1 * batch.squeeze(axes)
            expect(what, getattr(stats, what), np.where(np.isnan(new), old, new), 2)

    args = (tuple(gs) if has("fork") else gs[0], x, scale, bias, residual, (mean, var), mask)
    return Check(with_gradients(function, has("vmap")), args, verify)


def conv_batch_norm(name, dtype, options=""):
    """A 1 x 1 convolution that widens. `options` may hold: residual, fork and eval.

    Its products round their operands to `dtype`, so the errors are held in norm.
    """
    argument, pair = ACTIVATIONS[name]
    has = set(options.split()).__contains__
    x, w = (
        normal(0, (3, 13, 11, 8), dtype) + np.ones((), dtype),
        normal(1, (1, 1, 8, 48), scale=0.4),
    )
    scale, bias, mean, var = (normal(seed, 48) for seed in (2, 3, 4, 5))
    shape, stats = (*x.shape[:-1], 48), jaxops.RunningStats(mean, 1 + abs(var))
    residual = normal(6, shape, dtype) if has("residual") else None
    running = stats if has("eval") else None
    matrix = f64(w.astype(x.dtype))[0, 0]
    norm_args = (f64(x) @ matrix, scale, bias, residual)
    z, _ = reference.batch_norm(np.zeros(shape), *norm_args, running=running)
    gs = [normal(seed, shape, dtype) for seed in (8, 9)[: 1 + has("fork")]]
    for g in gs:
        g[_near_a_kink(pair[1], z, 0.06)] = 0

    def function(x, w, scale, bias, residual):
        settings = {"activation": argument, "residual": residual, "fork": has("fork")}
        return jaxops.conv_batch_norm(
            x, w, scale, bias, stats, training=not has("eval"), **settings
        )

    def verify(outputs):
        y, _, *got = outputs
        g = sum(map(f64, gs))
        want, (dh, *others) = reference.batch_norm(g, *norm_args, activation=pair, running=running)
        dw = np.tensordot(f64(x), dh, [(0, 1, 2)] * 2)[None, None]
        wanted = {"y": want, "dx": dh @ matrix.T, "dw": dw}
        wanted |= dict(zip(["dscale", "dbias", "dresidual"], others, strict=False))
        for (what, b), a in zip(wanted.items(), [y[0] if has("fork") else y, *got], strict=False):
            error, allowed = relative_error(a, b), max(2 * float(jnp.finfo(dtype).eps), 1e-5)
            assert error <= allowed, f"{what}: off by {error:.1e}"

    args = (tuple(gs) if has("fork") else gs[0], x, w, scale, bias, residual)
    return Check(with_gradients(function), args, verify)
