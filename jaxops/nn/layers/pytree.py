"""Dataclasses as pytrees, also in the files that `jax.export` writes."""

import ast
import collections
import dataclasses
import functools
import json
import re
from typing import Any, NoReturn, TypeVar

import jax
from jax import export

from jaxops._ops.int8 import Balanced, Calibrated, Quantized
from jaxops._ops.normalization.running_stats import RunningStats

Class = TypeVar("Class", bound=type)

_PLACE = "_random_place"
_PLACE_FIELD = {f.name: f for f in dataclasses.fields(dataclasses.make_dataclass("_", [_PLACE]))}
_definitions: collections.Counter[str] = collections.Counter()

export.register_namedtuple_serialization(RunningStats, serialized_name="jaxops.RunningStats")
export.register_namedtuple_serialization(Quantized, serialized_name="jaxops.Quantized")
export.register_namedtuple_serialization(Calibrated, serialized_name="jaxops.Calibrated")
export.register_namedtuple_serialization(Balanced, serialized_name="jaxops.Balanced")


def register(cls: Class) -> Class:
    """Make a dataclass a pytree whose `__check_init__` runs unless JAX is only rebuilding it."""
    fields = [field for field in dataclasses.fields(cls) if field.init]
    settings = [field.name for field in fields if field.metadata.get("static")]
    parts = [field.name for field in fields if field.name not in settings]
    _check_when_made(cls)
    _register_with_place(cls, parts, settings)
    names = [*parts, *settings, _PLACE]
    export.register_pytree_node_serialization(
        cls,
        serialized_name=_serialized_name(cls),
        serialize_auxdata=lambda options: json.dumps(
            dict(zip(settings, map(_text_of, options[:-1]), strict=True))
        ).encode(),
        deserialize_auxdata=lambda data: _settings_from(json.loads(data), fields, settings),
        from_children=lambda options, children: cls(
            **dict(zip(names, (*children, *options, None), strict=True))
        ),
    )
    return cls


def _check_when_made(cls: Any) -> None:
    fill, post_init = cls.__init__, getattr(cls, "__post_init__", None)
    is_made_by_init = hasattr(cls, "init") and cls.__module__.startswith("jaxops.")

    @functools.wraps(fill)
    def make(self: Any, /, *args: Any, **keywords: Any) -> None:
        if _PLACE in keywords:
            if keywords[_PLACE] is None:
                del keywords[_PLACE]
            self.__dict__.update(keywords)
            if post_init:
                post_init(self)
            return
        if is_made_by_init and type(first := args[0] if args else keywords.get("weight")) is int:
            raise TypeError(
                f"{cls.__name__}: the class takes the parameters themselves, got the number "
                f"{first}; to make a layer from its sizes, call {cls.__name__}.init"
            )
        fill(self, *args, **keywords)
        # A subclass that calls this has yet to fill its own fields.
        if type(self) is cls and hasattr(cls, "__check_init__"):
            self.__check_init__()

    cls.__init__ = make


def _register_with_place(cls: Any, parts: list[str], settings: list[str]) -> None:
    """`register_dataclass` flattens four times as fast as Python, but rebuilds with `__init__`.

    So it is shown one more setting, the layer's place, which only JAX then passes.
    """
    setattr(cls, _PLACE, None)
    fields = cls.__dataclass_fields__
    cls.__dataclass_fields__ = fields | _PLACE_FIELD
    jax.tree_util.register_dataclass(cls, parts, [*settings, _PLACE])
    cls.__dataclass_fields__ = fields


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


def _settings_from(texts: dict[str, str], fields: list[Any], names: list[str]) -> tuple[Any, ...]:
    """A setting that the class has gained since the export takes its default."""

    def setting(field: Any) -> Any:
        value = _setting_from(texts[field.name]) if field.name in texts else field.default
        return value if field.metadata.get("exported", True) else _Ignored(value)

    return tuple(setting(field) for field in fields if field.name in names)


def _setting_from(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _KnownByName(text)


class _KnownByName:
    """Stands for a setting such as a function, so that reading an export runs no code."""

    __array_ufunc__ = None  # A NumPy number leaves the comparison to this class.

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


class _Ignored:
    """Stands for a flag that cannot change what an exported program computes, so it fits both."""

    def __init__(self, value: bool) -> None:
        self.value = value

    def __bool__(self) -> bool:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0
