"""A save clears the drafts of dead saves, and never a running one's."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxops
from jaxops._core.drafts import replacing
from tests.support.basics import python_process

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such locks")


def age(folder, hours):
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (then := time.time() - 3600 * hours, then))


def test_another_process_keeps_its_draft_until_it_is_killed(tmp_path):
    script = f"""
import pathlib, time
from jaxops._core.drafts import replacing
with replacing(pathlib.Path({str(tmp_path)!r}, "run")) as draft:
    draft.write_text("half")
    print(flush=True)
    time.sleep(600)
"""
    with python_process("-c", script) as process:
        try:
            process.stdout.readline()
            (draft,) = tmp_path.iterdir()
            age(draft, 1000)
            jaxops.save(tmp_path / "run", 1)
            assert (draft / "draft").read_text() == "half"
        finally:
            process.kill()
    jaxops.save(tmp_path / "other", 1)
    assert sorted(os.listdir(tmp_path)) == ["other", "run"]


def test_threads_keep_their_drafts(tmp_path):
    def write(i):
        with replacing(tmp_path / str(i % 3)) as draft:
            draft.write_text("whole")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(300)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"] * 3


@pytest.mark.parametrize("files", [["run"], ["lock.elsewhere", "draft"]])
def test_a_draft_with_no_lock_of_this_machine_stays_for_a_day(tmp_path, files):
    (draft := tmp_path / ".jaxops-draft.abc").mkdir()
    for name in files:
        (draft / name).touch()
    for hours, stays in [(23, True), (25, False)]:
        age(draft, hours)
        jaxops.save(tmp_path / "run", 1)
        assert draft.exists() == stays


def test_a_link_with_a_drafts_name_is_not_followed(tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "notes").touch()
    (link := tmp_path / ".jaxops-draft.abc").symlink_to(mine)
    age(mine, 100)
    os.utime(link, (0, 0), follow_symlinks=False)
    jaxops.save(tmp_path / "run", 1)
    assert (mine / "notes").exists()
