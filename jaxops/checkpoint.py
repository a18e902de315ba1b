"""Saving and loading pytrees of arrays as safetensors files."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxops._tensor_files import listed, local_path, read_tensors

T = TypeVar("T")

FORMAT_VERSION = 1
_VERSION_KEY = "jaxops_format"
_KEY_PREFIX = "prng:"
_DTYPE_PREFIX = "dtype:"
_PYTHON_SCALARS = (bool, int, float)
_WIDTHS = {bool: ["bool"], int: ["int32", "int64", "uint64"], float: ["float32", "float64"]}


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a pytree of arrays, PRNG keys and Python numbers to a safetensors file.

    The file is replaced only once the new one is whole and on disk, so a save that is killed or
    runs out of space leaves the previous one. Missing folders are made. With several processes,
    call it from one, on arrays that are replicated or local to that process.

    >>> jaxops.save(folder / "run.safetensors", {"step": 3, "w": jnp.ones(2)})
    """
    tensors, metadata = {}, {_VERSION_KEY: str(FORMAT_VERSION)}
    for name, leaf in _named_leaves("save", tree).items():
        if _is_key(leaf):
            metadata[_KEY_PREFIX + name] = str(jax.random.key_impl(leaf))
            leaf = jax.random.key_data(leaf)
        array = _storable(name, leaf)
        if array.itemsize == 1 and array.dtype not in (bool, np.int8, np.uint8):
            # float8, int4 and their kin, which safetensors cannot hand back to NumPy.
            metadata[_DTYPE_PREFIX + name], array = array.dtype.name, array.view(np.uint8)
        tensors[name] = array
    contents = safetensors.numpy.save(tensors, metadata)

    target = local_path("save", path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"save: path must name a file, got the folder {path}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def load(path: str | os.PathLike[str], like: T) -> T:
    """Read what `save` wrote, into the structure of `like`.

    Every leaf of `like`, which may be a `jax.ShapeDtypeStruct`, must be in the file with the same
    name, shape and dtype, and the file must hold no others. Each comes back as the same kind of
    thing as in `like`: a JAX array with its sharding, a NumPy array or a Python number.

    >>> jaxops.save(folder / "run.safetensors", {"step": 3, "w": jnp.ones(2)})
    >>> print(jaxops.load(folder / "run.safetensors", {"step": 0, "w": jnp.zeros(2)})["step"])
    3
    """
    tensors, metadata = read_tensors("load", path)
    version = metadata.get(_VERSION_KEY)
    if version is None:
        raise ValueError(f"load: {path} is a safetensors file, but jaxops.save did not write it")
    if version != str(FORMAT_VERSION):
        raise ValueError(
            f"load: {path} has format version {version}, but this jaxops reads only up to version "
            f"{FORMAT_VERSION}; upgrade jaxops"
        )
    wanted = _named_leaves("load", like)
    if wanted.keys() != tensors.keys():
        raise ValueError(
            f"load: {path} must have the same leaves as like; missing from the file: "
            f"{listed(wanted.keys() - tensors.keys())}; only in the file: "
            f"{listed(tensors.keys() - wanted.keys())}"
        )
    leaves = []
    for name, template in wanted.items():
        stored: Any = tensors[name]
        if dtype := metadata.get(_DTYPE_PREFIX + name):
            stored = stored.view(dtype)
        if impl := metadata.get(_KEY_PREFIX + name):
            stored = jax.random.wrap_key_data(stored, impl=impl)
        leaves.append(_restored(f"load: leaf {name!r} of {path}", stored, template))
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _storable(name: str, leaf: Any) -> np.ndarray:
    array = np.asarray(leaf, order="C")
    is_number = jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool
    if not is_number or array.itemsize > 8:
        raise TypeError(f"save: leaf {name!r} has dtype {array.dtype}, which cannot be stored")
    return array


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _named_leaves(op: str, tree: Any) -> dict[str, Any]:
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        # The leading slash gives a bare array a name, and avoids the one that safetensors reserves.
        name = "/" + jax.tree_util.keystr(path, simple=True, separator="/")
        if name in named:
            raise ValueError(f"{op}: each leaf needs its own path, got two with the path {name!r}")
        if not (isinstance(leaf, _PYTHON_SCALARS) or hasattr(leaf, "dtype")):
            raise TypeError(
                f"{op}: leaf {name!r} must be an array or a number, got {type(leaf).__name__}"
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
