"""Zip archives, and the download of Pascal VOC 2007."""

import hashlib
import shutil
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lpsearch.blocks.errors import InputError
from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data import limits

from ...support.dataset_writers import (
    get_expected_boxes,
    get_loaded_boxes,
    make_labeled_images,
    write_file,
    write_voc,
    write_yolo,
)


def create_archive(directory, archive_format="zip"):
    return Path(
        shutil.make_archive(str(directory), archive_format, directory.parent, directory.name)
    )


def test_zip_loads_like_its_directory_and_is_extracted_again_after_a_change(tmp_path):
    root = write_yolo(tmp_path / "test", make_labeled_images())
    dataset = load_dataset(create_archive(root))
    assert (dataset.name, dataset.fingerprint) == ("test", load_dataset(root).fingerprint)
    write_file(root / "labels/train/000.txt", "")
    assert get_loaded_boxes(load_dataset(create_archive(root)))["train", "000.jpg"] == []


def test_zip_member_names_may_use_backslashes(tmp_path):
    root = write_yolo(tmp_path / "dataset", make_labeled_images())
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for file in root.rglob("*.*"):
            archive.writestr("\\".join(file.relative_to(root).parts), file.read_bytes())
    assert get_loaded_boxes(load_dataset(tmp_path / "a.zip")) == get_expected_boxes(
        make_labeled_images()
    )


@pytest.mark.parametrize("name", ["../../../out.txt", "..\\..\\..\\out.txt", "{}/out.txt"])
def test_zip_member_outside_the_root_is_rejected(name, tmp_path, monkeypatch):
    monkeypatch.setenv("LPSEARCH_CACHE", str(tmp_path / "cache"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name.format(tmp_path), "out")
    with pytest.raises(InputError, match="outside its root directory"):
        load_dataset(tmp_path / "a.zip")
    assert not list(tmp_path.rglob("out.txt"))


def test_oversized_and_corrupt_zips_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ZIP_RATIO_FLOOR_BYTES", 2**20)
    archive = create_archive(write_file(tmp_path / "dataset" / "a.txt", bytes(2**21)).parent)
    with pytest.raises(InputError, match="100 times the zip's size"):
        load_dataset(archive)
    with pytest.raises(InputError, match="cannot be extracted"):
        load_dataset(write_file(archive, archive.read_bytes()[:100]))


def test_voc2007_is_downloaded_once(tmp_path, monkeypatch):
    from torchvision.datasets.voc import DATASET_YEAR_DICT

    monkeypatch.setenv("LPSEARCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    examples = make_labeled_images(4, 2, 2)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        for key, subset in (("2007", examples[:6]), ("2007-test", examples[6:])):
            root = write_voc(tmp_path / key / "VOCdevkit/VOC2007", subset)
            if key == "2007":
                write_file(root / "ImageSets/Main/trainval.txt", "\n".join(s.stem for s in subset))
            archive = create_archive(root.parent, "tar")
            url = f"http://127.0.0.1:{server.server_port}/{key}/{archive.name}"
            md5 = hashlib.md5(archive.read_bytes()).hexdigest()
            monkeypatch.setitem(
                DATASET_YEAR_DICT, key, DATASET_YEAR_DICT[key] | {"url": url, "md5": md5}
            )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            assert get_loaded_boxes(load_dataset("voc2007")) == get_expected_boxes(examples)
        finally:
            server.shutdown()
    dataset = load_dataset("voc2007", classes=["car"])
    assert (dataset.name, dataset.classes) == ("voc2007", ("car",))
