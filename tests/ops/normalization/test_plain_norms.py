"""Under "plain", the norms trace to nothing that a converter would not know."""

import re

import jax
import numpy as np
import pytest

import jaxops
from jaxops._ops.normalization.folding.conv_bn import ConvBN
from jaxops._ops.normalization.folding.running import max_pooled
from tests.support.basics import assert_close

X = (100 + np.random.default_rng(0).normal(size=(4, 8, 8, 16))).astype("bfloat16")
W, ONE = np.eye(16, dtype=np.float32)[None, None], np.ones(16, np.float32)
NORM = (ONE, ONE, (100 * ONE, ONE))
UNKNOWN = r"optimization_barrier|cond\[|platform_index|mapped_with|joint_sum|label\[|reduce\["


def every_norm(x, training):
    options = {"training": training, "activation": "relu"}
    y, _, saved = jaxops.batch_norm_forward(x, *NORM, training=training)
    return [
        jaxops.batch_norm(x, *NORM, residual=y, **options),
        jaxops.batch_norm_backward(x, x * y, ONE, saved),
        jaxops.conv_batch_norm(x, W, *NORM, **options),
        max_pooled(ConvBN.checked(x, W, *NORM, **options), jaxops.nn.MaxPool(2).apply),
        jaxops.group_norm(x, ONE, ONE, groups=4, activation="silu"),
        jaxops.layer_norm(x, ONE, ONE),
        saved.mean,
    ]


@pytest.mark.parametrize("training", [True, False])
def test_only_standard_operations_give_the_same_values(training):
    function = jax.jit(every_norm, static_argnums=1)
    assert re.search(UNKNOWN, str(function.trace(X, training).jaxpr))
    with jaxops.default_implementation("plain"):
        assert not re.findall(UNKNOWN, str(function.trace(X, training).jaxpr))
        got = function(np.float32(X), training)
    assert_close(got, function(np.float32(X), training), 1e-4)


def test_plain_overrides_an_ops_own_implementation():
    def norm(x):
        return jaxops.batch_norm(x, *NORM, training=True, implementation="pallas")

    with jaxops.default_implementation("plain"):
        assert not re.findall(UNKNOWN, str(jax.make_jaxpr(norm)(X)))
