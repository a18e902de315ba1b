"""Executing the notebook's compiled kernels: `python -m tests.support.ptx.notebook_job CARD`."""

import json
import sys
from types import SimpleNamespace

import jax
import numpy as np

import jaxops
from benchmarks.measuring import offline
from tests.support.basics import x64
from tests.support.notebook import run_cells
from tests.support.offline_jobs import kernel_count
from tests.support.ptx.emulation import emulate
from tests.support.ptx.jobs import QUICKLY
from tests.support.reference import f64, relative_error


def largest_error(ours, exact, args):
    got = jax.jit(ours, compiler_options=QUICKLY)(*args)
    with x64():
        want = jax.jit(exact)(*jax.tree.map(lambda a: f64(a) if a.dtype == "float32" else a, args))
    return max(map(relative_error, jax.tree.leaves(got), jax.tree.leaves(want)))


def main(card):
    offline.devices(card)
    notebook = SimpleNamespace(**run_cells("setup", "conv-net", "formula"))
    params, x, labels = notebook.conv_net_arguments(1, 4, 8, 64)
    args = (params, np.float32(x), np.int32(labels))
    plain, step = (
        jax.value_and_grad(loss)
        for loss in (notebook.conv_net_loss, jaxops.accelerate(notebook.conv_net_loss))
    )
    kernel = jaxops.fuse(notebook.gated_norm, implementation="interpret")
    formulas = map(notebook.with_gradients, (kernel, notebook.gated_norm))
    report, errors = {}, {}
    with emulate(card) as emulator:
        emulator.sloppy = card == "t4"
        with jaxops.default_implementation("interpret"):
            errors["step"] = largest_error(step, plain, args)
        report["launches in a step"] = len(emulator.launched)
        emulator.launched.clear()
        operands = [*map(np.float32, notebook.formula_arguments(37, 256))]
        errors["formula"] = largest_error(*formulas, operands)
        report["launches of the formula"] = len(emulator.launched)
    with jaxops.default_implementation("pallas"):
        report["kernels in the step"] = kernel_count(offline.compile_for(card, step, *args))
    return report | {"errors": errors}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1]), indent=1))
