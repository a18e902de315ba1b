"""Saving in timm's layout. `data/check_timm_loads.py` asks timm itself."""

import json

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxops
from jaxops import nn
from jaxops.nn.models import VARIANTS
from jaxops.nn.models.family import Maker, Options, Variant
from tests.support.basics import assert_close
from tests.support.pretrained import hub_folder, logits_of, pretrained

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(scope="module")
def small():
    """MobileNetV2 with two classes, which is the quickest to write."""
    model, state, preprocess = pretrained("mobilenetv2_100")
    weight, bias = (np.asarray(a)[..., :2] for a in (model.head.weight, model.head.bias))
    return model.replace(head=nn.Dense(*jax.device_put((weight, bias)))), state, preprocess


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2_100", "efficientnet_b0"])
def test_the_files_are_those_that_timm_wrote(name, tmp_path):
    nn.save_pretrained(tmp_path, *pretrained(name))
    pair = (tmp_path, hub_folder(name))
    ours, timms = (safetensors.numpy.load_file(folder / "model.safetensors") for folder in pair)
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, timms)
    assert all(np.array_equal(ours[k], timms[k]) for k in ours if "num_batches" not in k)
    ours, timms = (json.loads((folder / "config.json").read_text()) for folder in pair)
    data, timms_data = ours.pop("pretrained_cfg"), timms.pop("pretrained_cfg")
    assert data.items() <= timms_data.items() and not any(
        "test" in k for k in timms_data - data.keys()
    )
    assert ours == timms | {"global_pool": "avg"}


@pytest.mark.oldest_jax
def test_a_frozen_model_comes_back_with_its_size_and_names(small, tmp_path):
    model, state, preprocess = small
    preprocess = preprocess.replace(size=(64, 48), mean=0.5, interpolation="bilinear")
    tuned = model.replace(head=nn.Sequential([nn.Dropout(0.5), model.head]), dropout=0.1)
    frozen = nn.freeze(tuned, state, lambda m: [m.stem.norm, m.stages[1]])
    nn.save_pretrained(tmp_path / "new/pets", *frozen, preprocess, np.array(["chat", "é"]))
    *got, got_preprocess = nn.load_pretrained(tmp_path / "new/pets")
    chex.assert_trees_all_equal(got, [tuned, state])
    assert got_preprocess == preprocess
    assert nn.load_class_names(tmp_path / "new/pets") == ["chat", "é"]

    nn.save_pretrained(tmp_path / "new/pets", model.replace(head=None), state, preprocess)
    assert nn.load_pretrained(tmp_path / "new/pets")[0].head is None
    assert nn.load_class_names(tmp_path / "new/pets") is None


@pytest.mark.parametrize("int8", [False, True])
def test_a_model_for_inference_comes_back_as_it_is_and_reads_as_a_plain_one(int8, tmp_path):
    model, state, preprocess = pretrained("resnet18")
    shipped = nn.for_inference(model, state, int8=int8)
    nn.save_pretrained(tmp_path, *shipped, preprocess)
    chex.assert_trees_all_equal(nn.load_pretrained(tmp_path)[:2], shipped)
    weights = tmp_path / "model.safetensors"
    assert not int8 or weights.stat().st_size < 12.5e6

    # PyTorch ignores the metadata, and casts each tensor to float32.
    tensors = safetensors.numpy.load_file(weights)
    safetensors.numpy.save_file({k: v.astype(np.float32) for k, v in tensors.items()}, weights)
    as_timm_reads_it = nn.load_pretrained(tmp_path)[:2]
    assert isinstance(as_timm_reads_it[0].stem.norm, nn.BatchNorm)
    # An int8 head also rounds its input, which timm cannot.
    assert_close(logits_of(*as_timm_reads_it), logits_of(*shipped), 2e-2 if int8 else 1e-5)


def test_single_int8_layers_come_back_as_they_are(tmp_path):
    model, state, preprocess = pretrained("efficientnet_b0")
    (block,), *stages = model.stages
    reduce = block.excite.reduce
    tiny = reduce.replace(weight=jaxops.quantize(1e-8 * reduce.weight, (0, 1, 2)))  # Below float16.
    block = block.replace(excite=block.excite.replace(reduce=tiny))
    model = model.replace(stages=((block,), *stages), head=model.head.quantized())
    nn.save_pretrained(tmp_path, model, state, preprocess)
    chex.assert_trees_all_equal(nn.load_pretrained(tmp_path)[:2], (model, state))


def test_a_model_that_would_load_as_another_is_refused(small, tmp_path):
    model, state, preprocess = small
    conv, norm, head = model.stem.conv, model.stem.norm, model.head

    def refused(message, model=model, state=state, names=None, **stem):
        model = model.replace(stem=model.stem.replace(**stem)) if stem else model
        with pytest.raises((TypeError, ValueError), match=message):
            nn.save_pretrained(tmp_path / "out", model, state, preprocess, names)

    refused(
        "stem.norm.activation is 'silu' instead of 'relu6'", norm=norm.replace(activation="silu")
    )
    refused("stem.norm.eps is 0.001", norm=norm.replace(eps=1e-3))
    refused("stem.conv.stride is 1 instead of 2", conv=conv.replace(stride=1))
    refused(r"instead of \(3, 3, 3, 32\)", conv=conv.replace(weight=np.ones((5, 5, 3, 32))))
    refused(r"bn1.bias .* must have shape \(32,\)", norm=norm.replace(bias=np.ones(3)))
    refused("the model's 1 channels, got 3", conv=conv.replace(weight=np.ones((3, 3, 1, 32))))
    refused("NaN or inf in stem", norm=norm.replace(bias=np.full(32, np.nan)))
    refused("head.activation is 'relu'", model.replace(head=head.replace(activation="relu")))
    refused("head must be one Dense", model.replace(head=nn.Sequential([head, head])))
    refused("a built-in Classifier, got a Dense", head, None)
    refused("no statistics for neck", state=state | {"neck": None})
    refused("each of the head's 2 classes, got 3", names=["a", "b", "c"])
    refused("in the order of the logits, got a dict", names={"b": 1, "a": 0})
    nn.save_pretrained(tmp_path / "out", *small, dry_run=True)
    assert not list(tmp_path.iterdir())


def test_a_new_family_needs_only_its_variant(tmp_path, monkeypatch):
    class Scaled(nn.Stateless):
        norm: nn.LayerNorm
        dense: nn.Dense
        gamma: jax.Array

        def apply(self, x):
            return self.dense.apply(self.norm.apply(x)) * self.gamma

    def build(make):
        key = jax.random.key(0)
        conv = nn.Conv2d.init(key, 3, 4, 2, use_bias=True)
        stage = [Scaled(nn.LayerNorm.init(4), nn.Dense.init(key, 4, 4), np.ones(4, np.float32))]
        stem = nn.Sequential([conv, nn.BatchNorm.init(4), nn.Conv2d.init(key, 4, 4, 1)])
        return nn.Classifier(
            stem,
            [[*stage, nn.ConvNorm(conv, nn.BatchNorm.init(4))]],
            make.head(4),
        )

    monkeypatch.setitem(VARIANTS, "new", Variant(build, ".".join, {}))
    model, rng = build(Maker(jax.random.key(0), Options(2))), np.random.default_rng(0)
    pair = jax.tree.map(lambda a: rng.random(a.shape, np.float32), (model, model.init_state()))
    nn.save_pretrained(tmp_path, *pair, nn.Preprocess())
    chex.assert_trees_all_equal(*map(jax.tree.leaves, (nn.load_pretrained(tmp_path)[:2], pair)))
    stored = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert np.array_equal(stored["stages.0.0.dense.weight"].T, pair[0].stages[0][0].dense.weight)
    assert {"stages.0.0.gamma", "stages.0.0.norm.weight", "stem.layers.1.running_var"} <= set(
        stored
    )


def test_other_files_are_never_lost(small, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text('{"learning_rate": 0.1}')
        with pytest.raises(FileExistsError, match=f"has a {name}, but not a saved model"):
            nn.save_pretrained(tmp_path, *small)
        assert (tmp_path / name).read_text() == '{"learning_rate": 0.1}'
        (tmp_path / name).unlink()
    with pytest.raises(NotADirectoryError):
        nn.save_pretrained(tmp_path / "notes.txt", *small)
    jaxops.save(tmp_path / "run.safetensors", 7)
    for names in (["a", "b"], ["c", "d"]):
        nn.save_pretrained(tmp_path, *small, names)
    assert nn.load_class_names(tmp_path) == ["c", "d"]
    assert (tmp_path / "notes.txt").read_text() == "mine" and len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2_100"])
def test_a_model_that_was_adapted_as_it_loaded_comes_back(name, tmp_path):
    options = {"num_classes": 5, "key": jax.random.key(0), "in_channels": 1, "output_stride": 8}
    model, state, preprocess = nn.load_pretrained(hub_folder(name), drop_path=0.1, **options)
    assert model.head.weight.shape[1] == 5
    assert preprocess(np.zeros((9, 9, 3), np.uint8)).shape == (224, 224, 1)
    assert preprocess.mean == pytest.approx([(0.485 + 0.456 + 0.406) / 3])
    nn.save_pretrained(tmp_path, model, state, preprocess)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["model_args"] == {"in_chans": 1, "output_stride": 8, "drop_path_rate": 0.1}
    *got, got_preprocess = nn.load_pretrained(tmp_path)
    chex.assert_trees_all_equal(got, [model, state])
    assert got_preprocess == preprocess

    options = {"num_classes": 0, "in_channels": 3, "drop_path": 0, "output_stride": 32}
    plain = nn.load_pretrained(tmp_path, **options)[0]
    assert jax.tree.structure(plain) == jax.tree.structure(pretrained(name)[0].replace(head=None))
    assert_close(np.sum(plain.stem.conv.weight, 2, keepdims=True), model.stem.conv.weight)


def test_settings_that_only_training_uses_come_back(small, tmp_path):
    model, state, preprocess = small
    first, (plain, skipped), *stages = model.stages
    model = model.replace(
        stem=model.stem.replace(
            norm=model.stem.norm.replace(decay=np.float32(0.5), unbiased=False)
        ),
        stages=(first, (plain, skipped.replace(drop_path=0.25)), *stages),
        head=nn.Sequential([nn.Dropout(0.5), model.head]),
        taps=(1, 6),
    )
    nn.save_pretrained(tmp_path, model, state, preprocess)
    chex.assert_trees_all_equal(nn.load_pretrained(tmp_path)[:2], (model, state))
    assert json.loads((tmp_path / "config.json").read_text())["model_args"]["drop_rate"] == 0.5

    other = nn.load_pretrained(tmp_path, num_classes=3, key=jax.random.key(0), drop_path=0)[0]
    assert other.head.layers[0].rate == 0.5 and other.head.layers[1].bias.shape == (3,)
    assert other.stages[1][1].drop_path == 0 and other.stem.norm.decay == 0.5
    assert nn.load_pretrained(tmp_path, num_classes=0)[0].head is None


def test_damaged_weights_are_refused(small, tmp_path):
    nn.save_pretrained(tmp_path, *small)
    whole = (weights := tmp_path / "model.safetensors").read_bytes()
    weights.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        nn.load_pretrained(tmp_path)


@pytest.mark.parametrize("section", [None, [0.1], {"head": 0.5}])
def test_a_malformed_section_of_settings_is_refused_by_name(section, tmp_path):
    config = {"architecture": "resnet18", "jaxops": section}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"the section jaxops .* as save_pretrained wrote it"):
        nn.load_pretrained(tmp_path)
