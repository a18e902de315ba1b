"""The cases whose PTX CI executes, on a real GPU: `pytest -n 8 tests/kernels/test_on_a_card.py`."""

import jax
import numpy as np
import pytest

from jaxops._kernels.kernel import kernels_in
from tests.support.basics import needs_kernels
from tests.support.forced_fold import forced_fold
from tests.support.ptx import cases
from tests.support.ptx.jobs import label

HAS_A_CARD = jax.default_backend() == "gpu"
CASES = {label(case): case for turn in (0, 1) for case in cases.to_execute(turn)}


# Without a card, the interpreter takes one case, so that this test itself stays in working order.
@needs_kernels
@pytest.mark.parametrize("name", CASES if HAS_A_CARD else ["truth_of_integers bfloat16"])
def test_a_kernel_runs_and_matches_float64(name):
    check = CASES[name]()
    # The folds' products are float32's, which a GPU would otherwise round to TF32.
    with (
        forced_fold("pallas" if HAS_A_CARD else "interpret"),
        jax.default_matmul_precision("highest"),
    ):
        traced = jax.jit(check.function).trace(*check.args)
        compiled = traced.lower().compile({"xla_allow_excess_precision": False})
        outputs = jax.device_get(compiled(*check.args))
    assert kernels_in(traced.jaxpr) and ("mosaic_gpu" in compiled.as_text()) == HAS_A_CARD
    with np.errstate(all="ignore"):
        check.verify(outputs)
