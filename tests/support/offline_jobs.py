"""Compilations for a GPU that is not there. Each runs in its own process: see `test_offline.py`."""

import functools
import itertools
import json
import math
import re
import sys

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

import jaxops
from benchmarks import workloads
from benchmarks.measuring import offline, traffic
from jaxops._ops.int8_convolution import calibrated_conv2d


def kernel_count(compiled):
    return compiled.as_text().count('custom_call_target="mosaic_gpu')


def transformed_kernels():
    tanh = functools.partial(jaxops.tanh, implementation="pallas")
    norm = workloads.batch_norm((8, 1000, 3), "bfloat16", "pallas", residual=True)

    def count(function, *shapes):
        args = [ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
        return kernel_count(offline.compile_for("h100", function, *args))

    both = workloads.forward_and_backward
    odd = [(5, *a.shape) for a in norm.args]
    return {
        "nested vmap": count(both(jax.vmap(jax.vmap(tanh))), *[(4, 65536, 64)] * 2),
        "vmap past int32": count(jax.vmap(tanh), (4, 2**30)),
        "vmap of odd sizes": count(jax.vmap(norm.function), *odd),
        "checkpoint": count(both(jax.checkpoint(tanh)), *[(129,)] * 2),
    }


def example_step():
    import network
    from data_parallel import Learner, make_mesh, make_step

    mesh, optimizer = make_mesh(offline.devices("h100")), network.make_optimizer(100)
    learner = jax.eval_shape(
        lambda: Learner.init(network.build(jax.random.key(0), (28, 28, 1), 10, "pallas"), optimizer)
    )
    batch = (ShapeDtypeStruct((128, 28, 28, 1), jnp.float32), ShapeDtypeStruct((128,), jnp.int32))
    args = offline.placed((learner, *batch), jax.NamedSharding(mesh, jax.P()))
    return kernel_count(make_step(optimizer, mesh).lower(*args).compile(offline.OPTIONS))


def four_gpus():
    from tests.support.sharded_steps import MODES, mesh_for, sharded_step, small_model

    devices, found = offline.devices("h100", 4), {}
    for mode, implementation in [*((mode, None) for mode in MODES), ("shard_map", "pallas")]:
        model, mesh = small_model(implementation), mesh_for(mode, devices)
        batch = (
            ShapeDtypeStruct((256, 32, 32, 3), jnp.float32),
            ShapeDtypeStruct((256,), jnp.int32),
        )
        args = (model, model.init_state(), *batch)
        function, shardings = sharded_step(mode, mesh)
        with jax.set_mesh(mesh):
            traced = function.trace(*map(offline.placed, args, shardings))
            compiled = traced.lower(lowering_platforms=("cuda",)).compile(offline.OPTIONS)
        collectives = set(
            re.findall(r" (all-gather|all-reduce|all-to-all)[-a-z]*\(", compiled.as_text())
        )
        found[f"{mode} {implementation}"] = [sorted(collectives), kernel_count(compiled) > 0]
    return found


def op_passes():
    from benchmarks.suites import bytes_moved

    wanted = [("batch norm + ReLU", "xla")]
    return {
        str(shape): {
            f"{name} {i}": bytes_moved.passes(work)
            for name, works in bytes_moved.op_works(shape).items()
            for i, work in works.items()
            if i == "pallas" or (name, i) in wanted
        }
        for shape in bytes_moved.SHAPES
    }


def biased_convolution_passes():
    from benchmarks.suites import bytes_moved

    x, w, bias = (
        ShapeDtypeStruct(s, "bfloat16") for s in [(256, 56, 56, 64), (3, 3, 64, 64), (64,)]
    )
    function = workloads.forward_and_backward(functools.partial(jaxops.conv2d, padding=1))
    return bytes_moved.passes(workloads.Work(function, (x, x, w, bias)))


def narrow_launches():
    from benchmarks.suites import bytes_moved

    return [list(bytes_moved.narrow_launches(n).values()) for n in ("flax", "xla", "pallas")]


def norm_passes(name, implementation, *shape):
    from benchmarks.suites import norms

    return norms.passes(workloads.per_example_norm(name, shape, "bfloat16", implementation))


def passes_of_the_norms():
    from benchmarks.suites import norms

    def both(name):
        ways = ["xla", "pallas"][: 1 + (name in workloads.ROW_NORMS)]
        return [norm_passes(name, way, *norms.COUNTED) for way in ways]

    return {name: both(name) for name in workloads.NORMS}


def formulas_over_their_floors():
    """The floor reads each operand and writes each result once, in each of the two passes."""
    from benchmarks.suites import norms
    from tests.support.formula_checks import modulated

    def over(floor, function, shape, *others):
        fused = jaxops.fuse(function, implementation="pallas")
        args = [ShapeDtypeStruct(s, "bfloat16") for s in (shape, *others)]
        both = workloads.forward_and_backward(fused)
        return norms.passes(workloads.Work(both, (jax.eval_shape(fused, *args), *args))) / floor

    def of_own_sum(x, skip, *others):
        return modulated.__wrapped__(x, jax.lax.stop_gradient(skip), *others)

    x, by_example, by_row = (64, 1024, 1152), (64, 1, 1152), (64, 1024, 1)
    return {
        # The skip's gradient is written too, as zeros.
        "modulate": over(9, of_own_sum, x, x, by_example, by_example),
        "softmax": over(5, lambda x, heat: jax.nn.softmax(x * heat), x, by_row),
        "glu": over(8, jaxops.glu, x, x),
        "16 channels": norm_passes("layer norm", "pallas", 2**20, 16) / 5,
        "8,192 channels": norm_passes("layer norm", "pallas", 32768, 8192) / 5,
    }


def convnext_counts(implementation):
    from benchmarks.suites import convnext

    return convnext.cost(implementation)


def network_counts(network, job, implementation):
    from benchmarks.suites import steps

    return steps.cells(steps.cost("h100", network, job, implementation), None)


def layer_counts(kind, ways, cards, direction):
    """Return each layer's count as plain `lax`, and in these ways."""
    from benchmarks.suites.gpu_layers import LAYERS, count

    settings = (int(cards), "bfloat16", direction == "with gradients")
    return {
        name: [count(layer, way, *settings) for way in ("plain", *ways.split())]
        for name, layer in LAYERS.items()
        if type(layer).__name__ == kind
    }


def one_layer(card, dtype, mode):
    """Return the launches that write a layer's whole output, and the pieces of its covariance."""
    x, w = ShapeDtypeStruct((64, 28, 28, 64), dtype), ShapeDtypeStruct((1, 1, 64, 256), "float32")

    def layer(x, w, one, residual):
        options = {"training": mode == "training", "activation": "relu", "residual": residual}
        return jaxops.conv_batch_norm(x, w, one, one, (one, one), **options)

    one, y = ShapeDtypeStruct((256,), "float32"), ShapeDtypeStruct((64, 28, 28, 256), dtype)
    compiled = offline.compile_for(card, layer, x, w, one, y)
    wide = [launch.kind for launch in traffic.launches(compiled) if launch.written >= 2 * y.size]
    grams = re.findall(r"f32\[([\d,]+),72,72\]", compiled.as_text())
    return wide, max((math.prod(map(int, sizes.split(","))) for sizes in grams), default=0)


def layers_on(card):
    calls = itertools.product(("bfloat16", "float16"), ("training", "evaluation"))
    return {" ".join(call): one_layer(card, *call) for call in calls}


def int8_layers(card):
    """Return whether each layer multiplies in int8, and its bytes over those of float16."""

    def compiled(x, weight):
        def layer(x, weight):
            if isinstance(weight, jaxops.Calibrated):  # As in a model, which looks for NaNs once.
                return calibrated_conv2d(x, weight, None, stride=1, padding=1, groups=1)
            return jaxops.nn.Conv2d(weight, padding=1).apply(x)

        return offline.compile_for(card, layer, x, weight)

    w, found = ShapeDtypeStruct((3, 3, 512, 512), "float16"), []
    small = jax.eval_shape(
        lambda w: jaxops.Calibrated.of(jaxops.quantize(w, (0, 1, 2)), w[0, 0, 0, :2]), w
    )
    for batch, dtype in (23, "float16"), (11, "float32"), (24, "float16"):
        ours = compiled(ShapeDtypeStruct((batch, 7, 7, 512), dtype), small)
        half = compiled(ShapeDtypeStruct((batch, 7, 7, 512), "float16"), w)
        (conv,) = (launch for launch in traffic.launches(ours) if "cudnn" in launch.kind)
        has_products = conv.read < 2 * w.size  # Less than the weights alone take in float16.
        found.append((has_products, traffic.traffic(ours) / traffic.traffic(half)))
    return found


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    offline.devices("h100")
    offline.OPTIONS |= offline.ONLY_TO_COUNT
    print(json.dumps(globals()[job](*arguments)))
