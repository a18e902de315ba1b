"""All that is done for one card, as JSON: `python -m tests.support.ptx.jobs CARD [PATTERN]`.

`PATTERN` picks cases by their labels, for trying a few by hand.
"""

import functools
import itertools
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
from jaxops._kernels.kernel import kernels_in
from jaxops._kernels.mosaic.primitives import NATIVE, STORED, SUBSTITUTES, missing_primitive
from jaxops._kernels.program import REDUCTIONS, Input, Program, Step
from tests.support.forced_fold import forced_fold
from tests.support.ptx import cases
from tests.support.ptx.emulation import emulate
from tests.support.ptx.large_calls import LARGE_CALLS
from tests.support.ptx.memory import Probe
from tests.support.ptx.occupancy import occupancy
from tests.support.ptx.random_formulas import PARTS, random_formula
from tests.support.ptx.threads import execute

EXECUTED = ("h100", "t4")
# Only the kernels are on trial, and optimising the CPU code around them is slow.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_STORE = r"\bst(?!\.shared|\.param|\.local)[.\w]*?(?:\.v(\d))?\.[a-z]+(\d+)\s"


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


def untried_by_the_random_formulas():
    """Return the primitives and conversions that kernels accept, and that one round leaves out."""
    tried = set()
    for check in map(random_formula, range(PARTS)):
        (kernel,) = kernels_in(jax.make_jaxpr(check.function)(*check.args))
        nodes = kernel.program.nodes
        dtypes = [
            kernel.operands[n.position].dtype if isinstance(n, Input) else n.dtype for n in nodes
        ]
        tried |= {step.primitive.name for step in kernel.program.steps}
        tried |= {
            (dtypes[s.operands[0]].name, s.dtype.name)
            for s in kernel.program.steps
            if s.is_conversion
        }

    def is_accepted(old, new):
        step = Step(lax.convert_element_type_p, (0,), (), jnp.dtype(new))
        return not missing_primitive(Program((Input(0), step), (1,)), [jnp.dtype(old)])

    conversions = {pair for pair in itertools.permutations(STORED, 2) if is_accepted(*pair)}
    names = {name for name in {*NATIVE, *SUBSTITUTES, *REDUCTIONS} if hasattr(lax, f"{name}_p")}
    return sorted(map(str, (names | conversions) - tried))


def reach_in_huge_arrays(emulator):
    """Return how far the last block gets into arrays whose offsets do not fit in 32 bits."""
    x, found = jax.ShapeDtypeStruct((2**22, 4096), "bfloat16"), []
    for op in (jaxops.tanh, lambda x: jaxops.fuse(jax.nn.softmax)(x)):
        jax.jit(op).lower(x)
        kernel = emulator.compiled[-1]
        probes = list(map(Probe, emulator.sizes[kernel.name]))
        execute(kernel, probes, sloppy=False, start=kernel.blocks - 1)
        found += [probe.reach / probe.size for probe in probes]
    return found


def describe(kernel):
    stores = re.findall(_STORE, kernel.ptx)
    return {
        "target": re.search(r"\.target sm_(\d+)", kernel.ptx)[1],
        "registers": kernel.registers,
        "spilled bytes": kernel.spilled_bytes,
        "atomics": bool(re.search(r"\b(atom|red)\.", kernel.ptx)),
        "widest store": max(int(n or 1) * int(bits) // 8 for n, bits in stores),
    }


def on_a_newer_jax():
    """Compile every card's kernels for an H100, and execute the users' formulas."""
    offline.devices("h100")
    np.seterr(all="ignore")
    with emulate("h100") as emulator, forced_fold("interpret"):
        for check in (case() for case in cases.to_compile(0)):
            jax.jit(check.function).lower(*check.args)
        kernels = {kernel.name: describe(kernel) for kernel in emulator.compiled}
        complaints = execute_cases(emulator, cases.of_users(2))
        return {
            "kernels": kernels,
            "cases": complaints,
            "untried": untried_by_the_random_formulas(),
        }


def occupancies():
    """Return how full each kernel of the large calls keeps an H100."""
    offline.devices("h100")
    found = {}
    with emulate("h100", sass=True) as emulator, jaxops.default_implementation("interpret"):
        for call in LARGE_CALLS:
            function, args = call()
            emulator.compiled.clear()
            jax.jit(function).lower(*args)
            for kernel in emulator.compiled:
                sizes = emulator.sizes[kernel.name]
                filled = occupancy(kernel, sizes, large=max(sizes) // 4)._asdict()
                found[f"{kernel.name} of {call.args}"] = filled | describe(kernel)
    return found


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
        report["kernels"] = {kernel.name: describe(kernel) for kernel in emulator.compiled}
        if card == "h100" and re.search(pattern, "primitives"):
            report["untried"] = untried_by_the_random_formulas()
            report["reach"] = reach_in_huge_arrays(emulator)
    return report


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:]), indent=1))
