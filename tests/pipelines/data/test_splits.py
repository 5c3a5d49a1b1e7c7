"""Splits keep training images and their near-duplicates out of validation and test."""

import dataclasses
import random

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from lpsearch.blocks.errors import InputError
from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.data import near_duplicates
from lpsearch.pipelines.data.membership import compute_membership

from ...support.dataset_writers import (
    LabeledImage,
    get_expected_boxes,
    get_loaded_boxes,
    make_image,
    make_labeled_images,
    replace_text,
    write_file,
    write_voc,
    write_yolo,
)

AUGMENTATIONS = [
    ImageOps.mirror,
    lambda image: image.transpose(Image.Transpose.ROTATE_90),
    lambda image: ImageEnhance.Brightness(image).enhance(0.6).convert("L"),
    lambda image: ImageOps.crop(image, 4).resize((80, 60)),
    lambda image: image.rotate(13, Image.BILINEAR),
]
BOX = [("bus", 4, 4, 20, 20)]


def get_stems(dataset, split):
    return {sample.image.stem for sample in dataset.splits[split]}


def get_source_ids(dataset, split):
    return {stem.split("-")[1] for stem in get_stems(dataset, split)}


def test_automatic_split_is_deterministic_and_covers_a_rare_class(tmp_path):
    examples = [
        LabeledImage(f"{i}.jpg", make_image(i), BOX + [("car", 1, 1, 9, 9)] * (i < 2))
        for i in range(40)
    ]
    dataset = load_dataset(write_yolo(tmp_path, examples))
    assert 4 <= len(dataset.splits["val"]) <= 14
    assert len(get_stems(dataset, "val") & {"0", "1"}) == 1
    assert dataset.notes[0].startswith("Created a validation split of")
    assert get_loaded_boxes(load_dataset(tmp_path)) == get_loaded_boxes(dataset)


def test_automatic_split_covers_a_class_that_is_mostly_difficult(tmp_path):
    for file in sorted(write_voc(tmp_path, make_labeled_images(20, 0)).rglob("*.xml"))[2:]:
        replace_text(file, "car</name><difficult>0", "car</name><difficult>1")
    dataset = load_dataset(tmp_path)
    assert len(get_stems(dataset, "val") & {"000", "001"}) == 1


@pytest.mark.parametrize("seed", range(4))
def test_adding_images_and_a_class_reassigns_no_image(seed, tmp_path):
    generator = random.Random(seed)
    numbers = generator.sample(range(10_000), 120)
    examples = [
        LabeledImage(f"IMG_{number:04}.jpg", make_image(number), BOX) for number in numbers[:80]
    ]
    before = load_dataset(write_yolo(tmp_path, examples))
    added = [
        LabeledImage(f"IMG_{n:04}.jpg", make_image(n), [("car", 1, 1, 9, 9)]) for n in numbers[80:]
    ]
    added += [
        LabeledImage(f"aug_0_{example.name}", example.image.rotate(40), BOX)
        for example in examples[:20]
    ]
    after = load_dataset(write_yolo(tmp_path, added))
    assert get_stems(before, "train") < get_stems(after, "train")
    assert get_stems(before, "val") < get_stems(after, "val")


def test_sequential_camera_names_are_split_evenly(tmp_path):
    examples = [LabeledImage(f"IMG_{i:04}.jpg", make_image(i), BOX) for i in range(1, 301)]
    dataset = load_dataset(write_yolo(tmp_path, examples))
    assert 45 <= len(dataset.splits["val"]) <= 75
    assert len({int(stem[4:]) // 30 for stem in get_stems(dataset, "val")}) >= 9


@pytest.mark.parametrize("exhaustive", [True, False])
def test_copies_with_unrelated_names_share_a_split(exhaustive, tmp_path, monkeypatch):
    monkeypatch.setenv("LPSEARCH_CACHE", str(tmp_path / "cache"))
    if not exhaustive:
        monkeypatch.setattr(near_duplicates, "BUCKET_SIZE", 16)
        monkeypatch.setattr(near_duplicates, "MAX_EXHAUSTIVE_COUNT", 100)
    examples = [
        LabeledImage(f"{kind}-{seed}-.jpg", copy(make_image(seed)), BOX)
        for kind, copy in zip("abcdef", [Image.Image.copy, *AUGMENTATIONS], strict=True)
        for seed in range(20)
    ]
    dataset = load_dataset(write_yolo(tmp_path / "data", examples))
    assert 2 <= len(get_source_ids(dataset, "val")) <= 8
    assert not get_source_ids(dataset, "val") & get_source_ids(dataset, "train")


@pytest.mark.parametrize(
    ("original", "copy"),
    [
        ("img{0}", "img{0}_{1}"),
        ("img{0}", "aug_{1}_img{0}"),
        ("img{0}", "v{1}-img{0}"),
        ("{0}", "{0} ({1})"),
        ("IMG_{0:04}", "IMG_{0:04}_rotated{1}"),
        (None, "img{0}_{1}"),
        (None, "aug_{1}_img{0}"),
        (None, "img{0}_jpg.rf.{1:032x}"),
    ],
)
def test_copies_are_grouped_by_name_alone(original, copy, tmp_path):
    sources = {copy.format(i, k): i for i in range(10, 40) for k in range(3)}
    sources |= {original.format(i): i for i in range(10, 40)} if original else {}
    examples = [
        LabeledImage(f"{stem}.jpg", make_image(seed), BOX) for seed, stem in enumerate(sources)
    ]
    dataset = load_dataset(write_yolo(tmp_path, examples))
    train, val = ({sources[stem] for stem in get_stems(dataset, name)} for name in ("train", "val"))
    assert 3 <= len(val) <= 15
    assert not train & val


def make_pan(clip, frame_count, step):
    noise = np.random.default_rng(clip).integers(0, 256, (12, 8 + 2 * frame_count, 3), np.uint8)
    panorama = Image.fromarray(noise).resize((64 + step * frame_count, 48), Image.BICUBIC)
    return [
        LabeledImage(
            f"clip-{clip}-{100 + i}.jpg", panorama.crop((i * step, 0, i * step + 64, 48)), BOX
        )
        for i in range(frame_count)
    ]


@pytest.mark.parametrize("step", [3, 8, 16])
def test_frames_of_a_pan_share_a_split(step, tmp_path):
    examples = [example for clip in range(8) for example in make_pan(clip, 10, step)]
    dataset = load_dataset(write_yolo(tmp_path, examples))
    assert not get_source_ids(dataset, "val") & get_source_ids(dataset, "train")


def test_single_pan_has_no_overlap_between_train_and_val_frames(tmp_path):
    dataset = load_dataset(write_yolo(tmp_path, make_pan(0, 60, step=8)))
    train, val = (
        [int(stem[-3:]) for stem in get_stems(dataset, name)] for name in ("train", "val")
    )
    assert len(val) == 12
    assert 8 <= min(val) - max(train) <= 10  # a frame is 8 steps wide
    restored = load_dataset(tmp_path, membership=compute_membership(dataset))
    assert restored.fingerprint == dataset.fingerprint


def test_fixed_camera_holds_out_its_last_frames(tmp_path):
    examples = [LabeledImage(f"{i}.png", make_image(0), BOX) for i in range(40)]
    for index, example in enumerate(examples):
        example.image.paste("red", (index, 20, index + 4, 24))
    dataset = load_dataset(write_yolo(tmp_path, examples))
    assert {int(stem) for stem in get_stems(dataset, "val")} == set(range(32, 40))
    assert len(dataset.splits["train"]) == 32
    assert "too similar" in dataset.notes[0]
    assert any("8 of 8 val images" in note for note in dataset.notes)


def test_stored_membership_replaces_the_automatic_split(tmp_path):
    dataset = load_dataset(write_yolo(tmp_path, make_labeled_images(30, 0)))
    swapped = {"train": dataset.splits["val"], "val": dataset.splits["train"]}
    membership = compute_membership(dataclasses.replace(dataset, splits=swapped))
    assert get_stems(load_dataset(tmp_path, membership=membership), "val") == get_stems(
        dataset, "train"
    )


def test_roboflow_copies_of_held_out_images_are_removed_from_train(tmp_path):
    examples = make_labeled_images(12, 3)
    for index, example in enumerate(examples):
        source = {0: 12, 1: 12, 2: 14}.get(index, index)
        example.name = f"photo{source}_jpg.rf.{index:032x}.jpg"
    dataset = load_dataset(write_yolo(tmp_path, examples))
    assert get_loaded_boxes(dataset) == get_expected_boxes(examples[3:])
    assert get_loaded_boxes(load_dataset(tmp_path, format_version=1)) == get_expected_boxes(
        examples
    )


def test_val_split_that_equals_train_is_replaced(tmp_path):
    replace_text(
        write_yolo(tmp_path, make_labeled_images(10, 0)) / "data.yaml",
        "names",
        "val: images/train\nnames",
    )
    dataset = load_dataset(tmp_path)
    assert len(get_stems(dataset, "train")) + len(get_stems(dataset, "val")) == 10
    assert list(load_dataset(tmp_path, for_training=False).splits) == ["train"]


def test_declared_splits_are_deduplicated_and_near_duplicates_are_reported(tmp_path):
    examples = make_labeled_images(8, 3, 2)
    examples[1].image, examples[2].image = examples[11].image, ImageOps.mirror(examples[9].image)
    examples[8].image.save(
        write_yolo(tmp_path, examples) / "images/train/000.jpg", comment=b"a copy"
    )
    dataset = load_dataset(tmp_path)
    assert get_loaded_boxes(dataset) == get_expected_boxes(examples[2:])
    assert dataset.notes == (
        "Removed from train (also in val): 1 image.",
        "Removed from train (also in test): 1 image.",
        "Near-duplicates of training images, which inflate the scores: 1 of 3 val images.",
    )


def test_test_split_is_never_used_for_validation(tmp_path):
    dataset = load_dataset(write_yolo(tmp_path / "a", make_labeled_images(10, 0, 3)))
    assert get_stems(dataset, "test") == {"010", "011", "012"}
    assert not get_stems(dataset, "val") & get_stems(dataset, "test")
    replace_text(
        write_yolo(tmp_path / "b", make_labeled_images()) / "data.yaml",
        "names",
        "test: images/val\nnames",
    )
    assert list(load_dataset(tmp_path / "b").splits) == ["train", "val"]


def test_voc_trainval_list_is_used_only_without_a_train_list(tmp_path):
    lists = write_voc(tmp_path, make_labeled_images()) / "ImageSets/Main"
    write_file(lists / "trainval.txt", "\n".join(example.stem for example in make_labeled_images()))
    write_file(lists / "train_val.txt", "000 -1")  # the class `train`
    assert load_dataset(tmp_path).notes == ()
    (lists / "train.txt").unlink()
    assert get_loaded_boxes(load_dataset(tmp_path)) == get_expected_boxes(make_labeled_images())


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (make_labeled_images(0, 0, 3), "only a test split"),
        (make_labeled_images(1, 0), "No validation"),
    ],
)
def test_untrainable_dataset_loads_for_evaluation(examples, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_dataset(write_yolo(tmp_path, examples))
    assert get_loaded_boxes(load_dataset(tmp_path, for_training=False)) == get_expected_boxes(
        examples
    )
