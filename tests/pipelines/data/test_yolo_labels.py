"""YOLO trailing values, class name files, and images without a label file."""

import random

import pytest

from lpsearch.blocks.errors import InputError
from lpsearch.pipelines import load_dataset

from ...support.dataset_writers import (
    CLASSES,
    get_expected_boxes,
    get_loaded_boxes,
    make_labeled_images,
    write_file,
    write_yolo,
)


def create_random_images(seed=0):
    generator, images = random.Random(seed), make_labeled_images()
    for image in images:
        corners = [(generator.randint(0, 44), generator.randint(0, 30)) for _ in CLASSES]
        image.boxes = [
            (name, x, y, x + generator.randint(6, 20), y + generator.randint(6, 18))
            for name, (x, y) in zip(CLASSES, corners, strict=True)
        ]
    return images


def write_lines(root, images, shape, templates):
    """Write each box as `shape`, with the images using the line `templates` in rotation."""
    write_yolo(root, images)
    for index, image in enumerate(images):
        lines = []
        for name, *corners in image.boxes:
            x1, y1, x2, y2 = (v / side for v, side in zip(corners, (64, 48) * 2, strict=True))
            x, y = (x1 + x2) / 2, (y1 + y2) / 2
            box = [x, y, x2 - x1, y2 - y1]
            values = {
                "box": box,
                "triangle": [x1, y1, x2, y1, x, y2],
                "oriented": [x, y1, x2, y, x, y2, x1, y],
                "rectangle": [x1, y1, x2, y1, x2, y2, x1, y2],
                "1 keypoint": [*box, x, y, 2],
                "2 keypoints": [*box, x, y, 1, 0, 0, 0],
                "4 keypoints": [*box, *[x, y, 2] * 4],
                "scored keypoints": [*box, *[x1, y, 0.99, x, y2, 0.31] * 4],
            }[shape]
            text = templates[index % len(templates)].format(" ".join(map(str, values)))
            lines.append(f"{CLASSES.index(name)} {text}\n")
        write_file(root / "labels" / image.split / f"{image.stem}.txt", "".join(lines))
    return root


@pytest.mark.parametrize("shape", ["box", "triangle", "oriented", "4 keypoints"])
@pytest.mark.parametrize(
    "templates",
    [
        ["{} 0.87"],
        ["{} 3.0"],
        ["{} 0.87 1"],
        ["{} 0.87 0"],
        ["{} 1 0.87"],
        ["{} 0.6 1", "{} 0.87 12.0", "{} 0.9"],
        ["{} 7 0.87", "{}"],
    ],
    ids=str,
)
def test_trailing_confidence_and_track_id_are_ignored(shape, templates, tmp_path):
    images = create_random_images()
    dataset = load_dataset(write_lines(tmp_path, images, shape, templates))
    assert (get_loaded_boxes(dataset), dataset.problems) == (get_expected_boxes(images), ())


@pytest.mark.parametrize("shape", ["1 keypoint", "2 keypoints", "4 keypoints", "scored keypoints"])
def test_keypoints_are_recognized_without_kpt_shape(shape, tmp_path):
    images = create_random_images()
    assert get_loaded_boxes(
        load_dataset(write_lines(tmp_path, images, shape, ["{}"]))
    ) == get_expected_boxes(images)


@pytest.mark.parametrize("shape", ["triangle", "rectangle"])
@pytest.mark.parametrize("border_count", [1, 4, 11])
def test_polygons_ending_on_the_image_border_keep_all_vertices(shape, border_count, tmp_path):
    images = create_random_images(border_count)
    for image in images[:border_count]:
        image.boxes = [(*box[:4], 48) for box in image.boxes]
    assert get_loaded_boxes(
        load_dataset(write_lines(tmp_path, images, shape, ["{}"]))
    ) == get_expected_boxes(images)


@pytest.mark.parametrize("shape", ["box", "oriented"])
@pytest.mark.parametrize("template", ["0.87 {}", "0.87 {} 5"])
def test_leading_confidence_is_rejected(shape, template, tmp_path):
    with pytest.raises(InputError, match="confidence appears to precede"):
        load_dataset(write_lines(tmp_path, create_random_images(), shape, [template]))


@pytest.mark.parametrize("name", ["labels/val/classes.txt", "labels/classes.txt", "obj.names"])
def test_names_file_must_agree_with_yaml(name, tmp_path):
    file = write_yolo(tmp_path, make_labeled_images()) / name
    write_file(tmp_path / "coco.names", "person\nbicycle\n")
    for text in ("bus", "Bus\ncar\nvan\n\n\n", "bus\n\ncar\n\n", "0: bus\n1: car"):
        write_file(file, text)
        assert get_loaded_boxes(load_dataset(tmp_path)) == get_expected_boxes(make_labeled_images())
    write_file(file, "car\nbus\n")
    with pytest.raises(InputError, match=rf"'car' in .*{file.name}, but 'bus' in .*data\.yaml"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("classes.txt", "bus\n\ncar\n", r"classes\.txt:2: class id 1 has a blank name"),
        ("classes.txt", "\nbus\n", r"classes\.txt:1: class id 0 has a blank name"),
        ("classes.txt", "bus\ncar\nbus\n", r"classes\.txt:3: class ids 0 and 2 repeat 'bus'"),
        ("data.yaml", "names:\n- bus\n- ''\n- car", r"data\.yaml:3: class id 1 has a blank name"),
        ("data.yaml", "names: [bus, bus]", r"data\.yaml:1: class ids 0 and 1 repeat"),
        ("data.yaml", "names:\n 0: a\n 1: b\n 1: c", r"data\.yaml:4: class id 1 is listed twice"),
    ],
)
def test_blank_or_repeated_names_are_rejected(name, text, message, tmp_path):
    (write_yolo(tmp_path, make_labeled_images()) / "data.yaml").unlink()
    write_file(tmp_path / name, text)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


def test_image_of_an_unmatched_label_file_is_not_background(tmp_path):
    images = make_labeled_images(20, 3)
    images[0].name = "harbor_east.jpg"
    directory = write_yolo(tmp_path, images) / "labels/train"
    (directory / "harbor_east.txt").rename(directory / "harbor_east copy.txt")
    for image in (*images[1:7], images[-1]):
        (tmp_path / "labels" / image.split / f"{image.stem}.txt").unlink()
    dataset = load_dataset(tmp_path)
    assert ("train", "harbor_east.jpg") not in get_loaded_boxes(dataset)
    assert (len(dataset.splits["train"]), len(dataset.splits["val"])) == (17, 3)
    assert "may belong to it): 3 images" in dataset.notes[0]


def test_image_matched_by_two_hash_prefixes_is_excluded(tmp_path):
    file = write_yolo(tmp_path, make_labeled_images(12, 3)) / "labels/train/000.txt"
    write_file(file.with_name("0a1b2c3d-000.txt"), "0 .5 .5 .2 .2")
    file.rename(file.with_name("ffffffff-000.txt"))
    assert get_loaded_boxes(load_dataset(tmp_path)) == get_expected_boxes(
        make_labeled_images(12, 3)[1:]
    )


def test_mostly_unlabeled_split_keeps_only_images_with_a_label_file(tmp_path):
    images = make_labeled_images()
    images[5].boxes = []
    write_yolo(tmp_path, images)
    for image in images[:5]:
        (tmp_path / "labels/train" / f"{image.stem}.txt").unlink()
    dataset = load_dataset(tmp_path)
    assert get_loaded_boxes(dataset) == get_expected_boxes(images[5:])
    assert "an empty label file marks a background image" in dataset.notes[0]
