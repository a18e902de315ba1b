"""Writing a traced model as ONNX. It knows traced programs, and no layer.

`sizes` traces the model with free sizes. `tracing` turns the program into a `Graph`, by the rules
in `primitives`, `indexing` and `windows`. `patterns` finds what ONNX has one node for, `merging`
moves constants into weights, `tails` writes out what the runtime computes too coarsely, and
`integers` keeps int8 layers in 8 bits. `writing` chooses each array's layout and fills a `file`,
which `runtime` compares with JAX. Only those three need ONNX's packages.
"""

from jaxops._tools.onnx.export import export_onnx

__all__ = ["export_onnx"]
