"""Dataclasses as pytrees, also in the files that `jax.export` writes."""

import ast
import collections
import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any, NoReturn, TypeVar

import jax
from jax import export

from jaxops.int8 import Quantized
from jaxops.normalization.running_stats import RunningStats

Class = TypeVar("Class", bound=type)

_definitions: collections.Counter[str] = collections.Counter()

export.register_namedtuple_serialization(RunningStats, serialized_name="jaxops.RunningStats")
export.register_namedtuple_serialization(Quantized, serialized_name="jaxops.Quantized")


def register(cls: Class) -> Class:
    """Do as `register_dataclass`, but unflatten without the constructor and its checks."""
    fields = [field for field in dataclasses.fields(cls) if field.init]
    settings = [field.name for field in fields if field.metadata.get("static")]
    parts = [field.name for field in fields if field.name not in settings]
    keys = [jax.tree_util.GetAttrKey(name) for name in parts]
    post_init = getattr(cls, "__post_init__", None)

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, n) for n in parts], tuple([getattr(node, n) for n in settings])

    def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        values, options = flatten(node)
        return list(zip(keys, values, strict=True)), options

    def unflatten(aux_data: Any, children: Iterable[Any]) -> Any:
        node: Any = object.__new__(cls)
        vars(node).update(zip(names, (*children, *aux_data), strict=True))
        if post_init:
            post_init(node)
        return node

    names = parts + settings
    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    export.register_pytree_node_serialization(
        cls,
        serialized_name=_serialized_name(cls),
        serialize_auxdata=lambda options: json.dumps(
            dict(zip(settings, map(_text_of, options), strict=True))
        ).encode(),
        deserialize_auxdata=lambda data: _settings_from(json.loads(data), fields, settings),
        from_children=unflatten,
    )
    return cls


def _serialized_name(cls: type) -> str:
    """JAX refuses a name twice, but a notebook or a function may well define a class again."""
    module = "jaxops.nn" if cls.__module__.startswith("jaxops.nn.") else cls.__module__
    name = f"{module}.{cls.__qualname__}"
    _definitions[name] += 1
    return name if _definitions[name] == 1 else f"{name} (definition {_definitions[name]})"


def _text_of(setting: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(setting))


def _settings_from(texts: dict[str, str], fields: list[Any], names: list[str]) -> tuple[Any, ...]:
    """A setting that the class has gained since the export takes its default."""
    defaults = {field.name: field.default for field in fields}
    return tuple(_setting_from(texts[name]) if name in texts else defaults[name] for name in names)


def _setting_from(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _KnownByName(text)


class _KnownByName:
    """Stands for a setting such as a function, so that reading an export runs no code."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return _text_of(other) == self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __call__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            f"an export holds only the name of {self.text}; to call a model that it returned, use "
            "jax.tree.unflatten(jax.tree.structure(original), jax.tree.leaves(returned))"
        )
