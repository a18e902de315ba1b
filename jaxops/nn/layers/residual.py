"""Residual blocks."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from inspect import Parameter
from typing import Any, Literal, Self

from jax import Array

from jaxops._ops.activation_lookup import ActivationLike
from jaxops.nn.layers import checks as check
from jaxops.nn.layers.base import AxisName, static
from jaxops.nn.layers.calls import draws_nothing
from jaxops.nn.layers.conv_norm import ConvNorm
from jaxops.nn.layers.convolution import ConvLayer
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm, GroupNorm
from jaxops.nn.layers.parts import is_layer, walk
from jaxops.nn.layers.plan import Plan, Planned, run
from jaxops.nn.layers.pytree import filled

_NORMS = BatchNorm | FoldedNorm | GroupNorm


class Block(Planned):
    """The base of the residual blocks. Where the sum goes follows from the layers' types alone."""

    _follows_plan = _takes_pairs = True

    _: KW_ONLY
    add: Literal["inside", "after"] | None = static(None)

    def __check_init__(self) -> None:
        """A subclass checks its own fields first, since this reads its plan."""
        if self.add not in (None, "inside", "after"):
            raise ValueError(
                f'{check.name(self)}: add must be "inside", "after" or None, got {self.add!r}'
            )
        plan = self._plan()
        if plan.add and is_layer(plan.path[-1]):  # In a tree of optax labels it need not be.
            self._check_sum(plan.path)

    def _residual_plan(
        self, path: Sequence[Any], shortcut: Any = None, activation: ActivationLike | None = None
    ) -> Plan:
        is_taken = is_layer(path[-1]) and "residual" in path[-1]._keywords()
        return Plan(path, shortcut, self.add or ("inside" if is_taken else "after"), activation)

    def _check_sum(self, path: Sequence[Any]) -> None:
        names, start, last = (
            path[-1]._keywords(),
            f"{check.name(self)}:",
            check.name(path[-1]._inner),
        )
        if "residual" in names or self.add == "after":
            return
        is_open = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in names.values())
        if self.add and not is_open:
            raise ValueError(
                f'{start} add="inside" needs a last layer that takes residual=, got a {last}'
            )
        if not self.add and is_open:
            raise ValueError(
                f"{start} the path ends in a {last} that takes any keyword, so it may or may not "
                'add a residual. Pass add="inside" to call it with residual=, or add="after" to '
                "add to its result"
            )
        if not self.add and _is_last_norm_activated(path):
            raise ValueError(
                f"{start} the path ends in a {last}, and its last norm has an activation, so the "
                'sum could go on either side of that. For activation(z) + x, pass add="after". For '
                "activation(z + x), take the activation from the norm and give it to the block"
            )

    @draws_nothing
    def __call__(
        self,
        x: Any,
        state: Any,
        *,
        training: bool,
        axis_name: AxisName = None,
        key: Array | None = None,
        mask: Array | None = None,
        fork: bool = False,
    ) -> tuple[Any, Any]:
        x, residual = x if isinstance(x, tuple) else (x, x)
        inputs: Any = {"residual_input": residual, "attention_mask": mask, "fork": fork}
        (y,), state = run(self, self._plan(), x, state, training, axis_name, **inputs)
        return y, state


class ResidualBlock(Block):
    """`path` applied in order, plus `shortcut(x)` or `x`, and then `activation`.

    With `add="inside"` the last layer is called with `residual=`, which a norm adds before its own
    activation. With `add="after"` the sum follows the last layer. The default is "inside" if that
    layer names `residual`, as `ConvNorm`, `BatchNorm` and `GroupNorm` do, and otherwise "after";
    but where that leaves doubt, making the block raises an error that asks which is meant.
    A call's `mask=` reaches the attention inside, as in a `Sequential`.

    Called with `fork=True`, a block or a norm returns its result twice, and `x` may be such a pair.
    The gradients of the path and the shortcut then reach that norm separately, and it adds them in
    a pass that it makes anyway. A `Sequential` and the models do this between their blocks.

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
        check.sequence(self, "path")
        if not self.path:
            raise ValueError("ResidualBlock: path must have at least one layer, got none")
        check.layers(self, "path", "shortcut")
        check.activation(self)
        super().__check_init__()

    def join_state(self, states: dict[str, Any]) -> dict[str, Any]:
        return {"shortcut": None} | states | {"path": tuple(states.get("path", ()))}

    def _plan(self) -> Plan:
        return self._residual_plan(self.path, self.shortcut, self.activation)

    def _canonical(self) -> Self:
        """A ResNet's last activation is the norm's, or the block's if a `DropPath` follows."""
        *first, last = self.path
        ends_in_a_norm = type(last) is ConvNorm and isinstance(last.norm, _NORMS)
        if not ends_in_a_norm or self.add == "after" or self.activation is not None:
            return self

        def changed(layer: Any, **fields: Any) -> Any:  # No checks: the leaves may be anything.
            return filled(type(layer), vars(layer) | fields)

        bare = changed(last, norm=changed(last.norm, activation=None))
        return changed(self, path=(*first, bare), activation=last.norm.activation, add=None)


def _is_last_norm_activated(path: Sequence[Any]) -> bool:
    """A norm that comes before a convolution or a dense layer is not the path's end."""
    kinds = _NORMS | ConvLayer | Dense
    weighted = [
        node for _, node in walk(list(path), enters=lambda _: True) if isinstance(node, kinds)
    ]
    return any(isinstance(node, _NORMS) and node.activation is not None for node in weighted[-1:])
