"""Saving a model so that both jaxops and timm load it."""

import itertools
import os
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxops._core import checks
from jaxops._core.tensor_files import Tensors, listed, local_path
from jaxops._ops.normalization.running_stats import RunningStats
from jaxops.nn.layers.base import Layer
from jaxops.nn.layers.convolution import Conv2d
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.dropout import Dropout, DropPath
from jaxops.nn.layers.normalization import BatchNorm, FoldedNorm
from jaxops.nn.layers.parts import walk
from jaxops.nn.layers.plan import links
from jaxops.nn.layers.sequential import Sequential
from jaxops.nn.models import VARIANTS
from jaxops.nn.models.classifier import Classifier
from jaxops.nn.models.family import Options
from jaxops.nn.pretrained import folder as folders
from jaxops.nn.pretrained import settings
from jaxops.nn.pretrained.config import make_config
from jaxops.nn.pretrained.preprocess import Preprocess
from jaxops.nn.pretrained.tensors import (
    name_at,
    stored_shapes,
    template,
    weighted_layers,
    write_layer,
)
from jaxops.nn.transforms import surgery
from jaxops.nn.transforms.freezing import thaw_all
from jaxops.nn.transforms.rounding import weight_shape

_OP = "save_pretrained"


def save_pretrained(
    folder: str | os.PathLike[str],
    model: Layer,
    state: Any,
    preprocess: Preprocess,
    class_names: Iterable[str] | None = None,
    *,
    dry_run: bool = False,
) -> None:
    """Write `config.json` and `model.safetensors`, for `load_pretrained` and for timm.

    The model is one that `load_pretrained` supports, with a `Dense` head of any width or none. It
    may be frozen, and then loads unfrozen; or come from `for_inference`, and then loads as it is.
    Its input channels, output stride, dropout, `drop_path` and batch norms' `decay` are saved too.
    A model that would load as something else is refused.

    The two files replace an earlier model's as one, once they are whole and on disk. Other files in
    the folder stay, and a `config.json` that is not a model's is never overwritten. Saves and
    loads of one folder take turns, between threads and processes, wherever the system can lock a
    folder; Windows and some network file systems cannot. The weights carry checksums.

    Args:
        folder: It is made if it is missing.
        model: Its parameters must all be finite.
        state: The model's state.
        preprocess: What the model was trained with. Its `size` is the saved image size.
        class_names: One for each logit.
        dry_run: Make every check and save nothing, to find a mistake before training.

    >>> model, state, preprocess = jaxops.nn.load_pretrained("timm/resnet18.a1_in1k")
    >>> model = model.replace(head=jaxops.nn.Dense.init(jax.random.key(0), 512, 2))
    >>> jaxops.nn.save_pretrained(folder / "pets", model, state, preprocess, ["cat", "dog"])
    >>> print(jaxops.nn.load_class_names(folder / "pets"))
    ['cat', 'dog']
    """
    target = local_path(_OP, folder)
    surgery.check_model(_OP, model)
    if not isinstance(preprocess, Preprocess):
        raise TypeError(
            f"{_OP}: preprocess must be an nn.Preprocess, got {type(preprocess).__name__}"
        )
    thawed: Any
    thawed, state = thaw_all(_OP, model, state)
    plain = _with_plain_head(thawed)
    options = _options(plain)
    names = _checked_names(class_names, options.num_classes)
    name = _architecture(plain, options)
    if preprocess.channels != options.in_channels:
        raise ValueError(
            f"{_OP}: preprocess must have the model's {options.in_channels} channels, got "
            f"{preprocess.channels}; load_pretrained(..., in_channels=) adapts both"
        )
    tensors, metadata = _stored(name, plain, state, template(name, options))
    section = settings.recorded(name, options, plain, thawed.head)
    config = make_config(name, options, preprocess, names, settings.timms_rates(section))
    config |= {settings.SECTION: section} if section else {}
    folders.check_replaceable(_OP, target)
    if not dry_run:
        folders.write_model(_OP, target, config, tensors, metadata)


def _with_plain_head(model: Any) -> Any:
    """Leave only the dense layer of a head that also has dropout."""
    if not isinstance(model, Classifier):
        raise TypeError(
            f"{_OP}: model must be a built-in Classifier, got a {type(model).__name__}; "
            "jaxops.save takes any model"
        )
    head = model.head.layers if type(model.head) is Sequential else [model.head]
    head = [layer for layer in head if type(layer) is not Dropout] or [None]
    if len(head) != 1 or type(head[0]) not in (Dense, type(None)):
        raise ValueError(
            f"{_OP}: the head must be one Dense or None, which is all that timm can rebuild, got "
            f"{', '.join(type(layer).__name__ for layer in head)}; jaxops.save takes any model"
        )
    return model.replace(head=head[0])


def _checked_names(class_names: Any, classes: int) -> list[str] | None:
    if class_names is None:
        return None
    names = checks.class_names(_OP, class_names)
    if len(names) != classes:
        raise ValueError(
            f"{_OP}: class_names must have one name for each of the head's {classes} classes, "
            f"got {len(names)}"
        )
    return names


def _options(model: Any) -> Options:
    """Return the only options that could have made the model."""
    layers = [layer for _, layer in walk(model)]
    convs = [layer for layer in layers if type(layer) is Conv2d]
    dilation = max((int(np.max(conv.dilation)) for conv in convs), default=1)
    return Options(
        num_classes=weight_shape(model.head)[-1] if model.head else 0,
        in_channels=weight_shape(convs[0])[-2] if convs else 3,
        drop_path=float(any(type(layer) is DropPath for layer in layers)),
        output_stride={2: 16, 4: 8}.get(dilation, 32),
    )


def _architecture(model: Any, options: Options) -> str:
    """Name the architecture whose layers and settings the model has, since neither is saved."""

    def distance(name: str) -> tuple[bool, int]:
        like = template(name, Options())
        stages = itertools.zip_longest(model.stages, like.stages)
        return not isinstance(model, type(like)), sum(
            abs(len(links(ours)) - len(links(theirs))) for ours, theirs in stages
        )

    # Only the variants of the model's class and nearest depths are worth a full comparison.
    least, ours, differences = min(map(distance, VARIANTS)), _described(model), {}
    for name in (name for name in VARIANTS if distance(name) == least):
        theirs = _described(template(name, Options() if least[0] else options))
        differences[name] = [
            f"{key} is {ours.get(key, 'missing')} instead of {theirs.get(key, 'absent')}"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]
        if not differences[name]:
            return name
    closest = min(differences, key=lambda name: len(differences[name]))
    raise ValueError(
        f"{_OP}: model must be one that timm can rebuild, got one that differs from the closest, "
        f"{closest}: {listed(differences[closest], 3)}. jaxops.save takes any model"
    )


def _described(model: Layer) -> dict[str, str]:
    facts = {}
    for path, layer in walk(model, "model"):
        if type(layer) is FoldedNorm:
            layer = BatchNorm(np.ones(1), np.ones(1), layer.activation)  # type: ignore[arg-type]
        facts[path] = type(layer).__name__
        if type(layer) in (Conv2d, Dense):
            facts[f"{path}.weight.shape"] = str(weight_shape(layer))
        for name, value in (layer._saved_settings() or {}).items():
            facts[f"{path}.{name}"] = repr(value)
    return facts


def _stored(name: str, model: Any, state: Any, like: Any) -> tuple[Tensors, dict[str, str]]:
    likes, shapes, metadata = weighted_layers(like), stored_shapes(name, like), {"format": "pt"}
    # In the copy, a layer that stood at two places is two objects.
    model = jax.tree.map(lambda leaf: leaf, model)
    state_of = {id(layer): read for _, layer, read in surgery.located(_OP, model, state)}
    tensors: Tensors = {}
    for place, layer in weighted_layers(model).items():
        where, norm = "/".join(place), getattr(layer, "norm", layer)
        stats = state_of[id(norm)]() if isinstance(norm, BatchNorm) else None
        if isinstance(norm, BatchNorm) and not isinstance(stats, RunningStats):
            raise ValueError(f"{_OP}: state must be this model's, got no statistics for {where}")
        arrays, notes = write_layer(layer, stats, likes[place], name_at(name, place))
        for key, array in arrays.items():
            if (shape := shapes.get(key, ())) not in (array.shape, (*array.shape, 1, 1)):
                wanted = f"have shape {shape}" if shape else "be absent"
                raise ValueError(
                    f"{_OP}: {key} of a {name} must {wanted}, got {array.shape} from {where}; "
                    "jaxops.save takes any model"
                )
            if not np.isfinite(array).all():
                raise ValueError(f"{_OP}: the model must be finite, got NaN or inf in {where}")
            tensors[key] = array.reshape(shape)
        metadata |= notes
    return tensors, metadata
