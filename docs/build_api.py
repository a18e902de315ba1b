"""Write api.md from the docstrings: `python -m docs.build_api`."""

import inspect
import itertools
import re
from pathlib import Path
from typing import Any

import jaxops

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Built from the docstrings by `python -m docs.build_api`. The [rules for every op](gradients.md)
apply throughout. The examples assume `import huggingface_hub, jax, jax.numpy as jnp, jaxops`, and
that `folder` is a `pathlib.Path`.
"""


def public_objects() -> dict[str, Any]:
    modules = (jaxops, jaxops.nn)
    named = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: value for name, value in named.items() if not inspect.ismodule(value)}


def _signature(name: str, function: Any) -> str:
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()
    ]
    return re.sub(r"<class '(.*?)'>", r"\1", f"`{name}{inspect.Signature(parameters)}`")


def _entry(name: str, value: Any) -> str:
    signatures = [_signature(name, value)]
    if hasattr(value, "init"):
        signatures.append(_signature(f"{name}.init", value.init))
    text = inspect.cleandoc(value.__doc__)
    text = re.sub(r"^Args:\n", "Options:\n\n", text, flags=re.M)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(
        r"^>>> .*", lambda example: f"```pycon\n{example[0]}\n```", text, flags=re.M | re.S
    )
    return "\n\n".join([f"### {name.removeprefix('jaxops.')}", *signatures, text]) + "\n"


def render() -> str:
    def place(item: tuple[str, Any]) -> tuple[bool, str]:
        return item[0].startswith("jaxops.nn."), item[1].__module__

    parts = [INTRODUCTION]
    for (_, module), items in itertools.groupby(sorted(public_objects().items(), key=place), place):
        parts.append(f"## {module.removeprefix('jaxops.').replace('_', ' ')}\n")
        parts.extend(itertools.starmap(_entry, items))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
