"""Counting the arithmetic in a compiled GPU program's convolutions and matrix products."""

import math
import re

import jax

_DEFINITION = re.compile(r"(%[\w.\-]+) = \(?\w+\[([\d,]*)\]")
_DOT = re.compile(r"(%[\w.\-]+) = \S+ dot\((%[\w.\-]+),.*?lhs_contracting_dims=\{([\d,]*)\}")
_CUBLAS = re.compile(
    r'(%[\w.\-]+) = .*? custom-call\((%[\w.\-]+),.*"lhs_contracting_dimensions":\[([\d",]*)\]'
)
_CUDNN = re.compile(
    r"(%[\w.\-]+) = .*? custom-call\((%[\w.\-]+), (%[\w.\-]+)"
    r'.*dim_labels=\w+_(\w+)->.*custom_call_target="__cudnn\$conv(\w+)"'
)


def flops(compiled: jax.stages.Compiled) -> int:
    """Return two operations for each multiplication."""
    text = compiled.as_text() or ""
    shapes = {name: _numbers(sizes) for name, sizes in _DEFINITION.findall(text)}
    total = 0
    for result, left, contracted in _DOT.findall(text) + _CUBLAS.findall(text):
        total += math.prod(shapes[result]) * math.prod(
            shapes[left][i] for i in _numbers(contracted)
        )
    for result, first, second, layout, kind in _CUDNN.findall(text):
        roles = {"BackwardInput": (first, second), "BackwardFilter": (second, result)}
        output, filter_ = (shapes[name] for name in roles.get(kind, (result, second)))
        total += math.prod(output) * math.prod(filter_) // filter_[layout.index("o")]
    return 2 * total


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
