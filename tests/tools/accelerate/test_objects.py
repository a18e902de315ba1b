"""The function sees the caller's objects as they are, and leaves them as it would have."""

import collections
import dataclasses
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

from jaxops import accelerate
from tests.support.accelerating import conv, drawn
from tests.support.basics import assert_close

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.oldest_jax]

X, W = drawn([(2, 3, 3, 2), (1, 1, 2, 2)])
Y = X @ W[0, 0]


@pytest.mark.parametrize("layer", [jnp.sin, lambda x: conv(x, W)], ids=["left", "replaced"])
def test_the_python_runs_once(layer):
    numbers, rng = iter(range(5)), np.random.default_rng(0)
    trainer = types.SimpleNamespace(schedule=types.SimpleNamespace(step=0))

    def function(x, rate, trainer):
        rate *= 0.5
        trainer.schedule.step += 1
        return layer(x) * rate, next(numbers), rng.random()

    rate = np.ones(())
    y, number, draw = accelerate(function)(X, rate, trainer)
    assert (rate, trainer.schedule.step, number, next(numbers)) == (0.5, 1, 0, 1)
    assert [draw, rng.random()] == np.random.default_rng(0).random(2).tolist()
    assert_close(y, layer(X) / 2)


KEPT = types.SimpleNamespace()


def keep(y):
    global LAST
    KEPT.y = LAST = y


def test_arrays_are_carried_into_nested_objects_closures_and_globals():
    trainer = types.SimpleNamespace(rngs=types.SimpleNamespace(key=jax.random.key(0)))
    total = None

    def function(trainer, x):
        nonlocal total
        trainer.rngs.key, _ = jax.random.split(trainer.rngs.key)
        keep(y := conv(x, W))
        total = y.sum()

    assert accelerate(function).report(trainer, X).replaced
    assert total is None and trainer.rngs.key == jax.random.key(0) and not vars(KEPT)
    with jax.checking_leaks():
        accelerate(function)(trainer, X)
    assert trainer.rngs.key == jax.random.split(jax.random.key(0))[0]
    assert_close((KEPT.y, LAST, total), (Y, Y, Y.sum()), 1e-5)


OUTPUTS = []


def test_arrays_are_carried_into_the_globals_of_a_callable_object():
    class Model:
        def __call__(self, x):
            OUTPUTS.append(conv(x, W))

    accelerate(Model())(X)
    assert_close(OUTPUTS.pop(), Y, 1e-5)


@pytest.mark.parametrize("kind", [dict, FrozenDict, lambda d: collections.defaultdict(list, d)])
def test_keys_keep_their_order(kind):
    def function(inputs, **more):
        x = jnp.concatenate([*inputs.values(), *more.values()])
        return {"y": conv(x, W), "names": [*inputs, *more], "a": {"z": x, "b": x}}

    result = accelerate(function)(kind({"rgb": X, "depth": 2 * X}), z=3 * X, a=4 * X)
    assert [*result, *result["a"]] == ["y", "names", "a", "z", "b"]
    assert result["names"] == ["rgb", "depth", "z", "a"]
    assert_close(result["y"], np.concatenate([n * Y for n in (1, 2, 3, 4)]))


def test_one_object_in_two_places_stays_one():
    def function(a, b):
        a["y"] = conv(a.pop("x"), W)
        pair = [b["y"]]
        return a, pair, pair

    state = {"x": X, "pair": (1, 2)}
    same, first, second = accelerate(function)(state, state)
    assert same is state and first is second and [*state] == ["pair", "y"]
    assert_close((state["y"], first[0]), (Y, Y))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class Registered:
    last: object
    history: list


@dataclasses.dataclass
class Plain:
    last: object
    history: list

    def record(self, x):
        self.last = conv(x, W)
        self.history.append({"sum": self.last.sum()})


@pytest.mark.parametrize("kind", [Registered, Plain])
def test_assignments_are_made_by_a_call_and_not_by_a_report_or_a_failure(kind):
    def failing(holder, x):
        Plain.record(holder, x)
        raise ValueError("the user's own")

    holder = kind(None, [])
    assert accelerate(Plain.record).report(holder, X).replaced
    with pytest.raises(ValueError, match="the user's own"):
        accelerate(failing)(holder, X)
    assert holder == kind(None, [])
    history = holder.history
    with jax.checking_leaks():
        accelerate(types.MethodType(Plain.record, holder))(jnp.asarray(X))
    assert holder.history is history
    assert_close((holder.last, history), (Y, [{"sum": Y.sum()}]))


def test_an_object_that_is_not_a_pytree_is_changed_once():
    def count(counter, x):
        counter.calls += 1
        return jnp.sin(x)

    counter = types.SimpleNamespace(calls=0)
    assert_close(accelerate(count)(counter, X), np.sin(X))
    assert counter.calls == 1


@pytest.mark.parametrize(
    ("make", "take"),
    [
        (lambda: iter(range(5)), next),
        (lambda: {1, 2, 3}, set.pop),
        (lambda: np.random.default_rng(0), lambda rng: rng.random()),
        (lambda: np.random.RandomState(0), lambda rng: rng.random()),
        (lambda: random.Random(0), lambda rng: rng.random()),
    ],
)
def test_an_argument_that_is_used_up_gives_each_call_its_next_value(make, take):
    source, twin = make(), make()
    function = accelerate(lambda source: take(source))
    assert [function(source), function(source)] == [take(twin), take(twin)]


def test_a_tracer_that_the_function_leaks_from_its_own_loop_does_no_harm():
    def function(x, log):
        return jax.lax.map(lambda row: log.append(row) or 2 * row, x)

    assert_close(accelerate(function)(X, []), 2 * X)


def test_a_result_need_not_be_a_pytree():
    def function(x):
        y = conv(x, W)
        return Plain((y, "y"), [Plain(2 * y, [])]), lambda: y

    with jax.checking_leaks():
        plain, get = accelerate(function)(X)
    assert_close((plain.last[0], plain.history[0].last, get()), (Y, 2 * Y, Y))
