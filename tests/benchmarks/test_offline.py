"""What programs compile to for an H100 that is not there: their kernels, bytes and launches."""

import json
import os

import pytest

from benchmarks.measuring import published
from tests.support.basics import ROOT, run_python

pytestmark = [pytest.mark.kernel, pytest.mark.cuda_plugin]


def offline(job, *arguments, **environment):
    path = os.pathsep.join([str(ROOT), str(ROOT / "examples")])
    command = ("-m", "tests.support.offline_jobs", job, *arguments)
    return json.loads(run_python(*command, PYTHONPATH=path, **environment))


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


def test_passes_over_memory_are_as_published():
    by_shape = offline("op_passes")
    for name, _, xla, pallas, worst in published.table("passes")[1:]:
        counts = [passes[f"{name} pallas"] for passes in by_shape.values()]
        assert [counts[0], max(counts)] == pytest.approx([float(pallas), float(worst)], rel=0.01)
        if name == "batch norm + ReLU":
            assert max(passes[f"{name} xla"] for passes in by_shape.values()) < 1.02 * float(xla)
    ragged, aligned = by_shape["(250, 55, 55, 96)"], by_shape["(256, 56, 56, 64)"]
    assert ragged == pytest.approx(aligned, rel=0.03)


def test_a_bias_costs_a_half_precision_convolution_no_pass():
    assert 6.9 < offline("biased_convolution_passes") < 7.05


@pytest.mark.parametrize("card", ["t4", "h100"])
def test_int8_products_are_used_only_while_they_move_fewer_bytes_than_float16(card):
    *largest_with_them, next_larger = offline("int8_layers", card)
    assert all(has_products and share < 1 for has_products, share in largest_with_them)
    assert not next_larger[0]


def test_little_is_left_to_launches_of_a_few_blocks():
    for flax, *ours in zip(*offline("narrow_launches"), strict=True):
        assert 0 < min(ours) <= max(ours) <= max(2 * flax, 1e6)


def test_the_norms_passes_are_as_published():
    found = offline("passes_of_the_norms")
    for name, flax, *figures in published.table("passes of a norm", "kernels")[1:]:
        want = [float(figure) for figure in figures[:2] if figure != "-"]
        assert found[name] == pytest.approx(want, rel=0.01), name
        assert found[name][-1] <= 1.005 * float(flax), name


def test_a_fused_formula_is_within_5_percent_of_its_floor():
    for name, ratio in offline("formulas_over_their_floors").items():
        assert 1 <= ratio < 1.05, name


def test_convnexts_counts_are_as_published():
    rows = {name.strip('"'): cells for name, *cells in published.table("ConvNeXt-tiny", "kernels")}
    want = [1e9 * float(cell.split()[0]) for cell in rows["pallas-large"][:2]]
    assert offline("convnext_counts", "pallas-large")[:2] == pytest.approx(want, rel=0.02)


@pytest.mark.parametrize(
    ("card", "folded"),
    [
        ("h100", {"bfloat16 training", "float16 training", "bfloat16 evaluation"}),
        ("t4", {"float16 training"}),
    ],
)
def test_a_fold_is_one_cudnn_call_and_its_sums_stay_in_pieces(card, folded):
    for call, (wide, pieces) in offline("layers_on", card).items():
        assert (wide == ["__cudnn$convBiasActivationForward"]) == (call in folded), call
        assert (pieces >= 32) == (call in folded and "training" in call), call


@pytest.mark.parametrize(
    ("kind", "ways", "cards", "direction"),
    [
        ("Layer", "accelerate", 1, "forward"),
        ("Layer", "op", 1, "with gradients"),
        ("Layer", "op", 8, "with gradients"),
        ("Pool", "op", 1, "forward"),
        ("Pool", "op accelerate", 1, "with gradients"),
        ("Pool", "op", 8, "with gradients"),
    ],
)
def test_no_layer_costs_more_than_its_plain_form(kind, ways, cards, direction):
    found = offline("layer_counts", kind, ways, cards, direction)
    assert len(found) > 25
    if (kind, cards) == ("Layer", 8):
        # This JAX may split such a convolution wrongly, so it becomes matrix products.
        (moved, launches, _), own = found.pop("ShuffleNet 1 x 1, 3 groups")
        assert own[0] <= 1.06 * moved and own[1] <= launches
    for name, ((moved, launches, cudnn_calls), *ours) in found.items():
        allowed = 1.06 if name == "max 32/3" else 1.05  # The manual lists it.
        for own_moved, own_launches, own_cudnn_calls in ours:
            assert own_moved <= allowed * moved and own_launches <= 2 * launches, name
            assert own_cudnn_calls == cudnn_calls, name


def published_counts(network, implementation):
    rows = {(row[0], row[1].strip('"')): row[2:] for row in published.table("network")}
    return [float(cell.split()[0]) for cell in rows[network, implementation]]


@pytest.mark.parametrize(
    ("network", "implementation"),
    [
        ("ResNet-50, training", "xla"),
        ("ResNet-50, training", "pallas"),
        ("ResNet-50, frozen statistics", "xla"),
        ("ResNet-50, inference", "xla"),
    ],
)
def test_a_networks_counts_are_as_published(network, implementation):
    want = published_counts(network, implementation)
    counts = offline("network_counts", *network.split(", "), implementation)
    assert list(map(float, counts)) == pytest.approx(want, rel=0.03)


def test_mobilenet_keeps_its_counts_on_one_of_four_devices():
    counts = offline("network_counts", "MobileNetV2", "training", "xla", JAX_NUM_CPU_DEVICES="4")
    want = published_counts("MobileNetV2, training", "xla")
    assert list(map(float, counts)) == pytest.approx(want, rel=0.03)
