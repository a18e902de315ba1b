"""Keras' masks, variables and losses pass through an accelerated function, or are refused."""

import jax
import numpy as np
import pytest

from jaxops import accelerate
from tests.support.accelerating import drawn
from tests.support.basics import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles", "rank_promotion")

X = drawn((4, 3, 3, 2))
TOKENS = np.array([[1, 2, 0, 0, 0], [3, 0, 0, 0, 0]], np.int32)


def seeded(keras, make):
    keras.utils.set_random_seed(0)
    return make(keras, keras.layers)


def tagger(keras, layers):
    """The norm is there to be replaced. With fixed statistics it does not read the mask."""
    parts = [layers.Embedding(4, 2, mask_zero=True), layers.BatchNormalization(trainable=False)]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *parts, layers.Dense(2)])


def backbone(keras, layers, **options):
    parts = [layers.Conv2D(2, 1, use_bias=False, **options), layers.BatchNormalization()]
    return keras.Sequential([keras.Input(X.shape[1:]), *parts, layers.Dropout(0.5)])


def fitted(keras, model, x, y):
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model.fit(x, y, shuffle=False, verbose=0).history["loss"], model.get_weights()


@pytest.mark.parametrize("method", ["stateless_call", "call"])
def test_fit_leaves_out_the_padding(keras, method):
    targets = np.where(TOKENS[..., None] > 0, 1, 100).repeat(2, -1).astype(np.float32)
    model, plain = seeded(keras, tagger), seeded(keras, tagger)
    assert accelerate(model).report(TOKENS).replaced
    setattr(model, method, accelerate(getattr(model, method)))
    got, want = (fitted(keras, m, TOKENS, targets) for m in (model, plain))
    assert got[0][0] < 10
    assert_close(got, want, 1e-5)


def test_an_arguments_mask_is_still_there_when_nothing_is_replaced(keras):
    embed, attend = (
        keras.layers.Embedding(4, 2, mask_zero=True),
        keras.layers.MultiHeadAttention(1, 2),
    )
    want = attend(*[embed(TOKENS)] * 2)
    assert_close(accelerate(lambda x: attend(x, x))(embed(TOKENS)), want)


@pytest.mark.oldest_jax
def test_a_training_call_updates_the_variables_and_the_model_can_be_saved(keras, tmp_path):
    model, plain = seeded(keras, backbone), seeded(keras, backbone)
    assert accelerate(model).report(X, training=True).replaced
    for fast in (accelerate(model), accelerate(lambda x, training: model(x, training=training))):
        assert_close(fast(X, training=True), plain(X, training=True), 1e-5)
    model.save(tmp_path / "model.keras")
    saved = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(saved.get_weights(), plain.get_weights(), 1e-5)


def test_a_layer_that_is_built_by_its_first_call(keras):
    layer = keras.layers.Conv2D(2, 1)
    y = accelerate(layer)(X)
    assert_close(y, X @ layer.get_weights()[0][0, 0])


def test_an_rnn_cell_that_holds_a_dropout(keras):
    class Cell(keras.Layer):
        state_size = 2

        def __init__(self):
            super().__init__()
            self.dropout = keras.layers.Dropout(0.5, seed=0)

        def call(self, x, states, training=False):
            y = states[0] + self.dropout(x, training=training)
            return y, [y]

    def results(wrap):
        rnn = keras.layers.RNN(Cell())
        rnn.build(X[0].shape)
        twice = wrap(lambda x: rnn(x, training=True) + rnn(2 * x, training=True))
        return twice(X[0]), twice(X[1]), np.float32(rnn.cell.dropout.seed_generator.state.value)

    assert_close(results(accelerate), results(lambda function: function))


def test_a_backbone_inside_a_larger_model(keras):
    def larger(keras, layers):
        return keras.Sequential(
            [keras.Input(X.shape[1:]), backbone(keras, layers), layers.Dense(2)]
        )

    model, plain = seeded(keras, larger), seeded(keras, larger)
    model.layers[0].call = accelerate(model.layers[0].call)
    state = [
        [v.value for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables)
    ]
    program = jax.make_jaxpr(lambda x: model.stateless_call(*state, x, training=True))(X)
    assert "name=batch_norm" in str(program)
    assert_close(fitted(keras, model, X, X), fitted(keras, plain, X, X), 1e-4)


def test_a_layers_own_loss_is_kept_by_stateless_call_and_else_refused(keras):
    def make(keras, layers):
        return backbone(keras, layers, activity_regularizer="l2")

    model, plain = seeded(keras, make), seeded(keras, make)
    with pytest.raises(TypeError, match=r"adds to its `losses`.*stateless_call"):
        accelerate(model)(X, training=True)
    model.stateless_call = accelerate(model.stateless_call)
    assert_close(fitted(keras, model, X, X), fitted(keras, plain, X, X), 1e-4)
