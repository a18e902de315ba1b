"""Every example in the docstrings and the manual runs, and every link leads somewhere."""

import doctest
import inspect
import re
import runpy
import typing

import huggingface_hub
import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._core.compat import has_kernels
from tests.support.basics import ROOT, timm_weights

pytestmark = pytest.mark.usefixtures("quick_compiles")

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXPORTED = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxops, jaxops.nn, jaxops.testing)
    for name in module.__all__
}
# Modules and type aliases have no example.
PUBLIC = {
    name: value
    for name, value in EXPORTED.items()
    if callable(value) and not typing.get_origin(value) and value is not str
}


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def skip_what_cannot_run_here(program):
    if '"interpret"' in program and not has_kernels():
        pytest.skip("this JAX is too old for the kernels")
    if "timm/" in program:
        timm_weights("resnet18")


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_example(name, tmp_path):
    names = {
        "jax": jax,
        "jnp": jnp,
        "jaxops": jaxops,
        "huggingface_hub": huggingface_hub,
        "folder": tmp_path,
        "__name__": __name__,
    }
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    skip_what_cannot_run_here("".join(step.source for step in example.examples))
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run_in_order(page, tmp_path, monkeypatch):
    program = "\n".join(snippets(page))
    skip_what_cannot_run_here(program)
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        exec(compile(program, str(page), "exec"), {"__name__": "__main__"})


def test_the_reference_is_current_and_has_every_public_name():
    pages = runpy.run_path(ROOT / "docs/make_reference.py")["pages"]()
    stale = [file for file in pages if (ROOT / "docs" / file).read_text("utf-8") != pages[file]]
    assert not stale, "run `make reference`"
    prefixes = {"reference.md": "jaxops.", "reference_nn.md": "jaxops.nn."}
    described = {
        prefix + name
        for file, prefix in prefixes.items()
        for name in re.findall(r"^### `(.*)`\n\n[^#]", pages[file], re.M)
    }
    assert described == {name for name, value in EXPORTED.items() if not inspect.ismodule(value)}


def test_the_site_lists_every_page():
    listed = re.findall(r"(\w+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.M)
    from_the_root = {"index.md", "changelog.md", "contributing.md"}
    assert set(listed) - from_the_root == {page.name for page in (ROOT / "docs").glob("*.md")}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert not list(broken_links(page))


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    links = "[a](#the-vmap-rule) [b](page.md#the-vmap-rule) [c](#gone) [d](page.md#code) [e](no.md)"
    page.write_text(f"## The `vmap` rule?\n```sh\n# code\n```\n{links}")
    assert list(broken_links(page)) == ["#gone", "page.md#code", "no.md#"]
