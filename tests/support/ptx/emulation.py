"""Running a JAX program on the CPU, with each kernel compiled for a card and its PTX executed."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax

from tests.support.ptx.arithmetic import Values
from tests.support.ptx.compiling import Kernel, compile_kernel
from tests.support.ptx.memory import Buffer
from tests.support.ptx.threads import execute

_serial = itertools.count()
# XLA runs callbacks with subnormals flushed to 0, and a thread started by one would inherit that.
_worker = ThreadPoolExecutor(1)


@dataclasses.dataclass
class Emulator:
    sloppy: bool = False
    """Whether approximate instructions are off by about the worst that NVIDIA documents."""
    edit: Callable[[str], str] = str
    """Applied to the PTX at each launch, to plant faults."""
    compiled: list[Kernel] = dataclasses.field(default_factory=list)
    sizes: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    """The bytes of each compiled kernel's inputs and outputs, by its name."""
    launched: list[Kernel] = dataclasses.field(default_factory=list)

    def launch(self, kernel: Kernel, call: Any, *inputs: Any) -> list[Values]:
        """Output that no thread writes comes back with all bits set, which is NaN."""
        outputs = [Buffer.output(t.shape, t.dtype) for t in call.out_types]
        edited = dataclasses.replace(kernel, ptx=self.edit(kernel.ptx))
        read, written = list(map(Buffer.input, inputs)), list(outputs)
        if call.in_place:
            source, place = call.in_place
            outputs[place] = Buffer.overwritten(read.pop(source).array)
            read, written = (
                [outputs[place], *read],
                [*outputs[:place], *outputs[place + 1 :], outputs[place]],
            )
        buffers = [*read, *written]
        _worker.submit(execute, edited, buffers, sloppy=self.sloppy).result()
        self.launched.append(kernel)
        return [buffer.poisoned() for buffer in outputs]


@contextlib.contextmanager
def emulate(card: str, *, sass: bool = False) -> Iterator[Emulator]:
    """In the block, `"interpret"` runs compiled code. One process can target one card."""
    from jaxops._kernels.mosaic import launch

    emulator = Emulator()
    _worker.submit(int).result()  # Starts the thread from here.

    def emulated(call: launch.MosaicCall, *inputs: Any) -> Any:
        # Mosaic dumps nothing for a kernel that it has seen, so each gets a new name.
        name = f"{call.tiling.kernel.name}_{next(_serial)}"
        renamed = dataclasses.replace(call.tiling.kernel, name=name)
        call = dataclasses.replace(call, tiling=dataclasses.replace(call.tiling, kernel=renamed))
        kernel = compile_kernel(
            card, name, functools.partial(launch.compiled, call), inputs, sass=sass
        )
        emulator.compiled.append(kernel)
        emulator.sizes[name] = [a.size * a.dtype.itemsize for a in (*inputs, *call.out_types)]
        run = functools.partial(emulator.launch, kernel, call)
        return jax.pure_callback(run, list(call.out_types), *inputs)

    jax.clear_caches()  # A cached program would keep the other kind of kernel.
    try:
        with mock.patch.object(launch, "interpreted", emulated):
            yield emulator
    finally:
        jax.clear_caches()
