"""Finding attention, and running the op so that it gives the original's results."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxops._core.dtypes import cast, compute_dtype, widen
from jaxops._ops.attention.band import Band
from jaxops._ops.attention.blocks import Scoring
from jaxops._ops.attention.dot_product import attend, choose_route, laid_out_by_xla
from jaxops._tools.accelerate.attention import gain
from jaxops._tools.accelerate.attention.axes import AttentionAxes, first_product, second_product
from jaxops._tools.accelerate.attention.evaluation import evaluated, largest_constant_in
from jaxops._tools.accelerate.attention.masks import Condition, banded, known_mask
from jaxops._tools.accelerate.attention.scores import Scores, scores_behind
from jaxops._tools.accelerate.attention.softmax import may_be_in_a_softmax
from jaxops._tools.accelerate.attention.steps import ON_WEIGHTS, follows_a_product, source
from jaxops._tools.accelerate.dataflow import Arrays, Dataflow, Equation, Value
from jaxops._tools.accelerate.first_order import FirstOrder
from jaxops._tools.accelerate.matching import Candidate, Op
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import Labels, View, is_usual_float, typed_as

# A score that is replaced by less than this has a weight of exactly 0, in any working model.
_HIDDEN, _HIDDEN_IN_FLOAT16 = -1e7, -2.9e4


def candidates(flow: Dataflow) -> Iterator[Candidate]:
    for equation in flow.equations:
        for side in (0, 1) if equation.name == "dot_general" else ():
            step = source(equation.inputs[side], may_be_in_a_softmax, ON_WEIGHTS)
            if step and follows_a_product(step.inputs[0]) and second_product(equation, side):
                read = functools.partial(_read, flow, equation, side)
                yield Candidate("attention", equation.outputs[0], read)
                break


def _read(flow: Dataflow, product: Equation, side: int) -> Op:
    found = FoundAttention.of(flow, product, side)
    jax.make_jaxpr(found.require_a_gain)(*(value.aval for value in found.inputs))
    return FirstOrder(flow, found, also_forward=True)


@dataclasses.dataclass(frozen=True)
class FoundAttention:
    q: View
    k: View
    v: View
    scores: Scores
    scoring: Scoring
    visible: list[Condition]
    """What the band leaves of the mask."""
    biases: list[tuple[float, View]]
    axes: AttentionAxes
    dtype: Any
    result: Value
    labels: Labels

    @classmethod
    def of(cls, flow: Dataflow, product: Equation, side: int) -> "FoundAttention":
        labelled = second_product(product, side)
        assert labelled
        (weights, v, labels, key), (result,) = labelled, product.outputs
        shape = product.inputs[side].aval.shape
        if any(export.is_symbolic_dim(size) or size == 0 for size in (*shape, *result.aval.shape)):
            raise Mismatch("a size is symbolic or 0")
        scores = scores_behind(weights, key)
        q, k = first_product(scores.product, key)
        tables = [*(c.view for c in scores.visible), *(bias for _, bias in scores.biases)]
        if any(part.size != part.whole for view in (q, k, *tables) for part in view.parts):
            raise Mismatch("its scores are reshaped in a way that splits an axis")
        axes = AttentionAxes.of(q, k, v, key, shape)
        if flow.escapes(scores.product.value, [result]):
            raise Mismatch("its scores or its weights are returned, or used elsewhere")
        operands = (q.value, k.value, *product.inputs)
        dtype = _checked_dtype([scores.product.value.equation, product], operands)
        if any(product.inputs[side].aval.sharding.spec[i] for i in (axes.query, key)):
            raise Mismatch("its positions are explicitly sharded")
        band, visible, biases = _hidden_parts(scores, axes)
        # In float16, a product that the original scales before it rounds could overflow.
        rounded = {scores.product.value.aval.dtype} | scores.dtypes - {np.dtype("float16")}
        rounds = dtype.itemsize < 4 and dtype in rounded
        scoring = Scoring(scores.scale, scores.soft_cap, band, rounds_products=rounds)
        return cls(q, k, v, scores, scoring, visible, biases, axes, dtype, result, labels)

    @property
    def name(self) -> str:
        """It tells apart all that differs between layers whose steps are alike."""
        before, after = band = self.scoring.band
        parts = [
            "attention",
            after == 0 and "causal",
            after and f"{after} ahead",
            band.before is not None and f"{before} behind",
            self.visible and "mask",
            self.biases and "bias",
            self.scoring.soft_cap and "soft cap",
        ]
        return ", ".join(str(part) for part in parts if part)

    @property
    def inputs(self) -> list[Value]:
        views = [
            self.q,
            self.k,
            self.v,
            *(c.view for c in self.visible),
            *(b for _, b in self.biases),
        ]
        return [*dict.fromkeys(filter(None, [*(v.value for v in views), self.scores.scale_array]))]

    @property
    def outputs(self) -> list[Value]:
        return [self.result]

    def run(self, arrays: Arrays) -> list[Array]:
        given = [arrays[value] for value in self.inputs]
        return [typed_as(laid_out_by_xla(self._attend, self.result.aval, *given), self.result)]

    def _operands(self, *given: Array) -> tuple[Array, Array, Array, Any, Any]:
        axes, arrays = self.axes, dict(zip(self.inputs, given, strict=True))
        q, k, v = (
            cast(axes.read(x, arrays, groups, repeat=True), self.dtype)
            for x, groups in [
                (self.q, axes.of_queries),
                (self.k, axes.of_keys),
                (self.v, axes.of_values),
            ]
        )
        if self.scores.scale_array:
            factor = cast(jnp.reshape(arrays[self.scores.scale_array], ()), compute_dtype(q.dtype))
            q = cast(widen(q) / factor if self.scores.divides else widen(q) * factor, q.dtype)
        read = functools.partial(axes.read, arrays=arrays, groups=axes.of_scores, repeat=False)
        masks = [read(view).astype(bool) != negated for view, negated in self.visible]
        biases = [read(x) if c == 1 else c * widen(read(x)) for c, x in self.biases]
        if len(biases) > 1:
            biases = [cast(bias, compute_dtype(self.dtype)) for bias in biases]
        mask = functools.reduce(operator.and_, masks) if masks else None
        return q, k, v, mask, functools.reduce(operator.add, biases) if biases else None

    def _attend(self, *given: Array) -> Array:
        q, k, v, mask, bias = self._operands(*given)
        y = attend(q, k, v, mask, bias, self.scoring)
        sees, _ = self.scoring.band.in_use(mask, q.shape[1], k.shape[1])
        if sees is not None and self.scores.fills and not self.scores.zeroes_hidden:
            # The original gives equal weights to a row that is all filled, or NaN if with -inf.
            mean = cast(widen(v).mean(1, keepdims=True), y.dtype).repeat(
                q.shape[2] // v.shape[2], 2
            )
            y = jnp.where(sees[..., None], y, jnp.nan if -np.inf in self.scores.fills else mean)
        return self.axes.restored(y, self.labels, self.result.aval.shape)

    def require_a_gain(self, *given: Array) -> None:
        q, k, v, mask, bias = self._operands(*given)
        if choose_route(q, k, v, mask, bias, self.scoring, None) == "xla":
            gain.require_of_blocks(q, k, mask is not None, self.scoring)


def _checked_dtype(products: list[Any], operands: tuple[Value, ...]) -> Any:
    """Return the dtype in which the op rounds no operand of the two products."""
    dtypes = {value.aval.dtype for value in operands}
    for dtype in dtypes | {product.outputs[0].aval.dtype for product in products}:
        if not is_usual_float(dtype):
            raise Mismatch(f"it computes in {dtype}")
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*dtypes)
    usual = (None, (lax.Precision.DEFAULT,) * 2)
    if dtype.itemsize >= 4 and any(p.params["precision"] not in usual for p in products):
        raise Mismatch("it states its own precision")
    return dtype


def _require_biases_above_the_fill(scores: Scores, axes: AttentionAxes) -> None:
    """Where a bias sinks all that a row sees to the fill, the original weighs the hidden keys."""
    fill = max(scores.fills, default=-np.inf)
    for factor, bias in scores.biases if fill > -np.inf else ():
        may_be_padding = bias.axes <= {*axes.batch, axes.key}
        if may_be_padding or abs(factor) * largest_constant_in(bias.value) > -fill / 2:
            raise Mismatch("its bias may be a second mask, which outweighs the first; join the two")


def _hidden_parts(
    scores: Scores, axes: AttentionAxes
) -> tuple[Band, list[Condition], list[tuple[float, View]]]:
    """Return the band, and what is left beside it of the mask and the biases."""
    hidden = _HIDDEN_IN_FLOAT16 if np.dtype("float16") in scores.dtypes else _HIDDEN
    if any(not fill <= hidden for fill in scores.fills):
        raise Mismatch(f"its mask sets scores to {max(scores.fills):g}, which may not hide them")
    _require_biases_above_the_fill(scores, axes)
    band, visible = banded(scores.visible, axes.query, axes.key)
    queries, keys = axes.sizes[axes.query], axes.sizes[axes.key]
    may_see_nothing = visible or (band.before is not None and queries > keys + band.before)
    if (
        may_see_nothing
        and (len(scores.fills) > 1 or scores.has_late_bias)
        and not scores.zeroes_hidden
    ):
        raise Mismatch("a row that its mask hides wholly would have unequal weights")
    if scores.visible or len(scores.biases) != 1:
        return band, visible, scores.biases
    # A constant bias may be a mask in disguise.
    ((factor, bias),) = scores.biases
    if not {axes.query, axes.key} <= bias.axes or (array := evaluated(bias.value)) is None:
        return band, visible, scores.biases
    is_visible = ~(array <= hidden / factor if factor > 0 else array >= hidden / factor)
    is_moderate = np.abs(array) < abs(hidden / factor) / 2
    if not is_moderate.any(bias.labels.index(axes.key)).all():
        return band, visible, scores.biases
    known = known_mask(is_visible, bias, axes.query, axes.key)
    is_only_a_mask = known.is_exact and not array[is_visible].any()
    return known.band, visible, [] if is_only_a_mask else scores.biases
