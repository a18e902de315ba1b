"""Whole models as ONNX files, and what `export_onnx` refuses."""

import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax
from PIL import Image

import jaxops
from jaxops import nn
from jaxops.nn import export_onnx
from jaxops.nn.models import create_model
from tests.support.basics import ROOT
from tests.support.exporting import as_model, disturbed, exported, normal, operators, run
from tests.support.pretrained import IMAGES, logits_of, pretrained

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY = jax.random.key(0)
DENSE = nn.Dense(normal(4, 2), normal(2))


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("resnet18", {"Conv": 20, "Relu": 17, "Add": 8, "MaxPool": 1}),
        pytest.param(
            "mobilenetv2_100", {"Conv": 52, "Clip": 35, "Add": 10}, marks=pytest.mark.slow
        ),
        pytest.param(
            "efficientnet_b0",
            {"Conv": 81, "Sigmoid": 65, "Mul": 65, "Add": 9, "GlobalAveragePool": 17},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_pretrained_model_has_the_nodes_of_timms_export(tmp_path, name, nodes):
    counts = exported(tmp_path, *pretrained(name)[:2], IMAGES, tolerance=1e-5)
    assert counts == {"Transpose": 1, "GlobalAveragePool": 1, "Reshape": 1, "Gemm": 1} | nodes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("mobilenetv3_small_050", {"Transpose": 1, "HardSwish": 19, "HardSigmoid": 9}),
        ("mobilenetv4_conv_small_035", {"Transpose": 1, "Conv": 45, "Relu": 30}),
        ("convnextv2_atto", {"Transpose": 31, "LayerNormalization": 17, "Gelu": 12}),
    ],
)
def test_the_other_families_have_standard_nodes(tmp_path, name, nodes):
    model, state = disturbed(lambda: create_model(name, KEY, num_classes=5))
    counts = exported(tmp_path, model, state, normal(2, 64, 64, 3))
    assert nodes.items() <= counts.items()


@pytest.mark.slow
def test_int8_weights_stay_int8(tmp_path):
    shipped = nn.for_inference(*pretrained("resnet18")[:2], int8=True)
    export_onnx(path := tmp_path / "small.onnx", *shipped, IMAGES)
    assert path.stat().st_size < 12.5e6
    want = logits_of(*shipped)
    assert np.abs(run(path, IMAGES)[0] - want).max() < 0.01 * np.abs(want).max()


def test_every_int8_layer_stays_int8_through_a_norm_or_a_regrouping(tmp_path):
    model, state = disturbed(
        lambda: nn.Sequential(
            [
                nn.Conv2d.init(KEY, 3, 16, 3),
                nn.BatchNorm.init(16),
                nn.ConvTranspose2d.init(KEY, 16, 16, 4, stride=2, groups=2),
                nn.GlobalAvgPool(),
                nn.Dense.init(KEY, 16, 32),
            ]
        )
    )
    layers = list(model.layers)
    for i, axes in {0: (0, 1, 2), 2: (0, 1, 3), 4: 0}.items():
        layers[i] = layers[i].replace(weight=jaxops.quantize(layers[i].weight, axes))
    exported(tmp_path, nn.Sequential(layers), state, normal(2, 5, 5, 3))
    stored = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert [a.data_type for a in stored if np.prod(a.dims) > 200] == [onnx.TensorProto.INT8] * 3


def unit(inputs, outputs):
    conv = nn.Conv2d.init(KEY, inputs, outputs, 3, padding=1)
    return nn.ConvNorm(conv, nn.BatchNorm.init(outputs, activation="relu"))


class UNet(nn.Layer):
    down: nn.Layer
    inner: nn.Layer
    up: nn.Layer
    last: nn.Layer

    def __call__(self, x, state, **mode):
        skip, _ = self.down(x, state["down"], **mode)
        small, _ = self.inner(skip, state["inner"], **mode)
        parts = [skip, self.up(small)[0], jaxops.resize(small, (8, 6), method="nearest")]
        parts.append(jaxops.resize(small, (8, 6)))
        mask, _ = self.last(jnp.concatenate(parts, -1))
        return {"mask": jax.nn.sigmoid(mask), "code": small.mean((1, 2))}, state


@pytest.mark.every_jax
@pytest.mark.next_jax
def test_a_u_net_is_transposed_only_on_its_way_in(tmp_path):
    model, state = disturbed(
        lambda: UNet(
            unit(3, 4),
            nn.Sequential([nn.MaxPool(), unit(4, 6), nn.Dropout(0.5)]),
            nn.ConvTranspose2d.init(KEY, 6, 4, 2, stride=2),
            nn.Conv2d.init(KEY, 20, 1, 1, use_bias=True),
        )
    )
    counts = exported(tmp_path, model, state, normal(3, 8, 6, 3))
    assert counts["Transpose"] == 1 and "Gather" not in counts
    outputs = onnx.load(tmp_path / "model.onnx").graph.output
    assert [y.name for y in outputs] == ["output_code", "output_mask"]
    assert run(tmp_path / "model.onnx", normal(1, 8, 6, 3))[1].shape == (1, 8, 6, 1)


def test_a_frozen_network_for_sequences_keeps_its_weights(tmp_path):
    model, state = disturbed(
        lambda: nn.Sequential(
            [
                nn.Conv1d.init(KEY, 2, 4, 3, padding="CAUSAL", dilation=2),
                nn.BatchNorm.init(4, activation="silu"),
                nn.Flatten(),
                nn.Dense.init(KEY, 36, 3),
            ]
        )
    )
    frozen = nn.freeze(model, state, lambda m: list(m.layers[:2]))
    counts = exported(tmp_path, *frozen, normal(2, 9, 2))
    assert counts == {"Transpose": 2, "Conv": 1, "Sigmoid": 1, "Mul": 1, "Reshape": 1, "Gemm": 1}


def test_pixels_go_in_as_bytes_and_half_precision_becomes_float32(tmp_path):
    preprocess, pixels = nn.Preprocess(4), np.arange(96, dtype=np.uint8).reshape(2, 4, 4, 3)
    dense = nn.Dense(normal(3, 2).astype(jnp.bfloat16))
    model = nn.Sequential(
        [nn.Lambda(lambda x: preprocess.normalize(x).astype(jnp.bfloat16)), dense]
    )
    export_onnx(path := tmp_path / "half.onnx", model, model.init_state(), pixels)
    want = preprocess.normalize(pixels) @ dense.weight.astype(np.float32)
    np.testing.assert_allclose(run(path, pixels)[0], want, atol=1e-5, strict=True)


def test_the_preprocessing_and_the_names_are_in_the_metadata(tmp_path):
    model = nn.Sequential([nn.GlobalAvgPool(), nn.Dense(normal(3, 2))])
    preprocess, x = nn.Preprocess((4, 6), mean=0.5), jax.ShapeDtypeStruct((1, 4, 6, 3), "float32")
    path, names = tmp_path / "new/pets.onnx", ["é", os.fsdecode(b"\xe9")]
    export_onnx(path, model, model.init_state(), x, preprocess=preprocess, class_names=names)
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
    assert nn.Preprocess(**metadata["preprocess"]) == preprocess
    assert metadata["class_names"] == names


@pytest.mark.parametrize(
    "preprocess",
    [
        nn.Preprocess(16),
        nn.Preprocess(16, mean=0.5, std=0.25, channels=1),
        nn.Preprocess((12, 20), mean=0.5, interpolation="bilinear"),
        nn.Preprocess(15, crop_mode="squash", crop_pct=1.15),
    ],
)
def test_the_manuals_script_predicts_as_jaxops_does(tmp_path, monkeypatch, capsys, preprocess):
    monkeypatch.chdir(tmp_path)
    os.mkdir("photos")
    for i, shape in enumerate([(37, 61, 3), (50, 23, 4), (30, 30)]):
        pixels = np.random.default_rng(i).integers(256, size=shape, dtype=np.uint8)
        Image.fromarray(pixels).save(f"photos/{i}.png")
    x = np.stack([preprocess(f"photos/{i}.png") for i in range(3)])
    model = nn.Sequential([nn.Flatten(), nn.Dense(weight := normal(x[0].size, 3) / 20)])
    options = {"preprocess": preprocess, "class_names": list("abc")}
    export_onnx("model.onnx", model, model.init_state(), x, **options)
    page = (ROOT / "docs/export.md").read_text(encoding="utf-8")
    exec(re.search(r"without JAX\n.*?```python\n(.*?)```", page, re.S)[1], script := {})
    got = [script["prepared"](f"photos/{i}.png") for i in range(3)]
    np.testing.assert_allclose(got, x, atol=1e-6)
    best = (x.reshape(3, -1) @ weight).argmax(1)
    assert re.findall(r": (\w)", capsys.readouterr().out) == ["abc"[i] for i in best]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.fft.fft(x).real, r"operation convert_element_type of complex64|fft"),
        (jax.scipy.special.digamma, "the operation digamma"),
        (lambda x: lax.while_loop(lambda y: y.sum() < 9, jnp.exp, x), "the operation while"),
        (lambda x: lax.map(jnp.sin, x), "the operation scan along the batch"),
        (lambda x: lax.fori_loop(0, 10**6, lambda _, y: jnp.sin(y), x), "scan of 1,000,000 steps"),
        (lambda x: x.at[:, x[0].argmax()].set(0), "scatter at places that may be out of bounds"),
        (lambda x: jax.pure_callback(np.sin, jax.typeof(x), x), "the operation pure_callback"),
    ],
)
def test_what_cannot_be_exported_is_named_with_its_layer(tmp_path, function, message):
    model = nn.Sequential([DENSE, nn.Sequential([nn.Activation(), nn.Lambda(function)])])
    with pytest.raises(ValueError, match=rf"({message}).*, in model\.layers\[1\]\.layers\[1\]$"):
        export_onnx(tmp_path / "model.onnx", model, model.init_state(), normal(2, 4))
    assert not os.listdir(tmp_path)


def test_what_no_result_needs_is_left_out(tmp_path):
    def talkative(x):
        jax.debug.print("{}", jax.scipy.special.digamma(x))
        return -x

    export_onnx(tmp_path / "model.onnx", as_model(talkative), None, normal(2, 4))
    assert operators(tmp_path / "model.onnx") == {"Neg": 1}


def test_bad_arguments_are_refused(tmp_path):
    def refused(message, path=tmp_path / "model.onnx", model=DENSE, x=None, **options):
        with pytest.raises((TypeError, ValueError, OSError), match=message):
            export_onnx(path, model, None, normal(2, 4) if x is None else x, **options)

    (tmp_path / "notes.txt").write_text("mine")
    refused("notes.txt is not an ONNX file", tmp_path / "notes.txt")
    refused("must name a file, got the folder", tmp_path)
    refused("path must come first, got Dense", DENSE)
    refused("x must be one array.* got list", x=[normal(2, 4)])
    refused("x must be one array.* got a scalar", x=normal())
    refused("^matmul: a must have as many columns", x=normal(2, 5))
    refused("must take any batch size", model=nn.Lambda(lambda x: x + np.ones((2, 4))))
    refused("must take any batch size", model=nn.Lambda(lambda x: x.T @ np.ones((2, 4))))
    refused("must take any batch size", model=nn.Lambda(lambda x: x[: len(x) // 2]))
    refused("batch size", model=nn.Lambda(lambda x: x.reshape(8)))
    refused("batch size", model=nn.Lambda(lambda x: jnp.concatenate([x, np.ones((2, 1))], 1)))
    refused("batch size", model=nn.Lambda(lambda x: jnp.broadcast_to(x, (2, 4))))
    refused("one name for each logit, got 3", class_names=["a", "b", "c"])
    refused("in the order of the logits, got a set", class_names={"a", "b"})
    refused("must be an nn.Preprocess, got dict", preprocess={})
    refused(r"floats of shape \(224, 224, 3\)", preprocess=nn.Preprocess())
    export_onnx(tmp_path / "model.onnx", DENSE, None, normal(2, 4), dry_run=True)
    assert os.listdir(tmp_path) == ["notes.txt"] and (tmp_path / "notes.txt").read_text() == "mine"


def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("no space left")

    export_onnx(path := tmp_path / "model.onnx", nn.Activation("tanh"), None, normal(2, 4))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(os, "fsync", fail)
        export_onnx(path, DENSE, None, normal(2, 4))
    assert operators(path) == {"Tanh": 1} and os.listdir(tmp_path) == ["model.onnx"]
    export_onnx(path, DENSE, None, normal(2, 4))
    assert operators(path) == {"Gemm": 1}


def test_jaxops_imports_without_onnx_and_export_names_the_extra():
    program = (
        "import sys; sys.modules['onnx'] = None; import jaxops; jaxops.nn.export_onnx(*'abcd')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert 'pip install "jaxops[onnx]"' in done.stderr.splitlines()[-1]
