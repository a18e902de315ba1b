"""What the example scripts share: checks before the first step, and the choice of what runs."""

import argparse
import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import jaxops
from image_data import DataError


def user_path(argument: str) -> Path:
    """Expand the `~` that a shell leaves alone in `--option=~/file`."""
    return Path(argument).expanduser()


def check_writable(parser: argparse.ArgumentParser, option: str, path: Path) -> None:
    """Refuse an output file now, and not when there is a trained model to lose."""
    if path.exists() and not path.is_file():
        parser.error(f"{option} must be a file, got the folder, pipe or device {path}")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        parser.error(f"{option} must be a file that can be written, got {path}: {error.strerror}")


def add_implementation_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--implementation",
        metavar="NAME",
        help="xla, pallas, interpret or another name that jaxops.default_implementation takes "
        "(default: the fastest, as jaxops.autotune measures it)",
    )


@contextlib.contextmanager
def implementation(name: str | None, step: Any, *args: Any) -> Iterator[Any]:
    """Give `step`, and run the block, under the implementation `name` or else the fastest one."""
    if name is None:
        step = jaxops.autotune(step, *args)
        name = step.implementation
    with jaxops.default_implementation(name):
        # A default gives way to XLA where it cannot run. Asking by name raises the reason.
        sweeps: Any = name.split("-")[0]
        if sweeps != "xla":
            jaxops.relu(jnp.ones(1024), implementation=sweeps)
        if jax.process_index() == 0:
            print(f"implementation: {name}", flush=True)
        yield step


def print_any_name() -> None:
    """Escape what the terminal cannot show, such as a folder's name that is not UTF-8."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """Keep compiled programs beside `autotune`'s choices, unless JAX has been given a folder."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.environ.get("JAXOPS_CACHE_DIR") or Path(caches, "jaxops")).expanduser()
    before = {
        name: jax.config.values[name]
        for name in ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")
    }
    if not before["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        reset_cache()
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        reset_cache()


def run(main: Callable[[], int | None]) -> None:
    """Run a script with the compilation cache, and report bad input in one line."""
    try:
        with compilation_cache():
            if status := main():
                sys.exit(status)
    except (DataError, ValueError, OSError, ImportError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
