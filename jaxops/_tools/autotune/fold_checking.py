"""Running one folded layer beside its two ops on the device, forward and backward."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.dtypes import widen
from jaxops._core.settings import DEFAULTS, current_default, using
from jaxops._ops.normalization.arguments import NormArguments
from jaxops._ops.normalization.folding import running
from jaxops._ops.normalization.folding.conv_bn import OP, ConvBN
from jaxops._ops.normalization.folding.products import rounded
from jaxops._ops.normalization.folding.site import Site
from jaxops._ops.normalization.running_stats import RunningStats
from jaxops._tools.autotune.checking import noise, run_check

ROUNDINGS = 4
_VARIANCE_TOLERANCE = 0.002  # In any one channel, beyond what the two ops' rounding leaves.


def fault_in_fold(site: Site, device: jax.Device) -> str | None:
    return fault_among(run_check(differences, site, device), site)


def fault_among(errors: dict[str, float], site: Site) -> str | None:
    """Say which of the differences are more than rounding."""
    rounding = ROUNDINGS * float(jnp.finfo(site.dtype).eps)
    conv = site.convolutions[0]
    rows = math.prod(conv.y_shape) / conv.y_shape[conv.windows.channel_axis]
    limits = {"the variance": _VARIANCE_TOLERANCE + 2 * rounding / math.sqrt(rows)}
    faults = [
        f"{name} differs from the two ops' by {error:.1e}"
        for name, error in errors.items()
        if not error <= limits.get(name, rounding)
    ]
    return "; ".join(faults) or None


def differences(site: Site, seed: Array) -> dict[str, Array]:
    """Return how far each of the fold's results is from that of the two ops, as a share of it."""
    arrays, g = lax.optimization_barrier(_arguments(site, seed))
    if site.activation:
        # Rounding decides on which side of a kink an element falls, and one can outweigh the rest.
        with using(DEFAULTS["xla-unfolded"]):
            z = widen(_layer(site, None, arrays)[0])
        below, above = (site.activation.pull_back(jnp.ones_like(z), z + d) for d in (-0.1, 0.1))
        g = jnp.where(jnp.abs(above - below) < 0.3, g, 0)

    def results(setting: str, arrays: Any, g: Array) -> dict[str, Any]:
        with using(DEFAULTS[setting]):
            layer = functools.partial(_layer, site, site.activation)
            y, pullback, variances = jax.vjp(layer, arrays, has_aux=True)
            grads = {f"d{name}": grad for name, grad in pullback(g)[0].items()}
        return {"y": [y], "the variance": variances, **grads}

    # In half precision, the two ops' own dw is far off for a large batch. So they get float32.
    exact = arrays | {"w": [rounded(w, site.dtype) for w in arrays["w"]]}
    folded = results("xla-folded", arrays, g)
    unfolded = results("xla-unfolded", *jax.tree.map(widen, (exact, g)))
    return {
        name: jnp.stack(
            list(map(_worst if name == "the variance" else error_in_norm, folded[name], wanted))
        ).max()
        for name, wanted in unfolded.items()
        if wanted
    }


def _arguments(site: Site, seed: Array) -> tuple[dict[str, list[Array]], Array]:
    """Return the layer's arrays and a gradient. x is positive, so that truncation would add up."""

    def draw(name: str, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
        return noise(seed, name, shape, dtype) / 2

    shape = site.convolutions[0].y_shape
    arrays: dict[str, list[Array]] = {"x": [], "w": [], "scale": [], "bias": []}
    for i, conv in enumerate(site.convolutions):
        outputs = shape[conv.windows.channel_axis]
        size = 2.0 ** round(math.log2(outputs / math.prod(conv.w_shape)) / 2)
        arrays["x"].append(jnp.abs(draw(f"x{i}", conv.x_shape, site.dtype)))
        arrays["w"].append(draw(f"w{i}", conv.w_shape) * size)
        arrays["scale"].append(1 + draw(f"scale{i}", (outputs,)) / 8)
        arrays["bias"].append(draw(f"bias{i}", (outputs,)) / 2)
    arrays["residual"] = [draw("residual", shape, site.dtype)] if site.has_residual else []
    # Small, or a sum over the pixels would overflow float16.
    return arrays, draw("g", shape, site.dtype) / 16


def _layer(
    site: Site, activation: Any, arrays: dict[str, list[Array]]
) -> tuple[Array, list[Array]]:
    """Return y and the batch's variances."""
    layers = []
    for i, conv in enumerate(site.convolutions):
        x, w, scale, bias = (arrays[name][i] for name in ("x", "w", "scale", "bias"))
        y = jax.ShapeDtypeStruct(conv.y_shape, x.dtype)
        options: Any = {"training": site.training, "channel_axis": conv.windows.channel_axis}
        stats = RunningStats.init(scale.size)
        norm = NormArguments.checked(
            OP, y, scale, bias, stats, decay=0, implementation="xla", **options
        )
        mode = dataclasses.replace(norm.mode, activation=None if i else activation)
        layers.append(ConvBN(x, w, conv, norm._replace(mode=mode), current_default.value))
    if len(layers) == 1:
        result, *all_stats = running.apply(layers[0], *arrays["residual"])
    else:
        result, *all_stats = running.with_shortcut(*layers)
    assert isinstance(result, Array)
    return result, [stats.var for stats in all_stats]


def error_in_norm(got: Array, want: Array) -> Array:
    return jnp.sqrt(jnp.square(widen(got) - widen(want)).sum() / jnp.square(widen(want)).sum())


def _worst(got: Array, want: Array) -> Array:
    return jnp.abs(got / want - 1).max()
