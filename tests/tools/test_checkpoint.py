import contextlib
import os
import pickle
import signal
import sys
import zipfile
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import jaxops
from jaxops import nn
from tests.support.basics import DATA, normal, python_process, run_python

pytestmark = [pytest.mark.oldest_jax, pytest.mark.usefixtures("quick_compiles")]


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


def on_host(leaf):
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_identical(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert type(a) is type(b) and np.array_equal(on_host(a), on_host(b))
        assert not isinstance(a, jax.Array) or jax.typeof(a) == jax.typeof(b)


def test_a_version_1_file_loads():
    assert_identical(jaxops.load(DATA / "version1.safetensors", version_1_tree()), version_1_tree())


def test_everything_in_a_training_run_comes_back(path):
    model, adam = nn.Dense(normal("w", (3, 2)), normal("b", 2)), optax.adamw(1e-3)
    tree = (
        version_1_tree(),
        jax.jit(lambda m: adam.update(m, adam.init(m), m)[1])(model),
        [jax.random.split(jax.random.key(1, impl="rbg")), jax.random.PRNGKey(2)],
        [np.arange(6.0).reshape(2, 3).T, np.float64(1 / 3), True, None, jnp.zeros((0, 2))],
        [jnp.asarray(0.5), jnp.full(2, 0.5), jnp.array([True]), jnp.float16([0.1])],
    )
    jaxops.save(path, tree)
    assert_identical(jaxops.load(path, tree), tree)


def test_strings_come_back(path):
    tree = {"names": ["chat", "é🐈\0", "", os.fsdecode(b"\xe9")], "step": 3}
    jaxops.save(path, tree)
    assert jaxops.load(path, {"names": [""] * 4, "step": 0}) == tree
    assert jaxops.load(path, {"names": ["?"]}, partial=True)[0] == {"names": ["chat"]}
    for like in ({"names": [0]}, {"step": ""}):
        with pytest.raises(ValueError, match=r"must hold (numbers|a string), as in like"):
            jaxops.load(path, like, partial=True)


def test_no_damaged_byte_gives_other_values(path):
    tree = [np.arange(1.0, 4.0), jnp.array([1, 2], "float8_e5m2"), "name"]
    jaxops.save(path, tree)
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with contextlib.suppress(ValueError):
            assert_identical(jaxops.load(path, tree), tree)


def test_a_file_that_ends_in_zeros_is_refused_where_it_is_damaged(path):
    tree = {"a": np.ones(1000, ">f4"), "b": np.ones(3000, "f4")}
    jaxops.save(path, tree)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    like = {"a": np.zeros(1000, "f4")}
    with pytest.raises(ValueError, match=r"run\.safetensors is damaged: /b changed"):
        jaxops.load(path, like | {"b": tree["b"]})
    assert jaxops.load(path, like, partial=True)[0]["a"].all()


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
        ({"name": print}, "leaf '/name' must be an array, a number or a string, got builtin"),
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


@pytest.mark.parametrize(
    ("reaction", "exit_code"),
    [("SIG_IGN", 1), pytest.param("SIG_DFL", -signal.SIGXFSZ, marks=pytest.mark.slow)],
)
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
    _, errors = process.communicate(timeout=120)
    assert process.returncode == exit_code
    assert exit_code < 0 or f"OSError: save: {path} could not be written" in errors
    assert not jaxops.load(path, np.ones(10_000)).any()
    assert len(list(path.parent.iterdir())) == (2 if exit_code < 0 else 1)
    jaxops.save(path, 1)
    assert list(path.parent.iterdir()) == [path]


def test_a_pipe_is_refused_and_stays_a_pipe(path):
    os.mkfifo(path)
    (link := path.with_name("link")).symlink_to(path)
    for call in (jaxops.save, jaxops.load):
        for name in (path, link):
            with pytest.raises(OSError, match="must name a regular file, got the pipe"):
                call(name, 1)
    assert path.is_fifo() and link.is_symlink()


def test_a_new_file_has_the_usual_permissions(path):
    jaxops.save(path, 1)
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_saving_takes_at_most_one_more_copy(path):
    script = f"""
import pathlib, re, numpy, jaxops
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
tree = [numpy.ones(2**20, "float32") for _ in range(50)]
before = peak()
jaxops.save({str(path)!r}, tree)
print((peak() - before) / 1024)
"""
    assert float(run_python("-c", script)) < 1.1 * 200


def test_a_file_of_another_kind_gets_its_real_cause(path, monkeypatch):
    def refused(error, message):
        with pytest.raises(error, match=message):
            jaxops.load(path, 0)

    path.symlink_to("elsewhere")
    refused(FileNotFoundError, "a link to elsewhere")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    refused(ValueError, "is a PyTorch .* convert it")
    with path.open("wb") as file:
        np.savez(file, w=np.ones(1))
    refused(ValueError, "is a NumPy archive")
    for contents, message in [
        (pickle.dumps({"w": 1}, protocol=2), "is a PyTorch"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html>", "is a web page"),
        (b"\x80\x02\0\0\0\0\0\0{", "is cut off"),  # A header of 640 bytes starts as a pickle does.
    ]:
        path.write_bytes(contents)
        refused(ValueError, message)

    def forbid(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", forbid)  # Permissions do not bind root, whom CI may run as.
        refused(PermissionError, "no permission to read")


def test_a_partial_load_takes_what_fits_and_names_the_rest(path):
    key = jax.random.key(7, impl="threefry2x32")
    jaxops.save(path, {"body": np.ones(2), "head": np.ones(3), "key": key, "adam": [1, 2]})
    like = {"body": np.zeros(2), "head": np.zeros(5), "key": jax.eval_shape(lambda: key), "new": 4}
    got, left = jaxops.load(path, like, partial=True)
    assert_identical(got, like | {"body": np.ones(2), "key": key})
    assert left._asdict() == {
        "unread": ["/adam/0", "/adam/1"],
        "missing": ["/new"],
        "other_shape": ["/head"],
        "other_settings": [],
    }
    with pytest.raises(ValueError, match="pass partial=True"):
        jaxops.load(path, like)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"model": {"w": np.ones(2)}}, "must share a leaf with like.* only in the file: /w"),
        ({"w": np.ones(2), "v": jax.ShapeDtypeStruct((), "int32")}, "only shapes for /v"),
        ({"w": np.ones(2, "float16")}, "leaf '/w' .* dtype float16"),
    ],
)
def test_a_partial_load_still_refuses_mistakes(path, like, message):
    jaxops.save(path, {"w": np.ones(2)})
    with pytest.raises(ValueError, match=message):
        jaxops.load(path, like, partial=True)
