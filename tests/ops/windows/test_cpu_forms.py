"""Every form that a CPU has for a convolution, on random geometry in one to three axes."""

import itertools

import jax
import numpy as np
import pytest

from jaxops._ops.windows.cpu import forms
from jaxops._ops.windows.cpu.direct import Direct
from jaxops._ops.windows.cpu.job import Job
from jaxops._ops.windows.cpu.lanes import Lanes
from jaxops._ops.windows.cpu.pieces import in_pieces
from jaxops._ops.windows.cpu.products import Products
from jaxops._ops.windows.cpu.simplifying import EachGroup, Flipped, Planes
from jaxops._ops.windows.geometry import Slide, Windows
from tests.support.convolutions import passes_in_float64

pytestmark = pytest.mark.usefixtures("quick_compiles")


def random_slide(rng, rank):
    while True:
        size, window = rng.integers(1, [90, 14, 9][rank - 1]), rng.integers(1, [12, 5, 4][rank - 1])
        stride, dilation = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 1, 2, 3])
        slide = Slide(*map(int, (size, window, stride, dilation, *rng.integers(0, 5, 2))))
        if slide.steps > 0:
            return slide


def forms_that_fit(job):
    rank, run = len(job.slides), forms.run
    if job.result == "x":
        yield Flipped(job, run)
    if job.groups > 1:
        yield from (Lanes(job, run), EachGroup(job, run))
        return
    free = len(list(itertools.takewhile(lambda slide: slide.stride == 1, job.slides)))
    yield from (Products(job, run, split) for split in range(free + 1))
    if rank == 3 and job.result != "x":
        yield Planes(job, run)
    if rank < 3 and job.result != "x":
        yield Direct(job, run)


def check(seed):
    """Whole numbers come out exactly, and a NaN reaches the results that read it and no others."""
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    windows = Windows(tuple(random_slide(rng, rank) for _ in range(rank)), rank + 1)
    groups, batch = int(rng.choice([1, 1, 2, 5])), int(rng.choice([1, 1, 3]))
    inputs, outputs = rng.integers(1, 4, 2).tolist()
    shapes = {
        "x": windows.input_shape(batch, groups * inputs),
        "w": (*(slide.window for slide in windows.slides), inputs, groups * outputs),
        "y": windows.output_shape(batch, groups * outputs),
    }
    clean = {role: rng.integers(-3, 4, shape).astype("f") for role, shape in shapes.items()}
    for result, spoilt in [("y", "x"), ("x", "y"), ("w", None)]:
        arrays = jax.tree.map(np.copy, clean)
        if spoilt:
            arrays[spoilt].flat[rng.integers(arrays[spoilt].size)] = np.nan
        want = passes_in_float64(arrays, windows.slides)[result]
        del arrays[result]
        job = Job.of(
            result, arrays, windows, groups, np.dtype("f"), may_round=False, may_be_sharded=False
        )
        candidates = list(forms_that_fit(job))

        def every_way(arrays, candidates=candidates, job=job):
            return [form(arrays) for form in candidates], in_pieces(forms.form_for(job), arrays, 2)

        results, cut = jax.jit(every_way)(arrays)
        for form, got in zip([*candidates, "in pieces"], [*results, cut], strict=True):
            np.testing.assert_array_equal(got, want, f"{form} for {job}")


@pytest.mark.parametrize("seed", range(9))
def test_every_form_is_exact(seed):
    check(seed)


@pytest.mark.oldest_jax
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(9, 21))
def test_every_form_is_exact_on_more_shapes(seed):
    check(seed)
