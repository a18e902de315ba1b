"""Residual blocks."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from inspect import Parameter
from typing import Any, Literal, NamedTuple

from jax import Array

from jaxops._ops.activation_lookup import ActivationLike
from jaxops._ops.normalization.folding.running import with_shortcut
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName, Layer, static
from jaxops.nn.layers.conv_norm import ConvNorm, fusable
from jaxops.nn.layers.convolution import ConvLayer
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.functions import activated
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm, GroupNorm, plus_residual
from jaxops.nn.layers.parts import States, walk

_NORMS = BatchNorm | FoldedNorm | GroupNorm


class Plan(NamedTuple):
    """What a block computes. Without `adds`, it is only its path."""

    path: Sequence[Any]
    shortcut: Any = None
    activation: ActivationLike | None = None
    adds: bool = True


class Block(Layer):
    """The base of the residual blocks, each of which says how its fields make a `Plan`."""

    _: KW_ONLY
    add: Literal["inside", "after"] | None = static(None)

    def __check_init__(self) -> None:
        if self.add not in (None, "inside", "after"):
            raise ValueError(
                f'{check.name(self)}: add must be "inside", "after" or None, got {self.add!r}'
            )

    @abc.abstractmethod
    def _plan(self, training: bool) -> Plan: ...

    def __call__(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
        fork: bool = False,
    ) -> tuple[Any, Any]:
        (*first, last), shortcut, activation, adds = self._plan(training)
        is_inside = adds and self._adds_inside(last)
        states, mode = States(self, state), {"training": training, "axis_name": axis_name}
        x, residual = x if isinstance(x, tuple) else (x, x)
        for layer in first:
            x = states.call(layer, x, **mode)
        if is_inside and shortcut and activation is None:
            main, side = (fusable(part, states.get(part), training) for part in (last, shortcut))
            if main and side:
                units = main.unit(x, axis_name, fork), side.unit(residual, axis_name)
                y, stats, shortcut_stats = with_shortcut(*units)
                states.set(last, main.state_after(stats))
                states.set(shortcut, side.state_after(shortcut_stats))
                return y, states.joined()
        if shortcut:
            residual = states.call(shortcut, residual, **mode)
        if is_inside:
            mode["residual"] = residual
        is_added_after = adds and not is_inside
        if activation is None and not is_added_after and "fork" in _parameters(last):
            return states.call(last, x, fork=fork, **mode), states.joined()
        y = states.call(last, x, **mode)
        y = activated(plus_residual(self, y, residual if is_added_after else None), activation)
        return (y, y) if fork else y, states.joined()

    def _adds_inside(self, last: Layer) -> bool:
        names, start = _parameters(last), f"{check.name(self)}:"
        is_open = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in names.values())
        if self.add == "inside" and not ("residual" in names or is_open):
            raise ValueError(
                f'{start} add="inside" needs a last layer that takes residual=, '
                f"got a {check.name(last._inner)}"
            )
        if self.add:
            return self.add == "inside"
        if is_open and "residual" not in names:
            raise ValueError(
                f"{start} the path ends in a {check.name(last._inner)} that takes any keyword, so "
                'it may or may not add a residual. Pass add="inside" to call it with residual=, '
                'or add="after" to add to its result'
            )
        path = self._plan(training=True).path
        if "residual" not in _parameters(path[-1]) and _is_last_norm_activated(path):
            raise ValueError(
                f"{start} the path ends in a {check.name(path[-1]._inner)}, and its last norm has "
                "an activation, so the sum could go on either side of that. For activation(z) + x, "
                'pass add="after". For activation(z + x), take the activation from the norm and '
                "give it to the block"
            )
        return "residual" in names


class ResidualBlock(Block):
    """`path` applied in order, plus `shortcut(x)` or `x`, and then `activation`.

    With `add="inside"` the last layer is called with `residual=`, which a norm adds before its own
    activation. With `add="after"` the sum follows the last layer. The default is "inside" if that
    layer names `residual`, as `ConvNorm`, `BatchNorm` and `GroupNorm` do, and otherwise "after";
    but where that leaves doubt, the block asks which is meant.

    `x` may be the pair that a previous block returns when it is called with `fork=True`.

    >>> conv = jaxops.nn.Conv2d.init(jax.random.key(0), 3, 3, 1)
    >>> block = jaxops.nn.ResidualBlock([jaxops.nn.ConvNorm(conv, jaxops.nn.BatchNorm.init(3))])
    >>> print(block(jnp.ones((2, 4, 4, 3)), block.init_state(), training=True)[0].shape)
    (2, 4, 4, 3)
    """

    only_calls_parts = True

    path: Sequence[Any]
    shortcut: Any = None
    _: KW_ONLY
    activation: ActivationLike | None = static(None)

    def __check_init__(self) -> None:
        super().__check_init__()
        check.sequence(self, "path")
        if not self.path:
            raise ValueError("ResidualBlock: path must have at least one layer, got none")
        check.layers(self, "path", "shortcut")
        check.activation(self)

    def join_state(self, states: dict[str, Any]) -> dict[str, Any]:
        return {"shortcut": None} | states | {"path": tuple(states.get("path", ()))}

    def _plan(self, training: bool) -> Plan:
        return Plan(self.path, self.shortcut, self.activation)


def can_fork(block: Any, following: Any) -> bool:
    """Whether `block` can return a pair, and `following` has two uses for it."""
    # A subclass with a `__call__` of its own may know nothing of pairs.
    are_plain = all(type(b._inner).__call__ is Block.__call__ for b in (block, following))
    return are_plain and following._inner._plan(training=False).adds


def _is_last_norm_activated(path: Sequence[Any]) -> bool:
    """A norm that comes before a convolution or a dense layer is not the path's end."""
    kinds = _NORMS | ConvLayer | Dense
    weighted = [node for layer in path for _, node in walk(layer) if isinstance(node, kinds)]
    return any(isinstance(node, _NORMS) and node.activation is not None for node in weighted[-1:])


def _parameters(layer: Any) -> Mapping[str, Parameter]:
    """Return those of the call that a layer's keywords end up in."""
    call: Any = type(layer._inner).__call__
    return _parameters(layer._inner.norm) if call is ConvNorm.__call__ else call.parameters
