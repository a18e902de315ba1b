"""Dataclasses as pytrees, also in the files that `jax.export` writes."""

import ast
import collections
import dataclasses
import json
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import jax
from jax import export

from jaxops._ops.int8 import Balanced, Calibrated, Quantized
from jaxops._ops.normalization.running_stats import RunningStats

Class = TypeVar("Class", bound=type)

_definitions: collections.Counter[str] = collections.Counter()

export.register_namedtuple_serialization(RunningStats, serialized_name="jaxops.RunningStats")
export.register_namedtuple_serialization(Quantized, serialized_name="jaxops.Quantized")
export.register_namedtuple_serialization(Calibrated, serialized_name="jaxops.Calibrated")
export.register_namedtuple_serialization(Balanced, serialized_name="jaxops.Balanced")


def register(cls: Class, *attributes: str) -> Class:
    """Make a dataclass a pytree, which JAX rebuilds without calling `__init__`.

    Its structure is its static fields and the `attributes`, which are `None` unless they are set.
    """
    fields = [field for field in dataclasses.fields(cls) if field.init]
    settings = [field for field in fields if field.metadata.get("static")]
    names = [field.name for field in settings]
    children = [field.name for field in fields if field not in settings]
    every_name = [*children, *names, *attributes]
    keys = [jax.tree_util.GetAttrKey(name) for name in children]
    children_of, structure_of = _getter(children), _getter([*names, *attributes])

    def unflatten(structure: Any, values: Any) -> Any:
        content = dict(zip(every_name, (*values, *structure), strict=False))
        for name in attributes:
            if content.get(name, True) is None:
                del content[name]
        return filled(cls, content)

    def serialize(structure: Any) -> bytes:
        return json.dumps(dict(zip(names, map(_text_of, structure), strict=False))).encode()

    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda node: (list(zip(keys, children_of(node), strict=True)), structure_of(node)),
        unflatten,
        lambda node: (children_of(node), structure_of(node)),
    )
    export.register_pytree_node_serialization(
        cls,
        serialized_name=_serialized_name(cls),
        serialize_auxdata=serialize,
        deserialize_auxdata=lambda data: [_setting(f, json.loads(data)) for f in settings],
    )
    return cls


def filled(cls: Any, content: dict[str, Any]) -> Any:
    """Return an instance with these attributes, which no check has looked at."""
    node = object.__new__(cls)
    object.__setattr__(node, "__dict__", content)
    if getattr(cls, "__post_init__", None):
        node.__post_init__()
    return node


def _getter(names: list[str]) -> Callable[[Any], Iterable[Any]]:
    """`attrgetter` is fast, which every call of a jitted step needs, but gives no short tuples."""
    if len(names) > 1:
        return operator.attrgetter(*names)
    return (lambda node: (getattr(node, names[0]),)) if names else lambda _: ()


def _serialized_name(cls: type) -> str:
    """JAX refuses a name twice, but a notebook or a function may well define a class again."""
    module = "jaxops.nn" if cls.__module__.startswith("jaxops.nn.") else cls.__module__
    name = f"{module}.{cls.__qualname__}"
    _definitions[name] += 1
    return name if _definitions[name] == 1 else f"{name} (definition {_definitions[name]})"


def _text_of(setting: Any) -> str:
    if callable(setting) and hasattr(setting, "__name__"):
        return f"<{setting.__name__}>"  # The repr of a custom_jvp does not tell which one it is.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(setting))


def _setting(field: dataclasses.Field[Any], texts: dict[str, str]) -> Any:
    """Read a setting of an export. One that the class has gained since takes its default."""
    if not field.metadata.get("exported", True):  # A flag that changes no exported program.
        return _ByText(texts.get(field.name, "False"), "False", "True")
    if field.name not in texts:
        return field.default
    try:
        return ast.literal_eval(texts[field.name])
    except (ValueError, SyntaxError):
        return _ByText(texts[field.name])


class _ByText:
    """A setting of an export, which matches the values that are written as one of `texts`.

    That is all that a file can know of a function, since reading it must run no code.
    """

    __array_ufunc__ = None  # A NumPy number leaves the comparison to this class.

    def __init__(self, *texts: str) -> None:
        self.texts = texts

    def __repr__(self) -> str:
        return self.texts[0]

    def __bool__(self) -> bool:
        return repr(self) != "False"

    def __eq__(self, other: object) -> bool:
        return _text_of(other) in self.texts

    def __hash__(self) -> int:
        return hash(self.texts[-1])

    def __call__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            f"an export holds only the name of {self}; to call a model that it returned, use "
            "jax.tree.unflatten(jax.tree.structure(original), jax.tree.leaves(returned))"
        )
