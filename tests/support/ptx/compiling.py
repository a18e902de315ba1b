"""Compiling one kernel for a card that is not there."""

import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks.measuring import offline
from tests.support.ptx.errors import Unsupported


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    ptx: str
    sass: str
    """The machine code, if it was asked for."""
    registers: int
    spilled_bytes: int
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[int, ...]
    """For each PTX parameter, its position among the inputs and then the outputs."""


def compile_kernel(
    card: str, name: str, function: Callable[..., Any], args: Any, *, sass: bool = False
) -> Kernel:
    """Return the one kernel that `function` launches."""
    _, dump = _with_dump(lambda: offline.compile_for(card, function, *args), sass)
    host = find(r"(?s)\ndefine (.*?)\n}", dump)
    call = find(r"@mosaic_gpu_(?:launch_kernel|build_kernel_spec)\((.*)\)", host)
    blocks, *others = map(int, re.findall(r"i32 (\d+)", call))
    threads = others[5]
    if others[:8] != [1, 1, 0, 0, 0, threads, 1, 1]:
        raise Unsupported(f"{name}: needs a 1D launch without clusters: {call}")
    slots = dict(re.findall(r"(%\d+) = getelementptr ptr, ptr %\d+, i32 (\d+)", host))
    in_bytes = re.findall(r"(%\d+) = getelementptr i8, ptr %\d+, i64 (\d+)", host)  # From 0.12.2.
    slots |= {value: int(offset) // 8 for value, offset in in_bytes}
    loads = re.findall(r"(%\d+) = load ptr, ptr (%\d+)", host)
    buffers = {value: int(slots.get(slot, 0)) for value, slot in loads}
    order = tuple(buffers[v] for v in re.findall(r"store ptr (%\d+)", host) if v in buffers)
    ptx = find(r"(?s)(\.version .*?\n})", dump)
    registers = int(find(r"Used (\d+) registers", dump))
    spilled = int(find(r"(\d+) bytes spill stores", dump))
    sizes = (registers, spilled, blocks, threads, others[8])
    return Kernel(
        name,
        ptx,
        "\n".join(re.findall(r"(?m)^\s*(?:/\*\w{4,}\*/.*;|\.L_x_\d+:)", dump)),
        *sizes,
        order,
    )


def _with_dump(compile_it: Callable[[], Any], sass: bool) -> tuple[Any, str]:
    """Collect what Mosaic prints. MOSAIC_GPU_DUMP_TO would also dump every pass, slowly."""
    flags = {
        f"MOSAIC_GPU_DUMP_{what}": "1" for what in ["PTX", "PTXAS", "HOST_LLVM"] + ["SASS"] * sass
    }
    with mock.patch.dict(os.environ, flags), tempfile.TemporaryFile("w+") as file:
        os.environ.pop("MOSAIC_GPU_DUMP_TO", None)
        sys.stdout.flush()
        stdout = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            compiled = compile_it()
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        file.seek(0)
        return compiled, file.read()


def find(pattern: str, text: str) -> str:
    if match := re.search(pattern, text):
        return match[1]
    raise Unsupported(f"the compiler's output has no {pattern!r}")
