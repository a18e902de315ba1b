"""Where a model's two files are: in a folder, beside each other, or on Hugging Face."""

import contextlib
import os
import re
from pathlib import Path

from jaxops._core.drafts import lock
from jaxops._core.tensor_files import local_path
from jaxops.nn.pretrained.config import Config, read_config
from jaxops.nn.pretrained.folder import CONFIG, WEIGHTS, current

Source = str | os.PathLike[str]

_HUB_NAME = re.compile(r"(?:hf[-_]hub:)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>.+))?")
_HUB_CACHE = re.compile(r".*/models--(?P<repo>[^/]+)/snapshots/(?P<revision>[^/]+)/[^/]+")
_PICKLE_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt")
_ANTI_ALIASED = re.compile(r"(se)?resnex?t(aa|blur)\d+d?(_\d+x\d+d)?")


def unchanged(op: str, source: Source) -> contextlib.AbstractContextManager[object]:
    """Hold off saves to the source's folder, so that its config and weights are one model's."""
    if _hub_name(source):
        return contextlib.nullcontext()
    path = local_path(op, source)
    return lock(path if path.is_dir() else path.parent, shared=True)


def find_config(op: str, source: Source) -> Config:
    """Return the model's config, which is empty if it has none."""
    if name := _hub_name(source):
        return read_config(op, _download(op, name["repo"], CONFIG, name["revision"]))
    path = _existing(op, source)
    config = current(path, CONFIG) if path.is_dir() else path.with_name(CONFIG)
    if not config.exists() and (cached := _in_hub_cache(path)):
        # hf_hub_download fetches only the file that it is asked for.
        repo, cache = cached["repo"].replace("--", "/"), path.absolute().parents[3]
        try:
            config = _download(op, repo, CONFIG, cached["revision"], cache)
        except _NotInRepository:
            return {}
    return read_config(op, config) if config.exists() or config.is_symlink() else {}


def config_of_bare_weights(op: str, source: Source) -> Config:
    """Return the config beside a file, or else the architecture that the file's name gives away."""
    path = local_path(op, source).absolute()
    cached = _in_hub_cache(path)
    # timm names its repositories by architecture, so these need no download.
    if cached and cached["repo"].startswith("timm--") and not path.with_name(CONFIG).exists():
        return {"architecture": cached["repo"].removeprefix("timm--")}
    config = find_config(op, path)
    # A file is named after its own model, whereas a folder's name may be about anything.
    folder = path.parent.name.partition(".")[0]
    if found := _ANTI_ALIASED.match(path.name) or _ANTI_ALIASED.fullmatch(folder):
        return {"architecture": found[0]} | config
    return config


def find_weights(op: str, source: Source) -> Path:
    if name := _hub_name(source):
        return _download(op, name["repo"], WEIGHTS, name["revision"])
    path = _existing(op, source)
    if not path.is_dir():
        return path
    pickles = sorted(file for file in path.iterdir() if file.suffix in _PICKLE_SUFFIXES)
    weights = current(path, WEIGHTS)
    # Reading a pickle fails with the advice to convert it.
    return pickles[0] if pickles and not weights.exists() else weights


def _hub_name(source: Source) -> re.Match[str] | None:
    if not isinstance(source, str) or source.endswith((".safetensors", *_PICKLE_SUFFIXES)):
        return None
    return None if Path(source).exists() else _HUB_NAME.fullmatch(source)


def _in_hub_cache(path: Path) -> re.Match[str] | None:
    return _HUB_CACHE.fullmatch(path.absolute().as_posix())


def _existing(op: str, source: Source) -> Path:
    path = local_path(op, source)
    if not path.exists():
        raise FileNotFoundError(
            f"{op}: there is no folder or file at {path}; a model on Hugging Face has a name "
            "such as timm/resnet18.a1_in1k"
        )
    return path


class _NotInRepository(FileNotFoundError):
    pass


def _download(
    op: str, repo: str, file: str, revision: str | None, cache: Path | None = None
) -> Path:
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError:
        raise ImportError(
            f'{op}: downloading {repo} needs huggingface-hub; pip install "jaxops[pretrained]"'
        ) from None
    try:
        return Path(huggingface_hub.hf_hub_download(repo, file, revision=revision, cache_dir=cache))
    except errors.LocalEntryNotFoundError as error:
        raise ConnectionError(
            f"{op}: {repo} is not a local folder, its {file} is not in the cache, and Hugging "
            "Face could not be reached or gave no access"
        ) from error
    except errors.EntryNotFoundError as error:
        raise _NotInRepository(
            f"{op}: {repo} has no {file} on Hugging Face; a model needs {CONFIG} and {WEIGHTS}"
        ) from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise FileNotFoundError(
            f"{op}: {repo} is neither a local folder nor a model on Hugging Face that you have "
            f"access to{f' with the revision {revision}' if revision else ''}"
        ) from error
