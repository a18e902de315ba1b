"""Real timm weights from Hugging Face, against what timm computes with them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support import DATA, assert_close, timm_weights

from jaxops import nn


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_logits_and_running_statistics_are_timms(name):
    model, state = nn.load_timm_resnet(timm_weights(name))
    images = np.random.default_rng(0).normal(size=(2, 96, 96, 3)).astype(np.float32)
    run = jax.jit(lambda m, s, training: m(images, s, training=training), static_argnums=2)
    with np.load(DATA / "timm.npz") as timm:
        assert_close(run(model, state, False)[0], timm[f"{name}/evaluation"], 1e-4)
        logits, new = run(model, state, True)
        assert_close(logits, timm[f"{name}/training"], 1e-4)
        layers = {
            "bn1": new["stem"],
            "layer2.0.downsample.1": new["stages"][1][0]["shortcut"],
            "layer4.1.bn2": new["stages"][3][1]["path"][1],
        }
        for layer, stats in layers.items():
            assert_close(stats, list(timm[f"{name}/{layer}"]), 1e-4)


def test_depth_classes_prefix_and_precision_come_from_the_file(tmp_path):
    tensors = safetensors.numpy.load_file(timm_weights("resnet18"))
    for stage, depth in enumerate((3, 4, 6, 3), 1):
        block = {k: v for k, v in tensors.items() if k.startswith(f"layer{stage}.1.")}
        for i in range(2, depth):
            tensors |= {k.replace(".1.", f".{i}.", 1): v for k, v in block.items()}
    tensors |= {name: tensors[name][:7] for name in ("fc.weight", "fc.bias")}
    saved = {f"module._orig_mod.{k}": v.astype(jnp.bfloat16) for k, v in tensors.items()}
    safetensors.numpy.save_file(saved, tmp_path / "deeper")
    got = nn.load_timm_resnet(tmp_path / "deeper")[0]
    want = jax.eval_shape(lambda: nn.resnet34(jax.random.key(0), num_classes=7))
    chex.assert_trees_all_equal_shapes_and_dtypes(got, want)


def test_another_architecture_is_refused_by_its_keys(tmp_path):
    tensors = safetensors.numpy.load_file(timm_weights("resnet18"))
    tensors["layer1.0.se.fc1.weight"] = tensors.pop("bn1.bias")
    tensors["conv1.weight"] = np.ones((32, 3, 3, 3), np.float32)
    safetensors.numpy.save_file(tensors, tmp_path / "other")
    keys = r"missing: bn1.bias; unexpected: layer1.0.se.fc1.weight; wrong shape: conv1.weight \(32,"
    with pytest.raises(ValueError, match=f"closest, resnet18. {keys}"):
        nn.load_timm_resnet(tmp_path / "other")


def test_files_with_the_right_keys_and_another_meaning_are_refused(tmp_path):
    tensors = safetensors.numpy.load_file(timm_weights("resnet18"))
    tensors["conv1.weight"] = tensors["conv1.weight"].astype(np.int8)
    safetensors.numpy.save_file(tensors, tmp_path / "model")
    with pytest.raises(ValueError, match=r"not floats: conv1\.weight"):
        nn.load_timm_resnet(tmp_path / "model")
    (tmp_path / "config.json").write_text('{"architecture": "resnetblur18"}')
    with pytest.raises(ValueError, match="names resnetblur18"):
        nn.load_timm_resnet(tmp_path / "model")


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
