"""Measuring a model's running statistics anew.

A norm's input depends on the statistics of the norms before it, so they are settled in order. The
model is cut into a chain of links, such as residual blocks, and the batches move along it together.
"""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.tensor_files import listed
from jaxops._ops.normalization.running_stats import RunningStats
from jaxops._ops.normalization.stand_ins import MissingStats, started_anew
from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.frozen import FrozenState
from jaxops.nn.layers.parts import States
from jaxops.nn.layers.plan import plan_of
from jaxops.nn.transforms import surgery
from jaxops.nn.transforms.tally import Spread, Tally

_KEPT_BYTES = 1 << 30


@dataclasses.dataclass
class _Slot:
    """A place in the state whose statistics are being measured."""

    path: str
    stats: RunningStats  # What normalises meanwhile: with the biased variance, as in training.
    result: RunningStats
    is_measured: bool = False


def recalibrate(model: Layer, state: Any, batches: Iterable[Any]) -> Any:
    """Return `state` with each batch norm's exact mean and variance over all of `batches`.

    The result is what one batch of all the examples would give, however they are split and
    ordered. Frozen layers keep their statistics, and dropout is off. Call it outside `jit`.

    `batches` yields the model's inputs, without labels, and is read once. For a model that is
    called as `model(x, state, t)` they are tuples `(x, t)`. They are all held in memory, with up to
    1 GB of activations. A warning names any norm that they do not reach.

    The norms are settled in order, so each block runs once for each norm in it and once more. A
    layer with a `__call__` of your own counts as one block. Each batch shape is compiled once.

    >>> norm, batches = jaxops.nn.BatchNorm.init(1), [jnp.zeros((3, 1)), jnp.full((1, 1), 4.0)]
    >>> stats = jaxops.nn.recalibrate(norm, norm.init_state(), batches)
    >>> print(stats.mean, stats.var)
    [1.] [3.]
    """
    surgery.check_model("recalibrate", model)
    inputs = _Batches(model, batches)
    slotted = jax.tree.map_with_path(
        lambda path, node: (
            _Slot(jax.tree_util.keystr(path), node, node)
            if isinstance(node, RunningStats)
            else node
        ),
        _with_blanks_filled(state),
        is_leaf=lambda node: isinstance(node, RunningStats | FrozenState),
    )
    for link, link_state in _links(model, slotted):
        slots = _slots(link_state)
        # Each round makes at least one more norm exact. A scan may hold a stack of them in a slot.
        for _ in range(sum(np.prod(slot.stats.mean.shape[:-1], dtype=int) for slot in slots)):
            tallied = _with_tallies(link_state)
            by_batch = [jax.device_get(_run(link, tallied, *x)[1]) for x in inputs]
            for slot, *tallies in zip(slots, *by_batch, strict=True):
                slot.stats = _combined(slot.stats, tallies, unbiased=0)
                slot.result = _combined(slot.result, tallies, tallies[0].unbiased)
                slot.is_measured = any(tally.spread.n_values.any() for tally in tallies)
        for slot in slots:
            if not np.isfinite(np.asarray(slot.stats)).all():
                raise ValueError(
                    f"recalibrate: statistics must be finite, got NaN or inf in state{slot.path}; "
                    "look for them in the batches and the weights, or for overflow in float16"
                )
        inputs.links.append((link, _with_tallies(link_state)))
    if (slots := _slots(slotted)) and not any(slot.is_measured for slot in slots):
        raise ValueError(
            "recalibrate: batches must reach a batch norm, got no values from any; your layers "
            "must return the states that the layers in them return, also when training=False"
        )
    if left := [f"state{slot.path}" for slot in slots if not slot.is_measured]:
        warnings.warn(
            f"recalibrate: no batch reached the norms of {listed(left)}, so these stay as they "
            "were; the model does not call them, or drops their states, when training=False",
            stacklevel=2,
        )
    return jax.tree.map(lambda leaf: leaf.result if isinstance(leaf, _Slot) else leaf, slotted)


class _Batches:
    """The batches as they leave the links settled so far. Those that fit are kept on the way."""

    def __init__(self, model: Layer, batches: Iterable[Any]) -> None:
        # A loader may fill one buffer again and again.
        is_lent = not isinstance(batches, Sequence)

        def own(leaf: Any) -> Any:
            return leaf.copy() if is_lent and isinstance(leaf, np.ndarray) else leaf

        self.batches = [jax.tree.map(own, surgery.inputs_of(model, batch)) for batch in batches]
        if not self.batches:
            raise ValueError(
                "recalibrate: batches must yield at least one batch, got none; "
                "a generator can be read only once"
            )
        self.links: list[tuple[Layer, Any]] = []
        self.kept: dict[int, tuple[int, Any]] = {}
        self.sizes: dict[int, int] = {}

    def __iter__(self) -> Iterator[Any]:
        for i, batch in enumerate(self.batches):
            done, x = self.kept.pop(i, (0, batch))
            self.sizes.pop(i, None)
            for link, state in self.links[done:]:
                x = (_run(link, state, *x)[0],)
            size = sum(
                np.size(leaf) * jnp.result_type(leaf).itemsize for leaf in jax.tree.leaves(x)
            )
            if sum(self.sizes.values()) + size <= _KEPT_BYTES:
                self.kept[i], self.sizes[i] = (len(self.links), x), size
            yield x


def _with_blanks_filled(state: Any) -> Any:
    """A frozen norm is not measured, so statistics that it lacks stay missing."""
    return jax.tree.map(
        lambda node: node if isinstance(node, FrozenState) else started_anew(node),
        state,
        is_leaf=lambda node: isinstance(node, FrozenState | MissingStats),
    )


def _links(layer: Any, state: Any) -> list[tuple[Layer, Any]]:
    """A layer stays one link unless it is a plain chain that runs each of its parts once."""
    plan = plan_of(layer) if len(_slots(state)) > 1 else None
    if plan is None or plan.add or plan.activation or len(set(plan.path)) < len(plan.path):
        return [(layer, state)]
    states = States(layer, state, "recalibrate")
    return [link for part in plan.path for link in _links(part, states.get(part))]


def _slots(state: Any) -> list[_Slot]:
    return [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, _Slot)]


def _with_tallies(state: Any) -> Any:
    return jax.tree.map(lambda s: Tally.of(s.stats) if isinstance(s, _Slot) else s, state)


def _tallies(state: Any) -> list[Tally]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Tally))
    return [node for node in nodes if isinstance(node, Tally)]


@jax.jit
def _run(link: Layer, state: Any, x: Any, *inputs: Any) -> tuple[Any, list[Tally]]:
    try:
        y, new_state = link(x, state, *inputs, training=False)
    except (TypeError, AttributeError) as error:
        if Tally.__name__ not in str(error):
            raise
        raise TypeError(
            f"recalibrate: statistics must belong to an nn.BatchNorm, got a {type(link).__name__} "
            "in which a layer uses them itself; build that layer on nn.BatchNorm, or freeze it"
        ) from error
    if len(_tallies(new_state)) != len(_tallies(state)):
        raise ValueError(
            f"recalibrate: {type(link).__name__} must return the states of all its layers"
        )
    return y, _tallies(new_state)


def _combined(old: RunningStats, tallies: Sequence[Tally], unbiased: Any) -> RunningStats:
    """A channel with too few values, as in a branch that only training runs, stays as it was."""
    spreads = (Spread(*np.asarray(tally.spread, np.float64)) for tally in tallies)
    n_values, mean, squares = functools.reduce(Spread.joined, spreads)
    freedom = n_values - unbiased
    mean = np.where(n_values > 0, mean, old.mean)
    var = np.where(freedom > 0, squares / freedom.clip(1), old.var)
    return RunningStats(*(jnp.asarray(a.astype(old.mean.dtype)) for a in (mean, var)))
