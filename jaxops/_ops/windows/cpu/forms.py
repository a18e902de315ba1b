"""The rule that picks a form for each pass of a convolution on a CPU.

Its limits come from timing every form on the layers of `benchmarks/convolution_table.py`.
"""

import math

from jax import Array

from jaxops._core.autodiff.trilinear import Operands
from jaxops._ops.windows.cpu import winograd
from jaxops._ops.windows.cpu.direct import Direct
from jaxops._ops.windows.cpu.job import Form, Job
from jaxops._ops.windows.cpu.lanes import Lanes
from jaxops._ops.windows.cpu.pieces import in_pieces
from jaxops._ops.windows.cpu.products import Products
from jaxops._ops.windows.cpu.simplifying import EachGroup, Flipped, Planes
from jaxops._ops.windows.shifts import MAX_UNROLLED

MOST_COPIES = 1 << 23  # In elements. A form that would copy more runs in pieces.
_COPIES_PER_PIECE = MOST_COPIES // 6


def run(job: Job, operands: Operands) -> Array:
    form = form_for(job)
    copies = (job.batch or 0) * form.copies
    if copies > MOST_COPIES:
        return in_pieces(form, operands, copies // _COPIES_PER_PIECE)
    return form(operands)


def form_for(job: Job) -> Form:
    if job.may_round and winograd.pays(job):
        return winograd.Winograd(job, run)
    if job.result == "x" and _should_flip(job):
        return Flipped(job, run)
    if job.groups > 1:
        is_narrow = job.inputs * job.outputs <= min(64, job.groups**2)
        return (Lanes if is_narrow else EachGroup)(job, run)
    products = Products.best(job, run)
    if job.result == "x" or _repays_its_copies(products):
        return products
    if len(job.slides) == 3:
        return Planes(job, run)
    return Direct(job, run) if job.result == "y" else products


def _should_flip(job: Job) -> bool:
    """With a stride, flipping multiplies zeros, which only a window of many strides repays."""
    if job.strides == 1:
        cells = job.windows.cells  # The flipped filter is a copy, which a few pixels do not repay.
        return cells > 1 and (job.groups > 1 or job.weights < cells * job.elements // 2)
    return max(s.reach // s.stride for s in job.slides) > MAX_UNROLLED


def _repays_its_copies(form: Products) -> bool:
    """Tell whether a product beats XLA's convolution, which copies nothing but widens bfloat16."""
    job = form.job
    size, products = form.factors, job.y_pixels * math.prod(job.window) * job.inputs * job.outputs
    is_narrow = job.outputs < 8 or (len(job.slides) == 3 and job.inputs < 4)
    return (
        size <= (4 if is_narrow else 1.1) * job.elements
        or products >= (64 if job.is_bfloat16 else 350) * size
        or all(s.size < s.reach for s in job.slides)
    )
