"""Write the reference from the docstrings. `make reference` runs this, and a test compares."""

import ast
import dataclasses
import inspect
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxops

DOCS = Path(__file__).parent
_WIDTH = 100
_NOTICE = "<!-- `make reference` writes this page from the docstrings, so edit those. -->"
_OPS = """# Ops and tools

Every public name of `jaxops` and `jaxops.testing`. The [rules for every op](gradients.md) apply
throughout, and [layers and models](reference_nn.md) have their own page. `help(jaxops.conv2d)`
shows the same text, with types.

The examples assume `import jax, jax.numpy as jnp, jaxops`, and a `pathlib.Path` named `folder`."""
_LAYERS = """# Layers and models

Every public name of `jaxops.nn`. A layer also has the methods of the class that it derives from.
The examples assume the same as [those of the ops](reference.md), and `import huggingface_hub`."""

# Each heading, with the names under it in the order that a reader needs them.
_OP_GROUPS = {
    "Speed up a model": """accelerate Report autotune TunedStep default_implementation
        Implementation fast_math keep_freed_memory""",
    "Write and test an op of your own": "fuse differentiable testing.assert_op testing.assert_same",
    "Compute a loss": "cross_entropy linear_cross_entropy",
    "Attend over a sequence": "attention rotary",
    "Normalise": "layer_norm rms_norm group_norm batch_norm conv_batch_norm RunningStats",
    "Apply an activation": """relu relu6 leaky_relu gelu silu sigmoid tanh softplus hard_sigmoid
        hard_swish hard_tanh glu bias_activation ActivationLike""",
    "Convolve": """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d Padding
        PaddingMode Pair""",
    "Pool and resize": "max_pool avg_pool adaptive_avg_pool resize ResizeMethod",
    "Compute in int8": """quantize dequantize fake_quantize hybrid_dense hybrid_conv2d Quantized
        Balanced Calibrated""",
    "Save and load": "save load LeftOut",
    "Port code from NeuZephyr, nnlib, SystemDS, ONE or AMP": """abs add avg_pool_backward axpby Axis
        axpy batch_norm_backward batch_norm_forward BatchNormSaved bias_add bias_multiply
        conv2d_backward_data conv2d_backward_filter divide equals fill hadamard log matmul max
        max_pool_backward min multiply_scale_factor no_grad rand reduce relu_backward relu_max_pool
        relu_max_pool_backward scalar_mul subtract sum transform transpose""",
}
_LAYER_GROUPS = {
    "Use a pretrained model": """load_pretrained load_class_names read_image Preprocess
        save_pretrained load_timm_resnet""",
    "Create a known network": """create_model list_models resnet18 resnet34 resnet50 mobilenet_v2
        efficientnet_b0 Classifier Chain ResNet ConvNeXt EfficientNet MobileNet""",
    "Put layers together": """Sequential ResidualBlock ConvNorm SqueezeExcite InvertedResidual
        ConvNeXtBlock summary""",
    "Write a layer of your own": "Layer Stateless static Lambda AxisName",
    "Multiply by weights": """Dense DenseOptions Embedding Attention Conv1d Conv2d Conv3d
        ConvOptions ConvTranspose1d ConvTranspose2d ConvTranspose3d ConvTransposeOptions
        LayerScale""",
    "Normalise": "BatchNorm BatchNormOptions LayerNorm RMSNorm GroupNorm GlobalResponseNorm",
    "Activate and drop out": "Activation Dropout DropPath",
    "Pool and reshape": "MaxPool AvgPool AdaptiveAvgPool GlobalAvgPool Upsample Flatten",
    "Fine-tune": "freeze unfreeze Frozen FrozenState carry_state recalibrate",
    "Deploy": "for_inference InferenceReport Int8Report FoldedNorm export_onnx",
}


def pages() -> dict[str, str]:
    return {
        "reference.md": _page(_OPS, _OP_GROUPS, {"": jaxops, "testing.": jaxops.testing}),
        "reference_nn.md": _page(_LAYERS, _LAYER_GROUPS, {"": jaxops.nn}),
    }


def _page(opening: str, groups: dict[str, str], modules: dict[str, ModuleType]) -> str:
    values = {
        prefix + name: getattr(module, name)
        for prefix, module in modules.items()
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    }
    if strays := values.keys() ^ set(" ".join(groups.values()).split()):
        raise LookupError(f"the groups in {__file__} must list the public names; see {strays}")
    index, sections = [], []
    for heading, names in groups.items():
        links = (f"[`{name}`](#{name.lower().replace('.', '')})" for name in names.split())
        index.append(f"- **{heading}:**\n  " + " ·\n  ".join(links))
        sections.append(f"## {heading}")
        for name in names.split():
            sections += [f"### `{name}`", *_entry(name, values[name])]
    return "\n\n".join([_NOTICE, opening, "\n".join(index), *sections]) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    if typing.get_origin(value) or value is str or not callable(value):
        yield from _alias(name)
    elif typing.is_typeddict(value):
        yield from _prose(value.__doc__)
        yield f"Its keys are {', '.join(f'`{key}`' for key in value.__annotations__)}."
    elif inspect.isclass(value):
        yield from _class(name, value)
    else:
        yield _signature(name, value)
        yield from _prose(value.__doc__)


def _alias(name: str) -> Iterator[str]:
    """Read a type from the source, since how it prints depends on the versions at hand."""
    for path in sorted(DOCS.parent.glob("jaxops/**/*.py")):
        if re.search(rf"^{name}\b", source := path.read_text(encoding="utf-8"), re.M):
            body = ast.parse(source).body
            for statement, after in zip(body, [*body[1:], None], strict=True):
                if re.match(rf"{name}\b", text := ast.get_source_segment(source, statement) or ""):
                    yield f"```py\n{text}\n```"
                    match after:
                        case ast.Expr(ast.Constant(str(doc))):
                            yield from _prose(doc)
                    return
    raise LookupError(f"{name} is public, but no file assigns it")


def _class(name: str, cls: type) -> Iterator[str]:
    yield _signature(name, cls)
    yield from _prose(cls.__doc__)
    public = [getattr(m, each) for m in (jaxops, jaxops.nn) for each in m.__all__]
    base = next((kind for kind in cls.__mro__[1:] if any(kind is p for p in public)), object)
    if base is not object:
        yield f"It derives from [`{base.__name__}`](#{base.__name__.lower()})."
    members = {
        member: value
        for kind in cls.__mro__[::-1]
        if kind not in base.__mro__ and kind.__module__.startswith("jaxops")
        for member, value in vars(kind).items()
        if member == "__call__" or not member.startswith("_")
    }
    for member, value in members.items():
        doc = getattr(value, "__doc__", None)
        if not doc and member in dir(base):
            continue  # The base class describes it.
        if isinstance(value, property) and doc:
            yield f"```py\n{name}.{member}\n```"
        elif inspect.isfunction(getattr(value, "__func__", value)):
            yield _signature(f"{name}.{member}", getattr(cls, member))
        else:
            continue
        yield from _prose(doc)


def _signature(name: str, function: Any) -> str:
    """Leave out the types, which the docstrings give in words, except that of `**options`."""
    parts, is_by_keyword = [], False
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and not is_by_keyword:
            parts.append("*")
        is_by_keyword |= p.kind in (p.KEYWORD_ONLY, p.VAR_POSITIONAL)
        text = str(p.replace(annotation=p.empty, default=p.empty))
        if typing.get_origin(p.annotation) is typing.Unpack:
            text += f":\N{NO-BREAK SPACE}{typing.get_args(p.annotation)[0].__name__}"
        elif p.default is not p.empty:
            text += f"={_shown(p.default)}".replace(" ", "\N{NO-BREAK SPACE}")
        parts += [text] * (p.name != "self")
    line = f"{name}({', '.join(parts)})"
    wrapped = textwrap.fill(line, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    return "```py\n" + wrapped.replace("\N{NO-BREAK SPACE}", " ") + "\n```"


def _shown(default: Any) -> str:
    if default is dataclasses.MISSING:
        return "MISSING"
    return default.__name__ if callable(default) else repr(default).replace("'", '"')


def _prose(doc: str | None) -> Iterator[str]:
    for paragraph in filter(None, re.split(r"\n\n+", inspect.cleandoc(doc or ""))):
        title, _, rest = paragraph.partition("\n")
        if paragraph.startswith(">>> "):
            yield f"```pycon\n{paragraph}\n```"
        elif re.fullmatch(r"[A-Z]\w+:", title):
            items = re.sub(r"^([\w*, ]+): ", r"- `\1`: ", textwrap.dedent(rest), flags=re.M)
            yield items if title == "Args:" else f"{title}\n\n{items}"
        else:
            yield paragraph


if __name__ == "__main__":
    for file, text in pages().items():
        (DOCS / file).write_text(text, encoding="utf-8")
