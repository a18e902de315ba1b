"""Counting the bytes that a compiled GPU program reads and writes.

The count is a model, not a timing. It ignores the L2 cache, and it charges a custom call once for
each operand, however often the kernel reads it. XLA describes its kernels only as text, so that is
what is read.
"""

import math
import re
from typing import NamedTuple

import jax


class Launch(NamedTuple):
    name: str
    kind: str  # "fusion", "copy", ... or a custom call's target: "mosaic_gpu_v2" is Pallas
    read: int
    written: int


class _Instruction(NamedTuple):
    name: str
    size: int
    opcode: str
    operands: list[str]
    text: str


_Computations = dict[str, list[_Instruction]]

_LINE = re.compile(r"\s*(?:ROOT )?(%[\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(?:,|$)")
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "fusion-done"}
# These write over their first operand. The number says which operand holds the new values.
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}
_ONE_TO_ONE = {"bitcast", "convert", "concatenate", "add", "subtract", "multiply", "compare"}
_ONE_TO_ONE |= {"select", "maximum", "minimum"}


def _size(hlo_type: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", hlo_type)
    return sum(
        int(bits or 8) * math.prod(int(d) for d in dims.split(",") if d) // 8
        for bits, dims in arrays
    )


def _computations(hlo: str) -> _Computations:
    found: _Computations = {}
    current: list[_Instruction] = []
    for line in hlo.splitlines():
        if line.startswith(("%", "ENTRY")) and line.endswith("{"):
            current = found[line.split()[0]] = []
        elif match := _LINE.match(line):
            name, hlo_type, opcode, operands = match.groups()
            names = re.findall(r"%[\w.\-]+", operands)
            current.append(_Instruction(name, _size(hlo_type), opcode, names, line))
    return found


def _in_place(update: _Instruction, body: list[_Instruction]) -> bool:
    """Tell whether a fusion's instruction overwrites part of one of the fusion's inputs."""
    if update.opcode not in _UPDATES:
        return False
    named = {i.name: i for i in body}
    target = named[update.operands[0]]
    while target.opcode == "bitcast":
        target = named[target.operands[0]]
    return target.opcode == "parameter"


def _share_read(value: _Instruction, body: list[_Instruction]) -> float:
    """Return the share of `value` that a fusion reads: less than 1 where it only slices it."""
    users = [i for i in body if value.name in i.operands]
    if not users or not value.size or value is body[-1]:
        return 1.0
    share = 0.0
    for user in users:
        if user.opcode in ("slice", "dynamic-slice", "gather") and user.operands[0] == value.name:
            share += user.size / value.size * _share_read(user, body)
        elif _in_place(user, body) and user.operands[0] == value.name:
            if user.opcode == "scatter":  # It reads what it adds to.
                share += _bytes_written(user, body) / value.size
        elif user.opcode in _ONE_TO_ONE:
            share += _share_read(user, body)
        else:
            return 1.0
        if share >= 1:
            break
    return min(share, 1.0)


def _bytes_written(value: _Instruction, body: list[_Instruction]) -> int:
    """Return the size of a result, or of just the update where it is written in place."""
    named = {i.name: i for i in body}
    if _in_place(value, body):
        return min(named[value.operands[_UPDATES[value.opcode]]].size, value.size)
    if value.opcode in ("bitcast", "tuple"):
        return sum(_bytes_written(named[name], body) for name in value.operands)
    return value.size


def _launch(i: _Instruction, sizes: dict[str, int], program: _Computations) -> Launch:
    if i.opcode in ("fusion", "fusion-start"):
        body = _called(i, "calls", program)
        read = sum(p.size * _share_read(p, body) for p in body if p.opcode == "parameter")
        return Launch(i.name, "fusion", round(read), _bytes_written(body[-1], body))
    written = sizes[i.operands[_UPDATES[i.opcode]]] if i.opcode in _UPDATES else i.size
    if i.opcode in ("slice", "dynamic-slice", "dynamic-update-slice"):
        read = written
    elif i.opcode == "scatter":
        read = sizes[i.operands[1]] + 2 * written
    else:
        read = sum(sizes[name] for name in set(i.operands))
    target = re.search(r'custom_call_target="(.*?)"', i.text)
    return Launch(i.name, target[1] if target else i.opcode, read, written)


def _called(i: _Instruction, role: str, program: _Computations) -> list[_Instruction]:
    return program[re.findall(rf"\b{role}=(%[\w.\-]+)", i.text)[0]]


def _launches(computation: list[_Instruction], program: _Computations) -> list[Launch]:
    sizes = {i.name: i.size for i in computation}
    result = []
    for i in computation:
        if trips := re.search(r'"known_trip_count":\{"n":"(\d+)"', i.text):
            result += int(trips[1]) * _launches(_called(i, "body", program), program)
        elif i.opcode in ("while", "conditional", "call"):
            raise ValueError(f"cannot tell how often the inside of {i.name}, a {i.opcode}, runs")
        elif i.opcode not in _FREE:
            result.append(_launch(i, sizes, program))
    return [launch for launch in result if launch.kind != "AllocateBuffer"]


def launches(compiled: jax.stages.Compiled) -> list[Launch]:
    """List the program's kernels in order, those of a loop once for each trip.

    Conditionals and loops of unknown length are refused, not guessed at.
    """
    program = _computations(compiled.as_text() or "")
    return _launches(program["ENTRY"], program)


def traffic(compiled: jax.stages.Compiled) -> int:
    """Return the bytes read plus the bytes written by all of the program's kernels."""
    return sum(launch.read + launch.written for launch in launches(compiled))
