"""The public call: its checks, the metadata and the file."""

import dataclasses
import importlib.util
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._core.drafts import replacing
from jaxops._core.tensor_files import file_to_replace, finish_draft
from jaxops._tools.onnx.graph import Node, widened
from jaxops._tools.onnx.integers import use_integers
from jaxops._tools.onnx.merging import merge_constants
from jaxops._tools.onnx.patterns import use_standard_nodes
from jaxops._tools.onnx.sizes import trace_freely, trials
from jaxops._tools.onnx.tails import keep_small_values
from jaxops._tools.onnx.tracing import Tracer

_OP = "export_onnx"


def export_onnx(
    path: str | os.PathLike[str],
    model: Callable[..., tuple[Any, Any]],
    state: Any,
    x: Any,
    *further_inputs: Any,
    any_size: bool | Sequence[int] = False,
    multiple_of: int = 1,
    preprocess: Any = None,
    class_names: Iterable[str] | None = None,
    dry_run: bool = False,
) -> None:
    """Write what `model(x, state, *further_inputs, training=False)` computes as an ONNX file.

    The file takes any batch size. Its inputs are `input`, `input_1` and so on, laid out as the
    examples. Its result is `output`; a tuple gives `output_0` and so on, and a dict `output_<key>`.
    Half precision becomes float32. int8 weights stay int8, and so do the values between
    `Calibrated` convolutions. A value that lies just between two levels may go to either.

    Before the file is written, ONNX Runtime's results for random inputs are compared with JAX's: at
    the example's sizes, and at 1, 2 and one other value of each free size. A difference raises a
    `ValueError`, and so does an operation that cannot be exported, with its name and its layer.
    It needs `pip install "jaxops[onnx]"`.

    Args:
        path: A file that is there is replaced, if it is an ONNX file.
        model: Any layer, with any code of your own in it.
        state: The model's state.
        x: A batch, or a `jax.ShapeDtypeStruct`. Only its shape and dtype matter.
        further_inputs: Each is a scalar, a batch of as many examples as `x`, or a pytree of those.
        any_size: Leave the axes between the batch and the channels free as well, or else the axes
            that are listed. A further input shares them if the model needs that, as for a mask.
            Otherwise its positions get free sizes of their own, as a context's do.
        multiple_of: The file takes only multiples of this along those axes, as most U-Nets need.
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
    if missing := [name for name in ("onnx", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise ImportError(f'{_OP}: it needs {" and ".join(missing)}; pip install "jaxops[onnx]"')
    from jaxops._tools.onnx.file import File
    from jaxops._tools.onnx.runtime import check_against_jax
    from jaxops._tools.onnx.writing import write

    target, examples = _checked_target(path), _checked_examples(x, further_inputs)
    if not callable(model):
        raise TypeError(f"{_OP}: model must be a layer, got {type(model).__name__}")
    first = examples["input"]
    axes = _free_axes(first, any_size, multiple_of)
    metadata = {} if preprocess is None else {"preprocess": _settings(preprocess, first)}

    def evaluate(x: jax.Array, *leaves: jax.Array) -> Any:
        further = jax.tree.unflatten(jax.tree.structure(further_inputs), leaves)
        return model(x, state, *further, training=False)[0]

    canonical = jax.dtypes.canonicalize_dtype
    types = [jax.ShapeDtypeStruct(x.shape, canonical(x.dtype)) for x in examples.values()]
    program, like, sizes = trace_freely(evaluate, types, axes, multiple_of)
    inputs = [
        Node("input", (), free.shape, widened(example.dtype), {"name": name}, "")
        for (name, example), free in zip(examples.items(), program.in_avals, strict=True)
    ]
    tracer = Tracer()
    narrowed = [tracer.graph.cast(x, t.dtype) for x, t in zip(inputs, types, strict=True)]
    results = _named("output", tracer.add(program, like, narrowed))
    if not results:
        raise ValueError(f"{_OP}: the model must return arrays, got none")
    nodes = list(results.values())
    if class_names is not None:
        metadata["class_names"] = _names(class_names, nodes)
    use_standard_nodes(tracer, nodes)
    merge_constants(tracer.graph, nodes)
    keep_small_values(tracer.graph, nodes)
    use_integers(tracer.graph, nodes)
    write(file := File(inputs), results)
    data = file.serialized(metadata)
    with jax.default_matmul_precision("highest"):  # A GPU's default is too coarse to compare with.
        check_against_jax(data, inputs, trials(evaluate, types, sizes), file.origins)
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


def _named(prefix: str, tree: Any) -> dict[str, Any]:
    named = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        name = "_".join([prefix, *(jax.tree_util.keystr((key,), simple=True) for key in keys)])
        if name in named:
            raise ValueError(f"{_OP}: each {prefix} must have a name of its own, got two {name}")
        named[name] = leaf
    return named


def _checked_examples(x: Any, further: Sequence[Any]) -> dict[str, jax.ShapeDtypeStruct]:
    if not getattr(x, "shape", ()) or not hasattr(x, "dtype"):
        got = "a scalar" if hasattr(x, "shape") else type(x).__name__
        raise TypeError(f"{_OP}: x must be one array, with the batch as its first axis, got {got}")
    examples = {}
    for name, leaf in ({"input": x} | _named("input", dict(enumerate(further, 1)))).items():
        leaf = jnp.asarray(leaf) if isinstance(leaf, int | float) else leaf
        dtype = getattr(leaf, "dtype", None)
        if not isinstance(dtype, np.dtype) or widened(dtype).kind not in "biuf":
            got = type(leaf).__name__ if dtype is None else dtype
            raise TypeError(f"{_OP}: {name} must be an array of real numbers, got {got}")
        if leaf.shape[:1] not in ((), x.shape[:1]):
            raise ValueError(
                f"{_OP}: {name} must be a scalar, or have the {x.shape[0]} examples of x along its "
                f"first axis, got shape {leaf.shape}; keep what all examples share in the model"
            )
        # Programs that feed ONNX Runtime have their ids in int64, and their floats in float32.
        dtype = dtype if dtype.kind in "iu" else jax.dtypes.canonicalize_dtype(dtype)
        examples[name] = jax.ShapeDtypeStruct(leaf.shape, dtype)
    return examples


def _free_axes(x: jax.ShapeDtypeStruct, any_size: Any, multiple_of: int) -> list[int]:
    checks.integer(_OP, "multiple_of", multiple_of, 1)
    if isinstance(any_size, Sequence):
        axes = sorted({checks.integer(_OP, "any_size", axis) for axis in any_size})
    elif checks.flag(_OP, "any_size", any_size):
        axes = list(range(1, x.ndim - 1))
    elif multiple_of == 1:
        return []
    else:
        raise ValueError(f"{_OP}: multiple_of={multiple_of} needs any_size=True")
    if not 1 <= len(axes) <= 3 or not all(0 < axis < x.ndim for axis in axes):
        raise ValueError(
            f"{_OP}: any_size must free one to three axes after the batch, got {axes} for x of "
            f"shape {x.shape}; list them, as in any_size=[1]"
        )
    if any(x.shape[axis] % multiple_of for axis in axes):
        raise ValueError(
            f"{_OP}: the free sizes of x must be multiples of {multiple_of}, got shape {x.shape}"
        )
    return axes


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
    names = checks.class_names(_OP, class_names)
    if not any(y.shape[-1:] == (len(names),) for y in results):
        raise ValueError(
            f"{_OP}: class_names must have one name for each logit, got {len(names)} for results "
            f"of shape {', '.join(str(y.shape) for y in results)}"
        )
    return json.dumps(names)
