"""The settings that a model's tensors do not show and its predictions do not depend on.

timm's config has one rate for `drop_path` and one for the head. So that a model comes back whole,
`config.json` also gets a section `jaxops`, which timm ignores:

- `drop_path` is the option that the model is made with.
- `head` lists a `Sequential` head's layers: a rate for each `Dropout`, and null for the `Dense`.
- `layers` has each setting that still differs, such as `"stem.norm.decay": 0.99`.
"""

import dataclasses
import math
from typing import Any

import jax
from jax.tree_util import keystr

from jaxops._core.tensor_files import listed
from jaxops.nn.layers.dense import Dense
from jaxops.nn.layers.dropout import Dropout
from jaxops.nn.layers.parts import walk, with_parts
from jaxops.nn.layers.sequential import Sequential
from jaxops.nn.models.family import Options
from jaxops.nn.pretrained.config import Config
from jaxops.nn.pretrained.tensors import template

SECTION = "jaxops"
_DROP_RATES = ("drop_path", "rate")
KEPT = {"decay", "unbiased", "dropout", "taps", "cuts", *_DROP_RATES}


def recorded(name: str, options: Options, model: Any, head: Any) -> Config:
    """Return the section for a model whose own `head` was replaced by its `Dense`."""
    ours = _settings(model)
    full = _largest_rate(_settings(template(name, dataclasses.replace(options, drop_path=1.0))))
    drop_path = min(round(_largest_rate(ours) / full, 12), 1.0) if full else 0.0
    usual = _settings(template(name, dataclasses.replace(options, drop_path=drop_path)))
    layers = head.layers if type(head) is Sequential else ()
    section = {
        "drop_path": drop_path,
        "head": [float(layer.rate) if type(layer) is Dropout else None for layer in layers],
        "layers": {key: value for key, value in ours.items() if usual.get(key) != value},
    }
    return {key: value for key, value in section.items() if value}


def timms_rates(section: Config) -> Config:
    rates = [section.get("layers", {}).get("dropout"), *section.get("head", ())]
    drop_rate = round(1 - math.prod(1 - (rate or 0) for rate in rates), 12)
    arguments = {"drop_path_rate": section.get("drop_path"), "drop_rate": drop_rate}
    return {key: value for key, value in arguments.items() if value}


def section_of(op: str, source: Any, config: Config) -> Config:
    given, usual = config.get(SECTION, {}), {"drop_path": 0.0, "head": [], "layers": {}}
    match section := usual | given if isinstance(given, dict) else {}:
        case {"drop_path": int() | float(), "head": list(), "layers": dict()}:
            return section
    raise ValueError(
        f"{op}: the section {SECTION} in the config.json of {source} must be as save_pretrained "
        f"wrote it, got {given}"
    )


def restored(op: str, model: Any, section: Config, *, with_drop_path: bool) -> Any:
    changes = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in section["layers"].items()
        if with_drop_path or key.rpartition(".")[2] not in _DROP_RATES
    }
    if unknown := changes.keys() - _settings(model).keys():
        raise ValueError(f"{op}: config.json has settings that the model lacks: {listed(unknown)}")

    def changed(layer: Any, path: str) -> Any:
        layer = with_parts(layer, lambda place, part: changed(part, path + keystr(place)))
        own = {f: changes[key] for f in KEPT if (key := f"{path}.{f}"[1:]) in changes}
        return layer.replace(**own) if own else layer

    model = changed(model, "") if changes else model
    if not section["head"] or (None in section["head"]) != isinstance(model.head, Dense):
        return model
    layers = [model.head if rate is None else Dropout(rate) for rate in section["head"]]
    return model.replace(head=Sequential(layers))


def _settings(model: Any) -> dict[str, Any]:
    return {
        f"{path}.{field.name}".removeprefix("."): jax.tree.map(_plain, getattr(layer, field.name))
        for path, layer in walk(model)
        for field in dataclasses.fields(layer)
        if field.name in KEPT and field.metadata.get("static")
    }


def _plain(number: Any) -> Any:
    return number.item() if hasattr(number, "item") else number


def _largest_rate(settings: dict[str, Any]) -> float:
    return max((v for key, v in settings.items() if key.endswith(_DROP_RATES)), default=0.0)
