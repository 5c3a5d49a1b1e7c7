"""Default image sizes and epoch counts for a dataset. This module must not import torch."""

import math

import numpy as np

from ..data.dataset import Dataset

SIZE_STEP = 64  # the largest stride of any backbone, so that no size needs padding
MIN_BOX_PIXELS = 6
SUFFICIENT_BOX_PIXELS = 12
MIN_UPPER_SIZE = 256  # up to this size, resolution helps to classify even large objects
LONG_UPPER_SIZE = 640  # replaces it if the time budget is ample


def get_image_size_range(dataset: Dataset, upper_size: int = MIN_UPPER_SIZE) -> range:
    """Return the image sizes to search for `dataset`, in multiples of `SIZE_STEP` pixels.

    A box's size is the square root of its area. The range starts where every class's median box
    reaches `MIN_BOX_PIXELS`. It ends where every class's lower quartile reaches
    `SUFFICIENT_BOX_PIXELS`, or at `upper_size` if that is larger. Both ends are limited to the
    median longer side of the training images, rounded up.
    """
    samples = dataset.splits["train"]
    longer_sides = [max(sample.width, sample.height) for sample in samples]
    boxes = np.concatenate([s.boxes / side for s, side in zip(samples, longer_sides, strict=True)])
    labels = np.concatenate([sample.labels for sample in samples])
    sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
    quantiles = [np.quantile(sizes[labels == label], [0.5, 0.25]) for label in np.unique(labels)]
    median, lower_quartile = np.min(quantiles, axis=0)

    def round_size(size: float) -> int:
        return SIZE_STEP * math.ceil(min(size, np.median(longer_sides)) / SIZE_STEP)

    max_size = round_size(max(SUFFICIENT_BOX_PIXELS / lower_quartile, upper_size))
    return range(round_size(MIN_BOX_PIXELS / median), max_size + 1, SIZE_STEP)


def get_max_epochs(image_count: int) -> int:
    """Return the epochs for `image_count` images without a time limit: about 100,000 samples."""
    return min(max(round(100_000 / image_count), 15), 200)


def get_long_epochs(image_count: int) -> int:
    """Return the epochs for `image_count` images if the time budget is ample."""
    return min(max(round(3_000_000 / image_count), 30), 300)


def get_recommended_epochs(image_count: int) -> int:
    """Return the epochs on `image_count` images that reach most of the final accuracy."""
    sample_count = min(max(16 * image_count, 7_500), 60_000)
    return min(math.ceil(sample_count / image_count), get_max_epochs(image_count))


def get_min_epochs(image_count: int) -> int:
    """Return the epochs on `image_count` images below which scores are mostly noise."""
    return min(math.ceil(3_000 / image_count), get_recommended_epochs(image_count))
