"""The decoded frame on which a model's frame-to-boxes cost is measured."""

from typing import TYPE_CHECKING

from msgspec import Struct

from ...blocks.errors import InputError
from .limits import MAX_IMAGE_PIXELS

if TYPE_CHECKING:
    from .dataset import Dataset

FrameSize = tuple[int, int]  # width and height, in pixels
DEFAULT_OBJECT_COUNT = 5  # for a model without a dataset


class FrameSpec(Struct, frozen=True):
    """The inputs that determine the cost of resizing and NMS.

    Attributes:
        width: In pixels.
        height: In pixels.
        object_count: The number of objects in the frame.

    Raises:
        InputError: The frame is empty or exceeds `MAX_IMAGE_PIXELS`.
    """

    width: int
    height: int
    object_count: int = DEFAULT_OBJECT_COUNT

    def __post_init__(self) -> None:
        if min(self.width, self.height) < 1 or self.width * self.height > MAX_IMAGE_PIXELS:
            raise InputError(
                f"--frame-size {self.size_label} must have from 1 to {MAX_IMAGE_PIXELS:,} pixels."
            )

    @property
    def size_label(self) -> str:
        """The size in the format of `--frame-size`, such as `1280x720`."""
        return f"{self.width}x{self.height}"


def override_frame_size(frame: FrameSpec | None, size: FrameSize | None) -> FrameSpec | None:
    """Return `frame` with the width and height of `size`, or unchanged if `size` is None."""
    if size is None:
        return frame
    return FrameSpec(*size, frame.object_count if frame else DEFAULT_OBJECT_COUNT)


def derive_frame_spec(dataset: Dataset) -> FrameSpec:
    """Return the median image size of `dataset`, with its mean object count per image.

    The size is that of the image with the median pixel count in the more frequent orientation.
    Separate medians of width and height could give a size that no image has.
    """
    samples = [sample for split in dataset.splits.values() for sample in split]
    landscape = [(s.width, s.height) for s in samples if s.width >= s.height]
    portrait = [(s.width, s.height) for s in samples if s.width < s.height]
    sizes = sorted(max(landscape, portrait, key=len), key=lambda size: (size[0] * size[1], size))
    object_count = round(sum(len(sample.labels) for sample in samples) / len(samples))
    return FrameSpec(*sizes[len(sizes) // 2], max(object_count, 1))
