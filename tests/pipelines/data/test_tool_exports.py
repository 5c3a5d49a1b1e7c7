"""Exports of LabelMe, CVAT and Label Studio, and the file names and sizes that tools write."""

import json

import pytest

from lpsearch.blocks.errors import InputError
from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.formats.registry import read_annotations
from lpsearch.pipelines.data.source import Source

from ...support.dataset_writers import (
    CLASSES,
    WRITERS,
    get_expected_boxes,
    get_loaded_boxes,
    make_image,
    make_labeled_images,
    replace_text,
    write_coco,
    write_file,
    write_labelme,
    write_voc,
    write_yolo,
)

FIRST = ("train", "000.jpg")
COCO_FILE = "annotations/instances_train2017.json"
SIZE = {"original_width": 64, "original_height": 48}
RECTANGLE = {"x": 25, "y": 25, "width": 25, "height": 50}


def test_labelme_merges_groups_and_drops_reserved_labels(tmp_path):
    labels = [("bus", 0), ("bus", 0), ("car", 0), ("bus", None), ("bus", None)]
    labels += [("__ignore__", None), ("_background_", None)]
    shapes = [
        {"label": label, "group_id": group_id, "points": [[index * 5, 2], [index * 5 + 4, 9]]}
        for index, (label, group_id) in enumerate(labels)
    ]
    write_file(
        write_labelme(tmp_path, make_labeled_images()) / "train/000.json",
        json.dumps({"shapes": shapes}),
    )
    dataset = load_dataset(tmp_path)
    assert dataset.classes == CLASSES
    assert [(box[0], box[1], box[3]) for box in get_loaded_boxes(dataset)[FIRST]] == [
        ("bus", 0, 9),
        ("car", 10, 14),
        ("bus", 15, 19),
        ("bus", 20, 24),
    ]


def test_coco_applies_cvat_rotation(tmp_path):
    bbox = "[8, 6, 16, 24]"
    replace_text(
        write_coco(tmp_path, make_labeled_images()) / COCO_FILE,
        bbox,
        bbox + ',"attributes":{"rotation":90}',
    )
    assert get_loaded_boxes(load_dataset(tmp_path))[FIRST][0] == ("bus", 4, 10, 28, 26)


@pytest.mark.parametrize("convert", [float, str, lambda value: str(float(value))])
def test_coco_integers_may_be_floats_or_strings(convert, tmp_path):
    file = write_coco(tmp_path, make_labeled_images()) / COCO_FILE
    document = json.loads(file.read_text())
    for index, annotation in enumerate(document["annotations"]):
        annotation |= {key: convert(annotation[key]) for key in ("image_id", "category_id")}
        annotation["iscrowd"] = convert(index % 2)
    write_file(file, json.dumps(document))
    dataset = load_dataset(tmp_path)
    assert (get_loaded_boxes(dataset), dataset.problems) == (
        get_expected_boxes(make_labeled_images()),
        (),
    )
    assert dataset.splits["train"][0].crowd.tolist() == [False, True]


@pytest.mark.parametrize(
    ("layout", "left"), [("coco", "left"), ("cvat", "left"), *((name, 30) for name in WRITERS)]
)
def test_image_without_a_usable_box_is_not_background(layout, left, tmp_path):
    images = make_labeled_images()
    images[0].boxes = [("bus", 30 if left == 30 else 1.75, 5, 30, 20)]
    WRITERS[layout](tmp_path, images)
    if left == "left":
        file = tmp_path / (COCO_FILE if layout == "coco" else "annotations.xml")
        replace_text(file, "1.75", "null")
    dataset = load_dataset(tmp_path)
    assert (get_loaded_boxes(dataset), len(dataset.problems)) == (get_expected_boxes(images[1:]), 1)


@pytest.mark.parametrize(
    ("meta", "expected_frames"),
    [
        ("<task><size>4</size></task>", [0, 1, 2, 3]),
        ("<job><start_frame>1</start_frame><stop_frame>4</stop_frame></job>", [1, 2, 3, 4]),
        ("<task><stop_frame>99999999999</stop_frame><frame_filter>step=2</frame_filter></task>",
         [0, 2, 4]),
    ],
)  # fmt: skip
def test_cvat_video_frames_without_boxes_are_background(meta, expected_frames, tmp_path):
    for frame in range(6):
        write_file(tmp_path / "images" / f"frame_{frame:06}.PNG", make_image(frame))
    track = '<track label="bus"><box frame="2" xtl="1" ytl="1" xbr="9" ybr="9"/></track>'
    write_file(tmp_path / "video.xml", f"<annotations><meta>{meta}</meta>{track}</annotations>")
    assert get_loaded_boxes(load_dataset(tmp_path, for_training=False)) == {
        ("train", f"frame_{frame:06}.PNG"): [("bus", 1, 1, 9, 9)] if frame == 2 else []
        for frame in expected_frames
    }


def create_task(url, values, **annotation):
    results = [{"id": "region", **SIZE, "value": value} for value in values]
    return {"data": {"img": url}, "annotations": [{"result": results, **annotation}]}


def load_tasks(root, tasks):
    for index in range(4):
        write_file(root / "images" / f"p {index}.png", make_image(index))
    write_file(root / "export.json", json.dumps(tasks))
    dataset = load_dataset(root, for_training=False)
    assert (dataset.format, dataset.problems) == ("label-studio", ())
    return {name: boxes for (_, name), boxes in get_loaded_boxes(dataset).items()}


@pytest.mark.parametrize("is_minimal", [False, True])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([RECTANGLE | {"rectanglelabels": ["bus"]}], (16, 12, 32, 36)),
        ([RECTANGLE, RECTANGLE | {"labels": ["bus"]}], (16, 12, 32, 36)),
        ([RECTANGLE | {"x": 50, "rotation": 90, "rectanglelabels": ["bus"]}], (8, 12, 32, 28)),
        ([{"points": [[25, 25], [50, 30], [30, 75]], "polygonlabels": ["bus"]}], (16, 12, 32, 36)),
        (
            [{"x": 50, "y": 50, "radiusX": 25, "radiusY": 25, "rotation": 90, "labels": ["bus"]}],
            (20, 8, 44, 40),
        ),
    ],
)
def test_label_studio_shapes_become_bounding_boxes(values, expected, is_minimal, tmp_path):
    task = create_task("p 0.png", values)
    if is_minimal:
        task = {"image": "p 0.png"} | {f"tag{i}": [v | SIZE] for i, v in enumerate(values)}
    assert load_tasks(tmp_path, [task]) == {"p 0.png": [("bus", *expected)]}


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/0a1b2c3d-p_0.png",
        "/data/local-files/?d=photos%5Cp%200.png",
        "s3://bucket/p 0.png",
        "https://example.invalid/a/p%200.png?signature=a.b",
    ],
)
def test_label_studio_uses_only_submitted_annotations(url, tmp_path):
    values = [RECTANGLE | {"rectanglelabels": ["bus"]}]
    predictions = create_task("", values)["annotations"]
    tasks = [
        create_task(url, values),
        create_task("p 1.png", []) | {"predictions": predictions},
        create_task("p 2.png", [], was_cancelled=True),
        {"data": {"img": "p 3.png"}, "annotations": [], "predictions": predictions},
    ]
    assert load_tasks(tmp_path, tasks) == {"p 0.png": [("bus", 16, 12, 32, 36)], "p 1.png": []}


@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize(
    ("label_stem", "image_stem"),
    [
        ("caf%C3%A9%20{}", "café {}"),
        ("0a1b2c3d-p{}", "p{}"),
        ("p{}", "0a1b2c3d__p{}"),
        ("0a1b2c3d__photos%5Cp{}", "p{}"),
        ("p{}.jpg", "p{}"),
        ("0a1b2c3d-img_{}", "img ({})"),
    ],
)
def test_variants_of_image_names_are_matched(layout, label_stem, image_stem, tmp_path):
    images = make_labeled_images(3, 2)
    for index, image in enumerate(images):
        image.name, image.boxes = f"{label_stem.format(index)}.jpg", [("bus", index, 0, 30, 30)]
    WRITERS[layout](tmp_path, images)
    for index, image in enumerate(images):
        file, image.name = next(tmp_path.rglob(image.name)), f"{image_stem.format(index)}.jpg"
        file.rename(file.with_name(image.name))
    dataset = load_dataset(tmp_path)
    assert (get_loaded_boxes(dataset), dataset.problems) == (get_expected_boxes(images), ())


@pytest.mark.parametrize("is_rotated", [False, True])
def test_swapped_size_is_accepted_unless_images_were_rotated(is_rotated, tmp_path):
    images = make_labeled_images()
    for image in images[3:]:
        image.boxes = image.boxes[:1]  # fits both 64x48 and 48x64
    write_voc(tmp_path, images)
    if is_rotated:
        for image in images:
            write_file(tmp_path / "JPEGImages" / image.name, image.image.rotate(90, expand=True))
        with pytest.raises(InputError, match="64x48, but its size is 48x64"):
            load_dataset(tmp_path)
    else:
        for file in tmp_path.rglob("*.xml"):
            replace_text(file, "64</width><height>48", "48</width><height>64")
        assert get_loaded_boxes(load_dataset(tmp_path)) == get_expected_boxes(images)


def test_format_1_keeps_unlabeled_images_as_background(tmp_path):
    directory = write_yolo(tmp_path, make_labeled_images()) / "labels/train"
    for index in range(5):
        (directory / f"{index:03}.txt").unlink()
    (directory / "005.txt").rename(directory / "0a1b2c3d-005.txt")
    _, annotations = read_annotations(Source(tmp_path, None, format_version=1))
    assert [len(entry.labels.boxes) for entry in annotations.entries] == [0] * 6 + [2] * 5
