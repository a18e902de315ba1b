import functools

import numpy as np

import jaxops
from tests.support.forced_fold import forced_fold
from tests.support.op_table.row import IMAGE, MATRIX, VECTOR, Row

STATS = jaxops.RunningStats(np.float32([0.1, -0.2, 0.3]), np.float32([0.5, 1, 2]))


def batch_norm(x, scale, bias, residual, **options):
    options = {"training": True, "activation": "relu"} | options
    return jaxops.batch_norm(x, scale, bias, STATS, residual=residual, **options)[0]


def batch_norm_forward(x, scale, bias, **options):
    # Training ignores the statistics, however they are mapped or perturbed.
    return jaxops.batch_norm_forward(x, scale, bias, (bias, bias), training=True, **options)[0]


def both_batch_norm_passes(x, g, scale, axis_name=None, **options):
    _, _, saved = jaxops.batch_norm_forward(
        x, scale, scale, STATS, training=True, axis_name=axis_name, **options
    )
    dx, dscale, dbias = jaxops.batch_norm_backward(x, g, scale, saved, **options)
    return dx + (dscale * dbias)[None]


def folded(x, w, scale, residual=None, **options):
    with forced_fold():
        return jaxops.conv_batch_norm(x, w, scale, scale, STATS, residual=residual, **options)[0]


FOLDED = {
    "conv_batch_norm": Row(
        functools.partial(folded, training=True, activation="relu", stride=(1, 2), channel_axis=1),
        (("b", 2, 2, 3), (3, 2, 1, 1), VECTOR, ("b", 3, 2, 2)),
    ),
    "conv_batch_norm:evaluation": Row(
        functools.partial(folded, training=False, activation="silu", padding=(0, 1)),
        (IMAGE, (2, 2, 2, 3), VECTOR),
    ),
}

ROWS = {
    "batch_norm": Row(batch_norm, (("b", 2, 3), VECTOR, VECTOR, ("b", 2, 3))),
    "batch_norm:masked": Row(
        lambda x, scale, eps, **options: batch_norm(
            x,
            scale,
            scale,
            None,
            eps=eps * eps,
            activation="softplus",
            mask=np.array([[True], [False], [True]]),
            **options,
        ),
        (("b", 3, 3), VECTOR, ()),
    ),
    "batch_norm:evaluation": Row(
        functools.partial(batch_norm, training=False, activation="sigmoid"),
        (MATRIX, VECTOR, VECTOR, VECTOR),
    ),
    "batch_norm_forward": Row(batch_norm_forward, (MATRIX, VECTOR, VECTOR)),
    "batch_norm_backward": Row(both_batch_norm_passes, (MATRIX, MATRIX, VECTOR)),
}
