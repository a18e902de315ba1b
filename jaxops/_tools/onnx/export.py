"""The public call: its checks, the metadata and the file."""

import dataclasses
import importlib.util
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxops._core.drafts import replacing
from jaxops._core.settings import default_implementation
from jaxops._core.tensor_files import file_to_replace, finish_draft
from jaxops._tools.onnx.graph import Node, widened
from jaxops._tools.onnx.merging import merge_constants
from jaxops._tools.onnx.patterns import use_standard_nodes
from jaxops._tools.onnx.tracing import Tracer

_OP = "export_onnx"


def export_onnx(
    path: str | os.PathLike[str],
    model: Callable[..., tuple[Any, Any]],
    state: Any,
    x: Any,
    *,
    preprocess: Any = None,
    class_names: Iterable[str] | None = None,
    dry_run: bool = False,
) -> None:
    """Write what `model(x, state, training=False)` computes as an ONNX file, for any batch size.

    The file's input is named `input`, and is laid out as `x`. Its result is `output`; a tuple gives
    `output_0` and so on, and a dict `output_<key>`. int8 weights stay int8, and half precision
    becomes float32. An operation that cannot be exported raises a `ValueError` with its name and
    its layer. The file is written whole or not at all. It needs `pip install "jaxops[onnx]"`.

    Args:
        path: A file that is there is replaced, if it is an ONNX file.
        model: Any layer, with any code of your own in it.
        state: The model's state.
        x: A batch, or a `jax.ShapeDtypeStruct`. Only its shape and dtype matter.
        preprocess: An `nn.Preprocess`, whose settings become the metadata `preprocess`, as JSON.
        class_names: One for each logit. They become the metadata `class_names`, as JSON.
        dry_run: Make every check and write nothing, to find a mistake before training.

    >>> model = jaxops.nn.Dense.init(jax.random.key(0), 4, 2)
    >>> jaxops.nn.export_onnx(folder / "tiny.onnx", model, None, jnp.ones((1, 4)))
    >>> import onnxruntime
    >>> session = onnxruntime.InferenceSession(folder / "tiny.onnx")
    >>> print(session.run(None, {"input": jax.device_get(jnp.ones((3, 4)))})[0].shape)
    (3, 2)
    """
    if not importlib.util.find_spec("onnx"):
        raise ImportError(f'{_OP}: writing ONNX needs the onnx package; pip install "jaxops[onnx]"')
    from jaxops._tools.onnx.writing import write

    target, example = _checked_target(path), _checked_example(x)
    if not callable(model):
        raise TypeError(f"{_OP}: model must be a layer, got {type(model).__name__}")
    metadata = {} if preprocess is None else {"preprocess": _settings(preprocess, example)}
    tracer = Tracer()
    source, results = _traced(tracer, model, state, example)
    if class_names is not None:
        metadata["class_names"] = _names(class_names, list(results.values()))
    use_standard_nodes(tracer, list(results.values()))
    merge_constants(tracer.graph, list(results.values()))
    data = write(source, results, metadata)
    if not dry_run:
        with replacing(target) as draft:
            draft.write_bytes(data)
            finish_draft(draft, target)


def _checked_target(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{_OP}: path must come first, got {type(path).__name__}")
    target = file_to_replace(_OP, path)
    if target.exists() and target.stat().st_size:
        with target.open("rb") as file:
            start = file.read(3)
        # An ONNX file starts with field 1, a small version number, and the tag of a later field.
        if len(start) < 3 or start[0] != 0x08 or start[1] >= 0x80 or start[2] < 0x12:
            raise FileExistsError(f"{_OP}: {target} is not an ONNX file; choose another path")
    return target


def _checked_example(x: Any) -> jax.ShapeDtypeStruct:
    if not getattr(x, "shape", ()) or not hasattr(x, "dtype"):
        got = "a scalar" if hasattr(x, "shape") else type(x).__name__
        raise TypeError(f"{_OP}: x must be one array, with the batch as its first axis, got {got}")
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))


def _traced(
    tracer: Tracer, model: Any, state: Any, example: jax.ShapeDtypeStruct
) -> tuple[Node, dict[str, Node]]:
    def evaluate(x: jax.Array) -> Any:
        return model(x.astype(example.dtype), state, training=False)[0]

    shape = (*jax.export.symbolic_shape("batch"), *example.shape[1:])
    source = Node("input", (), shape, widened(example.dtype), {}, "")
    try:
        results = tracer.apply(evaluate, source)
    except Exception as error:
        with default_implementation("plain"):
            jax.make_jaxpr(evaluate)(example)  # An error that is not the batch's speaks for itself.
        notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
        raise ValueError(
            f"{_OP}: the model must take any batch size, but with a size named batch it raised "
            f"{type(error).__name__}: {error}{notes}"
        ) from error
    named = {
        "_".join(["output", *(jax.tree_util.keystr((key,), simple=True) for key in keys)]): node
        for keys, node in jax.tree.leaves_with_path(results)
    }
    if not named or len(named) != len(jax.tree.leaves(results)):
        raise ValueError(f"{_OP}: the model must return arrays, each under a name of its own")
    return source, named


def _settings(preprocess: Any, example: jax.ShapeDtypeStruct) -> str:
    if not dataclasses.is_dataclass(preprocess) or not hasattr(preprocess, "crop_pct"):
        raise TypeError(
            f"{_OP}: preprocess must be an nn.Preprocess, got {type(preprocess).__name__}"
        )
    settings = dataclasses.asdict(preprocess)  # type: ignore[arg-type]
    shape = (*settings["size"], settings["channels"])
    if example.shape[1:] != shape or widened(example.dtype).kind != "f":
        raise ValueError(
            f"{_OP}: x must be a batch of what preprocess gives, floats of shape {shape}, got "
            f"{example.dtype} of shape {example.shape}"
        )
    return json.dumps(settings)


def _names(class_names: Any, results: list[Node]) -> str:
    if isinstance(class_names, str | set | frozenset | Mapping):
        raise TypeError(
            f"{_OP}: class_names must be a sequence in the order of the logits, "
            f"got a {type(class_names).__name__}"
        )
    names = [str(name) for name in class_names]
    if not any(y.shape[-1:] == (len(names),) for y in results):
        raise ValueError(
            f"{_OP}: class_names must have one name for each logit, got {len(names)} for results "
            f"of shape {', '.join(str(y.shape) for y in results)}"
        )
    return json.dumps(names)
