"""Several datasets are merged by class name, each with its own splits."""

import pytest
from PIL import ImageOps

from lpsearch.pipelines import DataChoice, load_dataset
from lpsearch.pipelines.data.membership import compute_membership

from ...support.dataset_writers import (
    LabeledImage,
    get_expected_boxes,
    get_loaded_boxes,
    make_image,
    make_labeled_images,
    write_voc,
    write_yolo,
)


def make_unsplit_examples(first_seed, count, boxes):
    return [
        LabeledImage(f"b{seed}.jpg", make_image(seed), boxes)
        for seed in range(first_seed, first_seed + count)
    ]


def write_unsplit_voc(root, examples):
    write_voc(root, examples).joinpath("ImageSets/Main/train.txt").unlink()
    return root


@pytest.mark.parametrize("spelling", ["car", "Car"])
def test_classes_merge_by_name_and_each_dataset_keeps_its_split(spelling, tmp_path):
    first = write_yolo(tmp_path / "first", make_labeled_images())
    boxes = [("ant", 1, 1, 9, 9), (spelling, 20, 20, 40, 40)]
    second = write_unsplit_voc(tmp_path / "second", make_unsplit_examples(100, 30, boxes))
    merged = DataChoice((str(first), str(second))).load()
    assert (merged.name, merged.classes) == ("first+second", ("bus", "car", "ant"))
    expected_boxes = [boxes[0], ("car", 20, 20, 40, 40)]
    assert get_loaded_boxes(merged) == get_expected_boxes(make_labeled_images()) | dict.fromkeys(
        get_loaded_boxes(load_dataset(second)), expected_boxes
    )


def test_classes_option_applies_to_the_union(tmp_path):
    first = write_yolo(tmp_path / "first", make_labeled_images())
    second = write_unsplit_voc(
        tmp_path / "second", make_unsplit_examples(100, 10, [("ant", 1, 1, 9, 9)])
    )
    assert load_dataset([first, second], classes=["ant", "bus"]).classes == ("ant", "bus")


def test_repeated_path_counts_once(tmp_path):
    write_yolo(tmp_path, make_labeled_images())
    assert load_dataset([tmp_path, tmp_path]).fingerprint == load_dataset(tmp_path).fingerprint


def test_image_in_both_datasets_gets_the_boxes_of_both(tmp_path):
    other = [
        LabeledImage(s.name, s.image, [("ant", 1, 1, 9, 9), s.boxes[0]], s.split)
        for s in make_labeled_images()
    ]
    merged = load_dataset(
        [write_yolo(tmp_path / "a", make_labeled_images()), write_voc(tmp_path / "b", other)]
    )
    expected = {
        key: [*boxes, ("ant", 1, 1, 9, 9)]
        for key, boxes in get_expected_boxes(make_labeled_images()).items()
    }
    assert get_loaded_boxes(merged) == expected


def test_held_out_images_of_one_dataset_are_removed_from_train_of_another(tmp_path):
    examples = make_unsplit_examples(100, 30, [("bus", 1, 1, 9, 9)])
    examples[0].image, examples[1].image = make_image(8), ImageOps.mirror(make_image(9))
    paths = [
        write_yolo(tmp_path / "a", make_labeled_images()),
        write_unsplit_voc(tmp_path / "b", examples),
    ]
    merged = get_loaded_boxes(load_dataset(paths))
    assert not {("train", "b100.jpg"), ("train", "b101.jpg")} & merged.keys()
    assert {("val", "008.jpg"), ("val", "009.jpg")} <= merged.keys()


def test_image_in_different_splits_of_two_datasets_gets_the_boxes_of_both(tmp_path):
    examples = make_labeled_images()
    other = make_unsplit_examples(100, 10, [("ant", 1, 1, 9, 9)])
    other[0].image, other[-1].split = examples[8].image, "val"
    paths = [write_yolo(tmp_path / "a", examples), write_voc(tmp_path / "b", other)]
    boxes = get_loaded_boxes(load_dataset(paths))
    assert boxes["val", "008.jpg"] == [*examples[8].boxes, ("ant", 1, 1, 9, 9)]
    assert ("train", "b100.jpg") not in boxes


@pytest.mark.parametrize("has_near_duplicate", [False, True])
def test_membership_reproduces_a_merge_of_datasets_that_share_images(has_near_duplicate, tmp_path):
    unsplit = make_unsplit_examples(100, 30, [("bus", 1, 1, 9, 9)])
    for index in range(3):
        unsplit[index].image = make_image(8 + index)  # the val images of the other dataset
        if has_near_duplicate:
            unsplit[10 + index].image = ImageOps.mirror(unsplit[index].image)
    first = write_unsplit_voc(tmp_path / "a", unsplit)
    paths = [first, write_yolo(tmp_path / "b", make_labeled_images())]
    dataset = load_dataset(paths)
    resumed = load_dataset(paths, membership=compute_membership(dataset))
    assert get_loaded_boxes(resumed) == get_loaded_boxes(dataset)
    assert resumed.fingerprint == dataset.fingerprint
