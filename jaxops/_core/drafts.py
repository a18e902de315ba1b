"""Writing a file beside its place, so that readers see the old one or the whole new one.

A save that is killed leaves its draft, which the next save in that folder clears. To tell such a
draft from a running save's, each save holds a lock on a file in its draft, and the system lets go
of that lock when the process dies. A free lock proves nothing if it was taken on another machine,
since some network file systems lock on one machine only, and Windows has no such locks. A draft
without that proof stays until nothing in it has changed for a day.
"""

import contextlib
import os
import platform
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".jaxops-draft."
_LOCK = f"lock.{zlib.crc32(os.fsencode(platform.node())):08x}"
_SECONDS_UNTIL_ABANDONED = 24 * 60 * 60


@contextlib.contextmanager
def lock(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Lock a file or a folder against other threads and processes, and yield whether that worked.

    A system that cannot lock must not cost anyone their data, so it raises nothing.
    """
    with contextlib.ExitStack() as stack:
        is_held = False
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            stack.callback(os.close, handle)
            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.flock(handle, kind if wait else kind | fcntl.LOCK_NB)
            is_held = True
        yield is_held


@contextlib.contextmanager
def new_draft(parent: Path) -> Iterator[Path]:
    """Yield an unused, hidden path in `parent`, from which a rename moves things into place."""
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is another user's, or its save has just ended.
            if _is_abandoned(other):
                shutil.rmtree(other)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        (claim := folder / "claim").touch()
        with lock(claim) as is_held:
            if is_held:  # Only now, so that no other save ever finds a live lock free.
                claim.rename(folder / _LOCK)
            yield folder / "draft"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_abandoned(folder: Path) -> bool:
    if (folder / _LOCK).exists():
        with lock(folder / _LOCK, wait=False) as is_free:
            return is_free
    changed = max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))
    return time.time() - changed > _SECONDS_UNTIL_ABANDONED


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write. It takes the place of `target` if the block succeeds."""
    with new_draft(target.parent) as draft:
        yield draft
        draft.replace(target)
