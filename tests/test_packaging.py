"""Installing jaxops as a user would, and using it from another folder."""

import re
import shutil
import subprocess
import zipfile

import pytest
from support import ROOT, run_python

from jaxops._compat import has_kernels


@pytest.fixture
def checkout(tmp_path):
    """A git repository with the sources as they are now, committed or not."""
    folder = tmp_path / "checkout"
    for package in ("jaxops", "custom_kernels", "examples"):
        shutil.copytree(
            ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.com commit -m test",
    ):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_from_another_folder(checkout, tmp_path, source):
    requirement = f"git+{checkout.as_uri()}"
    if source == "wheel":
        run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("*.whl")
        assert {"jaxops/py.typed", "custom_kernels/mosaic/block.py"} <= set(
            zipfile.ZipFile(requirement).namelist()
        )
    # With its dependencies, a dry run shows that the JAX that is there would stay.
    plan = run_python("-m", "pip", "install", "--dry-run", requirement, PYTHONPATH="")
    assert not re.search(r"Would install.*\bjax(lib)?-\d", plan)
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--target", site, requirement, PYTHONPATH="")
    readme_program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    output = run_python(
        "-c", f"{readme_program}\nprint(jaxops.__file__)", cwd=tmp_path, PYTHONPATH=str(site)
    )
    *_, accuracy, location = output.splitlines()
    assert float(accuracy.split()[-1]) > 0.9 and location.startswith(str(site))


def test_the_notebook_runs(checkout, tmp_path, monkeypatch):
    # Imported here, so that the other tests can be collected without Jupyter.
    import nbclient
    import nbformat

    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site))
    notebook = nbformat.read(checkout / "examples" / "colab.ipynb", as_version=4)
    # Only jaxops itself is installed afresh; the other packages are the test environment's.
    install = notebook.cells[2]
    install.source = install.source.replace("scikit-learn matplotlib", f"--no-deps --target {site}")
    nbclient.NotebookClient(
        notebook, resources={"metadata": {"path": checkout / "examples"}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert (site / "jaxops").is_dir()
    assert [float(a) > 0.95 for a in re.findall(r"test accuracy: (.*)", text)] == [True, True]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    errors = [float(error) for error in re.findall(r"error (\S+), xla", text)]
    assert len(errors) == 3 * has_kernels() and all(error < 1e-3 for error in errors)
