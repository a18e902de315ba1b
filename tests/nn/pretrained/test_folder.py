"""A model's two files stay a pair, whatever stops a save or runs beside it."""

import contextlib
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from jaxops.nn.pretrained import folder as folders
from jaxops.nn.pretrained import sources

CONFIG = {"architecture": "resnet18", "pretrained_cfg": {"first_conv": "conv1"}}


def write(folder, version):
    folders.check_replaceable("save", folder)
    tensors = {"conv1.weight": np.array(version)}
    folders.write_model("save", folder, CONFIG | {"version": version}, tensors, {})


def versions(config, weights):
    return {
        json.loads(config.read_text())["version"],
        safetensors.numpy.load_file(weights)["conv1.weight"].item(),
    }


@pytest.mark.parametrize("replaces", [False, True])
def test_a_save_that_stops_at_any_step_leaves_one_whole_model(tmp_path, monkeypatch, replaces):
    def stopping(function, countdown):
        def stop_or_call(*args, **options):
            if not next(countdown):
                raise KeyboardInterrupt
            return function(*args, **options)

        return stop_or_call

    names, outcomes = ("config.json", "model.safetensors"), []
    for steps in range(12):
        folder, countdown = tmp_path / str(steps) / "model", itertools.count(steps, -1)
        if replaces:
            write(folder, 1)
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, stopping(getattr(os, name), countdown))
            write(folder, 2)
        found = versions(*(folders.current(folder, n) for n in names)) if folder.exists() else {0}
        assert len(found) == 1
        outcomes += found
        if (folder / "config.json").exists():  # What timm would read.
            assert len(versions(*(folder / name for name in names))) == 1
        write(folder, 3)
        assert versions(*(folders.current(folder, name) for name in names)) == {3}
    assert outcomes == sorted(outcomes) and set(outcomes) == {int(replaces), 2}


def test_saves_and_loads_side_by_side_each_see_one_model(tmp_path):
    def save_and_load(folder, version):
        write(folder, version)
        with sources.unchanged("load", folder):
            config = sources.find_config("load", folder)
            weights = safetensors.numpy.load_file(sources.find_weights("load", folder))
        return config["version"] - weights["conv1.weight"].item()

    with ThreadPoolExecutor(4) as pool:
        for folder in (tmp_path / str(i) for i in range(6)):
            assert not any(pool.map(save_and_load, [folder] * 20, range(20)))
            assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors"]
    assert len(os.listdir(tmp_path)) == 6


@pytest.mark.parametrize(
    ("config", "tensor"),
    [
        ({"architecture": "my-unet"}, "conv1.weight"),
        ({"architecture": "resnet18", "learning_rate": 0.1}, "conv1.weight"),
        (CONFIG, "encoder.weight"),
        (CONFIG, None),
    ],
)
def test_a_users_own_config_and_weights_are_not_replaced(tmp_path, config, tensor):
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = safetensors.numpy.save({tensor: np.ones(1)}) if tensor else b"mine"
    (tmp_path / "model.safetensors").write_bytes(weights)
    with pytest.raises(FileExistsError, match="but not a saved model"):
        write(tmp_path, 1)
    assert json.loads((tmp_path / "config.json").read_text()) == config
    assert (tmp_path / "model.safetensors").read_bytes() == weights
