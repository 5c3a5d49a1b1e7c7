"""Isolated errors are skipped and reported. Errors that would corrupt the result raise."""

from pathlib import Path

import pytest

from lpsearch.blocks.errors import InputError
from lpsearch.pipelines import load_dataset, summarize_dataset

from ...support.dataset_writers import (
    WRITERS,
    get_expected_boxes,
    get_loaded_boxes,
    make_image,
    make_labeled_images,
    replace_text,
    write_coco,
    write_cvat,
    write_file,
    write_voc,
    write_yolo,
)

each_layout = pytest.mark.parametrize("layout", WRITERS)


def get_problem_locations(dataset):
    return [(Path(problem.file).name, problem.line) for problem in dataset.problems]


@pytest.mark.parametrize(
    "line",
    ["oops", "0 0.5 0.5", "0 0.5 nan 0.1 0.1", "-1 .5 .5 .1 .1", "0.5 .5 .5 .1 .1", "0 .5 .5 0 .1",
     "0 1.5 .5 .1 .1", "0 30 20 10 10", "0 0.9 0.5 0.5 0.1 0.1"],
)  # fmt: skip
def test_invalid_yolo_line_is_skipped_and_reported(line, tmp_path):
    file = write_yolo(tmp_path, make_labeled_images()) / "labels/train/002.txt"
    write_file(file, f"{file.read_text()}\n{line}\n")
    dataset = load_dataset(tmp_path)
    assert get_loaded_boxes(dataset) == get_expected_boxes(make_labeled_images())
    assert get_problem_locations(dataset) == [("002.txt", 4)]
    assert "Skipped 1 problem" in summarize_dataset(dataset)[-1]


def test_invalid_xml_box_is_reported_with_its_line_number(tmp_path):
    file = write_voc(tmp_path, make_labeled_images()) / "Annotations/002.xml"
    replace_text(file, "<xmin>32", "<xmin>left")
    replace_text(file, "<annotation>", '\n<?xml version="1.0"?><annotation>')
    dataset = load_dataset(tmp_path)
    assert get_problem_locations(dataset) == [("002.xml", 4)]
    assert len(get_loaded_boxes(dataset)["train", "002.jpg"]) == 1


@pytest.mark.parametrize(("layout", "name"), [("yolo", "002.txt"), ("voc", "002.xml")])
@pytest.mark.parametrize("corrupt_bytes", [b"<annotation><obj", b"\xff\xd8\x80"])
def test_image_with_unreadable_labels_is_not_background(layout, name, corrupt_bytes, tmp_path):
    write_file(next(WRITERS[layout](tmp_path, make_labeled_images()).rglob(name)), corrupt_bytes)
    dataset = load_dataset(tmp_path)
    assert ("train", "002.jpg") not in get_loaded_boxes(dataset)
    assert [file for file, _ in get_problem_locations(dataset)] == [name]


@each_layout
@pytest.mark.parametrize("fault", ["truncated", "absent"])
def test_one_unreadable_image_is_skipped_and_many_raise(layout, fault, tmp_path):
    def corrupt_image(name):
        image = next(tmp_path.rglob(name))
        write_file(image, image.read_bytes()[:-200]) if fault == "truncated" else image.unlink()

    WRITERS[layout](tmp_path, make_labeled_images(20, 3))
    corrupt_image("020.jpg")
    dataset = load_dataset(tmp_path)
    assert (len(dataset.splits["val"]), len(dataset.problems)) == (2, 1)
    corrupt_image("021.jpg")
    with pytest.raises(InputError, match="2 of 3 val images cannot be used"):
        load_dataset(tmp_path)


def test_image_with_mismatched_aspect_ratio_is_skipped(tmp_path):
    write_file(
        write_voc(tmp_path, make_labeled_images()) / "JPEGImages/002.jpg", make_image(2, (40, 40))
    )
    assert "labeled at 64x48, but its size is 40x40" in load_dataset(tmp_path).problems[0].message


def test_labels_never_match_an_image_of_the_same_name_in_another_split(tmp_path):
    examples = make_labeled_images(8, 8)
    for example in examples[8:]:
        example.name, example.boxes = f"{int(example.stem) - 8:03}.jpg", [("bus", 1, 1, 9, 9)]
    for layout in ("yolo", "darknet", "coco", "labelme"):
        root = WRITERS[layout](tmp_path / layout, examples)
        next(image for image in root.rglob("000.jpg") if "val" in image.parent.name).unlink()
        dataset = load_dataset(root)
        assert get_loaded_boxes(dataset).items() <= get_expected_boxes(examples).items()
        assert len(dataset.problems) == 1


def test_missing_path_or_labels_raise(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load_dataset(tmp_path / "typo")
    write_file(tmp_path / "a.jpg", make_image(0))
    with pytest.raises(InputError, match="No labels found"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "text", "message"),
    [
        ("labels/train/*", "0 30 20 10 10", r"001\.txt:1: .* is in pixels"),
        ("labels/val/009.txt", "2 .5 .5 .1 .1", r"009\.txt:1: class id 2 is not among the 2 names"),
        ("labels/train/*", "0 .5 .5 .1 .1\ncar .5 .5 .1 .1", "8 of 22 boxes cannot be used"),
        ("labels/val/*", "", "val split has no boxes"),
        ("data.yaml", "train: images/train\nval: images/vla\nnames: [a, b]", "vla, which does not"),
        ("data.yaml", "", "should have the keys"),
        ("data.yaml", "train: labels\nval: images/val\nnames: [a, b]", "which has no images"),
        ("data.yaml", "names: [a, b", "not valid YAML"),
        ("data.yaml", "names: [[a], b]", "should be a list of names"),
    ],
)
def test_invalid_yolo_dataset_raises(pattern, text, message, tmp_path):
    for file in write_yolo(tmp_path, make_labeled_images()).glob(pattern):
        write_file(file, text)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"category_id": 7', '"category_id": 8', "category_id 8, which `categories` lacks"),
        ('"bus"', '" "', "a category has an empty name"),
        ('"id": 1,', '"id": 0,', "two images have the id 0"),
        ("[8, 6, 16, 24]", "[0.1, 0.1, 0.3, 0.5]", "coordinates are normalized"),
        ("[32, 12, 24, 24]", "[42, 30, 56, 46]", "corners were not written in place of a width"),
        ("}]}", "", "instances_train2017.json: is not"),
        ('"images"', '"other"', "instances_train2017.json: is not"),
    ],
)
def test_invalid_coco_dataset_raises(old, new, message, tmp_path):
    replace_text(
        write_coco(tmp_path, make_labeled_images()) / "annotations/instances_train2017.json",
        old,
        new,
    )
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


def test_two_yolo_configs_are_ambiguous(tmp_path):
    write_yolo(tmp_path / "a", make_labeled_images())
    write_yolo(tmp_path / "b", make_labeled_images())
    with pytest.raises(InputError, match="both dataset configs"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", "<annotations>" + "<a>" * 100_000, "nested more than 64"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>', "entities"),
        ("a.json", '{"images": [], "info": ' + "[" * 10_000_000, "nested too deeply"),
        ("a.yaml", "names: " + "[" * 600, "nested too deeply"),
        ("a.yaml", "names: [a]" + " " * 2**20, "the limit is 1,048,576"),
    ],
    ids=["deep xml", "entities", "deep json", "deep yaml", "large yaml"],
)
def test_file_beyond_a_limit_is_rejected(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_dataset(write_file(tmp_path / name, text))


def test_directory_depth_is_limited(tmp_path):
    write_cvat(tmp_path, make_labeled_images()).joinpath(*"a" * 70).mkdir(parents=True)
    with pytest.raises(InputError, match="more than 64 directories deep"):
        load_dataset(tmp_path)
