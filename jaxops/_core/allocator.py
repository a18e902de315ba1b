"""Keeping a training step's scratch memory from one step to the next."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # The names of glibc's settings, from malloc.h.


def keep_freed_memory() -> None:
    """Speed up training on a CPU, by keeping freed memory in the process for the next step.

    Linux's usual allocator, glibc's, hands large buffers back to the system. Every step then pays
    to get its scratch memory again, which can take as long as the step's arithmetic.

    Call this once, before you make the first array. It affects the whole process, which from then
    on stays as large as it has ever been. Without glibc, it does nothing.

    >>> jaxops.keep_freed_memory()
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(setting, value)
