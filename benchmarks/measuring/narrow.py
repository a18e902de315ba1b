"""Finding the launches that leave most of a GPU idle, which a count of bytes does not show."""

import math
import re
import tempfile
from pathlib import Path

from benchmarks.measuring import offline, traffic
from benchmarks.workloads import Work

_FEW_BLOCKS = 64


def narrow_bytes(work: Work) -> float:
    """Sum the bytes that one block reads, over XLA's launches of fewer than 64 blocks."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = offline.compile_for("h100", work.function, *work.args, xla_dump_to=folder)
        (dump,) = Path(folder).glob("*.thunk_sequence.txt")
        grids = re.findall(r"grid: \[(\d+), (\d+), (\d+)\]", dump.read_text())
    blocks = (math.prod(map(int, grid)) for grid in grids)
    fusions = [launch for launch in traffic.launches(compiled) if launch.kind == "fusion"]
    return sum(f.read / n for f, n in zip(fusions, blocks, strict=True) if n < _FEW_BLOCKS)
