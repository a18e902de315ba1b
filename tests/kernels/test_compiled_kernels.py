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


@pytest.mark.newest_plugin
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the next test covers it")
def test_the_kernels_compile_on_the_newest_jax_with_a_plugin():
    script = "import json, tests.support.ptx.jobs as j; print(json.dumps(j.only_compile('h100')))"
    assert_all_are_lean("h100", printed_by("-c", script))


@pytest.mark.parametrize("card", CARDS)
def test_the_compiled_kernels(card):
    """One test for each card, since parallel workers could not share the process's report."""
    report = printed_by("-m", "tests.support.ptx.jobs", card)
    if card in EXECUTED:
        assert_all_match_float64(report["cases"])
        assert_planted_faults_are_caught(report["faults"])
    if card == "h100":
        assert_training_follows_xla(report["training"])
        blocks = report["blocks for 3 MB"]
        assert len(blocks) >= 6 and min(blocks) >= CARDS[card].multiprocessors
        # Four half-precision values at a time, but for the one float that is eps.
        assert [access for access in report["a norm's accesses"] if access[1] < 8] == [["ld", 4]]
    assert report["primitives"] is None
    assert_all_are_lean(card, report["kernels"])


def assert_all_are_lean(card, kernels):
    assert len(kernels) > 3 * len(NAMES) and any("folded" in name for name in kernels)
    for name, kernel in kernels.items():
        assert kernel["target"] == f"{CARDS[card].major}{CARDS[card].minor}"
        assert kernel["registers"] <= (255 if kernel["along rows"] else 128), name
        assert kernel["spilled bytes"] == 0 and not kernel["atomics"], name
        if not kernel["along rows"]:
            assert_accesses_are_wide(name, kernel)


def assert_all_match_float64(complaints):
    assert len(complaints) > 3 * len(NAMES)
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


def assert_accesses_are_wide(name, kernel):
    accesses = {tuple(access) for access in kernel["access bytes"]}
    narrow = {(kind, size) for kind, size in accesses if size < 16}
    if "uint8" in kernel["dtypes"]:  # A thread's eight words of packed booleans.
        narrow -= {("ld", 8), ("st", 8)}
    if "scale_factor" in name:  # One scale serves a whole row, and is loaded alone.
        narrow -= {("ld", 2), ("ld", 4)}
    assert not narrow and any(kind == "ld" and size >= 16 for kind, size in accesses), name
