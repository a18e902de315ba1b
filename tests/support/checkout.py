"""A copy of the project to install from."""

import shutil

from tests.support.basics import ROOT


def copy_sources(folder):
    """Copy the sources as they are now, committed or not."""
    for package in ("jaxops", "custom_kernels"):
        shutil.copytree(
            ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder
