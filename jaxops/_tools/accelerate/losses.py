"""Recognising cross-entropy.

Only the passes over the logits are replaced. What the program then does with each row's values,
such as masking, weighting and averaging, stays its own code.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array

from jaxops._core.jaxprs import Call, bind, uses
from jaxops._kernels.choice import choose
from jaxops._ops.losses.chunks import ChunkedHead, chunk_count, thrifty_chunk_count
from jaxops._ops.losses.statistics import LogitPasses, LogitStats, logit_stats
from jaxops._tools.accelerate.dataflow import Arrays, Dataflow, Value
from jaxops._tools.accelerate.first_order import FirstOrder
from jaxops._tools.accelerate.logits import FoundHead, FoundLogits
from jaxops._tools.accelerate.logsumexp import logits_of
from jaxops._tools.accelerate.loss_labels import FoundLabels
from jaxops._tools.accelerate.loss_reads import LogitReader, Read
from jaxops._tools.accelerate.loss_total import Total
from jaxops._tools.accelerate.matching import Candidate, Op
from jaxops._tools.accelerate.report import Mismatch
from jaxops._tools.accelerate.views import is_usual_float, typed_as

PRIMITIVES = {"reduce_max", "stop_gradient", "is_finite", "exp", "log", "abs", "sign", "tanh"}
PRIMITIVES |= {"iota", "eq", "lt", "gather", "concatenate", "slice", "argmax", "square", "pow"}
"""Those of the jitted helpers that the pattern must be followed through."""


def may_hide_a_head(call: Call) -> bool:
    """A jitted model that returns logits large enough for chunks must be read with its loss."""
    types = [
        aval
        for aval in call.body.out_avals
        if getattr(aval, "ndim", 0) > 1 and is_usual_float(aval.dtype)
    ]
    counts = (chunk_count(aval.size, 1, aval.dtype, aval) for aval in types)
    return any(count > 1 for count in counts) and uses(call.body, ["dot_general"])


def candidates(flow: Dataflow) -> Iterator[Candidate]:
    seen: set[FoundLogits] = set()
    for equation in flow.equations:
        z = logits_of(flow, equation)
        if z and z.aval.shape[-1] != 1 and (logits := FoundLogits.of(z)) not in seen:
            seen.add(logits)
            reader = LogitReader(flow, z)
            if reader.looks_like_a_loss:
                read = functools.partial(_replacement, flow, reader, z)
                yield Candidate("cross-entropy", equation.outputs[0], read)


def _replacement(flow: Dataflow, reader: LogitReader, z: Value) -> Op:
    if not is_usual_float(reader.logits.source.aval.dtype) or 0 in z.aval.shape:
        raise Mismatch(f"its logits are {reader.logits.source.aval.str_short()}")
    labels = next((read.labels for read in reader.reads if read.labels), None)
    if labels is None:
        raise Mismatch("no integer label picks one class of each row")
    reads = [read for read in reader.reads if read.labels in (None, labels)]
    # Without chunks, an argmax stays as it is, since labels may be made from it.
    loss = CrossEntropy(
        reader.logits, z.aval.shape, labels, [read for read in reads if read.extra != "argmax"]
    )
    if any(
        mix.shifted and flow.escapes(value, loss.outputs) for value, mix in reader.mixes.items()
    ):
        raise Mismatch("something else needs the probabilities of all classes")
    if _is_circular(flow, loss):
        raise Mismatch("its labels or weights are made from the loss itself")
    chunked = LinearCrossEntropy.of(flow, dataclasses.replace(loss, reads=reads))
    return chunked or FirstOrder(flow, loss)


def _is_circular(flow: Dataflow, op: Op) -> bool:
    return not flow.downstream(op.outputs).isdisjoint(op.inputs)


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    logits: FoundLogits
    shape: tuple[int, ...]
    labels: FoundLabels
    reads: list[Read]
    name = "cross-entropy"

    @property
    def row_inputs(self) -> list[Value]:
        return [self.labels.given.view.value, *(v for read in self.reads for v in read.inputs)]

    @property
    def inputs(self) -> list[Value]:
        return [self.logits.source, *self.row_inputs]

    @property
    def outputs(self) -> list[Value]:
        return [read.value for read in self.reads]

    def run(self, arrays: Arrays) -> list[Array]:
        logits = self.logits.rows_of(arrays[self.logits.source], self.shape[:-1])
        labels = self.labels.read(arrays, self.shape[:-1], self.shape[-1])
        stats = logit_stats(logits, None, labels, passes=self.passes(logits))
        return self.results(stats, labels, arrays)

    def passes(self, logits: Any, *others: Array) -> LogitPasses:
        extras = frozenset(read.extra for read in self.reads if read.extra)
        choice = choose("cross_entropy", None, logits, saves_passes=True, others=others)
        return LogitPasses(self.logits.soft_cap, extras, choice)

    def results(self, stats: LogitStats, labels: Array, arrays: Arrays) -> list[Array]:
        has_class = labels < self.shape[-1]
        return [
            typed_as(compute(stats, has_class, arrays).reshape(value.aval.shape), value)
            for value, compute, *_ in self.reads
        ]


@dataclasses.dataclass(frozen=True)
class LinearCrossEntropy:
    """The loss with the product before it, and with the steps after it up to their total."""

    head: FoundHead
    loss: CrossEntropy
    total: Total
    count: int
    jaxpr: Any

    @classmethod
    def of(cls, flow: Dataflow, loss: CrossEntropy) -> "LinearCrossEntropy | None":
        """Return it where chunks save memory, and need no further product."""
        head = FoundHead.of(loss.logits.source)
        if head is None or flow.escapes(head.product, loss.outputs):
            return None
        rows, dtype = math.prod(loss.shape[:-1]), head.product.aval.dtype
        count = thrifty_chunk_count(rows, loss.shape[-1], dtype, head.x.aval, head.w.aval)
        if count == 1:
            return None
        total = Total.of(flow, {read.value for read in loss.reads if read.extra != "argmax"})
        op = total and cls(head, loss, total, count, flow.jaxpr)
        return None if op is None or _is_circular(flow, op) else op

    @property
    def name(self) -> str:
        return f"product + cross-entropy in {self.count} chunks"

    @property
    def inputs(self) -> list[Value]:
        bias = [self.head.bias.value] if self.head.bias else []
        return [self.head.x, self.head.w, *bias, *self.loss.row_inputs, *self.total.inputs]

    @property
    def outputs(self) -> list[Value]:
        return [*dict.fromkeys([*self.loss.outputs, self.total.value])]

    def run(self, arrays: Arrays) -> list[Array]:
        found, loss, (*rows, classes) = self.head, self.loss, self.loss.shape
        x = loss.logits.rows_of(arrays[found.x], (*rows,))
        w = arrays[found.w].T if found.is_transposed else arrays[found.w]
        bias = found.bias and found.bias.read(arrays, (0,), (classes,))
        labels = loss.labels.read(arrays, (*rows,), classes)
        dtype = found.product.aval.dtype
        chunk = jax.ShapeDtypeStruct((labels.size // self.count, classes), dtype)
        head = ChunkedHead(loss.passes(chunk, x, w), self.count, dtype, found.precision)

        def reads(stats: LogitStats) -> dict[Value, Array]:
            return dict(zip(loss.outputs, loss.results(stats, labels, arrays), strict=True))

        def total_of(stats: LogitStats) -> Array:
            known = {**arrays, **reads(stats)}
            for step in self.total.steps:
                made = bind(self.jaxpr, step.eqn, [known[value] for value in step.inputs])
                known.update(zip(step.outputs, made, strict=True))
            return known[self.total.value]

        total, stats = head.loss(total_of, x, w, bias, labels)
        results = reads(stats) | {self.total.value: typed_as(total, self.total.value)}
        return [results[value] for value in self.outputs]
