"""All that is done for one card, as JSON: `python -m tests.support.ptx.jobs CARD [PATTERN]`.

`PATTERN` picks cases by their labels, for trying a few by hand.
"""

import functools
import json
import logging
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks.measuring import offline
from jaxops._kernels.mosaic.primitives import NATIVE
from jaxops._ops.activation_lookup import lookup
from tests.support.forced_fold import forced_fold
from tests.support.ptx import cases
from tests.support.ptx.emulation import emulate

EXECUTED = ("h100", "t4")
# Only the kernels are on trial, and optimising the CPU code around them is slow.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_ACCESS = r"\b(ld|st)(?!\.shared|\.param|\.local)[.\w]*?(?:\.v(\d))?\.[a-z]+(\d+)\s"


def label(case):
    return " ".join(map(str, [case.func.__name__, *case.args, *case.keywords.items()]))


def complaint(run):
    """Return what is wrong, or `None`. Under jit, JAX wraps a `Fault` in an error of its own."""
    try:
        run()
    except Exception as error:
        lines = str(error).strip().splitlines() or [repr(error)]
        return next((line for line in lines if re.search("(Fault|Unsupported):", line)), lines[0])
    return None


def runner(check):
    function = jax.jit(check.function, compiler_options=QUICKLY)
    return lambda: check.verify(jax.device_get(function(*check.args)))


def execute_cases(emulator, chosen):
    complaints = {}
    for case in chosen:
        emulator.launched.clear()
        said = complaint(runner(case()))
        complaints[label(case)] = said or (None if emulator.launched else "no kernel ran")
    return complaints


def plant_faults(emulator):
    run, complaints = runner(cases.WITH_FAULTS()), []
    for old, new, _ in cases.FAULTS:
        emulator.edit = functools.partial(re.sub, old, new)
        complaints.append(complaint(run))
    emulator.edit = functools.partial(re.sub, r"bar\.sync.*", "")
    unordered = complaint(runner(cases.WITH_SHARED_MEMORY()))
    emulator.edit = str
    return {"planted": complaints, "sound": complaint(run), "without barriers": unordered}


def train(emulator, steps=6):
    """Return the losses of the example network on real digits, through XLA and the kernels."""
    import optax
    from sklearn.datasets import load_digits

    import network

    digits = load_digits()
    images = np.float32(digits.images[: 32 * steps] / 16).reshape(steps, 32, 8, 8, 1)
    labels = np.int32(digits.target[: 32 * steps]).reshape(steps, 32)
    optimizer = optax.sgd(0.1, momentum=0.9)

    def loss_of(model, state, x, y):
        logits, state = model(x, state, training=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), state

    def step(carry, batch):
        model, state, moments = carry
        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(model, state, *batch)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(model, updates), state, moments), loss

    @functools.partial(jax.jit, compiler_options=QUICKLY)
    def losses(model):
        start = (model, model.init_state(), optimizer.init(model))
        return jax.lax.scan(step, start, (images, labels))[1]

    model = jax.jit(
        lambda: network.build(jax.random.key(0), (8, 8, 1), 10), compiler_options=QUICKLY
    )()
    found = {}
    emulator.launched.clear()
    for name in ("xla", "interpret"):
        with jaxops.default_implementation(name):
            found[name] = losses(model).tolist()
    return found | {"launches in a step": len(emulator.launched) / steps}


def compile_every_primitive():
    """Whatever passes for having no obstacle must compile."""

    def activation(z):
        a, b = z > 0, jnp.isfinite(z)
        flags = [a & b, a | b, a ^ b, ~a, z == 1, z != 2, z < 3, z <= 4, z >= 5]
        unary = [lax.neg, lax.abs, lax.square, lax.sqrt, lax.rsqrt, lax.exp, lax.exp2, lax.log]
        unary += [lax.logistic, lax.tanh, lax.sin, lax.cos, lax.sign, lax.log1p, lax.expm1]
        unary += [lax.erf, lax.erfc, lax.round, jnp.round, lax.floor, lax.ceil, lambda z: z**1.5]
        others = [z**-2, 1 / z - z, lax.clamp(0.0, z, 1.0), jnp.clip(z, 2, 3), z.astype(int)]
        return sum([*(jnp.where(f, z, 1) for f in flags), *(f(z) for f in unary), *others])

    row = lookup("activation", activation)
    used = {step.primitive.name for f in (row.value, row.slope) for step in f.programs[0].steps}
    assert used >= NATIVE, f"not tried: {NATIVE - used}"
    op = functools.partial(
        jaxops.bias_activation, activation=activation, implementation="interpret"
    )
    jax.jit(jax.grad(lambda x: op(x, x[0]).sum())).lower(np.ones((1, 8), "float32"))


def describe(kernel):
    accesses = re.findall(_ACCESS, kernel.ptx)
    return {
        "target": re.search(r"\.target sm_(\d+)", kernel.ptx)[1],
        "registers": kernel.registers,
        "along rows": "shfl.sync.bfly" in kernel.ptx,
        "spilled bytes": kernel.spilled_bytes,
        "atomics": bool(re.search(r"\b(atom|red)\.", kernel.ptx)),
        "access bytes": sorted({(k, int(n or 1) * int(bits) // 8) for k, n, bits in accesses}),
        "dtypes": sorted(kernel.dtypes),
    }


def only_compile(card):
    """Return the kernels that every card gets, without executing them."""
    offline.devices(card)
    with emulate(card) as emulator, forced_fold("interpret"):
        for check in (case() for case in cases.to_compile(0)):
            jax.jit(check.function).lower(*check.args)
    return {kernel.name: describe(kernel) for kernel in emulator.compiled}


def main(card, pattern=""):
    offline.devices(card)
    np.seterr(all="ignore")
    logging.getLogger("jax").setLevel(logging.CRITICAL)  # It repeats each Fault at length.
    turn = [*EXECUTED, *(name for name in offline.CARDS if name not in EXECUTED)].index(card)
    chosen = (cases.to_execute if card in EXECUTED else cases.to_compile)(turn)
    chosen, report = [case for case in chosen if re.search(pattern, label(case))], {}
    # It plans as "pallas-folded" does, which would give way to XLA in a program for the CPU.
    with emulate(card) as emulator, forced_fold("interpret"):
        if card not in EXECUTED:
            for check in (case() for case in chosen):
                jax.jit(check.function).lower(*check.args)
        else:
            emulator.sloppy = card == "t4"
            report["cases"] = execute_cases(emulator, chosen)
            if re.search(pattern, "faults"):
                report["faults"] = plant_faults(emulator)
        if card == "h100" and re.search(pattern, "training"):
            report["training"] = train(emulator)
        if card == "h100" and re.search(pattern, "blocks"):
            check = cases.batch_norm("relu", cases.THREE_MB, cases.F32, "residual")
            known = len(emulator.compiled)
            jax.jit(check.function).lower(*check.args)
            check = cases.norm("layer_norm", (2000, 768), cases.BF16)
            jax.jit(check.function).lower(*check.args)
            report["blocks for 3 MB"] = [kernel.blocks for kernel in emulator.compiled[known:]]
            report["a norm's accesses"] = describe(emulator.compiled[-1])["access bytes"]
        report["kernels"] = {kernel.name: describe(kernel) for kernel in emulator.compiled}
        if re.search(pattern, "primitives"):
            report["primitives"] = complaint(compile_every_primitive)
    return report


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:]), indent=1))
