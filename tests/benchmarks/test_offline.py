"""What programs compile to for an H100 that is not there: their kernels, bytes and launches."""

import json
import os

import pytest
from support import ROOT, run_python

pytestmark = [pytest.mark.kernel, pytest.mark.cuda_plugin]


def offline(job, *arguments):
    path = os.pathsep.join([str(ROOT), str(ROOT / "examples")])
    return json.loads(run_python("tests/offline_jobs.py", job, *arguments, PYTHONPATH=path))


def test_kernels_compile_under_transformations():
    want = {"nested vmap": 2, "vmap past int32": 1, "vmap of odd sizes": 4, "checkpoint": 2}
    assert offline("transformed_kernels") == want


def test_the_example_compiles_with_its_kernels():
    # Four sweeps for each of three batch norms, and two for the hidden layer.
    assert offline("example_step") == 14


def test_four_gpus_gather_nothing():
    for setting, (collectives, has_kernels) in offline("four_gpus").items():
        assert collectives == ["all-reduce"], setting
        assert has_kernels == ("pallas" in setting)


MOST_PASSES = {
    "batch norm + ReLU xla": 8.2,
    "batch norm + ReLU pallas": 8.2,
    "batch norm + add + ReLU pallas": 10.4,
    "bias + relu pallas": 4.3,
    "bias + hard_tanh pallas": 4.3,
    "bias + tanh pallas": 5.2,
    "scale factor, forward pallas": 3.02,  # int32 in, bfloat16 out, and the scales.
}


def test_passes_over_memory():
    by_shape = offline("op_passes")
    for shape, passes in by_shape.items():
        # The partial sums of enough blocks to fill the card weigh more beside a small array.
        small = {"batch norm + ReLU pallas": 8.3} if shape == "(256, 14, 14, 256)" else {}
        for name, limit in (MOST_PASSES | small).items():
            assert limit - 0.4 < passes[name] <= limit, (shape, name)
    ragged, aligned = by_shape["(250, 55, 55, 96)"], by_shape["(256, 56, 56, 64)"]
    assert ragged == pytest.approx(aligned, rel=0.03)


def test_a_bias_costs_a_half_precision_convolution_no_pass():
    assert 6.9 < offline("biased_convolution_passes") < 7.05


def test_little_is_left_to_launches_of_a_few_blocks():
    for flax, *ours in zip(*offline("narrow_launches"), strict=True):
        assert 0 < min(ours) <= max(ours) <= max(2 * flax, 1e6)


@pytest.mark.parametrize(
    ("network", "job", "limits"),
    [
        ("ResNet-50", "training", {"xla": (0.74, 0.76), "pallas": (0.71, 0.76)}),
        ("ResNet-50", "frozen statistics", {"xla": (0.68, 0.53)}),
        ("ResNet-50", "inference", {"xla": (0.65, 1.0)}),
        ("MobileNetV2", "training", {"xla": (0.8, 0.8)}),
    ],
)
def test_a_network_moves_fewer_bytes_and_needs_less_scratch_than_in_flax(network, job, limits):
    costs = offline("costs_over_flax", network, job, *limits)
    for cost, (moved, scratch) in zip(costs, limits.values(), strict=True):
        assert 0.5 < cost["moved"] <= moved and 0.4 < cost["scratch"] <= scratch, cost
        assert cost["launches"] <= 1.35 and 1 <= cost["flops"] < 1.3, cost
