import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lpsearch.blocks import Recipe
from lpsearch.blocks.heads import IGNORED_LABEL
from lpsearch.pipelines.data.input_shape import InputShape
from lpsearch.pipelines.training.augmentation import CpuAugmenter, GpuAugmenter, sample_augmentation
from lpsearch.pipelines.training.data_loader import compute_canvas_size

CPU = torch.device("cpu")
SCENES = [
    (128, 96, [(0, (8, 12, 48, 40)), (1, (70, 50, 120, 90))]),
    (64, 128, [(2, (20, 60, 44, 110))]),
    (256, 256, [(1, (0, 0, 80, 60)), (0, (180, 150, 256, 256))]),
    (100, 100, []),
]
given_random_settings = given(
    seed=st.integers(0, 10_000),
    canvas_size=st.sampled_from([(128, 128), (160, 96), (64, 64)]),
    recipe=st.builds(Recipe, mosaic=st.floats(0, 1), flip=st.floats(0, 1), zoom=st.floats(0, 1)),
)


@pytest.fixture(scope="module")
def split(painted_split):
    return painted_split(SCENES, 128)


@given_random_settings
def test_transformed_boxes_match_rendered_objects(split, seed, canvas_size, recipe):
    params = sample_augmentation(split, canvas_size, 8, recipe, 0, np.random.default_rng(seed))
    [images] = CpuAugmenter(split, canvas_size, CPU).render_batches(params, 8)
    assert len(params.boxes)
    for sample, label, box in zip(params.sample_indices, params.labels, params.boxes, strict=True):
        pixels = images[sample].numpy().astype(int)
        object_mask = pixels[..., label] - np.delete(pixels, label, axis=-1).max(-1) > 100
        x1, y1, x2, y2 = box.round().astype(int)
        assert object_mask[y1 + 2 : max(y2 - 2, 0), x1 + 2 : max(x2 - 2, 0)].all()
        # Within its tile, no pixel of the object is outside the box.
        center = (box[:2] + box[2:]) / 2
        tiles = params.tiles[sample]
        contains_center = ((tiles[:, :2] <= center) & (center < tiles[:, 2:])).all(1)
        [(left, top, right, bottom)] = tiles[contains_center]
        object_mask[max(y1 - 2, 0) : y2 + 2, max(x1 - 2, 0) : x2 + 2] = False
        assert not object_mask[top:bottom, left:right].any()


@given_random_settings
def test_cpu_and_gpu_augmenters_render_same_images(split, seed, canvas_size, recipe):
    params = sample_augmentation(split, canvas_size, 8, recipe, 0, np.random.default_rng(seed))
    cpu_images, gpu_images = (
        torch.cat(list(augmenter(split, canvas_size, CPU).render_batches(params, 4))).float()
        for augmenter in (CpuAugmenter, GpuAugmenter)
    )
    assert (cpu_images - gpu_images).abs().max() < 12  # OpenCV may round coordinates to 1/32 pixel
    assert (cpu_images - gpu_images).abs().mean() < 0.5


def test_late_epoch_includes_every_image_without_mosaic(split):
    params = sample_augmentation(
        split, (128, 128), 4, Recipe(mosaic=1), 0.95, np.random.default_rng(0)
    )
    assert sorted(params.image_indices[:, 0]) == [0, 1, 2, 3]
    assert (params.tiles[:, 0] == [0, 0, 128, 128]).all()


def test_crowd_boxes_are_ignored_targets(painted_split):
    split = painted_split([(64, 64, [(0, (8, 8, 56, 56), "crowd"), (1, (20, 20, 40, 40))])])
    params = sample_augmentation(split, (64, 64), 8, Recipe(), 0, np.random.default_rng(0))
    assert set(params.labels) == {1, IGNORED_LABEL}


@pytest.mark.parametrize(
    ("shape", "box_size", "expected"),
    [
        (InputShape(1920, 1088, 1920), 20, (256, 256)),
        (InputShape(1920, 1088, 1920), 600, (1920, 1088)),
        (InputShape(320, 256, 320), 20, (320, 256)),
    ],
)
def test_canvas_is_cropped_only_for_small_objects_in_large_images(shape, box_size, expected):
    assert compute_canvas_size(shape, np.full((10, 2), box_size), 32) == expected
