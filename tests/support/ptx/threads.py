"""Executing PTX: one instruction at a time, for thousands of threads at once.

There is no TMA, tensor core or atomic. Anything unknown raises `Unsupported`.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tests.support.ptx.arithmetic import (
    APPROXIMATE,
    COMPARE,
    INTEGER,
    WHOLE,
    Values,
    bit_count,
    float_type,
    flush,
    fma,
    narrow,
    raw_type,
)
from tests.support.ptx.compiling import Kernel, find
from tests.support.ptx.errors import Fault, Unsupported
from tests.support.ptx.memory import BUFFER_BITS, Buffer, Visit
from tests.support.ptx.parsing import Instruction, parse

_BLOCKS_AT_ONCE = 64


def execute(kernel: Kernel, buffers: Sequence[Any], *, sloppy: bool, start: int = 0) -> None:
    """Run the blocks from `start` on, with the inputs and outputs in `buffers`."""
    code, labels, families = parse(kernel.ptx)
    meets = np.array([i.op.startswith(("shfl", "bar.", "elect")) for i in code] + [False])
    starts = {*labels.values(), *np.flatnonzero(meets).tolist()}
    with np.errstate(all="ignore"):
        for first in range(start, kernel.blocks, _BLOCKS_AT_ONCE):
            blocks = np.arange(first, min(first + _BLOCKS_AT_ONCE, kernel.blocks), dtype=np.uint32)
            state = Threads(kernel, buffers, families, blocks, sloppy)
            # The threads that are furthest behind go first, so that diverged ones meet again.
            waiting = np.zeros(state.ids.size, np.int64)
            while (together := _ready(meets, waiting, kernel.threads)).any():
                position = int(waiting[together].min())
                together &= waiting == position
                while True:
                    i, position = code[position], position + 1
                    state.activate(together & state.get(i.guard, "pred") if i.guard else together)
                    if i.op in ("bra", "bra.uni", "ret"):
                        waiting[together] = position
                        waiting[state.active] = labels[i.operands[0]] if i.operands else len(code)
                        break
                    try:
                        state.step(i)
                    except (Fault, Unsupported) as error:
                        raise type(error)(f"{kernel.name}: `{i.text}`: {error}") from None
                    if position in starts:
                        waiting[together] = position
                        break
            if (waiting < len(code)).any():
                raise Fault(f"{kernel.name}: threads wait for others that never come")


def _ready(meets: Values, waiting: Values, threads: int) -> Values:
    """Return the threads that can go on. At a shuffle or a barrier, their block must be whole."""
    by_block = waiting.reshape(-1, threads)
    is_whole = np.repeat((by_block == by_block[:, :1]).all(1), threads)
    return (waiting < len(meets) - 1) & (is_whole | ~meets[waiting])


class Threads:
    """The registers of some blocks. Each register is an array of bits, an element to a thread."""

    def __init__(
        self,
        kernel: Kernel,
        buffers: Sequence[Buffer],
        families: dict[str, str],
        blocks: Values,
        sloppy: bool,
    ) -> None:
        self.kernel, self.buffers, self.families, self.sloppy = kernel, buffers, families, sloppy
        block = np.repeat(blocks, kernel.threads)
        thread = np.tile(np.arange(kernel.threads, dtype=np.uint32), blocks.size)
        self.ids = block * kernel.threads + thread
        self.registers = {"%tid.x": thread, "%ctaid.x": block}
        self.barriers = np.zeros(thread.size, np.int32)
        self.shared = Buffer.output((blocks.size * kernel.shared_bytes // 4,), np.uint32)
        self.active, self.all_active = np.ones(thread.size, bool), True

    def activate(self, active: Values) -> None:
        if active is not self.active:
            self.active, self.all_active = active, bool(active.all())

    def register_type(self, name: str) -> np.dtype:
        if (family := name.rstrip("0123456789")) not in self.families:
            raise Unsupported(f"unknown operand {name}")
        return raw_type(self.families[family])

    def get_bits(self, operand: str, kind: str) -> Values:
        if operand in self.registers:
            return self.registers[operand].astype(raw_type(kind), copy=False)
        if operand[0] == "!":
            return ~self.get_bits(operand[1:], kind)
        if operand.startswith(("__dynamic_shmem__", "__local_depot", "__cudart")):
            value = 0
        elif operand[0] in "-0123456789":
            value = int(operand.replace("0f", "0x", 1) if operand[:2] == "0f" else operand, 0)
        else:  # LLVM copies undefined values about. All bits set makes them NaN if they are used.
            value = int(~np.zeros((), self.register_type(operand)))
        return np.full(self.ids.size, value % (1 << bit_count(kind)), raw_type(kind))

    def get(self, operand: str, kind: str) -> Values:
        """Return typed values. A packed pair gives two for each thread."""
        bits = self.get_bits(operand, kind)
        if float_type(kind):
            return bits.view(float_type(kind)).astype(np.float64)
        return bits.view(f"i{bits.itemsize}") if kind[0] == "s" else bits

    def put(self, name: str, values: Values) -> None:
        """Write integers or bits, extended as their sign says if the register is wider."""
        if name != "_":
            dtype = self.register_type(name)
            values = values.astype(dtype)
            if not self.all_active:
                old = self.registers.get(name, ~np.zeros(1, dtype))
                values = np.where(self.active, values, old)
            self.registers[name] = values

    def put_float(self, name: str, values: Values, kind: str, down: bool = False) -> None:
        self.put(name, narrow(values, float_type(kind), down).view(raw_type(kind)))

    def step(self, i: Instruction) -> None:
        name, *modifiers = i.op.split(".")
        if i.op in ("bar.sync", "bar.warp.sync", "fence.mbarrier_init.release.cluster"):
            by_block = self.active.reshape(-1, self.kernel.threads)
            if (by_block.any(1) != by_block.all(1)).any():
                raise Unsupported("only part of a block is here")
            self.barriers = self.barriers + (self.active & (i.op == "bar.sync"))
        elif i.op in ("elect.sync", "shfl.sync.idx", "shfl.sync.bfly"):
            self.warp(i)
        elif i.op in ("ld.param", "ld.param::entry"):
            buffer = self.kernel.arguments[int(find(r"_param_(\d+)\]", i.operands[1]))]
            self.put(i.operands[0], np.full(self.ids.size, buffer + 1 << BUFFER_BITS))
        elif re.fullmatch(r"(ld|st)(\.global|\.shared)?(\.nc)?(\.v[248])?", i.op):
            self.memory(i)
        elif re.fullmatch(r"stmatrix\.sync\.aligned\.m8n8\.x[124]\.shared", i.op):
            self.store_matrices(i)
        elif not i.types:
            raise Unsupported("unknown instruction")
        elif i.op in ("mov", "cvta.to.global"):
            self.move(*i.operands, *i.types)
        elif i.op == "selp":
            a, b = (self.get_bits(o, i.types[0]) for o in i.operands[1:3])
            self.put(i.operands[0], np.where(self.get(i.operands[3], "pred"), a, b))
        elif name == "setp" and modifiers[1:] in ([], ["and"], ["or"], ["xor"]):
            self.compare(i, *modifiers)
        elif name == "cvt":
            self.convert(i)
        elif float_type(i.types[0]):
            self.floating(i)
        else:
            self.put(i.operands[0], self.integer(i))

    def warp(self, i: Instruction) -> None:
        by_warp = self.active.reshape(-1, 32)
        if (by_warp.any(1) != by_warp.all(1)).any() or i.operands[-1] != "-1":
            raise Unsupported("needs every thread of the warp")
        if i.op == "elect.sync":
            leader, elected = i.operands[0].split("|")
            self.put(leader, np.zeros_like(self.ids))
            self.put(elected, self.ids % 32 == 0)
        elif i.operands[3] == "31":
            own, lane = np.arange(self.ids.size), self.get(i.operands[2], "u32") % 32
            source = own ^ lane if i.op.endswith("bfly") else own // 32 * 32 + lane
            self.put(i.operands[0], self.get(i.operands[1], "b32")[source])
        else:
            raise Unsupported("shuffles within part of a warp")

    def memory(self, i: Instruction) -> None:
        (kind,), is_store = i.types, i.op.startswith("st")
        vector, address = i.operands[::-1] if is_store else i.operands
        names = vector.strip("{}").split(",")
        base, _, constant = address.strip("[]").partition("+")
        addresses = self.get(base, "s64")[self.active] + int(constant or "0", 0)
        if not addresses.size:
            return
        size = len(names) * bit_count(kind) // 8
        if ".shared" in i.op:
            if ((addresses < 0) | (addresses + size > self.kernel.shared_bytes)).any():
                raise Fault("is outside the block's shared memory")
            block = np.flatnonzero(self.active) // self.kernel.threads
            buffer, offsets = self.shared, block * self.kernel.shared_bytes + addresses
        else:
            number = int(addresses[0] + (1 << BUFFER_BITS - 1) >> BUFFER_BITS) - 1
            if not 0 <= number < len(self.buffers):
                raise Fault(f"address {addresses[0]:#x} is in no buffer")
            buffer, offsets = self.buffers[number], addresses - (number + 1 << BUFFER_BITS)
        data = None
        if is_store:
            data = np.stack([self.get_bits(n, kind)[self.active] for n in names], 1).view(np.uint8)
        who = Visit(self.ids[self.active].astype(np.int32) + 1, self.barriers[self.active])
        loaded = buffer.access(offsets, size, who, data)
        if not is_store:
            dtype = f"{'i' if kind[0] == 's' else 'u'}{bit_count(kind) // 8}"
            columns = np.zeros((self.ids.size, len(names)), dtype)
            columns[self.active] = loaded.view(dtype)
            for name, column in zip(names, columns.T, strict=True):
                self.put(name, column)

    def store_matrices(self, i: Instruction) -> None:
        """Eight threads give the addresses of a matrix's rows, and four hold each row's words."""
        base, plus, constant = i.operands[0].strip("[]").partition("+")
        own, starts = np.arange(self.ids.size), self.get(base, "u64")
        for k, name in enumerate(i.operands[1].strip("{}").split(",")):
            row = starts[own // 32 * 32 + 8 * k + own % 32 // 4]
            self.registers["%matrix"] = row + (4 * (own % 4)).astype(row.dtype)
            operands = (f"[%matrix{plus}{constant}]", name)
            self.memory(i._replace(op="st.shared", types=("b32",), operands=operands))

    def move(self, target: str, source: str, kind: str) -> None:
        targets, sources = (o.strip("{}").split(",") for o in (target, source))
        if len(sources) > 1:
            parts = [self.get_bits(s, f"b{bit_count(kind) // len(sources)}") for s in sources]
            self.put(target, np.stack(parts, 1).view(raw_type(kind)).ravel())
        elif len(targets) > 1:
            pieces = self.get_bits(source, kind).view(f"u{bit_count(kind) // 8 // len(targets)}")
            for k, name in enumerate(targets):
                self.put(name, pieces[k :: len(targets)])
        else:
            self.put(target, self.get_bits(source, kind))

    def compare(self, i: Instruction, how: str, join: str = "") -> None:
        (kind,), targets = i.types, i.operands[0].split("|")
        if how.removesuffix("u") not in COMPARE or len(targets) != 1 + kind.endswith("x2"):
            raise Unsupported("unknown comparison")
        a, b = (self.get(o, kind) for o in i.operands[1:3])
        result = COMPARE[how.removesuffix("u")](a, b)
        if how.endswith("u"):
            result |= COMPARE["nan"](a, b)
        if join:
            result = INTEGER[join](result, self.get(i.operands[3], "pred").repeat(len(targets)))
        for k, name in enumerate(targets):
            self.put(name, result[k :: len(targets)])

    def convert(self, i: Instruction) -> None:
        (to, of), (target, *sources) = i.types, i.operands
        # Of two sources, the first goes to the upper half.
        x = np.stack([self.get(s, of) for s in reversed(sources)], 1).ravel()
        if i.op == "cvt" and not float_type(to) and not float_type(of):
            self.put(target, x.astype(f"{'i' if to[0] == 's' else 'u'}{bit_count(to) // 8}"))
        elif i.op in ("cvt", "cvt.rn") and float_type(to) and bit_count(of) <= 32:
            self.put_float(target, x.astype(np.float64), to)
        elif i.op in WHOLE and float_type(of) and to in ("s32", of):
            whole = WHOLE[i.op](x)
            if to == of:
                self.put_float(target, whole, to)
            else:
                self.put(target, np.nan_to_num(whole).clip(-(2**31), 2**31 - 1).astype(np.int32))
        elif i.op == "cvt.sat" and to == of == "f32":
            self.put_float(target, np.where(x > 0, np.minimum(x, 1), 0), to)
        else:
            raise Unsupported("unknown conversion")

    def floating(self, i: Instruction) -> None:
        (kind,), (target, *sources) = i.types, i.operands
        op, flushes = i.op.replace(".ftz", ""), ".ftz" in i.op
        if flushes and float_type(kind) is not np.float32:
            raise Unsupported("flushes a 16-bit float")
        x = [flush(self.get(s, kind)) if flushes else self.get(s, kind) for s in sources]
        match op.removesuffix(".rn"):
            case "add":
                y = fma(x[0], 1.0, x[1])
            case "add.rz" | "sub.rz":
                y = fma(x[0], 1.0, x[1] if op == "add.rz" else -x[1])
                y = np.copysign(narrow(abs(y), np.float32, down=True).view(np.float32), y).astype(
                    y.dtype
                )
            case "sub":
                y = fma(x[0], 1.0, -x[1])
            case "mul":
                y = x[0] * x[1]
            case "fma":
                y = fma(*x)
            case "fma.rm":  # An exact sum of 0 is -0 when rounding down.
                y = -fma(-x[0], x[1], -x[2])
            case "div":
                y = x[0] / x[1]
            case "neg":
                y = -x[0]
            case "abs":
                y = np.abs(x[0])
            case "copysign":
                y = np.copysign(x[1], x[0])
            case "min" | "max" | "min.NaN" | "max.NaN":
                a, b = x if op.startswith("max") else x[::-1]
                first = (a > b) | (a == b) & np.signbit(b)
                y = np.where(first, *x)
                y = np.where(np.isnan(a) | np.isnan(b), a + b if "NaN" in op else np.fmax(a, b), y)
            case _ if op in APPROXIMATE and kind == "f32":
                function, error = APPROXIMATE[op]
                y = function(*x)
                if self.sloppy:  # Up or down by one input bit, so equal inputs agree.
                    y = y * (1 + np.where(self.get_bits(sources[-1], kind) & 1, error, -error))
            case _:
                raise Unsupported("unknown instruction")
        self.put_float(target, flush(y) if flushes else y, kind, down=op == "fma.rm")

    def integer(self, i: Instruction) -> Values:
        (kind,), sources = i.types, i.operands[1:]
        bits, a = bit_count(kind), self.get(sources[0], kind)
        if i.op in INTEGER:
            return INTEGER[i.op](*(self.get(s, kind) for s in sources))
        if i.op in ("shl", "shr"):  # NumPy also clamps the amount.
            amount = np.minimum(self.get(sources[1], "u32"), bits).astype(a.dtype)
            return a << amount if i.op == "shl" else a >> amount
        if i.op in ("mul.wide", "mad.wide", "mul.hi"):
            double = f"{a.dtype.kind}{bits // 4}" if bits < 64 else "object"
            product = a.astype(double) * self.get(sources[1], kind).astype(double)
            if i.op == "mad.wide":
                return product + self.get(sources[2], f"{kind[0]}{2 * bits}")
            return (product >> bits).astype(a.dtype) if i.op == "mul.hi" else product
        if i.op == "bfe":
            start, length = (self.get(s, "u32").astype(a.dtype) & 255 for s in sources[1:])
            return a << (bits - start - length) >> (bits - length)
        if i.op == "prmt" and re.fullmatch(r"0x[0-9a-fA-F]{1,4}U?", sources[2]):
            pool = np.stack([a, self.get(sources[1], kind)], 1).view(np.uint8)
            signs = (pool.view(np.int8) >> 7).view(np.uint8)  # Selectors from 8 on pick these.
            pool = np.concatenate([pool, signs], 1)
            picks = [int(sources[2].rstrip("U"), 16) >> 4 * k & 15 for k in range(4)]
            return np.ascontiguousarray(pool[:, picks]).view(np.uint32).ravel()
        raise Unsupported("unknown instruction")
