"""How full a compiled kernel keeps an H100, read from its machine code and its launch."""

import re
from typing import NamedTuple

from benchmarks.measuring.offline import CARDS

_CARD = CARDS["h100"]
_FIRST_PARAMETER = 0x210
_INSTRUCTION = re.compile(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
_REGISTER = re.compile(r"\b(U?R)(\d+)(\.64)?")


class Occupancy(NamedTuple):
    blocks: float
    """Those that a multiprocessor runs at once."""
    kb_in_flight: float
    """What their loads of large arrays can have on the way at one time."""
    waves: float
    narrowest: int
    """The bytes of the narrowest access to a large array."""


def occupancy(kernel, sizes, large):
    """`sizes` are the bytes of the kernel's arrays, which count from `large` bytes on."""
    by_registers = 65536 // (kernel.threads * -(-kernel.registers // 8) * 8)
    by_memory = (_CARD.shared_kib << 10) // (kernel.shared_bytes + 1024)
    room = min(by_registers, by_memory, 2048 // kernel.threads)
    blocks = min(room, kernel.blocks / _CARD.multiprocessors)
    counted = {i for i, place in enumerate(kernel.arguments) if sizes[place] >= large}
    peak, narrowest = _loads_in_flight(kernel.sass, counted)
    waves = kernel.blocks / (room * _CARD.multiprocessors)
    return Occupancy(blocks, blocks * kernel.threads * peak / 1024, waves, narrowest)


def _loads_in_flight(sass, parameters):
    """Return the most bytes that a thread has asked for and not yet used, and its narrowest load.

    It reads straight through the code, and follows each address back to the kernel's parameter.
    """
    origins, pending, peak, narrowest = {}, [], 0, 16
    for opcode, operands in _INSTRUCTION.findall(sass):
        target, _, sources = operands.partition(",")
        if opcode.startswith(("ST", "BRA", "BAR")):
            target, sources = "", operands
        elif re.fullmatch(r"U?P\w", target) and opcode.startswith("SHFL"):
            target, _, sources = sources.partition(",")
        sources = re.sub(r"desc\[\w+\]", "", sources)
        read = {(kind, int(n)) for kind, n, _ in _REGISTER.findall(sources)}
        used = [i for i, (registers, _) in enumerate(pending) if registers & read]
        pending = pending[max(used, default=-1) + 1 :]  # Earlier loads have arrived by then too.

        offsets = (int(offset, 16) for offset in re.findall(r"c\[0x0\]\[(0x\w+)\]", sources))
        origin = {
            (offset - _FIRST_PARAMETER) // 8 for offset in offsets if offset >= _FIRST_PARAMETER
        }
        origin = origin.union(*(origins.get(register, ()) for register in read))
        bits = re.search(r"\.[US]?(8|16|64|128)\b", opcode)
        size = int(bits[1]) // 8 if bits else 8 if ".WIDE" in opcode else 4
        first = _REGISTER.search(target)
        written = {(first[1], int(first[2]) + i) for i in range(-(-size // 4))} if first else set()
        is_load = re.match(r"LDG?\.E", opcode)
        origins |= dict.fromkeys(written, set() if is_load else origin)
        if is_load and origin & parameters:
            pending.append((written, size))
            peak, narrowest = max(peak, sum(size for _, size in pending)), min(narrowest, size)
    return peak, narrowest
