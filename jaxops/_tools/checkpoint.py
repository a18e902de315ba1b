"""Saving and loading pytrees of arrays as safetensors files."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.drafts import replacing
from jaxops._core.tensor_files import TensorFile, file_to_replace, listed, read_tensors, write_draft
from jaxops._ops.int8 import Balanced, Calibrated, Int8Weight, Quantized
from jaxops._ops.normalization.running_stats import RunningStats
from jaxops._ops.normalization.stand_ins import is_missing
from jaxops._tools import layer_settings

T = TypeVar("T")

FORMAT_VERSION = 1
_VERSION_KEY = "jaxops_format"
_SETTINGS_KEY = "jaxops_settings"
_KEY_PREFIX = "prng:"
_DTYPE_PREFIX = "dtype:"
_TEXT_PREFIX = "text:"
_WEIGHT = re.compile(r".*/weight(?=(/values)?$)")
_INT8_FORMS: tuple[Any, ...] = (Calibrated, Balanced, Quantized)
_INT8_FIELDS = {field for form in _INT8_FORMS for field in form._fields}
_PYTHON_SCALARS = (bool, int, float)
_WIDTHS = {bool: ["bool"], int: ["int32", "int64", "uint64"], float: ["float32", "float64"]}


class LeftOut(NamedTuple):
    """What a partial `load` left, as leaf paths.

    `unread` are in the file but not in `like`. `missing` are in `like` but not in the file, and
    `other_shape` are in both, with different shapes; these two kinds keep their values from `like`.
    `other_settings` are the layers' settings that differ, for which `like`'s hold.

    >>> print(jaxops.LeftOut(unread=["/step"], missing=[], other_shape=["/head"]))
    only in the file: /step; missing from the file: none; of another shape in the file: /head
    """

    unread: list[str]
    missing: list[str]
    other_shape: list[str]
    other_settings: Sequence[str] = ()

    def __str__(self) -> str:
        return (
            f"only in the file: {listed(self.unread)}; missing from the file: "
            f"{listed(self.missing)}; of another shape in the file: {listed(self.other_shape)}"
        ) + (f"; other settings: {listed(self.other_settings)}" if self.other_settings else "")


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a pytree of arrays, PRNG keys, Python numbers and strings to a safetensors file.

    The file is replaced only once the new one is whole and on disk, so a save that is killed or
    runs out of space leaves the previous one. Missing folders are made. With several processes,
    call it from one, on arrays that are replicated or local to that process.

    A save that is killed leaves a hidden draft beside the file, which the next save in that folder
    clears. It never clears a running save's, which holds a lock. Where a lock proves nothing, on
    Windows or for a draft from another machine, it waits until the draft is a day old.

    A link is followed. A pipe or a device is refused, since it cannot be replaced in one step.

    >>> jaxops.save(folder / "run.safetensors", {"step": 3, "w": jnp.ones(2)})
    """
    target = file_to_replace("save", path)
    tensors, metadata = {}, {_VERSION_KEY: str(FORMAT_VERSION)}
    metadata[_SETTINGS_KEY] = json.dumps(layer_settings.settings_in(tree), separators=(",", ":"))
    for name, leaf in _named_leaves("save", tree).items():
        if _is_key(leaf):
            metadata[_KEY_PREFIX + name] = str(jax.random.key_impl(leaf))
            leaf = jax.random.key_data(leaf)
        elif isinstance(leaf, str):
            metadata[_TEXT_PREFIX + name] = "utf-8"
            leaf = np.frombuffer(leaf.encode("utf-8", "surrogatepass"), np.uint8)
        array = _storable(name, leaf)
        if array.itemsize == 1 and array.dtype not in (bool, np.int8, np.uint8):
            # float8, int4 and their kin, which safetensors cannot hand back to NumPy.
            metadata[_DTYPE_PREFIX + name], array = array.dtype.name, array.view(np.uint8)
        tensors[name] = array

    with replacing(target) as draft:
        write_draft("save", draft, target, tensors, metadata)


@overload
def load(path: str | os.PathLike[str], like: T, *, partial: Literal[False] = False) -> T: ...
@overload
def load(path: str | os.PathLike[str], like: T, *, partial: Literal[True]) -> tuple[T, LeftOut]: ...
def load(path: str | os.PathLike[str], like: Any, *, partial: bool = False) -> Any:
    """Read what `save` wrote, into the structure of `like`.

    Every leaf of `like`, which may be a `jax.ShapeDtypeStruct`, must be in the file with the same
    name, shape and dtype, and the file must hold no others. Each comes back as the same kind of
    thing as in `like`: a JAX array with its sharding, a NumPy array, a number or a string. Only
    whether a layer's `weight` is in floats or in int8 is for the file to say. A leaf that does
    not match the file's checksum is refused, and so is a layer of another class or with other
    settings than the one that was saved.

    With `partial=True`, the leaves that have the same name and shape in both are read, and the rest
    of `like` stays as it is. The result is then a pair: the tree, and a `LeftOut` that names what
    was not read.

    >>> jaxops.save(folder / "run.safetensors", {"step": 3, "w": jnp.ones(2)})
    >>> print(jaxops.load(folder / "run.safetensors", {"step": 0, "w": jnp.zeros(2)})["step"])
    3
    >>> part, left = jaxops.load(folder / "run.safetensors", {"step": 0}, partial=True)
    >>> print(part, left.unread)
    {'step': 3} ['/w']
    """
    leaves = _named_leaves("load", like)
    weights = {match[0] for name in leaves if (match := _WEIGHT.match(name))}
    forms = weights | {f"{weight}/{field}" for weight in weights for field in _INT8_FIELDS}
    file = read_tensors("load", path, only=leaves.keys() | forms)
    _check_version(path, file.metadata)
    like = jax.tree.map_with_path(
        lambda place, node: _as_in_file(_name(place), node, file.tensors),
        like,
        is_leaf=lambda node: isinstance(node, Int8Weight),
    )
    leaves = _named_leaves("load", like)
    unread = sorted([*file.unread, *file.tensors.keys() - leaves.keys()])
    missing = sorted(leaves.keys() - file.tensors.keys())
    stored = {name: _decoded(file, name) for name in file.tensors if name in leaves}
    saved_settings = json.loads(file.metadata.get(_SETTINGS_KEY, "{}"))
    other_settings = layer_settings.differences(saved_settings, layer_settings.settings_in(like))
    if partial:
        other_shape = sorted(n for n in stored if np.shape(stored[n]) != np.shape(leaves[n]))
        stored = {name: leaf for name, leaf in stored.items() if name not in other_shape}
        left = LeftOut(unread, missing, other_shape, sorted(other_settings))
        _check_part(path, leaves, left)
    elif missing or unread:
        raise ValueError(
            f"load: {path} must have the same leaves as like; missing from the file: "
            f"{listed(missing)}; only in the file: {listed(unread)}. "
            "To read only the leaves that they share, pass partial=True"
        )
    for name, leaf in stored.items():
        leaves[name] = _restored(f"load: leaf {name!r} of {path}", leaf, leaves[name])
    if other_settings and not partial:
        told = [f"{name} is {values}" for name, values in other_settings.items()]
        raise ValueError(
            f"load: like must have the settings that {path} was saved with, but {listed(told, 3)}. "
            "To load the weights all the same, pass partial=True"
        )
    tree = jax.tree.unflatten(jax.tree.structure(like), leaves.values())
    tree = _with_statistics(tree, stored)
    return (tree, left) if partial else tree


def _as_in_file(name: str, weight: Any, tensors: dict[str, Any]) -> Any:
    """Return the template of a weight in the form that the file has, if that has its shape.

    Which layers `for_inference` keeps in floats depends on its version and on its examples.
    """
    old = weight.values if isinstance(weight, Int8Weight) else weight
    fields = {f: tensors[f"{name}/{f}"] for f in _INT8_FIELDS if f"{name}/{f}" in tensors}
    fits = (
        f
        for f in _INT8_FORMS
        if {*f._fields} - {*f._field_defaults} <= fields.keys() <= {*f._fields}
    )
    form = next(fits, None)
    stored = form(**fields) if form else tensors.get(name)
    main = fields.get("values") if form else stored
    if not name.endswith("/weight") or main is None or main.shape != np.shape(old):
        return weight
    if len({jax.tree.structure(stored), jax.tree.structure(weight)}) == 1:
        return weight
    if isinstance(old, np.ndarray):
        return stored
    sharding = old.sharding if getattr(old, "committed", True) else None
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding if a is main else None),
        stored,
    )


def _with_statistics(tree: Any, stored: dict[str, Any]) -> Any:
    """Turn the blanks of pretrained norms into statistics, unless the file has blanks too."""

    def filled(place: Any, node: Any) -> Any:
        is_read = is_missing(node) and not any(
            np.isnan(stored.get(_name((*place, jax.tree_util.GetAttrKey(field))), np.nan)).all()
            for field in RunningStats._fields
        )
        return RunningStats(node.mean, node.var) if is_read else node

    return jax.tree.map_with_path(filled, tree, is_leaf=is_missing)


def _check_version(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    version = metadata.get(_VERSION_KEY)
    if version is None:
        raise ValueError(
            f"load: {path} is a safetensors file, but jaxops.save did not write it; "
            "for a pretrained model, use nn.load_pretrained"
        )
    if version != str(FORMAT_VERSION):
        raise ValueError(
            f"load: {path} has format version {version}, but this jaxops reads only up to version "
            f"{FORMAT_VERSION}; upgrade jaxops"
        )


def _check_part(path: str | os.PathLike[str], leaves: dict[str, Any], left: LeftOut) -> None:
    kept = left.missing + left.other_shape
    if leaves and len(kept) == len(leaves):
        raise ValueError(f"load: {path} must share a leaf with like, got none; {left}")
    if abstract := [name for name in kept if isinstance(leaves[name], jax.ShapeDtypeStruct)]:
        raise ValueError(
            f"load: like must have values for the leaves that {path} cannot supply, "
            f"got only shapes for {listed(abstract)}"
        )


def _decoded(file: TensorFile, name: str) -> Any:
    stored: Any = file.tensors[name]
    if _TEXT_PREFIX + name in file.metadata:
        return stored.tobytes().decode("utf-8", "surrogatepass")
    if dtype := file.metadata.get(_DTYPE_PREFIX + name):
        stored = stored.view(dtype)
    if impl := file.metadata.get(_KEY_PREFIX + name):
        stored = jax.random.wrap_key_data(stored, impl=impl)
    return stored


def _storable(name: str, leaf: Any) -> np.ndarray:
    array = np.asarray(leaf, order="C")
    is_number = jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool
    if not is_number or array.itemsize > 8:
        raise TypeError(f"save: leaf {name!r} has dtype {array.dtype}, which cannot be stored")
    return array


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: Any) -> str:
    """The leading slash gives a bare array a name, and avoids the one that safetensors reserves."""
    return "/" + jax.tree_util.keystr(path, simple=True, separator="/")


def _named_leaves(op: str, tree: Any) -> dict[str, Any]:
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := _name(path)) in named:
            raise ValueError(f"{op}: each leaf needs its own path, got two with the path {name!r}")
        if not (isinstance(leaf, (*_PYTHON_SCALARS, str)) or hasattr(leaf, "dtype")):
            raise TypeError(
                f"{op}: leaf {name!r} must be an array, a number or a string, "
                f"got {type(leaf).__name__}"
            )
        named[name] = leaf
    return named


def _narrowed(number: Any, dtype: Any) -> Any:
    """Give a saved Python number the width that `jax.eval_shape` reports for it, if it fits."""
    if number.dtype.kind != dtype.kind:
        return number
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    fits = not np.isfinite(number) or limits.min <= number <= limits.max
    return number.astype(dtype) if fits else number


def _restored(subject: str, stored: Any, template: Any) -> Any:
    if isinstance(template, str) != isinstance(stored, str):
        kinds = ["a string" if isinstance(x, str) else "numbers" for x in (template, stored)]
        raise ValueError(f"{subject} must hold {kinds[0]}, as in like, got {kinds[1]}")
    if isinstance(stored, str):
        return stored
    if type(template) in _PYTHON_SCALARS:
        # A Python number that has been through jit is an array of JAX's default width.
        shape, dtype = (), np.dtype(type(template))
        fits = stored.shape == () and stored.dtype in _WIDTHS[type(template)]
    else:
        shape, dtype = template.shape, template.dtype
        if getattr(template, "weak_type", False) and stored.shape == () and stored.itemsize == 8:
            stored = _narrowed(stored, dtype)
        fits = stored.shape == shape and stored.dtype == dtype
    if not fits:
        raise ValueError(
            f"{subject} must have shape {shape} and dtype {dtype}, as in like, "
            f"got shape {stored.shape} and dtype {stored.dtype}"
        )
    if type(template) in _PYTHON_SCALARS:
        return stored.item()
    if isinstance(template, np.ndarray | np.generic):
        return stored if isinstance(template, np.ndarray) else stored[()]
    if not _is_key(stored) and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{subject} is {dtype}, which needs jax_enable_x64 or a NumPy leaf in like"
        )
    if getattr(template, "weak_type", False):
        # Losing a weak type would change promotion, and make jit trace again.
        stored = jnp.full(shape, dtype.type(0).item()).at[...].set(stored)
    return jax.device_put(
        stored, template.sharding if getattr(template, "committed", True) else None
    )
