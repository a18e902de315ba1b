"""timm's own ONNX export. Needs torch, timm and onnxscript, but not JAX.

python benchmarks/peers/timm_onnx.py FOLDER NAME ...
"""

import sys
from pathlib import Path


def export(
    name: str, folder: str, shape: tuple[int, ...] | None = None, pretrained: bool = True
) -> Path:
    """`shape` is one image's, with the channels first. By default it is the model's own."""
    import timm
    from timm.utils.onnx import onnx_export

    model = timm.create_model(name, pretrained=pretrained, exportable=True)
    path = Path(folder, f"{name}.onnx")
    onnx_export(model, str(path), batch_size=1, input_size=shape, check=False)
    return path


if __name__ == "__main__":
    for name in sys.argv[2:]:
        export(name, sys.argv[1])
