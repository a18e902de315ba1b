"""Loading real timm weights, against what timm computes with them."""

import json
import shutil
import sys
import zipfile

import chex
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxops
from jaxops import nn
from tests.support.basics import DATA, assert_close, timm_weights
from tests.support.models import as_loaded
from tests.support.pretrained import HUB_NAMES, IMAGES, hub_folder, logits_of, pretrained

pytestmark = pytest.mark.usefixtures("quick_compiles")


def slow_except(quick, names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def folding_for(name):
    """On images this small, a CPU would not choose to fold ResNet-50's norms."""
    return jaxops.default_implementation("xla-folded" if name == "resnet50" else "xla")


@pytest.fixture
def tensors():
    return safetensors.numpy.load_file(hub_folder("resnet18") / "model.safetensors")


@pytest.fixture
def folder(tmp_path):
    """ResNet-18's weights, without a config."""
    (tmp_path / "model.safetensors").symlink_to(hub_folder("resnet18") / "model.safetensors")
    return tmp_path


def write_config(folder, **entries):
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18"} | entries))


@pytest.mark.parametrize("name", slow_except(["resnet18", "mobilenetv2_100"], HUB_NAMES))
def test_logits_are_timms(name):
    hub_folder(name)
    model, state, preprocess = nn.load_pretrained(HUB_NAMES[name])
    with np.load(DATA / "timm.npz") as timm, folding_for(name):
        assert_close(logits_of(model, state), timm[f"{name}/evaluation"], 1e-4)
    assert preprocess == nn.Preprocess(crop_pct=0.95 if "resnet" in name else 0.875)


@pytest.mark.parametrize("name", slow_except(["resnet18"], ["resnet18", "resnet50"]))
def test_training_logits_and_running_statistics_are_timms(name):
    model, state = nn.load_timm_resnet(timm_weights(name))
    with folding_for(name):
        logits, new = jax.jit(lambda m, s: m(IMAGES, s, training=True))(model, state)
    layers = {
        "bn1": new["stem"],
        "layer2.0.downsample.1": new["stages"][1][0]["shortcut"],
        "layer4.1.bn2": new["stages"][3][1]["path"][1],
    }
    with np.load(DATA / "timm.npz") as timm:
        assert_close(logits, timm[f"{name}/training"], 1e-4)
        for layer, stats in layers.items():
            assert_close(stats, list(timm[f"{name}/{layer}"]), 1e-4)


def test_depth_classes_prefix_and_precision_come_from_the_file(tmp_path, tensors):
    for stage, depth in enumerate((3, 4, 6, 3), 1):
        block = {k: v for k, v in tensors.items() if k.startswith(f"layer{stage}.1.")}
        for i in range(2, depth):
            tensors |= {k.replace(".1.", f".{i}.", 1): v for k, v in block.items()}
    tensors |= {name: tensors[name][:7] for name in ("fc.weight", "fc.bias")}
    saved = {f"module._orig_mod.{k}": v.astype(jnp.bfloat16) for k, v in tensors.items()}
    safetensors.numpy.save_file(saved, tmp_path / "deeper")
    got = nn.load_timm_resnet(tmp_path / "deeper")[0]
    want = jax.eval_shape(lambda: nn.resnet34(jax.random.key(0), num_classes=7))
    chex.assert_trees_all_equal_shapes_and_dtypes(got, as_loaded(want))


@pytest.mark.oldest_jax
def test_a_backbone_loads_without_a_head(tmp_path, tensors):
    del tensors["fc.weight"], tensors["fc.bias"]
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    write_config(tmp_path, num_classes=0)
    model, state, _ = pretrained("resnet18")
    for got in (nn.load_pretrained(tmp_path), nn.load_timm_resnet(tmp_path / "model.safetensors")):
        chex.assert_trees_all_equal(got[:2], (model.replace(head=None), state))


def test_preprocessing_and_class_names_come_from_the_config(folder):
    data = {"input_size": [3, 64, 48], "mean": [0.5] * 3, "std": [0.5] * 3, "crop_mode": "squash"}
    want = nn.Preprocess((64, 48), 0.5, 0.5, crop_mode="squash")
    usual = {"global_pool": "avg", "in_chans": 3, "drop_rate": 0.2, "act_layer": "ReLU"}
    write_config(folder, pretrained_cfg=data, model_args=usual, label_names=["cat", "dog"] * 500)
    assert nn.load_pretrained(folder)[2] == want
    assert nn.load_class_names(folder) == ["cat", "dog"] * 500
    write_config(folder, **data, num_classes=1000, labels={"1": "dog"})  # As timm once wrote it.
    assert nn.load_pretrained(folder / "model.safetensors")[2] == want
    assert nn.load_class_names(folder)[:3] == ["class 0", "dog", "class 2"]


def test_timms_test_size_is_kept_until_the_size_changes():
    preprocess = pretrained("resnet18")[2]
    assert preprocess.at_test_size() == nn.Preprocess(288, crop_pct=1.0)
    assert preprocess.replace(size=224, mean=0.5).at_test_size().size == (288, 288)
    assert preprocess.replace(size=96).at_test_size() == nn.Preprocess(96, crop_pct=0.95)
    for name, value in {"test_size": 0, "test_crop_pct": "all"}.items():
        with pytest.raises(ValueError, match=f"{name} must be None"):
            preprocess.replace(**{name: value})


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"num_classes": 5}, "has 5 classes, but its weights have 1000"),
        ({"num_classes": 0}, "has 0 classes"),
        ({"pretrained_cfg": {"num_classes": 5}}, "has 5 classes"),
        ({"num_classes": 1000, "model_args": {"num_classes": 5}}, "has 5 classes"),
        ({"num_classes": 1000, "label_names": ["cat", "dog"]}, "has 2 class names"),
        ({"architecture": "resnet34"}, "must hold a resnet34"),
        ({"model_args": {"in_chans": 1}}, "wrong shape: conv1.weight"),
    ],
    ids=str,
)
def test_a_config_of_other_weights_is_refused(folder, entries, message):
    write_config(folder, **entries)
    for load in (nn.load_pretrained, nn.load_timm_resnet):
        with pytest.raises(ValueError, match=message):
            load(folder / "model.safetensors")


def test_a_zero_in_the_config_is_a_value(folder):
    write_config(folder, pretrained_cfg={"mean": 0, "std": 1, "crop_mode": None})
    assert nn.load_pretrained(folder)[2] == nn.Preprocess(mean=0.0, std=1.0)
    write_config(folder, pretrained_cfg={"std": 0})
    with pytest.raises(ValueError, match="std"):
        nn.load_pretrained(folder)


@pytest.mark.parametrize(
    ("entries", "want"),
    [
        ({"label_names": {"dog": 1, "cat": 0}}, ["cat", "dog"]),
        ({"label_names": {"1": 0, "10": 1, "2": 2}}, ["1", "10", "2"]),
        ({"label_names": ["n1", "n2"], "label_descriptions": {"n2": "dog"}}, ["n1", "dog"]),
        ({"label_names": ["1", "0"], "label_descriptions": {"0": "a", "1": "b"}}, ["b", "a"]),
        ({"label_names": ["n1", "n2"], "label_descriptions": {"0": "cat"}}, ["cat", "n2"]),
        ({"label_descriptions": {"1": "dog", "0": "cat"}}, ["cat", "dog"]),
        ({"label_descriptions": ["cat", "dog"]}, ["cat", "dog"]),
        ({"label_names": {"cat": 0, "dog": 0}}, ValueError),
        ({"label_names": {"cat": 1, "dog": 2}, "num_classes": 2}, ValueError),
    ],
    ids=str,
)
def test_each_way_to_name_classes(tmp_path, entries, want):
    write_config(tmp_path, **entries)
    if want is ValueError:
        with pytest.raises(ValueError, match="must each have their own index"):
            nn.load_class_names(tmp_path)
    else:
        assert nn.load_class_names(tmp_path) == want


def test_averaged_weights_and_a_head_behind_dropout_load(tmp_path, tensors):
    saved = {f"module.{k.replace('fc.', 'fc.1.')}": v for k, v in tensors.items()}
    safetensors.numpy.save_file(saved | {"n_averaged": np.array(3)}, tmp_path / "averaged")
    got = nn.load_timm_resnet(tmp_path / "averaged")
    chex.assert_trees_all_equal(got, pretrained("resnet18")[:2])
    safetensors.numpy.save_file(saved | {"module.fc.3.bias": np.ones(2)}, tmp_path / "two")
    with pytest.raises(ValueError, match=r"unexpected: fc\.1\.bias"):
        nn.load_timm_resnet(tmp_path / "two")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model_args": {"act_layer": "silu"}}, "act_layer='silu', .* only act_layer='relu' is"),
        ({"model_args": {"global_pool": "max"}}, "global_pool='max'"),
        ({"model_args": {"output_stride": 4}}, "output_stride must be 8, 16 or 32, got 4"),
        ({"output_stride": 8}, "output_stride=8"),
        ({"model_args": {"aa_layer": "blur"}}, "aa_layer='blur'"),
        ({"model_args": {"never_heard_of": 1}}, "never_heard_of=1"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"pretrained_cfg": {"label_offset": 1}}, "label_offset=1"),
        (
            {"architecture": "resnetblur18"},
            "is a resnetblur18, .* nearest supported names are resnet18, ",
        ),
        ({"architecture": None, "model_type": "resnet"}, "transformers .* timm/resnet50"),
    ],
    ids=str,
)
def test_the_right_keys_with_another_meaning_are_refused_by_name(folder, entries, message):
    write_config(folder, **entries)
    for load in (nn.load_pretrained, nn.load_timm_resnet):
        with pytest.raises(ValueError, match=message):
            load(folder / "model.safetensors")


def test_only_an_architectures_exact_name_counts_against_bare_weights(folder):
    def load_from(name):
        (folder / name).mkdir(parents=True)
        (folder / name / "model.safetensors").symlink_to(folder / "model.safetensors")
        return nn.load_timm_resnet(folder / name / "model.safetensors")

    assert load_from("resnetaa50_vs_plain")[0].head.bias.shape == (1000,)
    for name in ("resnetaa50.a1h_in1k", "models--timm--resnetaa50.a1h_in1k/snapshots/abc"):
        with pytest.raises(ValueError, match="is a resnetaa50"):
            load_from(name)
    (named := folder / "resnetaa50_vs_plain/resnetaa50_a1h-4cf422b3.safetensors").symlink_to(
        folder / "model.safetensors"
    )
    with pytest.raises(ValueError, match="is a resnetaa50"):
        nn.load_timm_resnet(named)


def test_weights_that_were_downloaded_alone_have_their_config_fetched(folder, monkeypatch):
    snapshot = folder / "models--someone--tuned/snapshots/abc"
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to(folder / "model.safetensors")

    def download(*args, **options):
        assert args == ("someone/tuned", "config.json")
        assert options == {"revision": "abc", "cache_dir": folder}
        if not (folder / "config.json").exists():
            raise huggingface_hub.errors.EntryNotFoundError("no such file")
        return folder / "config.json"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert nn.load_timm_resnet(snapshot / "model.safetensors")[0].head.bias.shape == (1000,)
    write_config(folder, model_args={"act_layer": "silu"})
    with pytest.raises(ValueError, match="act_layer='silu'"):
        nn.load_timm_resnet(snapshot / "model.safetensors")


def test_keys_that_do_not_fit_are_named(tmp_path, tensors):
    tensors["layer1.0.se.fc1.weight"] = tensors.pop("bn1.bias")
    tensors["conv1.weight"] = np.ones((32, 3, 3, 3), np.int8)
    safetensors.numpy.save_file(tensors, tmp_path / "other")
    keys = (
        r"missing: bn1.bias; unexpected: layer1.0.se.fc1.weight; not floats: conv1.weight; "
        r"wrong shape: conv1.weight \(32,"
    )
    with pytest.raises(ValueError, match=f"closest, resnet18. {keys}"):
        nn.load_timm_resnet(tmp_path / "other")


def test_what_cannot_be_loaded_gets_its_real_cause(tmp_path, monkeypatch):
    def refused(source, error, message, load=nn.load_pretrained):
        with pytest.raises(error, match=message):
            load(source)

    hub_folder("resnet18")
    refused("microsoft/resnet-50", ValueError, "layout of the transformers library")
    bare = tmp_path / "bare.safetensors"
    safetensors.numpy.save_file({"resnet.embedder.embedder.convolution.weight": np.ones(1)}, bare)
    refused(bare, ValueError, "layout of the transformers library", nn.load_timm_resnet)
    refused(bare, FileNotFoundError, "no config.json .* use load_timm_resnet")
    refused("resnet18", FileNotFoundError, "a name such as timm/resnet18")
    with zipfile.ZipFile(tmp_path / "model.pth", "w") as archive:
        archive.writestr("model/data.pkl", "")
    refused(tmp_path / "model.pth", ValueError, "is a PyTorch")
    shutil.copy(hub_folder("resnet18") / "config.json", tmp_path)
    refused(tmp_path, ValueError, "model.pth is a PyTorch")
    write_config(tmp_path, pretrained_cfg={"input_size": [28, 28]})
    refused(tmp_path, ValueError, r"input_size=\[28, 28\]")
    (tmp_path / "config.json").write_text('{"architecture": ')
    refused(tmp_path, ValueError, "config.json is cut off")

    def offline(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    refused("runs/mistyped", ConnectionError, "not a local folder, .* could not be reached")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    refused("timm/resnet18.a1_in1k", ImportError, r"jaxops\[pretrained\]")


def test_a_layer_can_be_jitted_and_checkpointed_itself():
    layer, x = nn.Dense(jnp.eye(2), jnp.ones(2)), jnp.ones((1, 2))
    assert jax.jit(layer)(x)[0].tolist() == jax.checkpoint(layer)(x)[0].tolist() == [[2, 2]]


def test_logits_have_the_input_dtype_and_parameters_stay_float32():
    def run():
        model = nn.resnet50(jax.random.key(0))
        images = jnp.ones((2, 64, 64, 3), jnp.bfloat16)
        logits, pullback, state = jax.vjp(
            lambda m: m(images, m.init_state(), training=True), model, has_aux=True
        )
        return logits, (model, state, pullback(logits))

    logits, rest = jax.eval_shape(run)
    assert logits.dtype == jnp.bfloat16
    assert {leaf.dtype.name for leaf in jax.tree.leaves(rest)} == {"float32"}


def test_a_new_head_needs_both_its_size_and_a_key(tmp_path):
    for name, value in {"num_classes": 5, "key": jax.random.key(0)}.items():
        with pytest.raises(ValueError, match=f"both num_classes and key, got only {name}"):
            nn.load_pretrained(tmp_path, **{name: value})
