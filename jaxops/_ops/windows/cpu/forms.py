"""The rule that picks a form for each pass of a convolution on a CPU.

Its limits come from timing every form on the layers of `benchmarks/convolution_table.py`.
"""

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
    return (Planes if len(job.slides) == 3 else Direct)(job, run)


def _should_flip(job: Job) -> bool:
    """With a stride, flipping multiplies zeros, which only a window of many strides repays."""
    if job.strides == 1:
        cells = job.windows.cells  # The flipped filter is a copy, which a few pixels do not repay.
        return cells > 1 and (job.groups > 1 or job.weights < cells * job.elements // 2)
    return max(s.reach // s.stride for s in job.slides) > MAX_UNROLLED


def _repays_its_copies(form: Products) -> bool:
    """Tell whether a product beats XLA's convolution, which copies little but widens bfloat16."""
    job, is_volume = form.job, len(form.job.slides) == 3
    rows = job.windows.cells * job.inputs
    growth = form.factors / job.elements
    reuse = job.y_pixels * rows * job.outputs / form.factors  # Multiplications for each copy.
    if (job.is_bfloat16 and reuse >= 64) or all(s.size < s.reach for s in job.slides):
        return True
    if job.result == "w" and not is_volume:
        # As a convolution, it needs many rows and columns, and a batch that may be transposed.
        return reuse >= 280 or growth <= 1.1 or rows < 256 or job.outputs < 32 or not job.batch
    if job.outputs < 8 or (is_volume and job.inputs < 4):  # Too narrow for a convolution's vectors.
        return growth <= 4
    is_slow_in_xla = job.windows.cells == 1 or job.is_bfloat16 or is_volume
    return reuse >= 350 or (growth <= 1.1 and is_slow_in_xla)
