"""Each family against timm's recorded results, and through all that is done to a model."""

import functools
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest
import safetensors.numpy

from jaxops import nn
from jaxops.nn.models import VARIANTS, convnext, mobilenet_v3, mobilenet_v4, resnet
from jaxops.nn.models.family import Options
from jaxops.nn.pretrained.tensors import stored_shapes, template
from tests.support.basics import DATA, assert_close, timm_weights
from tests.support.models import KEY, as_loaded, layers_in, predict
from tests.support.timm_cases import CASES, FRESH, checksum, images, seeded, statistics

pytestmark = pytest.mark.usefixtures("quick_compiles")


def slow_except(quick, names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


@pytest.fixture(scope="module")
def timm():
    with np.load(DATA / "timm_families.npz") as file:
        return dict(file)


def test_every_variant_has_timms_tensors(timm):
    ours = {name: stored_shapes(name, template(name, Options())) for name in nn.list_models()}
    assert {name: checksum(s) for name, s in ours.items()} == json.loads(str(timm["checksums"]))


@pytest.mark.parametrize(
    "case", slow_except(["convnext", "mobilenetv3", "mobilenetv4", "grey resnet"], CASES)
)
def test_logits_and_feature_maps_are_timms(case, timm, tmp_path):
    name, options = CASES[case]
    if "." in name:
        timm_weights("resnet18")  # Skips the test if there is no network.
    else:
        shapes = stored_shapes(name, template(name, Options()))
        tensors = {key: seeded(key, shape) for key, shape in shapes.items()}
        safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"architecture": name}))

    @jax.jit
    def run(model, state, x):
        maps, _ = model.feature_maps(x, state, training=False)
        return maps, model.classify(maps[-1], state, training=False)[0]

    source = f"timm/{name}" if "." in name else tmp_path
    model, state, _ = nn.load_pretrained(source, drop_path=0.2, **options)
    maps, logits = jax.device_get(run(model, state, images(options)))
    assert [list(y.shape[1:3]) for y in maps] == timm[f"{case}/sides"].tolist()
    means = [timm[f"{case}/{i}"] for i in range(len(maps))]
    assert_close([y.mean((0, 1, 2)) for y in maps], means, 1e-4)
    if case.startswith("dilated") and isinstance(model, nn.MobileNet):
        nn.save_pretrained(tmp_path / "again", model, state, nn.Preprocess())
        chex.assert_trees_all_equal(nn.load_pretrained(tmp_path / "again")[:2], (model, state))
    else:
        assert_close(logits, timm[f"{case}/logits"], 1e-4)


@pytest.mark.parametrize("name", slow_except(["resnet18", "mobilenetv3_small_050"], FRESH))
def test_a_new_model_starts_where_timms_does(name, timm, tmp_path):
    model = nn.create_model(name, KEY, num_classes=50)
    nn.save_pretrained(tmp_path, model, model.init_state(), nn.Preprocess())
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    keys = [key for key in sorted(tensors) if "num_batches" not in key]
    for key, ours, timms in zip(keys, statistics(tensors), timm[f"fresh {name}"], strict=True):
        size, is_constant = tensors[key].size, timms[0] == timms[2]
        noise = 1e-6 if is_constant else 6 / size**0.5
        np.testing.assert_allclose(ours[:2], timms[:2], 0, noise * timms[1], err_msg=key)
        # A uniform draw ends at 1.73 deviations, and a normal one goes well beyond.
        assert size < 500 or (ours[2] > 2 * ours[1]) == (timms[2] > 2 * timms[1]), key


def test_a_resnets_blocks_can_start_switched_on():
    model = nn.create_model("resnet18", KEY, zero_init_last=False)
    assert all(np.all(norm.scale == 1) for norm in layers_in(model, nn.BatchNorm))


_V3, _V4 = mobilenet_v3.ROWS["mobilenetv3_small_050"], mobilenet_v4.ROWS["mobilenetv4_conv_small"]
_V4_TABLE = [mobilenet_v4._EDGE, [mobilenet_v4._UIB(16, 3, 3, 2, stride=2, depth=2)]]
# A real variant's name, for its timm names, and a row with one block or two of each kind.
SMALL = {
    "convnextv2_atto": (convnext, convnext.ConvNeXtVariant(8, (1, 1), True, is_v2=True)),
    "convnext_tiny": (convnext, convnext.ConvNeXtVariant(8, (1, 1), False)),
    "seresnext26d_32x4d": (
        resnet,
        resnet.ResNetVariant((1, 1), True, True, True, groups=2, group_width=4),
    ),
    "mobilenetv3_small_050": (mobilenet_v3, _V3._replace(table=_V3.table[::3], neck=16)),
    "mobilenetv4_conv_blur_medium": (
        mobilenet_v4,
        _V4._replace(table=_V4_TABLE, stem=8, pool=mobilenet_v4.BlurPool()),
    ),
}


@pytest.mark.parametrize("name", slow_except(["convnextv2_atto"], SMALL))
def test_from_training_to_export(name, tmp_path, monkeypatch):
    family, row = SMALL[name]
    monkeypatch.setitem(
        VARIANTS, "small", VARIANTS[name]._replace(build=functools.partial(family.build, row))
    )
    template.cache_clear()
    x, labels = np.random.default_rng(0).normal(size=(8, 16, 16, 1)).astype("f"), np.arange(8) % 2
    first = nn.create_model("small", KEY, num_classes=2, in_channels=1, drop_path=0.2)

    @jax.jit
    def step(model, state, key, labels):
        def loss(model):
            logits, new = model(x, state, training=True, key=key)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new

        (value, state), grads = jax.value_and_grad(loss, has_aux=True)(model)
        return jax.tree.map(lambda p, g: p - 1e-3 * jnp.sign(g), model, grads), state, value

    model, state = nn.freeze(first, first.init_state(), lambda m: m.stem)
    losses = []
    for _ in range(10):
        model, state, loss = step(model, state, KEY, labels)
        losses.append(float(loss))
    assert losses[-1] < 0.9 * losses[0]
    # With the wrong labels, since the loss on the right ones may have reached 0.
    assert len({float(step(model, state, jax.random.key(i), 1 - labels)[2]) for i in range(6)}) > 1
    model, state = nn.unfreeze(model, nn.recalibrate(model, state, [x]))
    chex.assert_trees_all_equal(model.stem, first.stem)
    for before, after in zip(*(jax.tree.leaves(m.stages) for m in (first, model)), strict=True):
        assert before.ndim == 1 or not np.array_equal(before, after)

    want, preprocess = predict(model, state, x), nn.Preprocess(16, 0.5, 0.5, channels=1)
    folded = nn.for_inference(model, state)
    assert not layers_in(folded[0], nn.BatchNorm)
    for pair in (model, state), folded:
        nn.save_pretrained(tmp_path, *pair, preprocess)
        again = nn.load_pretrained(tmp_path)
        chex.assert_trees_all_equal(again[:2], as_loaded(pair))
    nn.export_onnx(tmp_path / "model.onnx", *folded, x[:1], preprocess=preprocess)
    (got,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x})
    assert_close(got, want, 1e-4)


def test_drop_rates_rise_as_timms_do():
    def blocks(name):
        return [block for stage in template(name, Options(drop_path=0.5)).stages for block in stage]

    rates = [b.drop_path for b in blocks("convnext_atto") if isinstance(b, nn.ConvNeXtBlock)]
    np.testing.assert_allclose(rates, np.linspace(0, 0.5, 12))
    rates = [getattr(block.path[-1], "rate", 0) for block in blocks("resnet18")]
    np.testing.assert_allclose(rates, np.linspace(0, 0.5, 8))
    assert blocks("efficientnet_b0")[14].drop_path == pytest.approx(0.5 * 14 / 16)
    assert blocks("mobilenetv3_small_100")[10].drop_path == pytest.approx(0.5 * 10 / 12)


def test_the_response_norm_has_a_gradient_at_a_dead_channel():
    def in_float64(x):
        length = np.sqrt((x * x).sum((1, 2), keepdims=True))
        return (x + layer.scale * x * length / (length.mean(3, keepdims=True) + 1e-6)).sum()

    layer = nn.GlobalResponseNorm(np.float32([1, -2, 3]), np.zeros(3, np.float32))
    x = np.random.default_rng(0).normal(size=(1, 2, 2, 3)) * [1, 1, 0]
    steps = 1e-7 * np.eye(x.size).reshape(-1, *x.shape)
    want = np.reshape([(in_float64(x + h) - in_float64(x - h)) / 2e-7 for h in steps], x.shape)
    assert_close(jax.jit(jax.grad(lambda x: layer(x)[0].sum()))(np.float32(x)), want, 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("convnext_tiny_hnf", {}, "nearest supported names are convnext_tiny, "),
        ("tf_efficientnet_b3", {}, "nearest supported names are efficientnet_b3, "),
        ("timm/resnet18.a1_in1k", {}, "names are resnet18, .* use load_pretrained"),
        ("resnet18", {"output_stride": 4}, "output_stride must be 8, 16 or 32, got 4"),
        ("resnet18", {"drop_path": 20}, "drop_path must be between 0 and 1, got 20"),
        ("resnet18", {"in_channels": 0}, "in_channels must be at least 1, got 0"),
    ],
    ids=str,
)
def test_what_cannot_be_made_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        nn.create_model(name, KEY, **options)
