"""What a checkpoint records of the layers in a tree, and how that differs from another tree's."""

import dataclasses
import enum
import functools
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

Settings = dict[str, dict[str, Any]]
"""For each layer's path, its `class` and its settings, as JSON has them."""


def settings_in(tree: Any, path: str = "") -> Settings:
    found, tree = {}, tree._canonical() if _is_layer(tree) else tree
    if _is_layer(tree) and (own := tree._saved_settings()) is not None:
        found[path] = {"class": type(tree).__name__} | _plain_entries(own)
    for place, node in jax.tree.leaves_with_path(tree, lambda n: n is not tree and _is_layer(n)):
        if _is_layer(node):
            found |= settings_in(node, f"{path}/{keystr(place, simple=True, separator='/')}")
    return found


def differences(saved: Settings, like: Settings) -> dict[str, str]:
    """Describe, by path, each setting that differs and each part that a layer has on one side."""
    shared, found = saved.keys() & like.keys(), {}
    for path in saved | like:
        owners = (path[:end] for end, letter in enumerate(path) if letter == "/")
        if path not in shared and shared.isdisjoint(owners):
            continue
        theirs, ours = (side.get(path, {"class": None}) for side in (saved, like))
        for name in ["class"] if theirs["class"] != ours["class"] else theirs:
            if name in ours and not _same(theirs[name], ours[name]):
                found[f"{path}/{name}"] = f"{theirs[name]!r} in the file and {ours[name]!r} in like"
    return found


def _same(a: Any, b: Any) -> bool:
    """One number stands for the same number on each axis."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    many, one = (a, b) if isinstance(a, list) else (b, a)
    if many and isinstance(many, list):
        return all(_same(entry, one) for entry in many)
    return bool(a == b)


def _is_layer(node: Any) -> bool:
    return hasattr(type(node), "_saved_settings")


def _plain_entries(values: dict[str, Any]) -> dict[str, Any]:
    plain = {name: _plain(value) for name, value in values.items()}
    return {name: value for name, value in plain.items() if value is not NotImplemented}


def _plain(value: Any) -> Any:
    """Return a form that the usual spellings of a value share, or `NotImplemented` if none is."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, enum.Enum | np.dtype):
        return value.name
    if isinstance(value, float):
        return float(f"{value:.6g}") if np.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, tuple | list):
        entries = [_plain(entry) for entry in value]
        return NotImplemented if NotImplemented in entries else entries
    if isinstance(value, functools.partial):
        return _plain_entries({"partial": (value.func, *value.args), **value.keywords})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain_entries({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    return getattr(value, "__name__", NotImplemented) if callable(value) else NotImplemented
