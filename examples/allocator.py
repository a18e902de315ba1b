"""Keeping a training step's scratch memory from one step to the next."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # The names of glibc's settings, from malloc.h.


def keep_freed_memory() -> None:
    """Stop glibc from handing large buffers back, only to fault their pages in again each step.

    Call it before JAX starts its threads. The process then stays as large as it ever was.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(setting, value)
