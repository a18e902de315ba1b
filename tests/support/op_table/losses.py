import jax.numpy as jnp

import jaxops
from tests.support.losses import in_chunks
from tests.support.op_table.row import MATRIX, VECTOR, Row

OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.05, "soft_cap": 2.0}


def labels_of(x):
    """They come from the row itself, so they do not depend on how a batch is split."""
    return (x[:, 0] > 0).astype(jnp.int32) + 2 * (x[:, 1] > 0).astype(jnp.int32) - 1


def of_logits(logits, **options):
    return jaxops.cross_entropy(logits, labels_of(logits), **OPTIONS, **options)


def of_head(x, w, bias, **options):
    with in_chunks(2 * 3 * x.dtype.itemsize):
        labels, weights = labels_of(x), 2 + x[:, 2]
        return jaxops.linear_cross_entropy(
            x, w, labels, bias, weights=weights, **OPTIONS, **options
        )


ROWS = {
    "cross_entropy": Row(of_logits, (MATRIX,)),
    "linear_cross_entropy": Row(of_head, (MATRIX, (3, 3), VECTOR)),
}
