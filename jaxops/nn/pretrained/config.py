"""timm's `config.json`: what jaxops can honour is read, and the rest is refused by name."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core.tensor_files import listed
from jaxops.nn.models import VARIANTS, nearest
from jaxops.nn.models.family import Options
from jaxops.nn.pretrained.preprocess import Preprocess
from jaxops.nn.pretrained.tensors import end_names, template

Config = dict[str, Any]

# These change how timm initialises or regularises a model, and not what its weights compute.
_HARMLESS = {
    "num_classes",
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "bn_momentum",
    "zero_init_last",
    "img_size",
    "head_init_scale",
    "ls_init_value",
}
# These are honoured in model_args, which is the only place where timm reads them.
_HONOURED = {"in_chans", "output_stride"}
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "global_pool": ("avg", "fast", "fastavg"),
    "output_stride": (32,),
    "in_chans": (3,),
    "bn_eps": (1e-5,),
    "norm_layer": ("batchnorm", "batchnorm2d"),
    "aa_layer": (),
    "pad_type": ("",),
    "label_offset": (0,),
}


def read_config(op: str, path: Path) -> Config:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{op}: {path} is cut off or is not JSON ({error})") from None
    return config if isinstance(config, dict) else {}


def is_timms(config: Config) -> bool:
    return isinstance(config.get("architecture"), str)


def refuse_unsupported(op: str, source: Any, config: Config, assumed: str | None = None) -> None:
    """Refuse a model that is not computed here as it was trained, whatever its keys are.

    A config that names no architecture is held to the options of the variant `assumed`.
    """
    if "model_type" in config and not is_timms(config):
        raise ValueError(
            f"{op}: {source} is a {config['model_type']} model in the layout of the transformers "
            f"library, which is not supported; use timm's, such as timm/resnet50.a1_in1k"
        )
    name = architecture(config) if is_timms(config) else assumed
    if name is None:
        return
    if name not in VARIANTS:
        raise ValueError(f"{op}: {source} is a {name}, which is not supported; {nearest(name)}")
    allowed = _ALLOWED | dict(VARIANTS[name].timm_options)
    # Older versions of timm note an option outside model_args, if at all.
    options = [item for item in (_data(config) | config).items() if item[0] in allowed]
    arguments = _section(config, "model_args") if is_timms(config) else {}
    options += [item for item in arguments.items() if item[0] not in _HONOURED]
    for option, value in options:
        values = allowed.get(option, ())
        if value is not None and option not in _HARMLESS and _lower(value) not in values:
            supported = f"{option}={values[0]!r}" if values else f"the default {option}"
            raise ValueError(
                f"{op}: the config.json of {source} has {option}={value!r}, which is not "
                f"supported; only {supported} is"
            )


def architecture(config: Config) -> str:
    return config["architecture"].partition(".")[0]


def options_of(op: str, source: Any, config: Config) -> Options:
    """Return the number of input channels and the output stride."""
    arguments = _section(config, "model_args") if is_timms(config) else {}
    size = _input_size(op, source, config) if is_timms(config) else None
    found: Config = {
        "in_channels": arguments.get("in_chans") or (size and size[0]),
        "output_stride": arguments.get("output_stride"),
    }
    try:
        return Options(**{name: value for name, value in found.items() if value is not None})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{op}: the config.json of {source} is not supported. {error}") from None


def preprocess_of(op: str, source: Any, config: Config, channels: int) -> Preprocess:
    """What the config leaves out has timm's default, which is also `Preprocess`'s."""
    data = {"mean": Preprocess.mean, "std": Preprocess.std}
    data |= {name: value for name, value in _data(config).items() if value not in (None, "", [])}
    settings = {f.name: data[f.name] for f in dataclasses.fields(Preprocess) if f.name in data}
    settings["channels"] = channels
    if size := _input_size(op, source, config):
        settings["size"] = size[1:]
    if test_size := _input_size(op, source, config, "test_input_size"):
        settings["test_size"] = test_size[1:]
    try:
        for name in ("mean", "std"):
            # As in timm, other channels than the listed ones each get the average.
            is_listed = np.size(data[name]) in (3, (size or [3])[0])
            if is_listed and np.size(data[name]) != channels:
                settings[name] = np.mean(data[name])
        return Preprocess(**settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{op}: the config.json of {source} is not supported. {error}") from None


def _input_size(op: str, source: Any, config: Config, name: str = "input_size") -> list[Any] | None:
    size = _data(config).get(name)
    if size is not None and not (isinstance(size, list) and len(size) == 3):
        raise ValueError(
            f"{op}: the config.json of {source} has {name}={size!r}, which is not "
            "supported; only [channels, height, width] is"
        )
    return size


def class_names_of(config: Config) -> list[str] | None:
    """A class goes by its description where it has one, as in timm's own predictions."""
    found = _data(config) | config
    names = _in_order(found.get("label_names") or found.get("labels") or [], found)
    described = found.get("label_descriptions") or {}
    if described and (not names or isinstance(described, list)):
        is_by_name = isinstance(described, dict) and not all(map(str.isdecimal, described))
        return None if is_by_name else _in_order(described, found)
    is_by_name = any(name in described for name in names)
    return [
        str(described.get(name if is_by_name else str(i)) or name) for i, name in enumerate(names)
    ] or None


def check_classes(op: str, source: Any, config: Config, classes: int) -> None:
    """Refuse a config that was written for other weights, whose names would be the wrong ones."""
    if not is_timms(config):
        return
    # The first that is there counts, as in timm: `pretrained_cfg` may still be the base model's.
    sections = (_section(config, "model_args"), config, _data(config))
    stated = next((s["num_classes"] for s in sections if s.get("num_classes") is not None), classes)
    names = class_names_of({"num_classes": classes} | config) if classes else None
    for count, what in ((stated, "classes"), (len(names) if names else classes, "class names")):
        if count != classes:
            raise ValueError(
                f"{op}: the config.json of {source} has {count} {what}, but its weights have "
                f"{classes} classes; use the config that was saved with them, or correct this one"
            )


def _in_order(names: Any, found: Config) -> list[str]:
    """Names come as a list, by index with gaps allowed, or as a map from name to index."""
    if not isinstance(names, dict):
        return [str(name) for name in names]
    is_to_index = all(type(value) is int for value in names.values())
    pairs = [(str(v), k) if is_to_index else (k, str(v)) for k, v in names.items()]
    by_index = {int(index): name for index, name in pairs if index.isdecimal()}
    count = found.get("num_classes") or max(by_index, default=0) + 1
    if len(by_index) < len(names) or (is_to_index and max(by_index) >= count):
        raise ValueError(
            f"the class names in config.json must each have their own index below {count}, "
            f"got {listed([f'{index}: {name}' for index, name in pairs])}"
        )
    return [by_index.get(i, f"class {i}") for i in range(count)]


def make_config(
    name: str, options: Options, preprocess: Preprocess, names: Sequence[str] | None, rates: Config
) -> Config:
    """`rates` are timm's arguments for dropout."""
    like, classes = template(name, Options()), options.num_classes
    (first_conv, head), data = end_names(name, like), dataclasses.asdict(preprocess)
    arguments = {"in_chans": options.in_channels, "output_stride": options.output_stride}
    arguments = {key: value for key, value in arguments.items() if value not in _ALLOWED[key]}
    arguments |= rates
    if test_size := data.pop("test_size"):
        data["test_input_size"] = [data["channels"], *test_size]
    data = {key: value for key, value in data.items() if value is not None}
    return {
        "architecture": name,
        "num_classes": classes,
        "num_features": like.head.weight.shape[0],
        "global_pool": "avg",
        **({"label_names": list(names)} if names else {}),
        **({"model_args": arguments} if arguments else {}),
        "pretrained_cfg": {
            "input_size": [data.pop("channels"), *data.pop("size")],
            **data,
            "num_classes": classes,
            "first_conv": first_conv,
            "classifier": head,
        },
    }


def _data(config: Config) -> Config:
    """The earliest configs have the preprocessing at the top level."""
    return _section(config, "pretrained_cfg") or config


def _section(config: Config, name: str) -> Config:
    section = config.get(name) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{name} in config.json must be an object, got {section!r}")
    return section


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
