"""Running a JAX program on the CPU, with each kernel compiled for a card and its PTX executed."""

import contextlib
import dataclasses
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
    launched: list[Kernel] = dataclasses.field(default_factory=list)

    def launch(self, kernel: Kernel, inputs: Any, out_types: Any) -> list[Values]:
        """Output that no thread writes comes back with all bits set, which is NaN."""
        outputs = [Buffer.output(t.shape, t.dtype) for t in out_types]
        edited = dataclasses.replace(kernel, ptx=self.edit(kernel.ptx))
        buffers = [*map(Buffer.input, inputs), *outputs]
        _worker.submit(execute, edited, buffers, sloppy=self.sloppy).result()
        self.launched.append(kernel)
        return [buffer.poisoned() for buffer in outputs]


@contextlib.contextmanager
def emulate(card: str) -> Iterator[Emulator]:
    """In the block, `"interpret"` runs compiled code. One process can target one card."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxops._kernels.mosaic import launch

    emulator, real_kernel, real_launch = Emulator(), plgpu.kernel, launch._launch_examples
    _worker.submit(int).result()  # Starts the thread from here.

    def emulated_kernel(body: Callable[..., None], **options: Any) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            # Mosaic dumps nothing for a kernel that it has seen, so each gets a new name.
            name = f"{options['kernel_name']}_{next(_serial)}"
            function = real_kernel(body, **options | {"kernel_name": name})
            kernel, out_types = compile_kernel(card, name, function, args)
            emulator.compiled.append(kernel)
            types, tree = jax.tree.flatten(out_types)
            results = jax.pure_callback(
                lambda *inputs: emulator.launch(kernel, inputs, types),
                types,
                *jax.tree.leaves(args),
            )
            return jax.tree.unflatten(tree, results)

        return call

    def as_compiled(plan: Any, inputs: Any) -> Any:
        return real_launch(dataclasses.replace(plan, interpret=False), inputs)

    jax.clear_caches()  # A cached trace would keep the other kind of kernel.
    try:
        with (
            mock.patch.object(plgpu, "kernel", emulated_kernel),
            mock.patch.object(launch, "_launch_examples", as_compiled),
        ):
            yield emulator
    finally:
        jax.clear_caches()
