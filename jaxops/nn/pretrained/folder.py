"""Replacing a model's two files as one, in a folder that may hold other things.

Both files are written to a hidden folder, and renaming that to `_PENDING` is the one step that
makes them the model. They are then moved into place. Readers look in `_PENDING` first, so a
process that is killed at any point leaves the old model or the new one.
"""

import json
import tempfile
from pathlib import Path

from jaxops._tensor_files import Tensors, finish_draft, write_draft
from jaxops.nn.pretrained.config import Config, is_timms, read_config

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_PENDING = ".pending-model"


def current(folder: Path, name: str) -> Path:
    pending = folder / _PENDING / name
    return pending if pending.exists() else folder / name


def check_replaceable(op: str, folder: Path) -> None:
    """Only an earlier model may be overwritten, and not other files that have these names."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{op}: folder must name a folder, got the file {folder}")
    nearest = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise type(error)(f"{op}: {folder} cannot be written: {error.strerror}") from None
    config, weights = current(folder, CONFIG), current(folder, WEIGHTS)
    try:
        if config.is_file() and weights.is_file() and is_timms(read_config(op, config)):
            return
    except ValueError:
        pass
    if taken := [path.name for path in (config, weights) if path.exists()]:
        raise FileExistsError(
            f"{op}: {folder} has a {' and a '.join(taken)}, but not a saved model that could be "
            "replaced; choose another folder"
        )


def write_model(
    op: str, folder: Path, config: Config, tensors: Tensors, metadata: dict[str, str]
) -> None:
    folder = folder.resolve()
    is_new = not folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    _move_into_place(folder)
    with tempfile.TemporaryDirectory(
        prefix=".unfinished-model.", dir=folder.parent if is_new else folder
    ) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        write_draft(op, draft / WEIGHTS, folder / WEIGHTS, tensors, metadata)
        (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        finish_draft(draft / CONFIG, folder / CONFIG)
        draft.rename(folder if is_new else folder / _PENDING)
    _move_into_place(folder)


def _move_into_place(folder: Path) -> None:
    pending = folder / _PENDING
    if (pending / WEIGHTS).exists():
        # The old config goes first, so that timm never finds it beside the new weights.
        (folder / CONFIG).unlink(missing_ok=True)
        (pending / WEIGHTS).replace(folder / WEIGHTS)
    if (pending / CONFIG).exists():
        (pending / CONFIG).replace(folder / CONFIG)
    if pending.exists():
        pending.rmdir()
