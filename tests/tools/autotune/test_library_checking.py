"""cuDNN's attention is checked as a kernel is. Under "interpret", JAX's formula stands in."""

import jax
import pytest

import jaxops
from jaxops._ops.attention.flash import FlashCall
from jaxops._tools.autotune import timing
from tests.support.basics import needs_kernels, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")


def doubled_gradient(y):
    return 2 * y - jax.lax.stop_gradient(y)


@needs_kernels
@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda y: y, None),
        (lambda y: y + 1, "y differs from XLA's"),
        (doubled_gradient, "the gradient of operand 0 differs from XLA's by 1.0e+00"),
    ],
)
def test_only_a_right_library_call_can_win(spoil, fault, monkeypatch, tmp_path):
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "winner", lambda samples: list(samples)[-1])
    monkeypatch.setattr(timing, "rounds_for", lambda seconds: 1)
    route = FlashCall.through_library
    monkeypatch.setattr(FlashCall, "through_library", lambda *args: spoil(route(*args)))
    q, mask = normal("q", (1, 16, 2, 8), "bfloat16"), normal("mask", (16, 16)) > -1

    def attend(q):
        return jaxops.attention(q, q, q, mask=mask)

    step = jaxops.autotune(attend, q, candidates=["xla", "interpret"])
    jax.clear_caches()
    assert step.implementation == ("xla" if fault else "interpret"), step
    if fault:
        assert "the call of cuDNN's attention" in step.rejected["interpret"]
        assert fault in step.rejected["interpret"]
