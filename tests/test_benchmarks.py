"""The GPU benchmark must be ready whenever a card is."""

import pytest
from support import needs_kernels

from benchmarks import gpu, reference, workloads


@pytest.fixture
def one_op(monkeypatch):
    monkeypatch.setattr(gpu, "OPS", {"relu": gpu.OPS["bias_activation relu"]})


@needs_kernels
def test_a_dry_run_checks_and_times_each_sweep(one_op):
    _, (_, kernel_error, _) = gpu.errors(gpu.TOY)
    assert 0 < float(kernel_error) < 5e-3
    _, *rows = gpu.sweeps(gpu.TOY)
    assert [row[1] for row in rows] == ["activation_forward", "activation_backward"]


@needs_kernels
def test_a_wrong_kernel_stops_the_run(monkeypatch):
    doubled = gpu.Op(workloads.scale_factor, lambda *args: 2 * reference.scale_factor(*args))
    monkeypatch.setattr(gpu, "OPS", {"doubled": doubled})
    with pytest.raises(SystemExit, match="kernel for doubled is wrong"):
        list(gpu.errors(gpu.TOY))
