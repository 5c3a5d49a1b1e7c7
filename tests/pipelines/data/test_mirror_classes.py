"""Detection of classes that horizontal flips would confuse."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data.dataset import Dataset, Sample
from lpsearch.pipelines.data.mirror_classes import find_mirror_classes
from lpsearch.pipelines.data.synthetic import get_synthetic_dataset

WIDTH, HEIGHT = 192, 96
LEFT_RANGE, RIGHT_RANGE = (0.15, 0.45), (0.55, 0.85)


def draw_glyph(image, random, glyph, x):
    """Draw `glyph` at the fraction `x` of the width, mirrored if it ends in "'". Return its box."""
    mask = np.zeros((64, 64), np.uint8)
    cv2.putText(mask, glyph.rstrip("'"), (18, 45), cv2.FONT_HERSHEY_SIMPLEX, 1.4, 255, 3)
    mask = cv2.flip(mask, 1) if glyph.endswith("'") else mask
    matrix = cv2.getRotationMatrix2D((32, 32), random.uniform(-20, 20), random.uniform(0.6, 1.4))
    matrix[:, 2] += x * WIDTH - 32, random.uniform(-15, 15) + HEIGHT / 2 - 32
    mask = cv2.warpAffine(mask, matrix, (WIDTH, HEIGHT)) > 127
    image[mask] = random.integers(-60, 60, 3) % 256
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return left, top, left + width, top + height


def draw_background(random):
    image = cv2.resize(random.integers(60, 196, (6, 12, 3), np.uint8), (WIDTH, HEIGHT))
    for start, end in random.integers((WIDTH, HEIGHT), size=(8, 2, 2)).tolist():
        cv2.line(image, start, end, random.integers(256, size=3).tolist())
    return image


def write_sample(path, image, boxes, labels):
    cv2.imwrite(str(path), image)
    flags = np.zeros(len(boxes), np.bool_)
    boxes, labels = np.array(boxes, np.float32).reshape(-1, 4), np.array(labels, np.int64)
    return Sample(path, image.shape[1], image.shape[0], boxes, labels, flags, flags)


def create_dataset(classes, samples):
    return Dataset("glyphs", "yolo", tuple(classes), {"train": samples}, (), (), "")


def write_glyph_dataset(directory, glyphs, boxes_per_class=40, x_ranges=None, seed=0):
    """Write images of one glyph each. The classes are named by their indices in `glyphs`."""
    random, samples = np.random.default_rng(seed), []
    for index, label in enumerate(random.permutation(len(glyphs) * boxes_per_class) % len(glyphs)):
        image = draw_background(random)
        x = random.uniform(*(x_ranges[label] if x_ranges else (0.15, 0.85)))
        box = draw_glyph(image, random, glyphs[label], x)
        samples.append(write_sample(directory / f"{index:05}.jpg", image, [box], [label]))
    return create_dataset(map(str, range(len(glyphs))), samples)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("boxes_per_class", [15, 60])
@pytest.mark.parametrize("glyphs", ["<>", "bd", "()", ("F", "F'")])
def test_finds_mirrored_glyphs(tmp_path, glyphs, boxes_per_class, seed):
    dataset = write_glyph_dataset(tmp_path, glyphs, boxes_per_class, seed=seed)
    assert find_mirror_classes(dataset) == ("0", "1")


@pytest.mark.slow
def test_finds_pair_among_many_classes(tmp_path):
    dataset = write_glyph_dataset(tmp_path, "AFGHKMRTXk47<#>", 24)
    assert find_mirror_classes(dataset) == ("12", "14")


def test_finds_classes_defined_by_position(tmp_path):
    dataset = write_glyph_dataset(tmp_path, "OO", x_ranges=[LEFT_RANGE, RIGHT_RANGE])
    assert find_mirror_classes(dataset) == ("0", "1")


def test_finds_classes_defined_by_relative_position(tmp_path):
    random, samples = np.random.default_rng(0), []
    for index, x in enumerate(random.uniform(0.1, 0.75, 40)):
        image = draw_background(random)
        boxes = [draw_glyph(image, random, "o", x + offset) for offset in (0, 0.15)]
        samples.append(write_sample(tmp_path / f"{index:02}.jpg", image, boxes, [0, 1]))
    assert find_mirror_classes(create_dataset("ab", samples)) == ("a", "b")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("x_ranges", [None, [LEFT_RANGE, RIGHT_RANGE]])
@pytest.mark.parametrize("glyphs", ["F7", "bq", "<k", "OX"])
def test_ignores_classes_with_distinct_appearance(tmp_path, glyphs, x_ranges, seed):
    dataset = write_glyph_dataset(tmp_path, glyphs, x_ranges=x_ranges, seed=seed)
    assert find_mirror_classes(dataset) is None


@pytest.mark.parametrize("seed", range(3))
def test_ignores_classes_that_are_indistinguishable_without_flips(tmp_path, seed):
    assert find_mirror_classes(write_glyph_dataset(tmp_path, "FFFFFF", 10, seed=seed)) is None


@pytest.mark.parametrize(
    ("classes", "is_pair"),
    [
        (("left_hand", "right_hand"), True),
        (("turnLeft", "Turn-Right"), True),
        (("left_hand", "right_foot"), False),
        (("cleft", "upright"), False),
    ],
)
def test_matches_names_when_boxes_are_too_few(tmp_path, classes, is_pair):
    dataset = replace(write_glyph_dataset(tmp_path, "OX", 1), classes=classes)
    assert find_mirror_classes(dataset) == (classes if is_pair else None)


def test_ignores_classes_without_training_boxes(tmp_path):
    dataset = replace(write_glyph_dataset(tmp_path, "<>"), classes=("left", "right"))
    samples = dataset.splits["train"]
    splits = {"train": [sample for sample in samples if sample.labels[0]], "val": samples}
    assert find_mirror_classes(replace(dataset, splits=splits)) is None


def test_accepts_uniform_images_subpixel_boxes_and_backgrounds(tmp_path):
    image = np.zeros((1501, 2001, 3), np.uint8)
    boxes = [(2000.9, 1500.9, 2001, 1501), (0, 0, 0.1, 0.1), (0, 0, 2001, 1501)] * 8
    samples = [
        write_sample(tmp_path / "0.jpg", image, [], []),
        write_sample(tmp_path / "1.jpg", image, boxes * 2, [0] * 24 + [1] * 24),
    ]
    assert find_mirror_classes(create_dataset("ab", samples)) is None


@pytest.mark.slow
def test_ignores_synthetic_scenes():
    assert find_mirror_classes(load_dataset(get_synthetic_dataset(160, 8))) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["highway", "bccd", "layouts/roboflow-coco", "layouts/voc100"])
def test_ignores_real_datasets(shared_data, name):
    assert find_mirror_classes(load_dataset(shared_data / name)) is None
