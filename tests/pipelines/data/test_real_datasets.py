"""Real datasets, exported by third-party tools."""

import numpy as np
import pytest

from lpsearch.pipelines import load_dataset

from ...support.dataset_writers import list_boxes


def list_samples(dataset):
    return sorted(
        (s for split in dataset.splits.values() for s in split), key=lambda s: s.image.name
    )


@pytest.mark.parametrize(
    ("directory", "image_count", "box_count", "problem_count"),
    [
        ("highway", 1518 + 447, 3209 + 1016, 0),
        ("bccd", 205 + 87 + 72, 4888 - 2, 2),
        ("layouts/roboflow-yolo", 40, 40, 0),
        ("layouts/roboflow-coco", 40, 162, 0),
        ("layouts/cvat-voc-and-yolo", 40, 192, 0),
        ("layouts/cvat-voc-and-yolo/Annotations", 40, 192, 0),
        ("layouts/labelimg-voc", 40, 67, 0),
        ("layouts/darknet", 10, 35, 1),
        ("layouts/voc100", 100, 273, 0),
    ],
)
def test_image_box_and_problem_counts(
    shared_data, directory, image_count, box_count, problem_count
):
    dataset = load_dataset(shared_data / directory)
    samples = list_samples(dataset)
    assert (len(samples), sum(len(sample.boxes) for sample in samples)) == (image_count, box_count)
    assert len(dataset.problems) == problem_count


def test_letterboxed_images_are_not_near_duplicates(shared_data):
    assert load_dataset(shared_data / "highway").notes == ()


@pytest.mark.parametrize(
    "directory",
    ["coco_format_v1", "coco_format_v2/instances_v2.json", "cvat_format", "imagenet_format",
     "labelme_format", "yolo_format"],
)  # fmt: skip
def test_voc100_has_the_same_boxes_in_every_format(shared_data, directory):
    root = shared_data / "layouts" / "voc100"
    voc, other = (
        load_dataset(root / "gts" / name, images=root / "images")
        for name in ("pascalvoc_format", directory)
    )
    assert sum(sample.difficult.sum() for sample in list_samples(voc)) == 38
    for voc_sample, other_sample in zip(list_samples(voc), list_samples(other), strict=True):
        expected, actual = (
            sorted(list_boxes(voc, voc_sample)),
            sorted(list_boxes(other, other_sample)),
        )
        assert [box[0] for box in actual] == [box[0] for box in expected]
        np.testing.assert_allclose([b[1:] for b in actual], [b[1:] for b in expected], atol=0.01)
