import os
import sys
from pathlib import Path

import psutil
import pytest

from lpsearch.pipelines.data import image_cache, images
from lpsearch.pipelines.data.input_shape import InputShape, compute_input_shape
from lpsearch.pipelines.training import schedule

IMAGE_SPECS = [(200, 100, [(1, (100, 0, 200, 50))]), (160, 80, [])]


def test_each_image_is_decoded_once_for_all_sizes(painted_set, monkeypatch):
    dataset, decoded, read = painted_set(IMAGE_SPECS), [], images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda *a: decoded.append(a[0]) or read(*a))
    image_cache.cache_images(dataset, [64, 128], ["train"])
    data = image_cache.cache_images(dataset, [64], ["train"])
    assert len(decoded) == 2
    split = data.open_split("train", 64)
    assert split.get_scaled_boxes().tolist() == [[32, 0, 64, 16]]
    green = split.get_image(0)[..., 1]
    assert green.sum() == 255 * 32 * 16
    assert green[:16, 32:].sum() > 0.99 * green.sum()
    assert (split.get_image(1).shape, data.aspect) == ((32, 64, 3), (0.5, 1.0))


@pytest.mark.parametrize(
    ("size", "aspect", "stride", "shape"),
    [
        (160, (1, 1), 64, (192, 192)),
        (256, (0.75, 1), 32, (192, 256)),
        (64, (1, 0.001), 32, (64, 32)),
    ],
)
def test_inputs_are_padded_up_to_the_stride(size, aspect, stride, shape):
    assert compute_input_shape(size, aspect, stride) == InputShape(size, *shape)


@pytest.mark.parametrize(
    ("box_side", "min_size", "max_size"), [(500, 64, 256), (20, 320, 640), (2, 1024, 1024)]
)
def test_image_size_range_depends_on_the_class_with_the_smallest_boxes(
    painted_set, box_side, min_size, max_size
):
    image_spec = 1000, 600, [(0, (0, 0, box_side, box_side)), *[(1, (0, 0, 500, 500))] * 9]
    sizes = schedule.get_image_size_range(painted_set([image_spec]))
    assert (sizes[0], sizes[-1]) == (min_size, max_size)


@pytest.mark.skipif(sys.platform == "win32", reason="needs sparse files")
def test_pixels_larger_than_memory_are_read_from_disk(painted_set):
    data = image_cache.cache_images(painted_set([(64, 64, [(0, (0, 0, 64, 64))])]), [64], ["train"])
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    os.truncate(pixels := Path(data.directory, "train-64.rgb"), 3 * memory)
    assert data.open_split("train", 64).get_image(0)[..., 0].min() == 255
    pixels.unlink()
