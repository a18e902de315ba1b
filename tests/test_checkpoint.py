import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from support import DATA, normal, python_process

import jaxops
from jaxops import nn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def version_1_tree():
    """What data/version1.safetensors holds. Neither may change."""
    return {
        "model": nn.Sequential(
            [
                nn.Conv2d(jnp.arange(4.0).reshape(1, 1, 2, 2)),
                nn.BatchNorm(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])),
                nn.Dense(
                    jaxops.Quantized(jnp.int8([[1], [-127]]), jnp.array([[0.5]])), jnp.ones(1)
                ),
            ]
        ),
        "stats": jaxops.RunningStats(jnp.array([0.25, 0.5]), jnp.array([1.5, 2.0])),
        "key": jax.random.key(7, impl="threefry2x32"),
        "half": jnp.bfloat16([1.5, -2]),
        "factor": 0.1,
        "step": 2**40,
    }


def assert_identical(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert type(a) is type(b) and np.all(a == b)
        assert not isinstance(a, jax.Array) or jax.typeof(a) == jax.typeof(b)


def test_a_version_1_file_loads():
    assert_identical(jaxops.load(DATA / "version1.safetensors", version_1_tree()), version_1_tree())


def test_everything_in_a_training_run_comes_back(path):
    model = nn.Dense.init(jax.random.key(0), 3, 2)
    tree = (
        version_1_tree(),
        optax.adamw(1e-3).update(model, optax.adamw(1e-3).init(model), model)[1],
        [jax.random.split(jax.random.key(1, impl="rbg")), jax.random.PRNGKey(2)],
        [np.arange(6.0).reshape(2, 3).T, np.float64(1 / 3), True, None, jnp.zeros((0, 2))],
        [jnp.asarray(0.5), jnp.full(2, 0.5), jnp.array([True]), jnp.float16([0.1])],
    )
    jaxops.save(path, tree)
    assert_identical(jaxops.load(path, tree), tree)


def test_every_dtype_comes_back(path):
    names = ["float8_e4m3fn", "float8_e5m2", "int4", "uint4", "uint16", "float16", "complex64"]
    tree = [jnp.array([1, 2], name) for name in names], jnp.array(2, "int4"), 2**63 + 1
    jaxops.save(path, tree)
    assert_identical(jaxops.load(path, tree), tree)


def test_python_numbers_load_into_an_abstract_like_if_they_fit(path):
    like = jax.eval_shape(lambda: (0, 0.0))
    jaxops.save(path, (7, 0.5))
    assert jaxops.load(path, like) == (7, 0.5)
    jaxops.save(path, (2**40, 0.5))
    with pytest.raises(ValueError, match=r"leaf '/0' .* dtype int64"):
        jaxops.load(path, like)
    jaxops.save(path, (7, 1e300))
    with pytest.raises(ValueError, match=r"leaf '/1' .* dtype float64"):
        jaxops.load(path, like)


def test_paths_mean_what_they_do_in_a_shell(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.chdir(path.parent)
    path.touch(0o600)
    jaxops.save(f"~/{path.name}", 1)
    assert jaxops.load(f"~/{path.name}", 0) == 1 and path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(ValueError, match="must be a local file"):
        jaxops.save("gs://bucket/run", 1)
    with pytest.raises(IsADirectoryError, match="must name a file"):
        jaxops.save(path.parent, 1)
    assert list(path.parent.iterdir()) == [path]


def test_like_may_be_abstract_or_sharded(path):
    x = normal("x", (8, 2))
    jaxops.save(path, x)
    chex.assert_trees_all_equal(jaxops.load(path, jax.eval_shape(lambda: x)), x)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ("batch",)), jax.P("batch"))
    assert jaxops.load(path, jax.device_put(0 * x, sharding)).sharding == sharding


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"v": np.ones(2, "f4")}, "missing from the file: /v; only in the file: /w"),
        ({"w": jnp.ones(3)}, r"leaf '/w' .* must have shape \(3,\) .* got shape \(2,\)"),
        ({"w": jnp.ones(2, "bfloat16")}, "leaf '/w' .* dtype bfloat16, .* got .* dtype float32"),
        ({"w": 1.0}, r"leaf '/w' .* must have shape \(\)"),
    ],
)
def test_a_leaf_that_does_not_fit_is_named(path, like, message):
    jaxops.save(path, {"w": jnp.ones(2)})
    with pytest.raises(ValueError, match=message):
        jaxops.load(path, like)


def test_float64_is_not_rounded_on_the_way_in(path):
    jaxops.save(path, np.ones(2))
    with pytest.raises(ValueError, match="needs jax_enable_x64"):
        jaxops.load(path, jax.ShapeDtypeStruct((2,), np.float64))


def test_unusable_files_are_named(path):
    with pytest.raises(FileNotFoundError, match=r"run\.safetensors"):
        jaxops.load(path, 0)
    jaxops.save(path, jnp.ones(100))
    whole = path.read_bytes()
    for length in (0, 20, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"run\.safetensors is cut off"):
            jaxops.load(path, jnp.ones(100))
    for metadata, message in [
        ({"jaxops_format": "2"}, "format version 2"),
        (None, "did not write"),
    ]:
        safetensors.numpy.save_file({"/": np.ones(1)}, path, metadata)
        with pytest.raises(ValueError, match=message):
            jaxops.load(path, np.ones(1))


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"name": "resnet"}, "leaf '/name' must be an array or a number, got str"),
        ({"a/b": 1, "a": {"b": 2}}, "two with the path '/a/b'"),
        ({"text": np.array(["a"])}, "leaf '/text' has dtype <U1"),
        ({"wave": np.ones(1, complex)}, "leaf '/wave' has dtype complex128"),
    ],
)
def test_a_tree_that_cannot_be_saved_leaves_the_file(path, tree, message):
    jaxops.save(path, 1)
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.save(path, tree)
    assert jaxops.load(path, 0) == 1


@pytest.mark.parametrize(("reaction", "exit_code"), [("SIG_IGN", 1), ("SIG_DFL", -signal.SIGXFSZ)])
def test_a_save_that_fails_or_dies_halfway_leaves_the_previous_file(path, reaction, exit_code):
    jaxops.save(path, np.zeros(10_000))
    script = f"""
import resource, signal, numpy, jaxops
signal.signal(signal.SIGXFSZ, signal.{reaction})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
jaxops.save({str(path)!r}, numpy.ones(10_000))
"""
    process = python_process("-c", script)
    process.communicate(timeout=120)
    assert process.returncode == exit_code
    assert not jaxops.load(path, np.ones(10_000)).any()
    assert exit_code < 0 or list(path.parent.iterdir()) == [path]
