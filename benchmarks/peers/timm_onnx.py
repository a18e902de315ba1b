"""timm's own ONNX export of each model, for `onnx_speed`. Needs torch, timm and onnxscript.

python benchmarks/timm_onnx.py FOLDER NAME ...
"""

import sys
from pathlib import Path


def main(folder: str, *names: str) -> None:
    import timm
    from timm.utils.onnx import onnx_export

    for name in names:
        model = timm.create_model(name, pretrained=True, exportable=True)
        onnx_export(model, str(Path(folder, f"{name}.onnx")), batch_size=1, check=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
