"""Loading models that timm, torchvision or `save_pretrained` saved."""

import dataclasses
import os
import re
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._core.tensor_files import TensorFile, listed, read_tensors
from jaxops._kernels.choice import Implementation
from jaxops._ops.int8 import Int8Weight, in_floats
from jaxops.nn.models import resnet
from jaxops.nn.models.classifier import Classifier
from jaxops.nn.models.family import Maker, Options
from jaxops.nn.models.resnet import ResNet
from jaxops.nn.pretrained import config as configs
from jaxops.nn.pretrained import settings, sources, tensors
from jaxops.nn.pretrained.preprocess import Preprocess


def load_pretrained(
    source: str | os.PathLike[str],
    implementation: Implementation | None = None,
    *,
    num_classes: int | None = None,
    key: Array | None = None,
    in_channels: int | None = None,
    drop_path: float | None = None,
    output_stride: int | None = None,
) -> tuple[Classifier, Any, Preprocess]:
    """Read a model in timm's layout, and return it with its state and its preprocessing.

    The architecture comes from `config.json`, and is one of `list_models()`. Any other, or an
    option that changes what these compute, is refused by name. So is a config whose classes are not
    those of the weights. A backbone's `head` is `None`. Parameters are float32, unless
    `save_pretrained` was given int8 ones.

    The weights may come from inside PyTorch's `DataParallel`, `AveragedModel`, `torch.compile` or
    Lightning, and the head from a `Sequential` with one dense layer. Drop rates in a config that
    timm wrote are ignored, since they do not change predictions.

    Args:
        source: A name on Hugging Face, which may end in `@revision`; a folder with `config.json`
            and `model.safetensors`; or a safetensors file with `config.json` beside it. A local
            path wins over a name.
        implementation: As for the layers.
        num_classes: Replaces the head by a new one, or with 0 by none. It starts with logits
            of about 1 in every family, where timm starts a MobileNet's of few classes much larger.
        key: Decides the new head's weights.
        in_channels: Adapts the stem and the preprocessing as timm's `in_chans` does. For one
            channel the filters are summed; for more they are repeated, and scaled to match.
        drop_path: As for `create_model`. By default it is what `save_pretrained` saved, or 0.
        output_stride: As for `create_model`. By default it is the saved model's.

    >>> model, state, preprocess = jaxops.nn.load_pretrained("timm/resnet18.a1_in1k")
    >>> print(model.head.weight.shape, preprocess.size, preprocess.crop_pct)
    (512, 1000) (224, 224) 0.95
    """
    op = "load_pretrained"
    if bool(num_classes) != (key is not None) and num_classes != 0:
        raise ValueError(
            f"{op}: a new head needs both num_classes and key, got only "
            f"{'num_classes' if key is None else 'key'}; leave both out to keep the saved head"
        )
    with sources.unchanged(op, source):
        config = _timm_config(op, source)
        saved = configs.options_of(op, source, config)
        section = settings.section_of(op, source, config)
        wanted = Options(
            0 if num_classes is None else num_classes,
            implementation,
            saved.in_channels if in_channels is None else in_channels,
            section["drop_path"] if drop_path is None else drop_path,
            saved.output_stride if output_stride is None else output_stride,
        )
        preprocess = configs.preprocess_of(op, source, config, wanted.in_channels)
        file = read_tensors(op, sources.find_weights(op, source))
    name = configs.architecture(config)
    options = dataclasses.replace(wanted, in_channels=saved.in_channels)
    model, state = _model_in(op, source, file, config, [name], options)
    if wanted.in_channels != saved.in_channels:
        model = _with_in_channels(model, wanted.in_channels)
    if num_classes is not None:
        width = tensors.template(name, Options()).head.weight.shape[0]
        model = model.replace(head=Maker(key, wanted).head(width))
    model = settings.restored(op, model, section, with_drop_path=drop_path is None)
    return model, state, preprocess


def load_class_names(source: str | os.PathLike[str]) -> list[str] | None:
    """Return the names of a model's classes, in the order of its logits.

    `source` is as for `load_pretrained`. The result is `None` if `config.json` has no names, as for
    timm's own ImageNet models. A class that has an entry in `label_descriptions` goes by that.

    >>> print(jaxops.nn.load_class_names("timm/resnet18.a1_in1k"))
    None
    """
    with sources.unchanged(op := "load_class_names", source):
        return configs.class_names_of(_timm_config(op, source))


def load_timm_resnet(
    path: str | os.PathLike[str], implementation: Implementation | None = None
) -> tuple[ResNet, Any]:
    """Read a timm or torchvision ResNet of any supported form from a safetensors file.

    Returns the model and its running statistics, in float32. The form and the number of classes
    come from the file. The model takes NHWC images, normalised as the weights were trained.

    This is for bare weights; `load_pretrained` also gives the preprocessing. Weights do not show a
    ResNet's activation, pooling or strides, so where they have a `config.json`, it must describe
    them, and a variant that `load_pretrained` would refuse is refused.

    >>> path = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    >>> model, state = jaxops.nn.load_timm_resnet(path)
    >>> print(model.head.weight.shape)
    (512, 1000)
    """
    op = "load_timm_resnet"
    with sources.unchanged(op, path):
        file = read_tensors(op, path)
        config = sources.config_of_bare_weights(op, path)
    configs.refuse_unsupported(op, path, config, assumed=next(iter(resnet.VARIANTS)))
    if configs.is_timms(config) and (name := configs.architecture(config)) not in resnet.VARIANTS:
        raise ValueError(f"{op}: {path} must hold a ResNet, got a {name}; use load_pretrained")
    options = dataclasses.replace(
        configs.options_of(op, path, config), implementation=implementation
    )
    names = [configs.architecture(config)] if configs.is_timms(config) else list(resnet.VARIANTS)
    return _model_in(op, path, file, config, names, options)


def _timm_config(op: str, source: sources.Source) -> configs.Config:
    config = sources.find_config(op, source)
    configs.refuse_unsupported(op, source, config)
    if not configs.is_timms(config):
        if os.path.isfile(os.path.expanduser(source)):
            read_tensors(op, source, only=())  # A file of another kind has a better explanation.
        raise FileNotFoundError(
            f"{op}: {source} has no config.json that names a timm architecture; for a ResNet's "
            "bare weights, use load_timm_resnet"
        )
    return config


def _model_in(
    op: str,
    source: Any,
    file: TensorFile,
    config: configs.Config,
    names: list[str],
    options: Options,
) -> tuple[Any, Any]:
    """Read the file as the first of `names` that it fits, with the classes that it has."""
    if any(".convolution." in key for key in file.tensors):
        configs.refuse_unsupported(op, source, {"model_type": "resnet"})
    misfits = {}
    for name in names:
        first_conv, head_name = tensors.end_names(name, tensors.template(name, Options()))
        named = _with_plain_names(file, f"{first_conv}.weight", head_name)
        head = named.tensors.get(f"{head_name}.weight")
        classes = head.shape[0] if head is not None and head.ndim else 0
        like = tensors.template(name, dataclasses.replace(options, num_classes=classes))
        misfits[name] = _misfits(named, tensors.stored_shapes(name, like))
        if not any(misfits[name].values()):
            configs.check_classes(op, source, config, classes)
            return tensors.read_model(named, name, like)
    closest = min(misfits, key=lambda name: sum(map(len, misfits[name].values())))
    details = (f"{kind}: {listed(keys)}" for kind, keys in misfits[closest].items() if keys)
    wanted, which = (closest, "it") if len(names) == 1 else ("ResNet", f"the closest, {closest}")
    raise ValueError(
        f"{op}: {source} must hold a {wanted}, got keys that do not fit {which}. "
        f"{'; '.join(details)}"
    )


def _with_in_channels(model: Any, channels: int) -> Any:
    conv = tensors.first_conv(model)
    weight = jax.device_get(conv.weight)
    weight = in_floats(weight) if isinstance(weight, Int8Weight) else weight
    if channels == 1:
        weight = weight.sum(2, keepdims=True)
    else:
        weight = weight.take(np.arange(channels), 2, mode="wrap") * (weight.shape[2] / channels)
    new = conv.replace(weight=jax.device_put(weight))
    return jax.tree.map(lambda n: new if n is conv else n, model, is_leaf=lambda n: n is conv)


def _with_plain_names(file: TensorFile, first_key: str, head: str) -> TensorFile:
    """Undo what PyTorch's wrappers do to the names, and leave out their counters.

    DataParallel, AveragedModel, torch.compile and Lightning put a name in front of every key, and
    a Sequential of dropout and one dense layer puts an index into the head's.
    """
    first = min((key for key in file.tensors if key.endswith(first_key)), key=len, default="")
    named = {
        key.removeprefix(first.removesuffix(first_key)): tensor
        for key, tensor in file.tensors.items()
        if key.rpartition(".")[2] not in ("num_batches_tracked", "n_averaged")
    }
    modules = {key.rpartition(".")[0] for key in named if key.startswith(f"{head}.")}
    if len(modules) == 1 and re.fullmatch(r"\.\d+", (module := modules.pop()).removeprefix(head)):
        named = {re.sub(rf"^{re.escape(module)}\.", f"{head}.", k): v for k, v in named.items()}
    return file._replace(tensors=named)


def _misfits(file: TensorFile, shapes: dict[str, tuple[int, ...]]) -> dict[str, set[str]]:
    found = file.tensors
    return {
        "missing": shapes.keys() - found.keys(),
        "unexpected": found.keys() - shapes.keys(),
        "not floats": {key for key in found if not tensors.is_usable(file, key)},
        "wrong shape": {
            f"{key} {found[key].shape} instead of {shapes[key]}"
            for key in shapes.keys() & found.keys()
            if found[key].shape != shapes[key]
        },
    }
