"""What a language model's head and its loss compile to, for an H100 that is not there."""

import json
import re
import sys

import jax
import numpy as np
import pytest
from jax import P

import jaxops
from benchmarks.measuring import offline, published, traffic
from benchmarks.suites import loss
from tests.support.basics import run_python

pytestmark = [pytest.mark.kernel, pytest.mark.cuda_plugin]

HEAD = loss.COUNTED[0]


def job(name):
    return json.loads(run_python("-m", "tests.benchmarks.test_loss_counts", name))


def counts():
    return loss.counted(HEAD)


@pytest.mark.newest_plugin
def test_the_counts_meet_their_targets():
    cells = job("counts")[2:]
    whole, *chunked = ([*map(float, re.findall(r"[\d.]+", cell))] for cell in cells)
    assert all(map(float.__le__, whole, [0.67, 0.35, 0.58, 0.35])), whole
    if jax.__version_info__ >= (0, 12, 2):
        assert cells == published.table("counted head", "losses")[1][2:]
    # Before, XLA adds each chunk's gradient of the weights in a pass of its own.
    limits = [1, 0.2, 0.8, 0.2] if jax.__version_info__ >= (0, 12, 2) else [1, 0.27, 0.83, 0.35]
    assert all(all(map(float.__le__, figures, limits)) for figures in chunked), chunked


def tied_over_untied():
    function, (x, w, labels) = loss.work("linear_cross_entropy", HEAD, "bfloat16")
    tied = jax.value_and_grad(lambda x, t, y: jaxops.linear_cross_entropy(x, t.T, y), (0, 1))
    table = jax.ShapeDtypeStruct(w.shape[::-1], w.dtype)
    ways = (tied, x, table, labels), (function, x, w, labels)
    return np.divide(*(traffic.traffic(offline.compile_for("h100", *way)) for way in ways))


def test_a_tied_table_is_not_copied():
    assert job("tied_over_untied") < 1.002


def collectives():
    devices, found = np.reshape(offline.devices("h100", 4), (2, 2)), set()
    mesh = jax.sharding.Mesh(devices, ("rows", "classes"))
    function, args = loss.work("linear_cross_entropy", (32_768, 256, 128_256), "bfloat16")
    for default, classes in ("xla", "classes"), ("pallas", "classes"), ("pallas", None):
        specs = P("rows"), P(None, classes), P("rows")
        placed = map(offline.placed, args, (jax.NamedSharding(mesh, spec) for spec in specs))
        with jax.set_mesh(mesh), jaxops.default_implementation(default):
            lowered = (
                jax.jit(lambda *a: function(*a)).trace(*placed).lower(lowering_platforms=("cuda",))
            )
            text = lowered.compile(offline.OPTIONS).as_text()
        found |= set(re.findall(r" (all-gather|all-reduce|all-to-all)[-a-z]*\(", text))
    return sorted(found)


def test_four_cards_gather_nothing():
    assert job("collectives") == ["all-reduce"]


if __name__ == "__main__":
    offline.devices("h100")
    offline.OPTIONS |= offline.ONLY_TO_COUNT
    print(json.dumps(globals()[sys.argv[1]]()))
