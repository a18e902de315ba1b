"""Every example in the docstrings and the manual runs."""

import doctest
import re

import huggingface_hub
import jax
import jax.numpy as jnp
import pytest
from support import ROOT, timm_weights

import jaxops
from docs import build_api
from jaxops._compat import has_kernels

PUBLIC = build_api.public_objects()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_example(name, tmp_path):
    if "timm" in name:
        timm_weights("resnet18")
    names = {
        "jax": jax,
        "jnp": jnp,
        "jaxops": jaxops,
        "huggingface_hub": huggingface_hub,
        "folder": tmp_path,
        "__name__": __name__,
    }
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run_in_order(page, tmp_path, monkeypatch):
    program = "\n".join(snippets(page))
    if '"interpret"' in program and not has_kernels():
        pytest.skip("this JAX is too old for the kernels")
    if "hf_hub_download" in program:
        timm_weights("resnet18")
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        exec(compile(program, str(page), "exec"), {"__name__": "__main__"})


def test_the_api_reference_is_up_to_date():
    assert build_api.PAGE.read_text(encoding="utf-8") == build_api.render(), (
        "python -m docs.build_api"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
