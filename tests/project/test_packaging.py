"""Installing jaxops as a user would, and using it from another folder."""

import re
import subprocess
import zipfile

import pytest

from tests.support.basics import ROOT, run_python
from tests.support.checkout import copy_sources


@pytest.mark.slow
def test_a_wheel_built_from_git_trains_in_another_folder(tmp_path):
    checkout = copy_sources(tmp_path / "checkout")
    for command in ("init", "add .", "-c user.name=test -c user.email=t@example.com commit -m t"):
        subprocess.run(["git", *command.split()], cwd=checkout, check=True, capture_output=True)
    run_python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, f"git+{checkout.as_uri()}")
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"jaxops/py.typed", "jaxops/_kernels/mosaic/block.py"} <= set(names)
    # With its dependencies, a dry run shows that the JAX that is there would stay.
    plan = run_python("-m", "pip", "install", "--dry-run", wheel, PYTHONPATH="")
    assert not re.search(r"Would install.*\bjax(lib)?-\d", plan)
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--target", site, wheel, PYTHONPATH="")
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)
    (first_program,) = (program for program in programs if '"accuracy"' in program)
    output = run_python(
        "-c", f"{first_program}\nprint(jaxops.__file__)", cwd=tmp_path, PYTHONPATH=str(site)
    )
    *_, accuracy, location = output.splitlines()
    assert float(accuracy.split()[-1]) > 0.9 and location.startswith(str(site))
