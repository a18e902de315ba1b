"""Bad arguments raise while tracing, with a message that names the op and the argument."""

import jax
import pytest
from refusals import activations, arrays, batch_norm, layers

pytestmark = pytest.mark.oldest_jax

REFUSALS = activations.REFUSALS | arrays.REFUSALS | batch_norm.REFUSALS | layers.REFUSALS


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises((ValueError, TypeError)) as refusal:
        jax.eval_shape(REFUSALS[message])
    assert str(refusal.value).startswith(message)
