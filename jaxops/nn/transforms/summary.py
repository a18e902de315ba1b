"""A table of a model's layers."""

import math
from typing import Any

import jax

from jaxops._core import checks
from jaxops._ops.int8 import Int8Weight
from jaxops._ops.normalization.stand_ins import started_anew
from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.calls import LayerCall, logged_calls
from jaxops.nn.layers.frozen import Frozen, is_absent
from jaxops.nn.transforms import surgery


def summary(model: Layer, x: Any, *args: Any, depth: int | None = None, **keywords: Any) -> str:
    """Return a table of each layer's output shape and parameter count, without running the model.

    The model is traced as `model(x, state, *args, training=False, **keywords)`. Any array in the
    inputs or the model may be a `jax.ShapeDtypeStruct`. The layers are listed as they are called,
    down to `depth` levels, and a layer's count includes the layers in it.

    >>> dense = jaxops.nn.Dense.init(jax.random.key(0), 12, 2)
    >>> model = jaxops.nn.Sequential([jaxops.nn.Flatten(), dense])
    >>> print(jaxops.nn.summary(model, jnp.ones((5, 4, 3))))
    layer        type        output   parameters
    model        Sequential  (5, 2)           26
      layers[0]  Flatten     (5, 12)           0
      layers[1]  Dense       (5, 2)           26
    26 parameters, of which 26 are trainable
    """
    surgery.check_model("summary", model)
    deepest = math.inf if depth is None else checks.integer("summary", "depth", depth, 0)
    rows = [("layer", "type", "output", "parameters")]

    leaves, layout = jax.tree.flatten((args, {"training": False} | keywords))

    def trace(model: Layer, state: Any, x: Any, arrays: dict[int, Any]) -> None:
        args, keywords = jax.tree.unflatten(layout, (dict(enumerate(leaves)) | arrays).values())
        with logged_calls() as calls:
            model(x, state, *args, **keywords)
        rows.extend(_row(c) for c in calls if (c.step or not c.parent) and _level(c) <= deepest)

    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}
    jax.eval_shape(trace, model, started_anew(model.init_state()), x, arrays)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"{path:{widths[0]}}  {kind:{widths[1]}}  {output:{widths[2]}}  {count:>{widths[3]}}"
        for path, kind, output, count in rows
    ]
    total, trainable = _count(model), _count(model, with_frozen=False)
    return "\n".join([*lines, f"{total:,} parameters, of which {trainable:,} are trainable"])


def _level(call: LayerCall) -> int:
    return _level(call.parent) + bool(call.step) if call.parent else 0


def _row(call: LayerCall) -> tuple[str, str, str, str]:
    kind = type(call.layer._inner).__name__ + isinstance(call.layer, Frozen) * ", frozen"
    # A forked result is one array twice.
    arrays = jax.tree.leaves(call.output[0] if isinstance(call.output, tuple) else call.output)
    shapes = dict.fromkeys(str(getattr(array, "shape", ())) for array in arrays)
    path = "  " * _level(call) + (call.path or "model")
    return path, kind, " ".join(shapes), f"{_count(call.layer):,}"


def _count(layer: Layer, with_frozen: bool = True) -> int:
    nodes = jax.tree.leaves(
        layer,
        is_leaf=lambda node: isinstance(node, Int8Weight) or (with_frozen and is_absent(node)),
    )
    weights = [node.values if isinstance(node, Int8Weight) else node for node in nodes]
    if not with_frozen:
        weights = [node for node in nodes if not isinstance(node, Int8Weight)]
    return sum(math.prod(getattr(weight, "shape", ())) for weight in weights)
