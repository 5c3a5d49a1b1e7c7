"""Resizing and letterboxing, which training, scoring and deployment share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

PADDING = 114
# For each EXIF orientation, the axes of the upright image that run opposite to the stored pixels.
REVERSED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
MAX_BILINEAR_RATIO = 1.25  # above this downscaling ratio, bilinear interpolation aliases


def compute_resized_size(size: tuple[int, int], image_size: int) -> tuple[int, int]:
    """Return the width and height `size`, scaled to a longer side of `image_size`."""
    scale = image_size / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize_by_halving(
    image: NDArray[np.uint8], size: tuple[int, int], extent: tuple[float, float] | None = None
) -> NDArray[np.uint8]:
    """Resize `image` as preprocessing version 2 does: halve it repeatedly, then interpolate.

    OpenCV's area interpolation is vectorized only for a ratio of 2. The remaining ratio is
    bilinear, and supersampled twofold if it exceeds `MAX_BILINEAR_RATIO`.

    Args:
        image: An array of shape (H, W, 3).
        size: The width and height of the result.
        extent: The width and height of the content in pixels of `image`, if its last column or
            row is only partly covered.
    """
    width, height = extent or (image.shape[1], image.shape[0])
    while max(width, height) >= 2 * max(size):
        image, width, height = _halve_image(image), width / 2, height / 2
    if (width, height) == size:
        return image
    if max(width, height) <= MAX_BILINEAR_RATIO * max(size):
        return _interpolate_image(image, size, (width, height))
    return _halve_image(_interpolate_image(image, (2 * size[0], 2 * size[1]), (width, height)))


def _halve_image(image: Any) -> Any:
    """Average blocks of 2x2 pixels. An odd last row or column is replicated."""
    rows, columns = image.shape[:2]
    if rows % 2 or columns % 2:
        image = cv2.copyMakeBorder(image, 0, rows % 2, 0, columns % 2, cv2.BORDER_REPLICATE)
    return cv2.resize(image, ((columns + 1) // 2, (rows + 1) // 2), interpolation=cv2.INTER_AREA)


def _interpolate_image(image: Any, size: tuple[int, int], extent: tuple[float, float]) -> Any:
    """Map the top-left `extent` of `image` to `size`. Only `fx` and `fy` allow a fractional one."""
    fx, fy = size[0] / extent[0], size[1] / extent[1]
    image = cv2.resize(image, None, fx=fx, fy=fy, interpolation=cv2.INTER_LINEAR)
    return image[: size[1], : size[0]]


def resize_reduced_image(
    image: NDArray[np.uint8],
    size: tuple[int, int],
    source_size: tuple[int, int],
    reduction: int,
    orientation: int,
) -> NDArray[np.uint8]:
    """Apply `resize_by_halving` to a JPEG that was decoded at a reduced size.

    If `reduction` does not divide a side, the last stored row or column is only partly covered.
    The EXIF orientation may have moved it to the top or left.

    Args:
        image: The upright pixels, of shape (H, W, 3).
        size: The width and height of the result.
        source_size: The upright width and height of the original.
        reduction: The factor by which the decoder reduced each side.
        orientation: The EXIF orientation that was applied to `image`.
    """
    width, height = source_size
    axes = tuple(a for a in REVERSED_AXES.get(orientation, ()) if (height, width)[a] % reduction)
    resized = resize_by_halving(np.flip(image, axes), size, (width / reduction, height / reduction))
    return np.flip(resized, axes)


def resize_image(image: NDArray[np.uint8], width: int, height: int) -> NDArray[np.uint8]:
    """Resize `image` to `width` x `height`: area interpolation to shrink, bilinear to enlarge."""
    method = cv2.INTER_AREA if width < image.shape[1] else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(image, (width, height), interpolation=method), np.uint8)


def letterbox_image(
    image: NDArray[np.uint8], image_size: int, height: int, width: int
) -> tuple[NDArray[np.uint8], tuple[int, int]]:
    """Resize `image`, preserving its aspect ratio, and pad it at the right and bottom.

    With preprocessing version 2, `image` already has a longer side of `image_size`, as in the
    training cache. It is resized again only if its aspect ratio does not fit the input.

    Args:
        image: An RGB array of shape (H, W, 3).
        image_size: The maximum length of the resized image's longer side, in pixels.
        height: The network's input height.
        width: The network's input width.

    Returns:
        The input of shape (height, width, 3), and the width and height of the resized image.
    """
    rows, columns = image.shape[:2]
    scale = min(image_size / max(rows, columns), height / rows, width / columns)
    rows, columns = max(1, round(rows * scale)), max(1, round(columns * scale))
    canvas = np.full((height, width, 3), PADDING, np.uint8)
    canvas[:rows, :columns] = resize_image(image, columns, rows)
    return canvas, (columns, rows)
