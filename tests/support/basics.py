"""Helpers that several test files use."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._core.compat import has_kernels
from tests.support.reference import relative_error

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
IN_CI = bool(os.environ.get("CI"))

KERNELS = [
    pytest.param(name, marks=pytest.mark.kernel)
    for name in ["interpret", "pallas"][: has_kernels() * (1 + (jax.default_backend() == "gpu"))]
]

# A little over one rounding of the type, in relative norm.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 6e-4, "bfloat16": 5e-3}


def needs_kernels(test):
    skip = pytest.mark.skipif(not has_kernels(), reason="this JAX is too old for the kernels")
    return pytest.mark.kernel(skip(test))


def normal(name, shape, dtype="float32"):
    """Seeded noise, different for each name."""
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
    return jnp.asarray(np.asarray(values).astype(jnp.dtype(dtype)))


def assert_close(got, want, tolerance=None):
    """Compare pytrees in relative norm, by default as closely as each leaf's dtype allows."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.shape(a) == np.shape(b)
        assert relative_error(a, b) <= (tolerance or TOLERANCE[a.dtype.name])


def value_and_pullback(function, g, *args):
    """Return the result and every argument's gradient, having checked their types."""

    @jax.jit
    def both(g, *args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(g)

    y, grads = both(g, *args)
    assert [(a.shape, a.dtype) for a in grads] == [(a.shape, a.dtype) for a in args]
    return y, grads


def x64():
    if hasattr(jax, "enable_x64"):
        return jax.enable_x64(True)
    from jax.experimental import enable_x64

    return enable_x64()


def python_process(*args, cwd=ROOT, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, err[-3000:]
    return out


def run_python(*args, **options):
    return output_of(python_process(*args, **options))


def timm_weights(name):
    """Download a model's weights. Without a network the test is skipped, except in CI."""
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        if IN_CI:
            raise
        pytest.skip("huggingface.co cannot be reached")
