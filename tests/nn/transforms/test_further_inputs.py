"""A model that is called as `model(x, state, t)` goes through every transform."""

import jax
import numpy as np
import pytest

from jaxops import nn
from tests.support.basics import assert_close
from tests.support.models import KEY, X, norm, unit, with_noisy_state

pytestmark = pytest.mark.usefixtures("quick_compiles")

T = np.arange(6) % 3


class Timed(nn.Layer):
    only_calls_parts = True

    time: nn.Layer
    first: nn.Layer
    body: nn.Layer

    def __call__(self, x, state, t, *, training):
        x = x + self.time(t, state["time"])[0][:, None, None]
        x, first = self.first(x, state["first"], training=training)
        x, body = self.body(x, state["body"], training=training)
        return x, state | {"first": first, "body": body}


@pytest.fixture
def pair():
    return with_noisy_state(Timed(nn.Embedding.init(KEY, 3, 4), norm("first"), unit("body")))


@jax.jit
def predict(model, state):
    return model(X, state, T, training=False)[0]


def test_it_is_frozen_and_folded(pair):
    others = [nn.freeze(*pair, where) for where in (lambda m: m, lambda m: m.time)]
    others.append(nn.for_inference(*others[0]))
    assert_close([predict(*other) for other in others], [predict(*pair)] * 3)


def test_it_is_recalibrated_on_tuples(pair):
    state = nn.recalibrate(*pair, iter([(X[:2], T[:2]), (X[2:], T[2:])]))
    x = np.float64(X) + np.asarray(pair[0].time.weight)[T][:, None, None]
    assert_close(state["first"], (x.mean((0, 1, 2)), x.var((0, 1, 2))))


def test_a_tuple_stays_whole_for_a_model_with_one_input():
    model = nn.Sequential([nn.Lambda(lambda pair: pair[0] - pair[1]), norm("a")])
    state = nn.recalibrate(model, model.init_state(), [(3 * X, X)])
    assert_close(state[1].mean, 2 * np.float64(X).mean((0, 1, 2)))


def test_its_examples_are_a_tuple(pair):
    *small, report = nn.for_inference(*pair, int8=True, examples=(X, T), tolerance=1)
    want = np.asarray(predict(*pair))
    error = np.linalg.norm(predict(*small) - want) / np.linalg.norm(want)
    assert 0 < report.error == pytest.approx(error, rel=0.01)
