"""Executing the notebook's compiled kernels: `python -m tests.support.ptx.notebook_job CARD`."""

import json
import sys
from types import SimpleNamespace

import jax
import numpy as np
from jax import lax

import jaxops
from benchmarks import workloads
from benchmarks.measuring import offline
from tests.support.basics import x64
from tests.support.notebook import run_cells
from tests.support.offline_jobs import kernel_count
from tests.support.ptx.emulation import emulate
from tests.support.ptx.jobs import QUICKLY
from tests.support.reference import f64, relative_error

STEPS = 3


def plain_loss(weights, x, y):
    """The notebook's network, without jaxops."""
    w, scale, bias, hidden, hidden_bias, head, head_bias = weights
    h = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    h = jax.nn.relu(scale * (h - h.mean((0, 1, 2))) * lax.rsqrt(h.var((0, 1, 2)) + 1e-5) + bias)
    h = lax.reduce_window(h, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    logits = jax.nn.relu(h.reshape(len(h), -1) @ hidden + hidden_bias) @ head + head_bias
    return -jax.nn.log_softmax(logits)[np.arange(len(y)), y].mean()


def batches(notebook):
    size = notebook.BATCH
    for start in range(0, STEPS * size, size):
        yield notebook.images[start : start + size], notebook.labels[start : start + size]


def training_errors(notebook):
    """Compare each step's loss, and Adam's mean of the gradients, from the same weights."""
    step, exact = (
        jax.jit(function, compiler_options=QUICKLY)
        for function in (notebook.step, jax.value_and_grad(plain_loss))
    )
    model, state, moments = notebook.model, notebook.state, notebook.opt_state
    errors, means = {}, [0] * len(jax.tree.leaves(model))
    for number, (x, y) in enumerate(batches(notebook)):
        with x64():
            want, grads = jax.device_get(exact([*map(f64, jax.tree.leaves(model))], f64(x), y))
        means = [0.9 * mean + 0.1 * grad for mean, grad in zip(means, grads, strict=True)]
        with jaxops.default_implementation("interpret"):
            model, state, moments, loss = step(model, state, moments, x, y)
        errors[f"loss {number}"] = relative_error(loss, want)
        errors[f"gradients {number}"] = max(
            map(relative_error, jax.tree.leaves(moments[0].mu), means)
        )
    return errors


def formula_error(notebook):
    args = [notebook.noise(seed, shape) for seed, shape in enumerate([(37, 256)] * 3 + [256])]
    kernel = jaxops.fuse(notebook.gated_norm, implementation="interpret")
    got = jax.jit(workloads.forward_and_backward(kernel), compiler_options=QUICKLY)(*args)
    with x64():
        want = jax.jit(workloads.forward_and_backward(notebook.gated_norm))(*map(f64, args))
    return max(map(relative_error, jax.tree.leaves(got), jax.tree.leaves(want)))


def main(card):
    offline.devices(card)
    notebook, report = SimpleNamespace(**run_cells("setup", "step", "formula")), {}
    with emulate(card) as emulator:
        emulator.sloppy = card == "t4"
        report["errors"] = training_errors(notebook)
        report["launches in a step"] = len(emulator.launched) / STEPS
        emulator.launched.clear()
        report["errors"]["formula"] = formula_error(notebook)
        report["launches of the formula"] = len(emulator.launched)
    args = (notebook.model, notebook.state, notebook.opt_state, *next(batches(notebook)))
    with jaxops.default_implementation("pallas"):
        report["kernels in the step"] = kernel_count(
            offline.compile_for(card, notebook.step, *args)
        )
    return report


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1]), indent=1))
