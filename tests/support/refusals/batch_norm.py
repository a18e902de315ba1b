import jax.numpy as jnp
import numpy as np

import jaxops as j
from tests.support.refusals.inputs import ACC, IMAGE, STATS, M, V, W


def norm(x=M, scale=V, stats=STATS, training=True, **options):
    return j.batch_norm(x, scale, V, stats, training=training, **options)


def saved():
    return j.batch_norm_forward(M, V, V, STATS, training=True)[2]


def unit(x=IMAGE, w=W[..., :3], **options):
    return j.conv_batch_norm(x, w, V, V, STATS, training=True, **options)


REFUSALS = {
    "conv_batch_norm() got an unexpected keyword argument 'momentum'": lambda: unit(momentum=0.9),
    "batch_norm_forward() got an unexpected keyword argument 'activation'": lambda: (
        j.batch_norm_forward(M, V, V, STATS, training=True, activation="relu")
    ),
    "conv_batch_norm: x must have a float dtype, got int32": lambda: unit(IMAGE.astype("int32")),
    "conv_batch_norm: w must be a non-empty HWIO filter": lambda: unit(w=W[:, :, :2]),
    "conv_batch_norm: scale must have shape (4,)": lambda: unit(w=W),
    "conv_batch_norm: residual must broadcast to shape (2, 3, 3, 3)": lambda: unit(residual=IMAGE),
    "batch_norm: decay must be between 0 and 1, got 1.25": lambda: norm(decay=np.float32(1.25)),
    "batch_norm: axis_name must name an axis of a vmap": lambda: norm(axis_name="b"),
    "batch_norm: x must have rank 2 or more, got shape (3,)": lambda: norm(V),
    "batch_norm: x must have a float dtype, got int32": lambda: norm(ACC),
    "batch_norm: scale must have shape (3,)": lambda: norm(scale=V[:2]),
    "batch_norm: stats must be a RunningStats, got NoneType": lambda: norm(stats=None),
    "batch_norm: stats.mean must have shape (3,), got (2,)": lambda: norm(
        stats=j.RunningStats.init(2)
    ),
    "batch_norm: training must be a Python bool": lambda: norm(training=jnp.array(True)),
    "batch_norm: training needs more than one value per channel in x, got shape (1, 3)": lambda: (
        norm(M[:1])
    ),
    "batch_norm: training needs more than one value per channel in x, got shape (0, 3)": lambda: (
        norm(M[:0])
    ),
    "batch_norm: mask must be boolean, got float32": lambda: norm(mask=M),
    "batch_norm: mask must broadcast to shape (4, 3), got (4,)": lambda: norm(mask=M[:, 0] > 0),
    "batch_norm: residual must broadcast to shape (4, 3)": lambda: norm(residual=IMAGE),
    "batch_norm: decay must be between 0 and 1, got 9": lambda: norm(decay=9),
    "batch_norm: eps must be at least 0, got -1": lambda: norm(eps=-1),
    "batch_norm: activation must be one of relu": lambda: norm(activation="rectifier"),
    "batch_norm_backward: saved must be the third result of batch_norm_forward": lambda: (
        j.batch_norm_backward(M, M, V, STATS)
    ),
    "batch_norm_backward: g must have shape (4, 3)": lambda: j.batch_norm_backward(
        M, V, V, saved()
    ),
}
