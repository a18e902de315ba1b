"""MkDocs hooks: bring in the pages at the repository's root, and make and check the reference."""

import inspect
import posixpath
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

import jaxops

ROOT = Path(__file__).parent.parent
ROOT_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}


class FenceExamples(griffe.Extension):
    """Markdown would take a docstring's `>>>` lines for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            example = re.compile(r"^>>> .*(\n.+)*", re.M)
            obj.docstring.value = example.sub("```pycon\n\\g<0>\n```", obj.docstring.value)


def on_files(files: Files, config: Any) -> None:
    for source, page in ROOT_PAGES.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / source)))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Turn links within the repository into links within the site, or else into plain text."""
    folder = "" if page.file.src_uri in ROOT_PAGES.values() else "docs"

    def relinked(link: re.Match[str]) -> str:
        text, path, anchor = link.groups("")
        path = posixpath.normpath(posixpath.join(folder, path))
        if path in ROOT_PAGES or path.startswith("docs/"):
            return f"[{text}]({ROOT_PAGES.get(path, path.removeprefix('docs/'))}{anchor})"
        return text if (ROOT / path).exists() else link[0]

    return re.sub(r"\[([^\]]*)\]\(([\w./-]+)(#[\w-]+)?\)", relinked, markdown)


def on_post_build(config: Any) -> None:
    public = {
        f"{module.__name__}.{name}"
        for module in (jaxops, jaxops.nn, jaxops.testing)
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    }
    if missing := public - set(config.plugins["mkdocstrings"].handlers.inventory):
        raise PluginError(f"the reference lacks {', '.join(sorted(missing))}")
