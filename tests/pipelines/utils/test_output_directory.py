"""Overwrite protection and atomic renames."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

from lpsearch.blocks import InputError
from lpsearch.pipelines.data.archives import extract_archive
from lpsearch.pipelines.inference.video import open_video_writer, read_frames
from lpsearch.pipelines.utils import filesystem
from lpsearch.pipelines.utils.output_directory import (
    MANIFEST_NAME,
    find_generated_files,
    open_output_directory,
)
from lpsearch.pipelines.utils.serialization import compute_digest


def write_outputs(directory, names, content):
    def write_output(name):
        with writer.write_file(directory / name) as temporary_path:
            temporary_path.write_text(content)

    with open_output_directory(directory, names) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(write_output, names))


def test_outputs_are_recognized_after_copying_and_clearing_the_cache(tmp_path, monkeypatch):
    names = [f"{number % 3}/猫 {number}.jpg" for number in range(100)]
    write_outputs(tmp_path / "out", names, "first")
    monkeypatch.setenv("LPSEARCH_CACHE", str(tmp_path / "empty-cache"))
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copyfile)
    write_outputs(copy, names, "second")
    assert {(copy / name).read_text() for name in names} == {"second"}


def test_edit_with_the_same_size_and_modification_time_is_detected(tmp_path):
    write_outputs(tmp_path, ["a", "b"], "first")
    stat = (tmp_path / "b").stat()
    (tmp_path / "b").write_text("edits")
    os.utime(tmp_path / "b", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    (tmp_path / "photo").write_text("first")
    with pytest.raises(InputError, match="b would be overwritten"):
        write_outputs(tmp_path, ["a", "b"], "second")
    assert [(tmp_path / name).read_text() for name in "ab"] == ["first", "edits"]
    assert find_generated_files(tmp_path.iterdir()) == {tmp_path / "a"}


def test_file_created_during_the_run_is_not_overwritten(tmp_path):
    with open_output_directory(tmp_path, ["a"]) as writer:
        (tmp_path / "a").write_text("user")
        with (
            pytest.raises(InputError, match="overwritten"),
            writer.write_file(tmp_path / "a") as path,
        ):
            path.write_text("output")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user"]


@pytest.mark.parametrize("is_renamed", [False, True])
def test_interruption_at_the_rename_does_not_block_the_next_run(tmp_path, monkeypatch, is_renamed):
    def interrupt_rename(source, destination):
        if is_renamed:
            source.replace(destination)
        with (tmp_path / MANIFEST_NAME).open("a") as manifest:
            manifest.write('\n{"name": "incomplete')
        raise SystemExit

    write_outputs(tmp_path, ["a"], "first")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(filesystem, "replace_with_retry", interrupt_rename)
        write_outputs(tmp_path, ["a"], "second")
    write_outputs(tmp_path, ["a"], "third")
    assert find_generated_files([tmp_path / "a"]) == {tmp_path / "a"}


def test_output_recorded_in_the_cache_by_format_1_is_replaced(tmp_path):
    (path := tmp_path / "day" / "a.jpg").parent.mkdir()
    path.write_text("first")
    stamp = compute_digest([b"day/a.jpg", 5, path.stat().st_mtime_ns])
    record_name = f"{compute_digest(os.fsencode(tmp_path.resolve()))}.json"
    record = f'{{"format_version": 1, "stamps": ["{stamp}"]}}'
    (filesystem.get_cache_directory("written") / record_name).write_text(record)
    write_outputs(tmp_path, ["day/a.jpg"], "second")
    assert path.read_text() == "second"


@pytest.fixture
def rename_errors(monkeypatch):
    """The errors that the next renames raise, as on Windows while a reader has the file open."""
    errors, replace = [PermissionError()] * 3, Path.replace

    def replace_or_fail(source, destination):
        if errors:
            raise errors.pop()
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    return errors


def test_atomic_write_retries_the_rename(tmp_path, rename_errors):
    with filesystem.atomic_write(tmp_path / "a") as temporary_path:
        temporary_path.write_text("new")
    assert ((tmp_path / "a").read_text(), rename_errors) == ("new", [])


def test_persistent_permission_error_is_raised(tmp_path, rename_errors, monkeypatch):
    rename_errors *= 100
    monkeypatch.setattr(filesystem.time, "sleep", (delays_s := []).append)
    with pytest.raises(PermissionError), filesystem.atomic_write(tmp_path / "a") as temporary_path:
        temporary_path.write_text("new")
    assert 2 < sum(delays_s) < 10
    assert not list(tmp_path.iterdir())


def test_archive_extraction_retries_the_rename(tmp_path, rename_errors):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "new")
    assert ((extract_archive(tmp_path / "a.zip") / "a.txt").read_text(), rename_errors) == (
        "new",
        [],
    )


def test_video_writer_retries_the_rename(tmp_path, rename_errors):
    frame, source = np.zeros((32, 32, 3), np.uint8), tmp_path / "source.avi"
    source_writer = cv2.VideoWriter(str(source), cv2.VideoWriter.fourcc(*"FFV1"), 12, (32, 32))
    source_writer.write(frame)
    source_writer.release()
    with open_video_writer(tmp_path / "a.mp4", source_video=source) as write_frame:
        write_frame(frame)
    assert (len(list(read_frames(tmp_path / "a.mp4"))), rename_errors) == (1, [])
