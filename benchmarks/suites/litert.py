"""Convert pretrained models with LiteRT's converter under "plain", and run them.

pip install litert-converter ai-edge-litert
python -m benchmarks litert
"""

import argparse
import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxops
from benchmarks.measuring.timing import print_table
from jaxops import nn

MODELS = ("timm/mobilenetv2_100.ra_in1k", "timm/resnet18.a1_in1k")


def converted(function: Callable[[Any], jax.Array], x: np.ndarray) -> bytes:
    """Return the bytes of a `.tflite` file."""
    from litert_converter import converter_api_ext as converter
    from litert_converter.mlir import ir, passmanager

    with jaxops.default_implementation("plain"):
        program = jax.export.export(jax.jit(function))(x).mlir_module()
    with ir.Context() as context:
        converter.prepare_mlir_context(context)
        module = ir.Module.parse(program)
        passes, config = passmanager.PassManager(), converter.ConvertToTFLConfig()
        converter.run_convert_to_tfl_passes(module, passes, config)
        return converter.export_flatbuffer_to_bytes(module.operation)


def row(name: str) -> tuple[str, ...]:
    from ai_edge_litert.interpreter import Interpreter

    model, state, preprocess = nn.load_pretrained(name)
    x = np.random.default_rng(0).standard_normal((1, *preprocess.size, 3), np.float32)

    def predict(x: Any) -> jax.Array:
        return model(x, state, training=False)[0]

    interpreter = Interpreter(model_content=(file := converted(predict, x)))
    counts = collections.Counter(op["op_name"] for op in interpreter._get_ops_details())
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    got = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    operators = ", ".join(f"{count} {op}" for op, count in counts.most_common())
    return (
        name,
        f"{len(file) / 1e6:.1f}",
        f"{np.abs(got - jax.jit(predict)(x)).max():.1e}",
        operators,
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="Hugging Face names or folders")
    header = ("model", "MB", "largest logit error", "operators")
    print_table(header, map(row, parser.parse_args(argv).models))
