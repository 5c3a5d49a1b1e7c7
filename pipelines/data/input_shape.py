"""The shape of a network's input."""

import math

import msgspec

Aspect = tuple[float, float]  # height and width as fractions of the longer side
SQUARE: Aspect = (1.0, 1.0)
# The step between input sizes, by the size below which it applies. Accuracy rises fastest at small
# sizes, and at large ones a step of 32 px would change too little to be worth scoring.
SIZE_STEPS = {160: 16, 640: 32, 1280: 128, math.inf: 256}


class InputShape(msgspec.Struct, frozen=True):
    """Images are resized to a longer side of `image_size`, then padded right and bottom."""

    image_size: int
    height: int
    width: int


def compute_input_shape(image_size: int, aspect: Aspect, stride: int) -> InputShape:
    """Return the shape for `image_size` and `aspect`, rounded up to multiples of `stride`."""
    height, width = (math.ceil(round(image_size * ratio) / stride) * stride for ratio in aspect)
    return InputShape(image_size, max(height, stride), max(width, stride))


def list_smaller_sizes(image_size: int, min_size: int | None) -> list[int]:
    """Return the ascending input sizes from `min_size` to below `image_size`, by `SIZE_STEPS`.

    There are none if `min_size` is None.
    """

    def get_step(size: int) -> int:
        return next(step for limit, step in SIZE_STEPS.items() if size < limit)

    return [
        size for size in range(min_size or image_size, image_size) if size % get_step(size) == 0
    ]
