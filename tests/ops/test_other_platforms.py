"""On a TPU, for which nothing has been measured, the ops use JAX's own forms."""

import collections
import re

import jax
import numpy as np
import pytest

import jaxops
from benchmarks.convolution_table import TUNED
from benchmarks.suites import steps
from tests.support.op_table import TABLE

pytestmark = pytest.mark.usefixtures("on_a_tpu")


@pytest.fixture(scope="module")
def on_a_tpu():
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "tpu")
        yield


def operations(function, *args):
    lowered = jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",))
    text = lowered.compiler_ir("hlo").as_hlo_text()
    return collections.Counter(re.findall(r" ([a-z-]+)\(", text))


def with_gradients(function):
    def both(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(y)

    return both


# A chunked loss has barriers everywhere, since they are what limits its memory.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TABLE if name != "linear_cross_entropy"])
def test_no_op_adds_a_barrier(name):
    row = TABLE[name]
    assert "opt-barrier" not in operations(with_gradients(row.function), *row.arguments())


@pytest.mark.parametrize(
    "name",
    [
        "ResNet 3 x 3, first stage",
        "MobileNet depthwise 3/2",
        "DCGAN transposed, 4/2",
        "3-D U-Net 3",
    ],
)
def test_each_pass_of_a_convolution_is_one_convolution(name):
    layer = TUNED[name]
    with jaxops.fast_math():
        found = operations(with_gradients(layer.op()), *layer.types("bfloat16"))
    assert found["convolution"] == 3
    assert not found.keys() & {"opt-barrier", "while", "dot", "slice", "pad"}


@pytest.mark.parametrize("window", [3, 13])
def test_a_pool_is_reduce_window(window):
    def pools(x):
        options = {"stride": 2, "padding": 1}
        return jaxops.avg_pool(jaxops.max_pool(x, window, **options), window, **options)

    found = operations(with_gradients(pools), np.ones((2, 64, 64, 4), "float32"))
    assert found.keys() >= {"reduce-window", "select-and-scatter"}
    assert not found.keys() & {"opt-barrier", "while", "slice", "gather", "scatter"}


@pytest.mark.slow
def test_a_resnets_training_step():
    step, args = steps.work_of("ResNet-50", "training", peer=False, dtype="bfloat16")[:2]
    found = operations(step, *args)
    assert found["select-and-scatter"] == 1 and not found.keys() & {"opt-barrier", "while"}
