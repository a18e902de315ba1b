"""Bad arguments raise while tracing, with a message that names the op and the argument."""

import jax
import pytest

from tests.support.refusals import activations, arrays, attention, batch_norm, layers, losses

pytestmark = pytest.mark.oldest_jax

# A list, since merging the dicts would drop a call whose message another family has too.
REFUSALS = [
    pytest.param(message, call, id=message)
    for family in (activations, arrays, attention, batch_norm, layers, losses)
    for message, call in family.REFUSALS.items()
]


@pytest.mark.parametrize(("message", "call"), REFUSALS)
def test_refusal(message, call):
    with pytest.raises((ValueError, TypeError)) as refusal:
        jax.eval_shape(call)
    assert str(refusal.value).startswith(message)
