"""What `autotune` found out, and its record on disk."""

import contextlib
import hashlib
import json
import os
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from jaxops._core.drafts import replacing


class Verdict(NamedTuple):
    implementation: str
    seconds: dict[str, float]
    rejected: dict[str, str]
    same_as: dict[str, str]
    kernels: list[str]
    """The winner's kernels, all of which were checked."""


def cache_key(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def source_digest() -> str:
    """Hash the code of the kernels and the ops, which may be edited without a new version."""
    digest = hashlib.sha256()
    for path in sorted(Path(str(resources.files("jaxops"))).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def read(key: str) -> Verdict | None:
    """Return the verdict that was written under `key`, unless it is missing or damaged."""
    try:
        checksum, fields = json.loads(_path(key).read_bytes())
        return Verdict(**fields) if checksum == cache_key(key, fields) else None
    except (OSError, RuntimeError, ValueError, TypeError):  # RuntimeError: no home folder.
        return None


def write(key: str, verdict: Verdict) -> None:
    """Keep `verdict` if the disk allows. Other runs see the whole file or none of it."""
    fields = verdict._asdict()
    with contextlib.suppress(OSError, RuntimeError), replacing(_path(key)) as draft:
        draft.write_text(json.dumps([cache_key(key, fields), fields], indent=1))


def _path(key: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.environ.get("JAXOPS_CACHE_DIR") or Path(caches, "jaxops")).expanduser()
    return folder / "autotune" / f"{key}.json"
