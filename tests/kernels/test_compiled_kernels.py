"""The kernels as machine code, for GPUs that are not there. Each card takes one process."""

import json
import os
import re

import jax
import numpy as np
import pytest

from benchmarks.measuring.offline import CARDS
from tests.support.basics import ROOT, run_python
from tests.support.ptx.cases import FAULTS, NAMES
from tests.support.ptx.jobs import EXECUTED

pytestmark = [pytest.mark.kernel, pytest.mark.cuda_plugin, pytest.mark.slow]


def printed_by(*arguments):
    path = os.pathsep.join(str(ROOT / folder) for folder in ("", "examples"))
    return json.loads(run_python(*arguments, PYTHONPATH=path, JAX_PLATFORMS="cpu"))


def result_of(job):
    script = f"import json, tests.support.ptx.jobs as jobs; print(json.dumps(jobs.{job}()))"
    return printed_by("-c", script)


@pytest.mark.newest_plugin
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the tests for each card cover it")
def test_the_kernels_on_the_newest_jax_with_a_plugin():
    report = result_of("on_a_newer_jax")
    assert_all_are_lean("h100", report["kernels"])
    assert_all_match_float64(report["cases"], at_least=20)
    assert report["untried"] == []


@pytest.mark.newest_plugin
def test_large_arrays_fill_an_h100():
    kernels = result_of("occupancies")
    assert len(kernels) > 50
    for name, kernel in kernels.items():
        assert kernel["blocks"] >= 2 and kernel["kb_in_flight"] >= 32, (name, kernel)
        assert not 1 < kernel["waves"] < 1.5 and not kernel["spilled bytes"], (name, kernel)
        assert kernel["narrowest"] == 16, name
        # A norm's statistics and a loss are one number for a channel or a row.
        assert kernel["widest store"] == 16 or re.search("statistics|entropy", name), name


@pytest.mark.parametrize("card", CARDS)
def test_the_compiled_kernels(card):
    """One test for each card, since parallel workers could not share the process's report."""
    report = printed_by("-m", "tests.support.ptx.jobs", card)
    if card in EXECUTED:
        assert_all_match_float64(report["cases"], at_least=3 * len(NAMES))
        assert_planted_faults_are_caught(report["faults"])
    if card == "h100":
        assert_training_follows_xla(report["training"])
        assert report["untried"] == [] and report["reach"] == [1] * 4
    assert_all_are_lean(card, report["kernels"])


def assert_all_are_lean(card, kernels):
    assert len(kernels) > 3 * len(NAMES) and any("folded" in name for name in kernels)
    for name, kernel in kernels.items():
        assert kernel["target"] == f"{CARDS[card].major}{CARDS[card].minor}"
        # Twenty unrelated expressions at once are more than any real formula holds.
        assert not kernel["spilled bytes"] or name.startswith("random_"), name
        assert not kernel["atomics"], name


def assert_all_match_float64(complaints, at_least):
    assert len(complaints) >= at_least
    assert {case: said for case, said in complaints.items() if said} == {}


def assert_planted_faults_are_caught(faults):
    assert faults["sound"] is None and "another thread" in faults["without barriers"]
    for (old, _, wanted), said in zip(FAULTS, faults["planted"], strict=True):
        assert re.search(wanted, said or "nothing"), old


def assert_training_follows_xla(training):
    # Four sweeps for each of three batch norms, and two for the hidden layer.
    assert training["launches in a step"] == 14
    np.testing.assert_allclose(training["interpret"], training["xla"], rtol=1e-4)
    assert training["interpret"][-1] < 0.85 * training["interpret"][0]
