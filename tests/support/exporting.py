"""Exporting a function or a model, and holding ONNX Runtime's results to JAX's."""

import collections

import jax
import numpy as np
import onnx
import onnxruntime

from jaxops.nn import export_onnx


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def as_model(function):
    return lambda x, state, training: (function(x), state)


def run(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(None, {"input": x})


def operators(path):
    counts = collections.Counter(node.op_type for node in onnx.load(path).graph.node)
    del counts["Identity"]
    return dict(counts)


def exported(folder, model, state, x, tolerance=1e-4):
    """Export with another batch size than x's, compare, and return the count of each operator."""
    export_onnx(path := folder / "model.onnx", model, state, x[:1])
    onnx.checker.check_model(path, full_check=True)
    want = jax.jit(lambda x: model(x, state, training=False)[0])(x)
    for got, (name, leaf) in zip(run(path, x), jax.tree.leaves_with_path(want), strict=True):
        scale = np.max(np.abs(leaf), where=np.isfinite(leaf), initial=0) or 1
        np.testing.assert_allclose(
            got, leaf, rtol=0, atol=tolerance * scale, err_msg=str(name), strict=True
        )
    return operators(path)
