import numpy as np

import jaxops as j

X, W, LABELS = np.ones((2, 3), "float32"), np.ones((3, 5), "float32"), np.zeros(2, "int32")


def linear(w=W, labels=LABELS, **options):
    return lambda: j.linear_cross_entropy(X, w, labels, **options)


REFUSALS = {
    "cross_entropy: logits must have a last axis of classes": lambda: j.cross_entropy(1.0, 0),
    "cross_entropy: labels must be integers, got float32": lambda: j.cross_entropy(X, X),
    "cross_entropy: labels must have shape (2,)": lambda: j.cross_entropy(X, LABELS[:, None]),
    "linear_cross_entropy: x must be (..., features) and w (features, classes)": linear(W.T),
    "linear_cross_entropy: labels must have shape (2,)": linear(labels=0),
    "linear_cross_entropy: bias must have shape (5,)": linear(bias=X[0]),
    "linear_cross_entropy: weights must have shape (2,)": linear(weights=W[0]),
    "linear_cross_entropy: reduction must be one of": linear(reduction=None),
    "linear_cross_entropy: label_smoothing must be between 0 and 1": linear(label_smoothing=10),
    "linear_cross_entropy: z_loss must be at least 0": linear(z_loss=-1.0),
    "linear_cross_entropy: soft_cap must be a positive Python number": linear(soft_cap=0),
}
