"""Writing a file beside its place, so that readers see the old one or the whole new one."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder in `parent`, from which a rename moves things into place."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".jaxops-draft.", dir=parent) as folder:
        yield Path(folder)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write. It takes the place of `target` if the block succeeds."""
    with draft_folder(target.parent) as folder:
        yield (draft := folder / target.name)
        draft.replace(target)
