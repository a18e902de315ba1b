"""The count of bytes, on programs whose traffic is known by hand."""

import json

import jax
import jax.numpy as jnp
import pytest

from benchmarks.measuring import offline, traffic
from tests.support.basics import ROOT, run_python

ARRAY = jax.ShapeDtypeStruct((1024, 1024), "float32")


def passes(function, *args):
    compiled = offline.compile_for("h100", function, *args, **offline.ONLY_TO_COUNT)
    return traffic.traffic(compiled) / (4 * ARRAY.size)


def counts():
    def repeated(step, times):
        return lambda x: jax.lax.fori_loop(0, times, lambda _, x: step(x), x)

    def scanned(x, ws):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), x), x, ws)

    def stack(n):
        return jax.ShapeDtypeStruct((n, *ARRAY.shape), "float32")

    def scattered(rows, ones):
        return jnp.zeros(ARRAY.shape).at[rows].add(ones)

    rows, ones = jax.ShapeDtypeStruct((128,), "int32"), jax.ShapeDtypeStruct((128, 1024), "float32")
    nested = repeated(repeated(jnp.sin, 3), 5)
    return {
        "nested loops": passes(nested, ARRAY),
        "one more layer": passes(scanned, ARRAY, stack(7)) - passes(scanned, ARRAY, stack(6)),
        "scatter": passes(scattered, rows, ones),
    }


@pytest.mark.cuda_plugin
def test_loops_count_once_for_each_trip_and_updates_only_for_what_they_touch():
    found = json.loads(run_python("-m", "tests.benchmarks.test_traffic", PYTHONPATH=str(ROOT)))
    want = {
        "nested loops": 2 + 15 * 2,  # The argument is copied first.
        "one more layer": 2 + 3 + 2 + 2 + 1,  # Slice, product, carry, stacked x and its zeros.
        "scatter": 1 + 3 / 8,
    }
    assert found == pytest.approx(want, abs=0.01)


def test_a_loop_of_unknown_length_is_refused():
    def doubled(x):
        return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: 2 * x, x)

    with pytest.raises(ValueError, match="cannot tell how often"):
        traffic.launches(jax.jit(doubled).lower(ARRAY).compile())


if __name__ == "__main__":
    print(json.dumps(counts()))
