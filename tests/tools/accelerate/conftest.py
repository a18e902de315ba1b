import importlib
import os

import jax
import pytest


@pytest.fixture
def rank_promotion():
    """The libraries' own layers rely on it."""
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def nnx():
    """The newest Flax cannot import it on every JAX, so CI insists on it where it can."""
    if os.environ.get("JAXOPS_REQUIRE_NNX"):
        return importlib.import_module("flax.nnx")
    return pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    return keras
