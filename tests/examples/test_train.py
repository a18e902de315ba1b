"""The training example, on digits and on IDX files."""

import functools
import gzip
import os
import re
import socket
import struct
import types

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import command_line
import image_data
import jaxops
import network
import train
from data_parallel import Learner, make_mesh, make_step, place
from jaxops._core.settings import DEFAULTS, current_default
from tests.support.basics import KERNELS, output_of, python_process


@pytest.fixture(autouse=True)
def _one_device(monkeypatch):
    """The tests' four CPU devices would only wait for each other."""
    monkeypatch.setattr(train, "make_mesh", lambda devices: make_mesh(devices[:1]))


def figure(label, output):
    return float(re.search(f"{label}: (.*)", output)[1])


def write_idx(path, array):
    contents = (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )
    path.write_bytes(gzip.compress(contents) if path.suffix == ".gz" else contents)


@pytest.fixture
def folder(tmp_path):
    """The digits as IDX files, named in each of the ways that such files are found."""
    names = [
        ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte"),
        ("t10k-images.idx3-ubyte", "t10k-labels-idx1-ubyte.gz"),
    ]
    for (images, labels), split in zip(names, image_data.load_digits(), strict=True):
        write_idx(tmp_path / images, (255 * split.images[:256, ..., 0]).astype(np.uint8))
        write_idx(tmp_path / labels, split.labels[:256].astype(np.uint8))
    return tmp_path


@pytest.mark.slow
def test_the_default_run_learns_the_digits(tmp_path, capsys):
    train.main(["--plot", str(tmp_path / "curves.png")])
    output = capsys.readouterr().out
    assert re.match(r"implementation: \w+", output)
    assert re.fullmatch(r"test accuracy: \d\.\d{4}", output.splitlines()[-1])
    assert figure("test accuracy", output) >= 0.98
    assert abs(figure("int8 dense layers", output) - figure("test accuracy", output)) <= 0.005
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_idx_files_are_read(folder):
    (folder / "train-images-idx3-ubyte.gz").rename(folder / "train-images-idx3-ubyte")
    for got, want in zip(image_data.load_idx_folder(folder), image_data.load_digits(), strict=True):
        np.testing.assert_allclose(got.images, want.images[:256], atol=1 / 255)
        np.testing.assert_array_equal(got.labels, want.labels[:256])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda b: b[:-100], "is cut off"),
        ("train-labels-idx1-ubyte", lambda b: b[:-1], "is cut off"),
        ("train-labels-idx1-ubyte", lambda b: b"", "is cut off"),
        ("train-labels-idx1-ubyte", lambda b: b[:4] + struct.pack(">I", 1) + b"\0", "has 1 labels"),
        ("t10k-images.idx3-ubyte", lambda b: b"<html>404 Not Found</html>", "is not an IDX file"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(image_data.DataError, match=f"{name} {message}"):
        image_data.load_idx_folder(folder)


def test_a_missing_file_is_named_without_a_traceback(folder):
    (folder / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(SystemExit, match=f"^error: {folder}/train-labels-idx1-ubyte is missing"):
        command_line.run(lambda: train.main(["--data", str(folder)]))


def write_set(folder, prefix, side, test_name="test"):
    rng = np.random.default_rng(0)
    for split in ("train", test_name):
        images = rng.integers(256, size=(2, side, side), dtype=np.uint8)
        write_idx(folder / f"{prefix}{split}-images-idx3-ubyte.gz", images)
        write_idx(folder / f"{prefix}{split}-labels-idx1-ubyte.gz", np.uint8([0, 1]))


def test_emnists_names_are_found_and_one_of_several_sets_can_be_picked(tmp_path):
    write_set(tmp_path, "emnist-letters-", 5)
    assert image_data.load_idx_folder(tmp_path)[1].images.shape == (2, 5, 5, 1)
    write_set(tmp_path, "emnist-digits-", 6)
    with pytest.raises(image_data.DataError, match="several sets: emnist-digits, emnist-letters"):
        image_data.load_idx_folder(tmp_path)
    assert image_data.load_idx_folder(tmp_path / "emnist-digits")[0].images.shape == (2, 6, 6, 1)


def test_what_would_fail_later_is_refused_before_the_first_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(train, "fit", lambda *_: pytest.fail("training began"))
    monkeypatch.chdir(tmp_path)
    write_set(tmp_path, "", 3)
    (tmp_path / "taken.png").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for arguments, message in [
        ("--plot taken.png", "--plot must be a file"),
        ("--plot file/curves.png", "--plot must be a file that can be written"),
        ("--checkpoint pipe", "--checkpoint must be a file"),
        ("--checkpoint file/deeper/run", "--checkpoint must be a file that can be written"),
        ("--data . --batch-size 2", "at least 4 x 4 pixels, got 3 x 3"),
        ("--batch-size 5000", "at most the 1437 training images"),
        ("--processes 2 --process-id 1", "need --coordinator"),
    ]:
        with pytest.raises(SystemExit) as stop:
            command_line.run(lambda: train.main(arguments.split()))  # noqa: B023
        assert message in f"{stop.value} {capsys.readouterr().err}"


def test_the_implementation_is_tuned_unless_it_is_named(monkeypatch, capsys):
    tuned = types.SimpleNamespace(implementation="xla-unfolded")
    monkeypatch.setattr(jaxops, "autotune", lambda step, *args: tuned)
    with command_line.implementation(None, "step") as step:
        assert step is tuned
    with command_line.implementation("xla-folded", "step") as step:
        assert step == "step" and current_default.value == DEFAULTS["xla-folded"]
    assert capsys.readouterr().out == "implementation: xla-unfolded\nimplementation: xla-folded\n"
    for name in ["fastest"] + ["pallas"] * (jax.default_backend() == "cpu"):
        with pytest.raises(ValueError, match=name), command_line.implementation(name, "step"):
            pass


@pytest.mark.slow
def test_images_too_large_for_int8_still_get_their_score_and_plot(
    tmp_path, monkeypatch, capsys, quick_compiles
):
    monkeypatch.setattr(network, "STAGES", ((3, False),))  # 150,528 features, in few parameters.
    monkeypatch.setattr(network, "HIDDEN", 2)
    monkeypatch.chdir(tmp_path)
    write_set(tmp_path, "", 224, "t10k")
    train.main(["--data", ".", "--epochs", "1", "--batch-size", "2", "--plot", "new/curves.svg"])
    *_, int8, score = capsys.readouterr().out.splitlines()
    assert int8.startswith("no score with int8 dense layers: images of 224 x 224")
    assert score.startswith("test accuracy: ") and (tmp_path / "new/curves.svg").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_follow_the_xla_losses(kernel, quick_compiles):
    data, optimizer = image_data.load_digits()[0], network.make_optimizer(10)

    def losses(implementation):
        step = make_step(optimizer, make_mesh(jax.devices()[:1]))
        build = functools.partial(network.build, jax.random.key(0), (8, 8, 1), 10, implementation)
        learner = jax.jit(lambda: Learner.init(build(), optimizer))()
        learner = place(learner, make_mesh(jax.devices()[:1]), jax.P())
        for start in range(0, 32, 8):
            learner, metrics = step(learner, *data.take(slice(start, start + 8)))
            yield float(metrics[0])

    np.testing.assert_allclose(list(losses(kernel)), list(losses("xla")), rtol=1e-4)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="GPU convolutions are not repeatable")
def test_a_resumed_run_ends_with_the_same_bits(folder, monkeypatch):
    monkeypatch.setattr(network, "STAGES", ((4, True),))
    monkeypatch.setattr(train, "accuracy_on", lambda *_: 0.0)
    step = make_step(network.make_optimizer(6), make_mesh(jax.devices()[:1]))
    monkeypatch.setattr(train, "make_step", lambda *_: step)  # Compiled once for all the runs.

    def run(name, *extra):
        train.main(
            ["--data", str(folder), "--epochs", "3", "--checkpoint", str(folder / name), *extra]
        )
        return safetensors.numpy.load_file(folder / name)

    def save_and_stop(*args, save=jaxops.save):
        save(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jaxops, "save", save_and_stop)
        run("interrupted")
    with pytest.raises(image_data.DataError, match="saved with another seed"):
        run("interrupted", "--seed", "1")
    chex.assert_trees_all_equal(run("interrupted"), run("whole"))

    monkeypatch.setattr(train, "make_step", lambda *_: lambda run, *_: (run, np.full(2, np.nan)))
    with pytest.raises(FloatingPointError, match="the loss is nan in epoch 1"):
        run("diverged")
    assert not (folder / "diverged").exists()


@pytest.mark.slow
def test_two_processes_train_as_one_does(folder, quick_compiles):
    def arguments(name):
        return ["--data", str(folder), "--epochs", "2", "--checkpoint", str(folder / name)]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        peers = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    pair = [
        python_process(
            "examples/train.py", *arguments("two"), *peers, "--process-id", i, **settings
        )
        for i in (0, 1)
    ]
    leader, follower = map(output_of, pair)
    assert "devices: 2 x" in leader and "implementation" not in follower
    train.main(arguments("one"))
    one, two = (safetensors.numpy.load_file(folder / name)["/curves"] for name in ("one", "two"))
    np.testing.assert_allclose(two[:, 0], one[:, 0], rtol=1e-4)
