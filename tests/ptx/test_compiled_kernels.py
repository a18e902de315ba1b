"""The kernels as machine code, for GPUs that are not there. Each card takes one process."""

import functools
import importlib.util
import json
import os
import re

import numpy as np
import pytest
from support import ROOT, run_python

from benchmarks.offline import CARDS
from ptx.cases import FAULTS, NAMES
from ptx.jobs import EXECUTED

HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))

pytestmark = [
    pytest.mark.kernel,
    pytest.mark.slow,
    pytest.mark.skipif(
        not HAS_PLUGIN and not os.environ.get("JAXOPS_REQUIRE_CUDA_PLUGIN"),
        reason="needs JAX's CUDA plugin: see docs/compatibility.md",
    ),
]


@functools.cache
def report(card):
    path = os.pathsep.join(str(ROOT / folder) for folder in ("", "examples", "tests"))
    return json.loads(run_python("-m", "ptx.jobs", card, PYTHONPATH=path, JAX_PLATFORMS="cpu"))


@pytest.mark.parametrize("card", EXECUTED)
def test_the_compiled_code_matches_float64(card):
    complaints = report(card)["cases"]
    assert len(complaints) > 3 * len(NAMES)
    assert any("folded" in name for name in report(card)["kernels"])
    assert {case: said for case, said in complaints.items() if said} == {}


@pytest.mark.parametrize("card", EXECUTED)
def test_faults_planted_in_the_compiled_code_are_caught(card):
    faults = report(card)["faults"]
    assert faults["sound"] is None
    for (old, _, wanted), said in zip(FAULTS, faults["planted"], strict=True):
        assert re.search(wanted, said or "nothing"), old


def test_training_through_the_compiled_code_follows_xla():
    training = report("h100")["training"]
    # Four sweeps for each of three batch norms, and two for the hidden layer.
    assert training["launches in a step"] == 14
    np.testing.assert_allclose(training["interpret"], training["xla"], rtol=1e-4)
    assert training["interpret"][-1] < 0.8 * training["interpret"][0]


@pytest.mark.parametrize("card", CARDS)
def test_a_function_may_use_every_primitive_that_is_said_to_lower(card):
    assert report(card)["primitives"] is None


def test_three_megabytes_fill_an_h100():
    blocks = report("h100")["blocks for 3 MB"]
    assert len(blocks) >= 4 and min(blocks) >= CARDS["h100"].multiprocessors


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_has_few_registers_wide_accesses_and_no_spills_or_atomics(card):
    kernels = report(card)["kernels"]
    assert len(kernels) > 4 * len(NAMES)
    for name, kernel in kernels.items():
        assert kernel["target"] == f"{CARDS[card].major}{CARDS[card].minor}"
        assert kernel["registers"] <= 128, name
        assert kernel["spilled bytes"] == 0 and not kernel["atomics"], name
        accesses = {tuple(access) for access in kernel["access bytes"]}
        narrow = {(kind, size) for kind, size in accesses if size < 16}
        if "uint8" in kernel["dtypes"]:  # A thread's eight words of packed booleans.
            narrow -= {("ld", 8), ("st", 8)}
        if "scale_factor" in name:  # One scale serves a whole row, and is loaded alone.
            narrow -= {("ld", 2), ("ld", 4)}
        assert not narrow and any(kind == "ld" and size >= 16 for kind, size in accesses), name
