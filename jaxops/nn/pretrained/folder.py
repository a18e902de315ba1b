"""Replacing a model's two files as one, in a folder that may hold other things.

Both files are written to a hidden folder, and renaming that to `_PENDING` is the one step that
makes them the model. They are then moved into place. Readers look in `_PENDING` first, so a
process that is killed at any point leaves the old model or the new one. Those last steps
hold a lock on the folder, which readers share.
"""

import json
import os
import tempfile
from pathlib import Path

from jaxops._core.drafts import lock, new_draft
from jaxops._core.tensor_files import Tensors, finish_draft, read_tensors, write_draft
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
    if not folder.exists():
        return
    with lock(folder, shared=True):
        config, weights = current(folder, CONFIG), current(folder, WEIGHTS)
        taken = [path.name for path in (config, weights) if os.path.lexists(path)]
        if taken and not _is_saved_model(op, config, weights):
            raise FileExistsError(
                f"{op}: {folder} has a {' and a '.join(taken)}, but not a saved model that could "
                "be replaced; choose another folder"
            )


def _is_saved_model(op: str, config_file: Path, weights: Path) -> bool:
    """Whether the config describes a model as timm does, and the weights have its first layer."""
    if not (config_file.is_file() and weights.is_file()):
        return False
    try:
        config, names = read_config(op, config_file), read_tensors(op, weights, only=()).unread
    except ValueError:
        return False
    match config:
        case {"pretrained_cfg": {"first_conv": str(first)}}:
            return is_timms(config) and f"{first}.weight" in names
    return False


def write_model(
    op: str, folder: Path, config: Config, tensors: Tensors, metadata: dict[str, str]
) -> None:
    folder = folder.resolve()
    is_new = not folder.exists()
    with new_draft(folder.parent if is_new else folder) as draft:
        draft.mkdir()
        write_draft(op, draft / WEIGHTS, folder / WEIGHTS, tensors, metadata)
        (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        finish_draft(draft / CONFIG, folder / CONFIG)
        if is_new and _became(draft, folder):
            return
        with lock(folder):
            _move_into_place(folder)  # What a killed save left.
            draft.rename(folder / _PENDING)
            _move_into_place(folder)


def _became(draft: Path, folder: Path) -> bool:
    """Rename the draft, unless another save has made the folder in the meantime."""
    try:
        draft.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
        return False
    return True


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
