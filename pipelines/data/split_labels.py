"""The labels of one split as flat arrays, which is what scoring needs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dataset import BOX_FIELDS, Sample


class SplitLabels:
    """Image `i` has `boxes[box_starts[i] : box_starts[i + 1]]`, as x1, y1, x2, y2 in source pixels.

    Args:
        arrays: The result of `stack_labels`.
    """

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.source_sizes = arrays["sizes"]  # (images, 2) as width, height
        self.box_starts = arrays["box_starts"]
        self.boxes = arrays["boxes"]
        self.labels = arrays["labels"]
        self.difficult = arrays["difficult"]
        self.crowd = arrays["crowd"]
        self.box_counts = np.diff(self.box_starts)
        self.box_images = np.repeat(np.arange(len(self)), self.box_counts)

    def __len__(self) -> int:
        return len(self.source_sizes)


def stack_sizes(samples: Sequence[Sample]) -> NDArray[np.int64]:
    """Return the width and height (N, 2) of `samples`."""
    return np.array([(sample.width, sample.height) for sample in samples], np.int64)


def stack_labels(samples: Sequence[Sample]) -> dict[str, NDArray[Any]]:
    """Concatenate the boxes of `samples`, and add their offsets and the images' sizes."""
    arrays = {field: np.concatenate([getattr(s, field) for s in samples]) for field in BOX_FIELDS}
    box_starts = np.cumsum([0, *(len(sample.labels) for sample in samples)])
    return arrays | {"box_starts": box_starts, "sizes": stack_sizes(samples)}
