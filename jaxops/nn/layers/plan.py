"""Layers that state in which order they run their parts, and the one runner that follows them."""

import abc
import contextlib
from collections.abc import Sequence
from inspect import Parameter
from typing import Any, ClassVar, Literal, NamedTuple

import jax
from jax import Array

from jaxops._core.settings import fast_math
from jaxops._ops.activation_lookup import ActivationLike
from jaxops._ops.normalization.folding.running import max_pooled, with_shortcut
from jaxops.nn.layers.base import AxisName, Layer
from jaxops.nn.layers.calls import is_logging
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.functions import activated
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm, GroupNorm, plus_residual
from jaxops.nn.layers.parts import States, is_layer, parts, placed, walk
from jaxops.nn.layers.resampling import MaxPool

STEM_POOL = MaxPool(3, stride=2, padding=1)
"""After a `ConvNorm`, a pool like this one runs before the norm where it can."""


class Plan(NamedTuple):
    """`path` in order, plus `shortcut(x)` or x if there is an `add`, and then `activation`.

    The layers come straight from their owner's fields, or have no state and are made for the plan.
    `add="inside"` hands the last one the residual. `taps` count the layers after which something
    else may read the result too.
    """

    path: Sequence[Any]
    shortcut: Any = None
    add: Literal["inside", "after"] | None = None
    activation: ActivationLike | None = None
    taps: Sequence[int] = ()


class Planned(Layer):
    """A layer whose call, fusing and transforms all follow from its `_plan`."""

    _follows_plan: ClassVar[bool] = True
    """A subclass that defines one of `_calling_methods` may do anything, unless it repeats this."""
    _calling_methods: ClassVar[tuple[str, ...]] = ("__call__",)
    _takes_pairs: ClassVar[bool] = False

    @abc.abstractmethod
    def _plan(self) -> Plan: ...

    def _fused(self, state: Any, training: bool) -> Any:
        """Return the layer as one `conv_batch_norm`, if it is that."""

    def _as_read(self, x: Any) -> Any:
        plan = self._plan()
        return plan.path[0]._as_read(x) if follows_plan(self) and plan.path and not plan.add else x

    def _draws(self) -> bool:
        made = (link for link in self._plan().path if link._way is None)
        return super()._draws() or any(node._draws() for link in made for _, node in walk(link))


def links(nest: Any) -> list[Layer]:
    """Return the layers in a nest of lists and `None`s."""
    return jax.tree.leaves(nest, is_leaf=is_layer)


def follows_plan(layer: Any) -> bool:
    if not isinstance(layer, Planned):
        return False
    for members in map(vars, type(layer).__mro__):
        if "_follows_plan" in members or members.keys() & set(layer._calling_methods):
            break
    return "_follows_plan" in members


def plan_of(layer: Any) -> Plan | None:
    """Return the plan that a call of `layer` follows, if any. Its layers know their places."""
    return placed(layer)._plan() if follows_plan(layer) else None


def run(
    owner: Layer,
    plan: Plan,
    x: Any,
    state: Any,
    training: bool,
    axis_name: AxisName,
    *,
    residual_input: Any = None,
    attention_mask: Array | None = None,
    **extras: Any,
) -> tuple[list[Any], Any]:
    """Return the result at each tap, or else the last one, and the owner's new state.

    The shortcut starts from `residual_input`, and `extras` go to the last layer.
    """
    if attention_mask is not None and not any(_takes_mask(part) for _, part in parts(owner)):
        raise ValueError(
            f"{type(owner).__name__}: mask is for an Attention or a layer of yours that takes "
            "mask=, got none of those; a norm's mask has another shape, so give it to the norm"
        )
    mode = {"training": training, "axis_name": axis_name}
    runner = _Runner(States(owner, state), mode, attention_mask)
    if plan.add or plan.activation:
        results = [runner.block(plan, x, residual_input, **extras)]
    else:
        results = runner.chain(plan.path, x, plan.taps, **extras)
    return results, runner.states.joined()


class _Runner(NamedTuple):
    states: States
    mode: dict[str, Any]
    attention_mask: Array | None

    def chain(self, path: Sequence[Any], x: Any, taps: Sequence[int] = (), **extras: Any) -> Any:
        results, done = {0: x}, 0
        while done < len(path):
            layer, done = path[done], done + 1
            following = path[done] if done < len(path) else None
            only_reader = None if done in taps else following
            keywords = extras if following is None else {}
            if _is_stem_pool(only_reader) and (fused := self._fused(layer)):
                conv_bn = fused.conv_bn(x, axis_name=self.mode["axis_name"])
                x, stats = max_pooled(conv_bn, STEM_POOL.apply)
                self.states.set(layer, fused.state_after(stats))
                results[done := done + 1] = x
            elif _forks(layer, following):
                x = self.call(layer, x, fork=True)
                results[done] = x[0]
            else:
                with (
                    fast_math() if _hides_rounding(layer, only_reader) else contextlib.nullcontext()
                ):
                    results[done] = x = self.call(layer, x, **keywords)
            # Outside jit, a result that is kept holds its memory.
            results = {end: y for end, y in results.items() if end in taps}
        return [results[end] for end in taps] or [x]

    def block(self, plan: Plan, x: Any, residual: Any, fork: bool = False) -> Any:
        (*first, last), shortcut, add, activation, _ = plan
        (x,), is_end = self.chain(first, x), add == "inside" and activation is None
        if is_end and (main := self._fused(last)) and (side := self._fused(shortcut)):
            axis_name = self.mode["axis_name"]
            y, *stats = with_shortcut(
                main.conv_bn(x, axis_name=axis_name, fork=fork),
                side.conv_bn(residual, axis_name=axis_name),
            )
            self.states.set(last, main.state_after(stats[0]))
            self.states.set(shortcut, side.state_after(stats[1]))
            return y
        if shortcut is not None:
            residual = self.call(shortcut, residual)
        elif add:
            # With int8 products, only the int8 copy of the block's input then has to be kept.
            residual = plan.path[0]._as_read(residual)
        if is_end:
            return self.call(last, x, residual=residual, fork=fork)
        y = self.call(last, x, **({"residual": residual} if add == "inside" else {}))
        y = plus_residual(self.states.layer, y, residual if add == "after" else None)
        y = activated(y, activation)
        return (y, y) if fork else y

    def call(self, layer: Layer, x: Any, fork: bool = False, **keywords: Any) -> Any:
        if self.attention_mask is not None and _takes_mask(layer):
            keywords["mask"] = self.attention_mask
        if fork and "fork" in layer._keywords():
            return self.states.call(layer, x, **self.mode, **keywords, fork=True)
        y = self.states.call(layer, x, **self.mode, **keywords)
        return (y, y) if fork else y

    def _fused(self, layer: Any) -> Any:
        """`None` means: just call it. A summary lists every call, so it fuses nothing."""
        if layer is None or not follows_plan(layer._inner) or is_logging():
            return None
        state = self.states.get(layer)
        inner, inner_state, training = layer._opened(state, self.mode["training"])
        fused = inner._fused(inner_state, training)
        return fused and fused._replace(layer=layer, state=state)


def _takes_mask(layer: Layer) -> bool:
    """Whether an attention mask is meant for `layer`. One that would lose it on the way refuses."""
    inner, keywords = layer._inner, layer._keywords()
    if isinstance(inner, BatchNorm | FoldedNorm):
        return False
    if not any(_takes_mask(part) for _, part in parts(inner)):
        return "mask" in keywords and not follows_plan(inner)
    if "mask" not in keywords and all(p.kind != Parameter.VAR_KEYWORD for p in keywords.values()):
        raise TypeError(
            f"{type(inner).__name__}: its call must take mask= and pass it on to the attention "
            "inside it, got a call without that keyword"
        )
    return True


def _is_stem_pool(layer: Any) -> bool:
    settings: Any = jax.tree.structure(STEM_POOL)
    return type(layer) is MaxPool and settings == jax.tree.structure(layer)


def _forks(layer: Layer, following: Any) -> bool:
    """Whether `layer` can return a pair, and `following` has two uses for it."""
    if following is None:
        return False
    both: Any = layer._inner, following._inner
    return all(follows_plan(b) and b._takes_pairs for b in both) and bool(both[1]._plan().add)


def _hides_rounding(layer: Layer, reader: Any) -> bool:
    """A norm that takes its statistics over the pixels keeps no exact zero or sign either."""
    return type(layer._inner) is Conv2d and reader is not None and type(reader._inner) is GroupNorm
