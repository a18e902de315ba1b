"""An attention mask on its way through the layers around the attention."""

import jax
import numpy as np
import pytest

from jaxops import nn
from tests.support.basics import assert_close, normal
from tests.support.layers import KEY, Twice, norm, run

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = np.asarray(normal("x", (2, 5, 4)))
FIRST_THREE = (np.arange(5) < 3)[None, None, None]


def attention():
    return nn.Attention.init(KEY, 4, 2)


class Named(nn.Layer):
    inner: nn.Layer

    def __call__(self, x, state, *, training, axis_name=None, mask=None):
        return self.inner(x, state["inner"], training=training, mask=mask)[0], state


@pytest.mark.every_jax
@pytest.mark.parametrize("form", ["plain", "frozen", "for inference"])
def test_hidden_positions_change_nothing(form):
    dense = nn.Dense.init(KEY, 4, 4)
    blocks = [
        nn.ResidualBlock([nn.RMSNorm.init(4), attention()]),
        nn.ResidualBlock([dense, norm()]),
        nn.ResidualBlock([dense], shortcut=attention()),
        nn.Sequential([Named(attention())]),
    ]
    pair = (model := nn.Sequential(blocks)), model.init_state()
    if form == "frozen":
        pair = nn.freeze(*pair, lambda m: [m[0], m[2].shortcut])
    elif form == "for inference":
        pair = nn.for_inference(*pair, report=True)[:2]
    call = jax.jit(lambda model, state, x, mask: model(x, state, training=False, mask=mask)[0])
    assert_close(call(*pair, X, FIRST_THREE)[:, :3], call(*pair, X[:, :3], None))


def test_a_mask_is_never_dropped_in_silence():
    with pytest.raises(ValueError, match="Sequential: mask is for an Attention"):
        run(nn.Sequential([norm()]), X, mask=FIRST_THREE)
    with pytest.raises(TypeError, match="Twice: its call must take mask="):
        run(nn.Sequential([attention(), Twice(attention())]), X, mask=FIRST_THREE)
