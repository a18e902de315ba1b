"""Check that timm loads what `save_pretrained` writes, and computes the same.

Run it twice with one empty folder: `write FOLDER` needs jaxops and scikit-learn, and
`compare FOLDER` needs torch and timm.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

MODELS = [
    "resnet18.a1_in1k",
    "resnext50_32x4d.a1h_in1k",
    "mobilenetv2_100.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
    "efficientnet_b0.ra_in1k",
    "convnext_atto.d2_in1k",
]


def write(root):
    import jax
    from sklearn.datasets import load_sample_image

    from jaxops import nn

    Image.fromarray(load_sample_image("flower.jpg")).save(root / "photo.png")
    run = jax.jit(lambda model, state, x: model(x, state, training=False)[0])
    for name in MODELS:
        model, state, preprocess = nn.load_pretrained(f"timm/{name}")
        preprocess = preprocess.replace(size=96, mean=0.5)
        head = nn.Dense(model.head.weight[:, :3], model.head.bias[:3])
        for form, pair in {
            "three classes": (model.replace(head=head), state),
            "headless": (model.replace(head=None), state),
            "folded": nn.for_inference(model, state),
            "int8": nn.for_inference(model, state, int8=True),
        }.items():
            folder = root / f"{name}, {form}"
            names = ["a", "b", "c"] if form == "three classes" else None
            nn.save_pretrained(folder, *pair, preprocess, names)
            np.save(folder / "logits.npy", run(*pair, preprocess(root / "photo.png")[None]))


def compare(root):
    import timm

    for folder in sorted(path.parent for path in root.glob("*/logits.npy")):
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).requires_grad_(False)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        timms = model.eval()(transform(Image.open(root / "photo.png"))[None]).numpy()
        error = np.linalg.norm(np.load(folder / "logits.npy") - timms) / np.linalg.norm(timms)
        megabytes = (folder / "model.safetensors").stat().st_size / 1e6
        names = model.pretrained_cfg.get("label_names")
        print(f"{folder.name}: {megabytes:.2f} MB, relative difference {error:.1e}, names {names}")
        assert error < (3e-2 if "int8" in folder.name else 1e-4)


if __name__ == "__main__":
    {"write": write, "compare": compare}[sys.argv[1]](Path(sys.argv[2]))
