"""Loading ResNet weights that timm or torchvision saved."""

import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._dtypes import is_float
from jaxops._sweep.choice import Implementation
from jaxops._tensor_files import listed, local_path, read_tensors
from jaxops.nn.resnet import ARCHITECTURES, ResNet, build

Tensors = dict[str, np.ndarray]

_LEAF_NAMES = {
    "weight": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
# The axes of PyTorch's array that make ours, by rank: OIHW to HWIO, and (out, in) to (in, out).
_AXES = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}


def load_timm_resnet(
    path: str | os.PathLike[str], implementation: Implementation | None = None
) -> tuple[ResNet, Any]:
    """Read a timm or torchvision ResNet-18, -34 or -50 from a safetensors file.

    Returns the model and its running statistics, in float32. The depth and the number of classes
    come from the file. The model takes NHWC images, normalised as the weights were trained.

    timm's `resnetaa50` and `resnetblur50` have ResNet-50's keys. They are refused only where the
    path, or a `config.json` beside the file, names them.

    >>> path = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    >>> model, state = jaxops.nn.load_timm_resnet(path)
    >>> print(model.head.weight.shape)
    (512, 1000)
    """
    stored = read_tensors("load_timm_resnet", path).tensors
    _refuse_anti_aliased(local_path("load_timm_resnet", path))
    # DataParallel, torch.compile and Lightning put their own names in front of every key.
    stem = min((name for name in stored if name.endswith("conv1.weight")), key=len, default="")
    tensors = {
        name.removeprefix(stem.removesuffix("conv1.weight")): tensor
        for name, tensor in stored.items()
        if not name.endswith("num_batches_tracked")
    }
    classes = tensors["fc.bias"].size if "fc.bias" in tensors else 1000
    templates = {name: _template(name, classes, implementation) for name in ARCHITECTURES}
    misfits = {name: _misfits(template, tensors) for name, template in templates.items()}
    closest = min(misfits, key=lambda name: sum(map(len, misfits[name].values())))
    if any(misfits[closest].values()):
        details = "; ".join(
            f"{kind}: {listed(keys)}" for kind, keys in misfits[closest].items() if keys
        )
        raise ValueError(
            f"load_timm_resnet: {path} must hold a ResNet-18, -34 or -50, got keys that do not fit "
            f"the closest, {closest}. {details}"
        )

    def take(path: Any, leaf: Any) -> jax.Array:
        return jnp.asarray(tensors[_torch_name(path)].transpose(_AXES[leaf.ndim]), jnp.float32)

    model, state = (jax.tree.map_with_path(take, tree) for tree in templates[closest])
    return model, state


def _refuse_anti_aliased(path: Path) -> None:
    """These models blur before each stride, and nothing in their weights shows it."""
    config = path.with_name("config.json")
    clues = f"{path} {config.read_text(errors='replace') if config.is_file() else ''}"
    if found := re.search(r"resnet(aa|blur)\d+", clues):
        raise ValueError(
            f"load_timm_resnet: {path} must hold a plain ResNet, but its path or config.json "
            f"names {found[0]}, which has the same keys and computes something else"
        )


def _template(name: str, classes: int, implementation: Implementation | None) -> tuple[ResNet, Any]:
    def make() -> tuple[ResNet, Any]:
        model = build(ARCHITECTURES[name], jax.random.key(0), classes, implementation)
        return model, model.init_state()

    return jax.eval_shape(make)


def _misfits(template: tuple[ResNet, Any], tensors: Tensors) -> dict[str, set[str]]:
    shapes = {
        _torch_name(path): tuple(leaf.shape[i] for i in np.argsort(_AXES[leaf.ndim]))
        for tree in template
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    return {
        "missing": shapes.keys() - tensors.keys(),
        "unexpected": tensors.keys() - shapes.keys(),
        "not floats": {name for name, tensor in tensors.items() if not is_float(tensor.dtype)},
        "wrong shape": {
            f"{name} {tensors[name].shape} instead of {shapes[name]}"
            for name in shapes.keys() & tensors.keys()
            if tensors[name].shape != shapes[name]
        },
    }


def _torch_name(path: Any) -> str:
    """Translate the path of a leaf in a ResNet or its state."""
    *place, leaf = jax.tree_util.keystr(path, simple=True, separator=" ").split()
    is_conv = place[-1] == "conv"
    kind = "conv" if is_conv else "bn"
    match place:
        case ["head"]:
            module = "fc"
        case ["stem", *_]:
            module = f"{kind}1"
        case ["stages", stage, block, "path", index, *_]:
            module = f"layer{int(stage) + 1}.{block}.{kind}{int(index) + 1}"
        case ["stages", stage, block, "shortcut", *_]:
            module = f"layer{int(stage) + 1}.{block}.downsample.{0 if is_conv else 1}"
    return f"{module}.{_LEAF_NAMES[leaf]}"
