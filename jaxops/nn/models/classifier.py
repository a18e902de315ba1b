"""What the image models share: a stem, stages of blocks, a head, and one chain through them."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName
from jaxops.nn.layers.calls import draws_nothing, tracked
from jaxops.nn.layers.plan import Plan, Planned, links, run
from jaxops.nn.layers.resampling import GlobalAvgPool


class Chain(NamedTuple):
    """The order in which a `Classifier` runs its layers.

    Each of `levels` ends in a feature map, `pool` makes the features from the last map, and `head`
    makes the result from them. Each is a layer, `None`, or any nest of lists of those. The layers
    are the model's own, straight from its fields, or ones without a state that are made here.

    >>> model = jaxops.nn.Classifier(jaxops.nn.MaxPool(), stages=[], head=None)
    >>> print(model.chain())
    Chain(levels=[MaxPool()], pool=GlobalAvgPool(), head=None)
    """

    levels: Sequence[Any]
    pool: Any
    head: Any


class Classifier(Planned):
    """A `stem`, `stages` of layers, an average pool and a `head`: images give `(N, classes)`.

    It is the base of the built-in models, and of your own: add fields, and override `chain`.
    `head` may be any layer, or `None` for the pooled features.

    >>> model = jax.eval_shape(jaxops.nn.resnet18, jax.random.key(0))
    >>> x = jax.ShapeDtypeStruct((1, 64, 64, 3), jnp.float32)
    >>> run = lambda m, x: m.feature_maps(x, m.init_state(), training=False)[0]
    >>> print([y.shape[1:] for y in jax.eval_shape(run, model, x)])
    [(32, 32, 64), (16, 16, 64), (8, 8, 128), (4, 4, 256), (2, 2, 512)]
    """

    only_calls_parts = True
    _follows_plan, _calling_methods = True, ("__call__", "features")

    stem: Any
    stages: Sequence[Sequence[Any]]
    head: Any

    def __check_init__(self) -> None:
        check.layers(self, "stem", "stages", "head")

    def chain(self) -> Chain:
        """Return the order, from which the call, the feature maps and recalibration follow."""
        return Chain([self.stem, *self.stages], GlobalAvgPool(), self.head)

    def _plan(self) -> Plan:
        levels, pool, head = self.chain()
        return _in_order([*levels, pool, head])

    def split_state(self, state: Any) -> dict[str, Any]:
        """A head without arrays in its state has no entry, so it can be swapped for another."""
        has_entry = isinstance(state, dict) and "head" in state
        if has_entry and not (self.head and jax.tree.leaves(self.head.init_state())):
            return {name: entry for name, entry in state.items() if name != "head"}
        return state

    def join_state(self, states: dict[str, Any]) -> dict[str, Any]:
        stages = states.get("stages", [()] * len(self.stages))
        stages = tuple(tuple(stage) if type(stage) is list else stage for stage in stages)
        kept = {name: s for name, s in states.items() if name != "head" or jax.tree.leaves(s)}
        return kept | {"stages": stages}

    @draws_nothing
    def __call__(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Array, Any]:
        x, state = self.features(x, state, training=training, axis_name=axis_name)
        (y,), state = self._run([self.chain().head], x, state, training, axis_name)
        return y, state

    @tracked
    def features(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Array, Any]:
        """Return the pooled features, `(N, width)`, and the new state."""
        levels, pool, _ = self.chain()
        (y,), state = self._run([[levels, pool]], x, state, training, axis_name)
        return y, state

    @tracked
    def feature_maps(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[list[Array], Any]:
        """Return the map of each level, as timm's `features_only`, and the new state."""
        return self._run(self.chain().levels, x, state, training, axis_name)

    @tracked
    def classify(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
    ) -> tuple[Array, Any]:
        """Run the rest of the model on the last of its feature maps."""
        _, pool, head = self.chain()
        (y,), state = self._run([[pool, head]], x, state, training, axis_name)
        return y, state

    def _run(
        self, groups: Sequence[Any], x: Any, state: Any, training: bool, axis_name: AxisName
    ) -> tuple[list[Array], Any]:
        """Run groups of layers one after another, and return the result of each group."""
        return run(self, _in_order(groups), x, state, training, axis_name)


def _in_order(groups: Sequence[Any]) -> Plan:
    ends = itertools.accumulate(len(links(group)) for group in groups)
    return Plan(links(groups), taps=tuple(ends))
