"""MkDocs hooks: bring in the pages at the repository's root."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
ROOT_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}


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
