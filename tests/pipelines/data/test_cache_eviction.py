import os
import subprocess
import sys

import pytest

from lpsearch.blocks import InputError
from lpsearch.pipelines.data.cache_eviction import USERS_DIRECTORY, lock_cache_entry

CACHE_USER_SCRIPT = """
import sys
from pathlib import Path
from lpsearch.pipelines.data.cache_eviction import lock_cache_entry

for directory in map(Path, sys.argv[1:]):
    with lock_cache_entry(directory):
        (directory / "train-64.rgb").write_bytes(bytes(1000))
print(flush=True)
input()
"""


def start_cache_user(*directories):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", CACHE_USER_SCRIPT, *directories], **pipes
    )
    assert process.stdout.readline()
    return process


def test_least_recently_used_entry_is_evicted_unless_in_use(tmp_path, monkeypatch):
    names = "in-use", "old", "recent"
    with start_cache_user(tmp_path / names[0]) as running:
        with start_cache_user(tmp_path / names[1], tmp_path / names[2]) as killed:
            killed.kill()
        for mtime, name in enumerate(names):
            os.utime(tmp_path / name / USERS_DIRECTORY, (mtime, mtime))
        monkeypatch.setenv("LPSEARCH_CACHE_GB", str(1500 / 1e9))
        with lock_cache_entry(tmp_path / "new"):
            running.kill()
    assert [name for name in names if (tmp_path / name).exists()] == ["in-use", "recent"]


def test_stale_temporary_file_is_removed(tmp_path):
    (tmp_path / "dataset").mkdir()
    (temporary_path := tmp_path / "dataset" / ".train-64.rgb.0123abcd.draft").touch()
    with lock_cache_entry(tmp_path / "dataset"):
        assert not temporary_path.exists()


def test_non_numeric_cache_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("LPSEARCH_CACHE_GB", "lots")
    with (
        pytest.raises(InputError, match="LPSEARCH_CACHE_GB"),
        lock_cache_entry(tmp_path / "dataset"),
    ):
        pass
