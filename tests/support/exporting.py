"""Exporting a function or a model, and holding ONNX Runtime's results to JAX's."""

import collections

import jax
import numpy as np
import onnx
import onnxruntime

from jaxops.nn import export_onnx


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def disturbed(make):
    """Build a model and a state in NumPy, with no weight or statistic at its starting value."""
    rng = np.random.default_rng(0)

    def draw(like):
        if like.ndim < 2:
            return rng.uniform(0.2, 0.8, like.shape).astype(like.dtype)
        return rng.standard_normal(like.shape, like.dtype) / np.prod(like.shape[:-1]).item() ** 0.5

    return jax.tree.map(draw, jax.eval_shape(lambda: (model := make(), model.init_state())))


def as_model(function):
    return lambda x, state, *further, training: (function(x, *further), state)


def run(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [described.name for described in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def operators(path):
    counts = collections.Counter(node.op_type for node in onnx.load(path).graph.node)
    del counts["Identity"]
    return dict(counts)


def exported(folder, model, state, x, tolerance=1e-4):
    """Export with another batch size than x's, compare, and return the count of each operator."""
    export_onnx(path := folder / "model.onnx", model, state, x[:1])
    assert_same(path, model, state, x, tolerance)
    return operators(path)


def assert_same(path, model, state, x, tolerance=1e-4, least_scale=0):
    want = jax.jit(lambda x: model(x, state, training=False)[0])(x)
    for got, (name, leaf) in zip(run(path, x), jax.tree.leaves_with_path(want), strict=True):
        scale = np.max(np.abs(leaf), where=np.isfinite(leaf), initial=least_scale) or 1
        np.testing.assert_allclose(
            got, leaf, rtol=0, atol=tolerance * scale, err_msg=str(name), strict=True
        )
