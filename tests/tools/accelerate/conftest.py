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
    return pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    return keras
