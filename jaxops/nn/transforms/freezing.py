"""Freezing parts of a model, and thawing them."""

from collections.abc import Callable
from typing import Any, TypeVar

from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.frozen import Frozen, frozen
from jaxops.nn.layers.parts import walk
from jaxops.nn.transforms import surgery

Model = TypeVar("Model", bound=Layer)


def freeze(model: Model, state: Any, where: Callable[[Model], Any]) -> tuple[Model, Any]:
    """Move the parameters of some layers into `state`, and run those layers in evaluation mode.

    `where(model)` returns the layers: one, or any nest of lists and tuples of them. The model's
    leaves are then still all trainable, so no gradient, weight decay or optimiser moment exists for
    the frozen ones. Make the optimiser's state afterwards.

    >>> model = jaxops.nn.Sequential([jaxops.nn.BatchNorm.init(3), jaxops.nn.BatchNorm.init(3)])
    >>> model, state = jaxops.nn.freeze(model, model.init_state(), lambda m: m.layers[0])
    >>> print(len(jax.tree.leaves(model)), len(jax.tree.leaves(state)))
    2 6
    """
    model, chosen = surgery.selection("freeze", model, where)

    def change(layer: Layer, state: Any) -> tuple[Any, Any]:
        if not any(node in chosen for _, node in walk(layer)):
            return layer, state
        if layer in chosen or isinstance(layer, Frozen):
            return frozen(*thaw_all("freeze", layer, state))
        return surgery.map_parts("freeze", layer, state, change)

    return change(model, state)


def unfreeze(
    model: Model, state: Any, where: Callable[[Model], Any] | None = None
) -> tuple[Model, Any]:
    """Undo `freeze`, for the whole model or for the layers that `where(model)` returns.

    >>> norm = jaxops.nn.BatchNorm.init(3)
    >>> model, state = jaxops.nn.freeze(norm, norm.init_state(), lambda m: m)
    >>> print(jaxops.nn.unfreeze(model, state)[0])
    BatchNorm(scale=f32[3], bias=f32[3])
    """
    model, chosen = surgery.selection("unfreeze", model, where or (lambda m: m))

    def change(layer: Layer, state: Any) -> tuple[Any, Any]:
        if layer in chosen or layer._inner in chosen:
            return thaw_all("unfreeze", layer, state)
        inside = [node for _, node in walk(layer) if node in chosen]
        if inside and isinstance(layer, Frozen):
            raise ValueError(
                f"unfreeze: where must return whole frozen layers, got {chosen[inside[0]]}, which "
                f"is part of a frozen {type(layer.layer).__name__}; unfreeze that, and freeze the "
                "rest of it again"
            )
        return surgery.map_parts("unfreeze", layer, state, change) if inside else (layer, state)

    return change(model, state)


def thaw_all(op: str, layer: Layer, state: Any) -> tuple[Layer, Any]:
    if isinstance(layer, Frozen):
        return layer.thawed(state)
    if not surgery.contains(layer, Frozen):
        return layer, state
    return surgery.map_parts(op, layer, state, lambda *pair: thaw_all(op, *pair))
