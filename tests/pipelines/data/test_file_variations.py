"""Common variations in file encodings, names and metadata do not change the result."""

import os
import shutil
import unicodedata

import pytest
from PIL import ExifTags, Image

from lpsearch.pipelines import load_dataset

from ...support.dataset_writers import (
    WRITERS,
    get_expected_boxes,
    get_loaded_boxes,
    make_image,
    make_labeled_images,
    replace_text,
    write_file,
    write_voc,
    write_yolo,
)

each_layout = pytest.mark.parametrize("layout", WRITERS)
requires_symlinks = pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")


@each_layout
def test_bom_crlf_and_system_files_are_ignored(layout, tmp_path):
    root = WRITERS[layout](tmp_path, make_labeled_images())
    for file in [file for file in root.rglob("*") if file.is_file()]:
        if file.suffix != ".jpg":
            write_file(file, "\ufeff" + file.read_text().replace("\n", "\r\n\r\n"))
        write_file(root / "__MACOSX" / file.relative_to(root), b"\0\5\26\7")
        write_file(file.with_name(f"._{file.name}"), b"\0\5\26\7")
        write_file(file.with_name(".DS_Store"), b"\0")
    write_file(root / "README.txt", "2 classes, 11 images")
    dataset = load_dataset(root)
    assert (get_loaded_boxes(dataset), dataset.problems, dataset.notes) == (
        get_expected_boxes(make_labeled_images()),
        (),
        (),
    )


@each_layout
def test_names_match_despite_spaces_accents_dots_and_case(layout, tmp_path):
    examples = make_labeled_images()
    examples[0].name, examples[1].name = "café au lait v1.2.jpg", "img [1].jpg"
    root = WRITERS[layout](tmp_path / "mes données", examples)
    for example in examples[:2]:  # as a Mac and a camera would name them
        image = next(file for file in root.rglob("*.jpg") if file.stem == example.stem)
        example.name = unicodedata.normalize("NFD", example.stem) + ".JPG"
        image.rename(image.with_name(example.name))
    assert get_loaded_boxes(load_dataset(root)) == get_expected_boxes(examples)


@each_layout
def test_boxes_partly_outside_the_image_are_clipped(layout, tmp_path):
    examples = make_labeled_images()
    examples[0].boxes = [("bus", -1.5, 10.25, 65, 49)]
    dataset = load_dataset(WRITERS[layout](tmp_path, examples))
    assert get_loaded_boxes(dataset)["train", "000.jpg"] == [("bus", 0, 10.25, 64, 48)]


def test_image_paths_may_use_backslashes(tmp_path):
    root = WRITERS["cvat"](tmp_path, make_labeled_images())
    replace_text(root / "annotations.xml", 'name="', 'name="C:\\Users\\me\\photos\\')
    assert get_loaded_boxes(load_dataset(root)) == get_expected_boxes(make_labeled_images())


@each_layout
@pytest.mark.parametrize("orientation", [3, 6])
def test_labels_refer_to_the_upright_image(layout, orientation, tmp_path):
    image = next(WRITERS[layout](tmp_path, make_labeled_images()).rglob("000.jpg"))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    make_image(0).rotate({3: 180, 6: 90}[orientation], expand=True).save(image, exif=exif)
    assert get_loaded_boxes(load_dataset(tmp_path)) == get_expected_boxes(make_labeled_images())


@pytest.mark.parametrize(
    ("orientation", "upright"),
    [(5, (6, 8, 30, 24)), (6, (18, 8, 42, 24)), (7, (18, 40, 42, 56)), (8, (6, 40, 30, 56))],
)
def test_boxes_from_a_tool_that_ignored_exif_are_rotated(orientation, upright, tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    make_image(0).save(write_voc(tmp_path, make_labeled_images()) / "JPEGImages/000.jpg", exif=exif)
    assert get_loaded_boxes(load_dataset(tmp_path))["train", "000.jpg"][0] == ("bus", *upright)


def test_boxes_are_scaled_to_a_resized_image(tmp_path):
    write_file(
        write_voc(tmp_path, make_labeled_images()) / "JPEGImages/000.jpg", make_image(0, (32, 24))
    )
    assert get_loaded_boxes(load_dataset(tmp_path))["train", "000.jpg"][0] == ("bus", 4, 3, 12, 15)


@requires_symlinks
def test_symlinks_are_followed_except_in_cycles(tmp_path):
    root = write_yolo(tmp_path / "dataset", make_labeled_images())
    for inside, outside in (("images/train", "a"), ("images/val/008.jpg", "blob")):
        (root / inside).symlink_to((root / inside).rename(tmp_path / outside))
    (root / "labels" / "again").symlink_to(root)
    assert get_loaded_boxes(load_dataset(root)) == get_expected_boxes(make_labeled_images())


def test_loading_is_read_only_and_fingerprint_is_independent_of_location(tmp_path):
    def read_mtimes():
        return {path: path.stat().st_mtime_ns for path in root.rglob("*")}

    root = write_yolo(tmp_path / "dataset", make_labeled_images(10, 0))
    before, fingerprint = read_mtimes(), load_dataset(root).fingerprint
    assert read_mtimes() == before
    assert load_dataset(shutil.move(root, tmp_path / "test")).fingerprint == fingerprint


def test_fingerprint_changes_after_an_edit_that_preserves_size_and_mtime(tmp_path):
    examples = make_labeled_images()
    examples[0].name = "000.bmp"
    image = write_yolo(tmp_path, examples) / "images/train/000.bmp"
    fingerprints = [load_dataset(tmp_path).fingerprint, load_dataset(tmp_path).fingerprint]
    replace_text(tmp_path / "labels/train/001.txt", "0 0.25", "1 0.25")
    fingerprints.append(load_dataset(tmp_path).fingerprint)
    before = image.stat()
    write_file(image, make_image(99))
    if os.name != "nt":  # Windows has no ctime
        os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    fingerprints.append(load_dataset(tmp_path).fingerprint)
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3
