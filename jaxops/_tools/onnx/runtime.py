"""Trying a file in ONNX Runtime before it is written.

Its operators lack some types, and its optimiser rewrites the graph, so a valid file may still fail.
"""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
import onnxruntime

from jaxops._tools.onnx.graph import where

_ONLY_FATAL = 4


def check_runs(
    data: bytes, trials: Iterable[dict[str, np.ndarray]], origins: Mapping[str, tuple[str, str]]
) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
    try:
        onnx.checker.check_model(data, full_check=True)
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
        for inputs in trials:
            session.run(None, inputs)
    except Exception as error:  # The runtime's errors have no other base class.
        named = [name for name in origins if re.search(rf"{re.escape(name)}(?!\d)", str(error))]
        op, layer = origins[max(named, key=len)] if named else ("", "")
        what = f"the operation {op}, in {where(layer)}" if op else "the model"
        raise ValueError(
            f"export_onnx: cannot export {what}, since ONNX Runtime {onnxruntime.__version__} "
            f"refuses it: {error}"
        ) from None
