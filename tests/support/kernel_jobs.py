"""What kernels and fused functions compile to for an H100. Each job has a process of its own."""

import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import ShapeDtypeStruct
from jax.sharding import AxisType

import jaxops
from benchmarks.measuring import offline, traffic
from benchmarks.workloads import forward_and_backward
from tests.support.formula_checks import LOSSES
from tests.support.offline_jobs import kernel_count
from tests.support.sharded_kernels import SHARDINGS, sharded_step


def _half(*shape):
    return ShapeDtypeStruct(shape, "bfloat16")


def _cost(function, args, default):
    """Return the kernels, the bytes and the scratch memory of a value and its gradients."""
    floats = [a for a in args if a.dtype == "bfloat16"]

    def both(g, *args):
        return forward_and_backward(lambda *a: function(*a, *args[len(a) :]))(
            g, *args[: len(floats)]
        )

    with jaxops.default_implementation(default):
        compiled = offline.compile_for("h100", both, jax.eval_shape(function, *args), *args)
    return (
        kernel_count(compiled),
        traffic.traffic(compiled),
        compiled.memory_analysis().temp_size_in_bytes,
    )


def scratch_of_sums():
    """Gradients that are summed over other axes than the rows, as kernels and through XLA."""
    calls = {
        "vmap of a norm": (jax.vmap(jaxops.rms_norm, (0, None)), _half(262144, 64), _half(64)),
        "shared bias": (
            jaxops.fuse(lambda x, bias: jax.nn.softmax(x + bias)),
            *(_half(8, 12, 512, 512), _half(1, 12, 512, 512)),
        ),
        "gain for two rows": (
            jaxops.fuse(lambda x, gain: jaxops.rms_norm(x, None) * gain),
            *(_half(16384, 2, 512), _half(16384, 1, 512)),
        ),
    }
    return {
        name: [_cost(function, args, default) for default in ("pallas", "xla")]
        for name, (function, *args) in calls.items()
    }


def _modulation(x, shift, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-6) * (1 + gain) + shift


def _residual_norm(x, skip, gain):
    total = x + skip
    wide = total.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)
    return total, normed.astype(x.dtype) * gain


def fused_beside_unfused():
    x, logits = _half(64, 256, 1152), (_half(4096, 32000), ShapeDtypeStruct((4096,), "int32"))
    calls = {
        "cross-entropy": (optax.softmax_cross_entropy_with_integer_labels, *logits),
        "in float32": (lambda z, y: LOSSES["optax"](z.astype("float32"), y), *logits),
        "focal loss": (LOSSES["focal"], *logits),
        "modulation": (_modulation, x, *[_half(64, 1, 1152)] * 2),
        "modulation alone": (lambda x, a, b: x * (1 + a) + b, x, *[_half(64, 1, 1152)] * 2),
        "residual norm": (_residual_norm, x, x, _half(1, 1, 1152)),
        "softmax": (jax.nn.softmax, x),
        "bias and GELU": (lambda x, bias: jax.nn.gelu(x + bias), x, _half(1, 1, 1152)),
        "norm and GELU": (lambda x: jaxops.gelu(jaxops.layer_norm(x, None, None)), x),
        "add and layer norm": (lambda x, skip: jaxops.layer_norm(x + skip, None, None), x, x),
        "standardize": (jax.nn.standardize, x),
        "cosine": (
            lambda a, b: (a * b).sum(-1) / jnp.sqrt((a * a).sum(-1) * (b * b).sum(-1)),
            x,
            x,
        ),
        "SwiGLU": (lambda a, b: jax.nn.silu(a) * b, x, x),
    }
    return {
        name: [
            _cost(function, args, "xla"),
            *(_cost(jaxops.fuse(function), args, way) for way in ("auto", "pallas-large")),
        ]
        for name, (function, *args) in calls.items()
    }


def at_the_limits():
    """Return the kernels of calls on more than 2**31 elements, and of long formulas."""

    def long(steps):
        def formula(x):
            for i in range(steps // 5):
                x = x * (1 + i / 64) + jnp.where(x > i, 0.5, x)
            return x - x.mean(-1, keepdims=True)

        return jaxops.fuse(formula)

    calls = {
        "loss": (
            jaxops.fuse(LOSSES["optax"]),
            _half(8192, 262144),
            ShapeDtypeStruct((8192,), "int32"),
        ),
        "relu": (jaxops.relu, _half(2**23 + 16, 256)),
        "500 steps": (long(500), _half(2048, 8192)),
    }
    return {name: _cost(function, args, "pallas")[0] for name, (function, *args) in calls.items()}


def on_four_cards():
    """Return each sharded step's kernels, and the size of the largest array that it moves."""
    found = {}
    for kind in (AxisType.Auto, AxisType.Explicit):
        devices = np.reshape(offline.devices("h100", 4), (2, 2))
        mesh = jax.sharding.Mesh(devices, ("data", "model"), axis_types=(kind,) * 2)
        for name in SHARDINGS:
            step, args = sharded_step(name, mesh, (64, 64, 256))
            with jax.set_mesh(mesh), jaxops.default_implementation("pallas"):
                lowered = step.trace(*args).lower(lowering_platforms=("cuda",))
                compiled = lowered.compile(offline.OPTIONS)
            moves = re.findall(
                r"= (.*) (?:all-[a-z-]+|collective-permute\S*)\(", compiled.as_text()
            )
            shapes = re.findall(r"\[([\d,]+)\]", " ".join(moves))
            largest = max((int(np.prod(json.loads(f"[{shape}]"))) for shape in shapes), default=0)
            found[f"{kind.name} {name}"] = kernel_count(compiled), largest
    return found


if __name__ == "__main__":
    offline.devices("h100")
    offline.OPTIONS |= offline.ONLY_TO_COUNT
    print(json.dumps(globals()[sys.argv[1]]()))
