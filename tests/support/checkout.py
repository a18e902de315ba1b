"""A copy of the project to install from."""

import shutil

from tests.support.basics import ROOT


def copy_sources(folder):
    """Copy the sources as they are now, committed or not."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "jaxops", folder / "jaxops", ignore=ignore)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder
