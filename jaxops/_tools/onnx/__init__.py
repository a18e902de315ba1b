"""Writing a traced model as ONNX. It knows traced programs, and no layer.

`tracing` turns the program into a `Graph`, by the rules in `primitives`, `indexing` and `windows`.
`patterns` finds what ONNX has one node for, `merging` moves constants into weights, and `writing`
chooses each array's layout. Only `writing` imports the `onnx` package.
"""

from jaxops._tools.onnx.export import export_onnx

__all__ = ["export_onnx"]
