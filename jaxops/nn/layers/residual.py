"""Residual blocks."""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
from jax import Array

from jaxops._activation_lookup import ActivationLike
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName, Layer, static
from jaxops.nn.layers.calls import logged_calls
from jaxops.nn.layers.conv_norm import ConvNorm, parts_of, unit_of, with_stats
from jaxops.nn.layers.dropout import DropPath
from jaxops.nn.layers.frozen import unwrapped
from jaxops.nn.layers.functions import activated
from jaxops.nn.layers.normalization import BatchNorm, plus_residual
from jaxops.normalization.folding.calls import with_shortcut


class ResidualBlock(Layer):
    """`path` applied in order, plus `shortcut(x)` or `x`, and then `activation`.

    Where `path` ends in a `ConvNorm`, `BatchNorm` or `GroupNorm`, the sum is taken inside it,
    before its own activation. So it is in a layer of yours that takes `residual`, or passes its
    `**extras` on to one such norm. The result of any other layer is added to.

    `x` may be the pair that a previous block returns when it is called with `fork=True`.

    >>> conv = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 3, 1)
    >>> block = jaxops.nn.ResidualBlock([jaxops.nn.ConvNorm(conv, jaxops.nn.BatchNorm.init(3))])
    >>> print(block(jnp.ones((2, 4, 4, 3)), block.init_state(), training=True)[0].shape)
    (2, 4, 4, 3)
    """

    path: Sequence[Any]
    shortcut: Any = None
    _: KW_ONLY
    activation: ActivationLike | None = static(None)

    def __check_init__(self) -> None:
        check.sequence(self, "path")
        if not self.path:
            raise ValueError("ResidualBlock: path must have at least one layer, got none")
        check.layers(self, "path", "shortcut")
        check.activation(self)

    def init_state(self) -> dict[str, Any]:
        return {
            "path": tuple(layer.init_state() for layer in self.path),
            "shortcut": self.shortcut and self.shortcut.init_state(),
        }

    def __call__(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
        fork: bool = False,
    ) -> tuple[Any, dict[str, Any]]:
        check.state_entries(self, state, "path", "shortcut")
        mode: Any = {"training": training, "axis_name": axis_name}
        x, residual = x if isinstance(x, tuple) else (x, x)
        *first, (last, last_state) = zip(self.path, state["path"], strict=True)
        shortcut, shortcut_state, path_state = self.shortcut, state["shortcut"], []
        for layer, layer_state in first:
            x, layer_state = layer(x, layer_state, **mode)
            path_state.append(layer_state)
        main = parts_of(last, last_state, training)
        side = shortcut and parts_of(shortcut, shortcut_state, training)
        if main and side and self.activation is None:
            y, stats, shortcut_stats = with_shortcut(
                unit_of(last, main, x, axis_name, fork),
                unit_of(shortcut, side, residual, axis_name),
            )
            last_state = with_stats(last, last_state, main, stats)
            shortcut_state = with_stats(shortcut, shortcut_state, side, shortcut_stats)
        else:
            if shortcut:
                residual, shortcut_state = shortcut(residual, shortcut_state, **mode)
            y, last_state = _joined(
                self, last, x, last_state, residual, self.activation, fork, mode
            )
        return y, {"path": (*path_state, last_state), "shortcut": shortcut_state}


class InvertedResidual(Layer):
    """The block of MobileNetV2 and EfficientNet: `expand`, `depthwise`, `excite` and `project`.

    `expand` and `excite` may be `None`. With `residual`, x is added to the result, which training
    first drops for a share `drop_path` of the examples. `fork` is as in `ResidualBlock`.

    >>> block = jax.eval_shape(jaxops.nn.mobilenet_v2, jax.random.key(0)).stages[1][1]
    >>> print(block.depthwise.conv, block.residual)
    Conv2d(weight=f32[3,3,1,144], padding=1, groups=144) True
    """

    expand: Any
    depthwise: Any
    excite: Any
    project: Any
    residual: bool = static(False)
    drop_path: float = static(0.0)

    def __check_init__(self) -> None:
        check.layers(self, "expand", "depthwise", "excite", "project")
        check.number(self, "drop_path", 1)

    def __call__(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
        fork: bool = False,
    ) -> tuple[Any, dict[str, Any]]:
        first = [name for name in ("expand", "depthwise", "excite") if getattr(self, name)]
        check.state_entries(self, state, *first, "project")
        mode: Any = {"training": training, "axis_name": axis_name}
        x, residual = x if isinstance(x, tuple) else (x, x)
        state = dict(state)
        for name in first:
            x, state[name] = getattr(self, name)(x, state[name], **mode)
        if self.residual and self.drop_path and training:
            x, state["project"] = self.project(x, state["project"], **mode)
            y, _ = _joined(self, DropPath(self.drop_path), x, None, residual, None, fork, mode)
        else:
            added = residual if self.residual else None
            y, state["project"] = _joined(
                self, self.project, x, state["project"], added, None, fork, mode
            )
        return y, state


def can_fork(block: Layer, following: Layer | None) -> bool:
    """Whether `block` can return a pair, and `following` has two uses for it."""
    if following is None or not (_is_plain_block(block) and _is_plain_block(following)):
        return False
    following = unwrapped(following)
    return following.residual if isinstance(following, InvertedResidual) else True


def _is_plain_block(layer: Layer) -> bool:
    """A subclass with a `__call__` of its own may know nothing of pairs."""
    return type(unwrapped(layer)).__call__ in (ResidualBlock.__call__, InvertedResidual.__call__)


def _joined(
    block: Layer,
    last: Layer,
    x: Array,
    state: Any,
    residual: Array | None,
    activation: ActivationLike | None,
    fork: bool,
    mode: dict[str, Any],
) -> tuple[Any, Any]:
    """Run a block's last layer, and add the residual."""
    if _takes(last, "residual") or _passes_on(last, x, state, residual, mode):
        if activation is None and _takes(last, "fork"):
            return last(x, state, residual=residual, fork=fork, **mode)  # type: ignore[call-arg]
        y, state = last(x, state, residual=residual, **mode)  # type: ignore[call-arg]
    else:
        y, state = last(x, state, **mode)
        y = plus_residual(block, y, residual)
    y = activated(y, activation)
    return (y, y) if fork else y, state


def _takes(layer: Layer, keyword: str) -> bool:
    layer = unwrapped(layer)
    if isinstance(layer, ConvNorm) and type(layer).__call__ is ConvNorm.__call__:
        return _takes(layer.norm, keyword)
    call = type(layer).__call__
    return call is BatchNorm.__call__ or keyword in inspect.signature(call).parameters


def _passes_on(last: Any, x: Array, state: Any, residual: Array | None, mode: Any) -> bool:
    """Whether a layer with `**extras` hands `residual` to one norm. Only tracing it can tell.

    It might instead ignore its keywords, or hand them to all of its layers.
    """
    own: Any = unwrapped(last)
    while type(own).__call__ is ConvNorm.__call__:
        own = unwrapped(own.norm)
    parameters = inspect.signature(own.__call__).parameters
    if residual is None or not any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
        return False

    def run(residual: Array) -> Any:
        return last(x, state, residual=residual, key=jax.random.key(0), **mode)

    try:
        with logged_calls() as calls:
            jaxpr = jax.make_jaxpr(run)(residual).jaxpr
    except (TypeError, ValueError):
        return False
    given = [call for call in calls if "residual" in call.keywords]
    if any(call.parent is not caller for caller, call in itertools.pairwise(given)):
        return False
    # With a bare `**mode`, a layer that goes on after its norm did not mean to pass it.
    if "training" not in parameters and given[-1].output[0] is not given[0].output[0]:
        return False
    return any(jaxpr.invars[0] is value for step in jaxpr.eqns for value in step.invars)
