"""The CPU benchmark compares like with like."""

import jax
import pytest

import jaxops
from tests.support.basics import assert_close

pytest.importorskip("flax")
from benchmarks import workloads
from benchmarks.peers import flax_mobilenet
from benchmarks.suites import cpu, norms


def test_the_flax_mobilenet_has_the_same_parameters_and_statistics():
    def ours(key):
        model = jaxops.nn.mobilenet_v2(key)
        return model, model.init_state()

    def shapes(init):
        return sorted(a.shape for a in jax.tree.leaves(jax.eval_shape(init, jax.random.key(0))))

    assert shapes(flax_mobilenet.mobilenet_v2()[0]) == shapes(ours)


@pytest.mark.slow
def test_rival_layers_give_the_same_results():
    shape = (2, 6, 6, 4)
    for rivals in [*cpu.layer_works(shape).values(), cpu.depthwise_works(shape, 3, 2)]:
        args = workloads.random_arguments(rivals[0].args)
        assert_close(*(jax.jit(work.function)(*args) for work in rivals), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", dict(norms.ON_A_CPU))
def test_a_norm_gives_flaxs_results_in_no_more_scratch(name):
    works = norms.rivals(name, (8, 8, 8, 64), "float32")
    args = workloads.random_arguments(works["op"].args)
    flax, *ours = (jax.jit(work.function).lower(*args).compile() for work in works.values())
    for program in ours:
        assert_close(program(*args), flax(*args), 1e-4)
        sizes = [p.memory_analysis().temp_size_in_bytes for p in (program, flax)]
        assert sizes[0] <= sizes[1]
