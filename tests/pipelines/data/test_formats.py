"""Each annotation format and directory layout is parsed correctly."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpsearch.blocks.errors import InputError
from lpsearch.pipelines import load_dataset

from ...support.dataset_writers import (
    CLASSES,
    WRITERS,
    LabeledImage,
    format_yolo_labels,
    get_expected_boxes,
    get_loaded_boxes,
    make_image,
    make_labeled_images,
    replace_text,
    write_coco,
    write_cvat,
    write_file,
    write_labelme,
    write_voc,
    write_yolo,
)

FIRST = ("train", "000.jpg")


@st.composite
def draw_examples(draw):
    def draw_interval(side):
        quarters = st.lists(st.integers(0, 4 * side), min_size=2, max_size=2, unique=True)
        return sorted(value / 4 for value in draw(quarters.filter(lambda ends: max(ends) > 8)))

    result = []
    for index, split in enumerate(draw(st.lists(st.sampled_from(["train", "val"]), max_size=3))):
        width, height = draw(st.tuples(st.integers(16, 90), st.integers(16, 90)))
        result.append(
            LabeledImage(f"{index}.png", make_image(100 + index, (width, height)), [], split)
        )
        for name in draw(st.lists(st.sampled_from(CLASSES), max_size=4)):
            (x1, x2), (y1, y2) = draw_interval(width), draw_interval(height)
            result[-1].boxes.append((name, x1, y1, x2, y2))
    return result + make_labeled_images(1, 1)


@pytest.mark.parametrize("layout", WRITERS)
@given(examples=draw_examples())
def test_random_boxes_round_trip(layout, examples):
    with tempfile.TemporaryDirectory() as directory:
        dataset = load_dataset(WRITERS[layout](Path(directory), examples))
    assert get_loaded_boxes(dataset) == get_expected_boxes(examples)
    assert dataset.format == layout.replace("darknet", "yolo")
    assert dataset.classes == CLASSES
    assert not dataset.problems


@pytest.mark.parametrize("layout", WRITERS)
def test_images_option_locates_a_separate_image_directory(layout, tmp_path):
    root = WRITERS[layout](tmp_path / "dataset", make_labeled_images())
    for image in list(root.rglob("*.jpg")):
        write_file(tmp_path / "photos" / image.name, image.read_bytes())
        image.unlink()
    with pytest.raises(InputError, match="--images"):
        load_dataset(root)
    assert get_loaded_boxes(load_dataset(root, images=tmp_path / "photos")) == get_expected_boxes(
        make_labeled_images()
    )


@pytest.mark.parametrize("layout", ["yolo", "darknet", "coco", "labelme"])
def test_splits_may_use_the_same_file_names(layout, tmp_path):
    examples = make_labeled_images(3, 3)
    for index, example in enumerate(examples):
        example.name, example.boxes = f"{index % 3}.jpg", [("bus", index, 0, 30, 30)]
    assert get_loaded_boxes(
        load_dataset(WRITERS[layout](tmp_path, examples))
    ) == get_expected_boxes(examples)


@pytest.mark.parametrize(
    "line",
    [
        "1 0.25 0.25 0.75 0.25 0.5 0.75",  # a polygon
        "1 0.5 0.25 0.75 0.5 0.5 0.75 0.25 0.5",  # an oriented box
        "1 0.5 0.5 0.5 0.5 17",  # with a track id
        "1.0\t0.5\t0.5  0.5 5e-1 ",
        "1 0,5 0,5 0,5 0,5",
        "1, 0.5, 0.5, 0.5, 0.5",
        "1 0.5 0.5 0.5 0.5 # checked",
    ],
)
def test_yolo_line_variants_parse_to_the_same_box(line, tmp_path):
    write_file(write_yolo(tmp_path, make_labeled_images()) / "labels/train/000.txt", line)
    assert get_loaded_boxes(load_dataset(tmp_path))[FIRST] == [("car", 16, 12, 48, 36)]


def test_yolo_keypoints_are_not_parsed_as_a_polygon(tmp_path):
    replace_text(
        write_yolo(tmp_path, make_labeled_images()) / "data.yaml",
        "names",
        "kpt_shape: [2, 3]\nnames",
    )
    write_file(tmp_path / "labels/train/000.txt", "1 0.5 0.5 0.5 0.5 0.4 0.4 2 0.6 0.6 2")
    assert get_loaded_boxes(load_dataset(tmp_path))[FIRST] == [("car", 16, 12, 48, 36)]


@pytest.mark.parametrize(
    "config",
    [
        "path: /home/other/set\ntrain: images/train\nval: images/val",
        "path: ../datasets/set\ntrain: images/train\nval: images/val\ntest:",
        "path: C:\\Users\\me\\set\ntrain: images\\train\nval: .\\images\\val\\",
        "train: /content/drive/set/images/train\nval: D:/set/images/val",
        "train: ../images/train\nval: ../images/val\ntest: ../images/test",
        "train: [images/train]\nvalid: images/val",
        "",
    ],
)
def test_yolo_config_paths_from_other_computers_are_resolved(config, tmp_path):
    root = write_yolo(tmp_path / "dataset", make_labeled_images())
    file = write_file(root / "data.yaml", f"{config}\nnames:\n  0: bus\n  1: car\n")
    assert (
        get_loaded_boxes(load_dataset(root))
        == get_loaded_boxes(load_dataset(file))
        == get_expected_boxes(make_labeled_images())
    )


@pytest.mark.parametrize("uses_lists", [False, True])
def test_yolo_config_may_be_outside_the_dataset(uses_lists, tmp_path):
    root = write_yolo(tmp_path / "dataset", make_labeled_images())
    splits = "train: images/train\nval: images/val"
    if uses_lists:
        splits = "train: train.txt\nval: val.txt"
        for split in ("train", "val"):
            names = (
                f"./images/{split}/{s.name}\n" for s in make_labeled_images() if s.split == split
            )
            write_file(root / f"{split}.txt", "".join(names))
    file = write_file(tmp_path / "configs/mine.yaml", f"path: {root}\n{splits}\nnames: [bus, car]")
    assert get_loaded_boxes(load_dataset(file)) == get_expected_boxes(make_labeled_images())


def test_yolo_custom_split_directory_applies_with_images_option(tmp_path):
    root = write_yolo(tmp_path / "dataset", make_labeled_images(8, 3, 2))
    for kind in ("images", "labels"):
        (root / kind / "test").rename(root / kind / "holdout")
    replace_text(root / "data.yaml", "images/test", "images/holdout")
    images = (root / "images").rename(tmp_path / "photos")
    assert get_loaded_boxes(load_dataset(root, images=images)) == get_expected_boxes(
        make_labeled_images(8, 3, 2)
    )


def test_copied_yolo_dataset_reads_its_own_files(tmp_path):
    original = write_yolo(tmp_path / "original", make_labeled_images())
    replace_text(original / "data.yaml", "names", f"path: {original}\nnames")
    copy = shutil.copytree(original, tmp_path / "copy")
    assert load_dataset(copy).splits["val"][0].image.is_relative_to(copy)


def test_yolo_names_are_strings_and_ids_may_have_gaps(tmp_path):
    replace_text(
        write_yolo(tmp_path, make_labeled_images()) / "data.yaml",
        "[bus, car]",
        "{5: 007, 0: no, 1: 1.10}",
    )
    assert load_dataset(tmp_path).classes == ("no", "1.10", "007")


def test_labelimg_class_list_applies_per_directory(tmp_path):
    for example in make_labeled_images():
        swapped = format_yolo_labels(example).replace("0 ", "1 ", 1).replace("\n1 ", "\n0 ")
        text = swapped if example.split == "val" else format_yolo_labels(example)
        write_file(tmp_path / example.split / example.name, example.image)
        write_file(tmp_path / example.split / f"{example.stem}.txt", text)
    write_file(tmp_path / "train/classes.txt", "bus\ncar\n")
    write_file(tmp_path / "val/classes.txt", "car\nbus\n")
    assert get_loaded_boxes(load_dataset(tmp_path)) == get_expected_boxes(make_labeled_images())


def test_label_studio_yolo_export_takes_names_from_classes_txt(tmp_path):
    for example in make_labeled_images(6, 0):
        write_file(tmp_path / "images" / example.name, example.image)
        write_file(tmp_path / "labels" / f"{example.stem}.txt", format_yolo_labels(example))
    write_file(tmp_path / "notes.json", json.dumps({"categories": [{"id": 0, "name": "bus"}]}))
    assert load_dataset(tmp_path).classes == ("0", "1")
    write_file(tmp_path / "classes.txt", "bus\ncar\n")
    assert get_loaded_boxes(load_dataset(tmp_path, for_training=False)) == get_expected_boxes(
        make_labeled_images(6, 0)
    )


def test_yolo_subdirectory_takes_names_from_a_parent_directory(tmp_path):
    part = write_yolo(tmp_path, make_labeled_images()) / "labels" / "val"
    dataset = load_dataset(part, images=tmp_path / "images" / "val", for_training=False)
    assert (dataset.classes, len(dataset.splits["train"])) == (CLASSES, 3)


def test_no_label_file_is_background_in_yolo_only(tmp_path):
    (write_yolo(tmp_path / "a", make_labeled_images()) / "labels/train/000.txt").unlink()
    (write_labelme(tmp_path / "b", make_labeled_images()) / "train/000.json").unlink()
    yolo, labelme = load_dataset(tmp_path / "a"), load_dataset(tmp_path / "b")
    assert get_loaded_boxes(yolo)[FIRST] == []
    assert "Used as background (no label file): 1 image" in yolo.notes[0]
    assert FIRST not in get_loaded_boxes(labelme)
    assert "Excluded (no label file): 1 image" in labelme.notes[0]


def test_voc_difficult_is_kept_and_parts_are_not_objects(tmp_path):
    part = "<part><name>wheel</name><bndbox><xmin>1</xmin></bndbox></part>"
    file = write_voc(tmp_path, make_labeled_images()) / "Annotations/000.xml"
    replace_text(file, "car</name><difficult>0", f"car</name>{part}<difficult>1")
    dataset = load_dataset(tmp_path)
    assert get_loaded_boxes(dataset) == get_expected_boxes(make_labeled_images())
    assert dataset.splits["train"][0].difficult.tolist() == [False, True]


def test_voc_names_and_sizes_may_be_stale(tmp_path):
    directory = write_voc(tmp_path, make_labeled_images()) / "Annotations"
    replace_text(directory / "000.xml", "000.jpg", "001.jpg")
    replace_text(directory / "001.xml", "<width>64</width><height>48", "<width>0</width><height>0")
    replace_text(
        directory / "002.xml", "<width>64</width><height>48", "<width>48</width><height>64"
    )
    (directory / "003.xml").rename(directory / "renamed.xml")
    assert get_loaded_boxes(load_dataset(tmp_path)) == get_expected_boxes(make_labeled_images())


def test_coco_reads_crowds_and_polygons_and_omits_supercategories(tmp_path):
    file = write_coco(tmp_path, make_labeled_images()) / "annotations/instances_train2017.json"
    document = json.loads(file.read_text())
    document["categories"][0]["supercategory"] = "vehicles"
    document["categories"].append({"id": 0, "name": "vehicles", "supercategory": "none"})
    document["annotations"][0] |= {"iscrowd": 1, "area": float("nan"), "image_id": "0"}
    document["annotations"][1] |= {"bbox": [], "segmentation": [[32, 12, 56, 20, 40, 36]]}
    write_file(file, json.dumps(document))
    write_file(
        file.with_name("captions_train2017.json"), '{"images": [], "annotations": [{"id": 1}]}'
    )
    dataset = load_dataset(tmp_path)
    assert (get_loaded_boxes(dataset), dataset.classes, dataset.problems) == (
        get_expected_boxes(make_labeled_images()),
        CLASSES,
        (),
    )
    assert dataset.splits["train"][0].crowd.tolist() == [True, False]


def test_single_coco_file_resolves_its_images(tmp_path):
    file = write_coco(tmp_path, make_labeled_images()) / "annotations/instances_val2017.json"
    assert get_loaded_boxes(load_dataset(file, for_training=False)) == get_expected_boxes(
        make_labeled_images()[8:]
    )


def test_labelme_shapes_become_bounding_boxes(tmp_path):
    shapes = [
        {"label": "bus", "points": [[20, 20], [23, 24]], "shape_type": "circle"},
        {"label": "car", "points": [[5, 9], [30, 2], [12, 40]], "shape_type": "polygon"},
        {"label": "car", "points": [[5, 9]], "shape_type": "point"},
    ]
    write_file(
        write_labelme(tmp_path, make_labeled_images()) / "train/000.json",
        json.dumps({"shapes": shapes}),
    )
    assert get_loaded_boxes(load_dataset(tmp_path))[FIRST] == [
        ("bus", 15, 15, 25, 25),
        ("car", 5, 2, 30, 40),
    ]


@pytest.mark.parametrize(
    "shape",
    [
        '<box label="bus" xtl="15" ytl="10" xbr="25" ybr="30" rotation="90"/>',
        '<ellipse label="bus" cx="20" cy="20" rx="10" ry="5"/>',
        '<polygon label="bus" points="10,15;30,20;12,25"/>',
        '<mask label="bus" rle="0, 200" left="10" top="15" width="20" height="10"/>',
    ],
)
def test_cvat_shapes_become_bounding_boxes(shape, tmp_path):
    examples = [LabeledImage("000.jpg", make_image(0), []), *make_labeled_images()[1:]]
    replace_text(
        write_cvat(tmp_path, examples) / "annotations.xml", '48">\n</image>', f'48">{shape}</image>'
    )
    assert get_loaded_boxes(load_dataset(tmp_path))[FIRST] == [("bus", 10, 15, 30, 25)]


def test_cvat_video_tracks_become_boxes_per_frame(tmp_path):
    boxes = ""
    for frame in range(3):
        write_file(tmp_path / "images" / f"frame_{frame:06}.PNG", make_image(frame))
        boxes += (
            f'<box frame="{frame}" outside="{frame // 2}" xtl="{frame}" ytl="1" xbr="9" ybr="9"/>'
        )
    write_file(
        tmp_path / "video.xml", f'<annotations><track label="bus">{boxes}</track></annotations>'
    )
    assert get_loaded_boxes(load_dataset(tmp_path, for_training=False)) == {
        ("train", "frame_000000.PNG"): [("bus", 0, 1, 9, 9)],
        ("train", "frame_000001.PNG"): [("bus", 1, 1, 9, 9)],
    }


def test_classes_option_filters_boxes_and_keeps_every_image(tmp_path):
    dataset = load_dataset(write_voc(tmp_path, make_labeled_images()), classes=["car"])
    assert dataset.classes == ("car",)
    assert get_loaded_boxes(dataset) == {
        key: boxes[1:] for key, boxes in get_expected_boxes(make_labeled_images()).items()
    }
    with pytest.raises(InputError, match="Did you mean 'car'"):
        load_dataset(tmp_path, classes=["cars"])
