"""Writing a traced model as ONNX. It knows traced programs, and no layer.

`sizes` traces the model with free sizes, and `tracing` turns the program into a `Graph`, by the
rules in `primitives`, `indexing` and `windows`. `patterns` finds what ONNX has one node for,
`merging` moves constants into weights, and `tails` writes out what the runtime computes too
coarsely. `writing` chooses each array's layout and fills a `file`, which `runtime` tries. Only
those three need ONNX's packages.
"""

from jaxops._tools.onnx.export import export_onnx

__all__ = ["export_onnx"]
