"""The main job."""

import gzip
import re
import socket
import struct

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
from support import KERNELS, output_of, python_process, run_python

import image_data
import jaxops
import network
import train
from data_parallel import Learner, make_mesh, make_step, place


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


def test_the_default_run_learns_the_digits(tmp_path):
    output = run_python("examples/train.py", "--plot", tmp_path / "curves.png")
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
    process = python_process("examples/train.py", "--data", folder)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 1
    assert errors.splitlines()[-1].startswith(f"error: {folder}/train-labels-idx1-ubyte is missing")


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_follow_the_xla_losses(kernel):
    data, optimizer = image_data.load_digits()[0], network.make_optimizer(10)

    def losses(implementation):
        step = make_step(optimizer, make_mesh(jax.devices()[:1]))
        learner = Learner.init(
            network.build(jax.random.key(0), (8, 8, 1), 10, implementation), optimizer
        )
        learner = place(learner, make_mesh(jax.devices()[:1]), jax.P())
        for start in range(0, 32, 8):
            learner, metrics = step(learner, *data.take(slice(start, start + 8)))
            yield float(metrics[0])

    np.testing.assert_allclose(list(losses(kernel)), list(losses("xla")), rtol=1e-4)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="GPU convolutions are not repeatable")
def test_a_resumed_run_ends_with_the_same_bits(folder, monkeypatch):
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


def test_a_process_id_without_a_coordinator_is_refused(capsys):
    with pytest.raises(SystemExit):
        train.main(["--processes", "2", "--process-id", "1"])
    assert "need --coordinator" in capsys.readouterr().err


def test_two_processes_train_as_one_does(folder):
    def start(name, *extra):
        arguments = ["--data", folder, "--epochs", 3, "--checkpoint", folder / name, *extra]
        return python_process("examples/train.py", *arguments, JAX_PLATFORMS="cpu")

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    pair = [
        start("two", "--coordinator", address, "--processes", 2, "--process-id", i) for i in (0, 1)
    ]
    outputs = [output_of(process) for process in [start("one"), *pair]]
    assert "devices: 1 x" in outputs[0] and "devices: 2 x" in outputs[1]
    one, two = (safetensors.numpy.load_file(folder / name)["/curves"] for name in ("one", "two"))
    np.testing.assert_allclose(two[:, 0], one[:, 0], rtol=1e-4)
