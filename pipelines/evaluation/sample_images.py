"""Thumbnails of a few images of a split, on which reports draw detections."""

import io
import os

import numpy as np
from numpy.typing import NDArray

from ..data.dataset import Dataset
from ..data.images import decode_image
from .results import GroundTruthBox, SampleImage, Xyxy

SAMPLE_COUNT = 6
THUMBNAIL_SIZE = 320  # of a thumbnail, in pixels
JPEG_QUALITY = 80


def select_sample_indices(image_count: int) -> list[int]:
    """Return evenly spaced image indices, which depend only on `image_count`."""
    count = min(SAMPLE_COUNT, image_count)
    return [(2 * index + 1) * image_count // (2 * count) for index in range(count)]


def load_sample_images(dataset: Dataset, split: str) -> tuple[SampleImage, ...]:
    """Load the thumbnails that correspond to `Assessment.samples` on `split` of `dataset`."""
    indices = select_sample_indices(len(dataset.splits[split]))
    return tuple(load_sample_image(dataset, split, index) for index in indices)


def round_box(box: NDArray[np.float32]) -> Xyxy:
    """Round `box` to 0.1 pixels."""
    x1, y1, x2, y2 = (round(value, 1) for value in box.tolist())
    return x1, y1, x2, y2


def load_sample_image(dataset: Dataset, split: str, index: int) -> SampleImage:
    """Load the thumbnail and the labels of the image at `index` in `split` of `dataset`."""
    sample = dataset.splits[split][index]
    image = decode_image(sample.image, THUMBNAIL_SIZE, dataset.preprocessing).image
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.info.clear()  # reports are shared, so strip metadata such as comments
    image.save(jpeg := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    name = os.fsencode(sample.image.name).decode(errors="replace")  # JSON requires valid Unicode
    ignored = (sample.difficult | sample.crowd).tolist()
    boxes = map(GroundTruthBox, sample.labels.tolist(), map(round_box, sample.boxes), ignored)
    return SampleImage(index, name, sample.width, sample.height, jpeg.getvalue(), tuple(boxes))
