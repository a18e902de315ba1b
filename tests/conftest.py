import gc
import importlib.util
import os

import hypothesis
import jax
import pytest

# The workers, which inherit these, keep every core busy, so further threads would only add work.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share one card.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)  # Lowering is quicker without them.
if os.environ.get("NEXT_JAX"):
    for flag in ("custom_vjp3", "custom_jvp3", "remat3", "scan3"):
        os.environ[f"JAX_{flag.upper()}"] = "1"  # For the processes that tests start.
        jax.config.update(f"jax_{flag}", True)

# Tracing makes millions of short-lived objects, which the defaults keep searching for cycles.
gc.set_threshold(100_000, 20, 100)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

from tests.support.basics import KERNELS  # noqa: E402  (it starts the backend, which the settings must precede)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda_plugin") and not (
        os.environ.get("JAXOPS_REQUIRE_CUDA_PLUGIN")
        or any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))
    ):
        pytest.skip("needs JAX's CUDA plugin: see docs/compatibility.md")


@pytest.fixture(params=["xla", *KERNELS])
def implementation(request, capfd):
    yield request.param
    # JAX 0.11 only prints the races that it finds.
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    """Keeps `autotune`, here and in subprocesses, out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXOPS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    """Thousands of live programs exhaust the memory mappings that a process may have."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def quick_compiles():
    """For tests of tracing, which would spend most of their time optimising tiny programs."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        yield
