"""Decoding of image files with OpenCV, and conversion of any pixel format to 8-bit RGB."""

from __future__ import annotations

import math
import struct
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from .resizing import PADDING, compute_resized_size, resize_reduced_image

if TYPE_CHECKING:
    from numpy.typing import NDArray

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
JPEG_REDUCTION_FLAGS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}
JPEG_DCT_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
JPEG_EXIF_MARKER, JPEG_SCAN_MARKER = 0xE1, 0xDA
EXIF_ORIENTATION_TAG = 0x0112
FULL_SCALES = (1, 2**8, 2**10, 2**12, 2**14, 2**16)  # of floats, and of each common bit depth
NO_DATA_THRESHOLD = -9999  # GIS tools mark missing pixels with this or less
BACKGROUND_LEVELS = (255, PADDING, 0)
MIN_BACKGROUND_CONTRAST = 48


def choose_jpeg_reduction(size: tuple[int, int], image_size: int) -> int:
    """Return the largest factor (1, 2, 4 or 8) that keeps the longer side at least `image_size`."""
    limit = min(max(size) / image_size, *size)
    return next((reduction for reduction in JPEG_REDUCTION_FLAGS if reduction <= limit), 1)


def decode_resized_jpeg(
    content: bytes, image_size: int
) -> tuple[NDArray[np.uint8], tuple[int, int]] | None:
    """Decode a JPEG at a reduced size, and resize it to a longer side of `image_size`.

    Returns:
        The upright RGB pixels and the upright width and height of the original, or None if
        `content` needs a full decode.
    """
    header = read_jpeg_header(content)
    reduction = choose_jpeg_reduction(header[0], image_size) if header else 1
    if not header or reduction == 1:
        return None
    size, orientation = header
    content += b"" if content.endswith(JPEG_END) else JPEG_END
    image: Any = cv2.imdecode(np.frombuffer(content, np.uint8), JPEG_REDUCTION_FLAGS[reduction])
    if image is None or image.shape[1::-1] != tuple(math.ceil(side / reduction) for side in size):
        return None
    resized_size = compute_resized_size(size, image_size)
    image = resize_reduced_image(image, resized_size, size, reduction, orientation)
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), np.uint8), size


def read_jpeg_header(content: bytes) -> tuple[tuple[int, int], int] | None:
    """Return the upright width and height and the EXIF orientation of an 8-bit DCT JPEG.

    Returns None for any other `content`, and for a malformed header.
    """
    if not content.startswith(JPEG_START):
        return None
    offset, size, orientation = len(JPEG_START), None, None
    try:
        while True:
            prefix, marker, length = struct.unpack_from(">BBH", content, offset)
            if prefix != 0xFF:
                return None
            if marker == JPEG_SCAN_MARKER:
                break
            start = offset + 4
            offset += 1 if marker == 0xFF else 2 + length  # 0xFF is a fill byte
            if marker in JPEG_DCT_FRAME_MARKERS:
                bit_depth, height, width = struct.unpack_from(">BHH", content, start)
                size = (width, height) if bit_depth == 8 else None
            elif marker == JPEG_EXIF_MARKER and content.startswith(b"Exif\0\0", start):
                orientation = orientation or _read_exif_orientation(content[start + 6 : offset])
    except struct.error:
        return None
    orientation = orientation or 1
    return size and ((size[1], size[0]) if orientation >= 5 else size, orientation)


def _read_exif_orientation(exif: bytes) -> int:
    byte_order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):
        (offset,) = struct.unpack_from(byte_order + "I", exif, 4)
        (entry_count,) = struct.unpack_from(byte_order + "H", exif, offset)
        for index in range(entry_count):
            tag, value = struct.unpack_from(byte_order + "H6xH", exif, offset + 2 + 12 * index)
            if tag == EXIF_ORIENTATION_TAG and 1 <= value <= 8:
                return value
    return 1


def decode_image_bytes(content: bytes) -> NDArray[Any] | None:
    """Decode the image file `content`, and apply its EXIF orientation.

    Returns:
        Gray, RGB or RGBA pixels at the file's bit depth, or None if OpenCV cannot decode them.
    """

    def decode_with(flags: int) -> Any:
        return cv2.imdecode(np.frombuffer(content, np.uint8), flags) if content else None

    upright_flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR  # these drop alpha
    if content.startswith(JPEG_START):
        content += b"" if content.endswith(JPEG_END) else JPEG_END
        image = decode_with(upright_flags)
    else:
        image = decode_with(cv2.IMREAD_UNCHANGED)  # this ignores the EXIF orientation
        if image is not None and (b"eXIf" in content or b"EXIF" in content):
            image = _match_orientation(image, decode_with(upright_flags))
    if image is None or image.ndim == 2:
        return image
    if image.dtype == np.uint8 and image.shape[2] == 3:
        return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    return image[..., [2, 1, 0, 3][: image.shape[2]]]


def _match_orientation(image: NDArray[Any], upright: NDArray[Any]) -> NDArray[Any]:
    """Return the rotation or reflection of `image`, with alpha, whose colors equal `upright`."""
    if image.ndim == 2 or image.shape[2] < 4:
        return upright
    colors = np.atleast_3d(upright)
    views = (np.rot90(flipped, count) for flipped in (image, image[::-1]) for count in range(4))
    return next((v for v in views if np.array_equal(v[..., : colors.shape[2]], colors)), upright)


def convert_to_rgb8(
    image: NDArray[Any],
    version: int,
    integer_range: tuple[float, float] | None = None,
    float_range: tuple[float, float] | None = None,
) -> NDArray[np.uint8]:
    """Convert `image` to a uint8 array of shape (H, W, 3), as a model's `preprocessing` specifies.

    Args:
        image: A gray, RGB or RGBA array of any bit depth.
        version: The preprocessing version. Version 1 drops alpha and assumes 16-bit integers.
        integer_range: The values that map to 0 and 256 in an integer image of more than 8 bits.
            Default: chosen from the image's own values.
        float_range: The same for a floating-point image.
    """
    if image.dtype == np.uint8 and image.shape[2:] == (3,):
        return image
    image = np.atleast_3d(image)
    colors = image[..., : 1 if image.shape[2] < 3 else 3]
    if colors.dtype != np.uint8:
        integer_range = (0, 2**16) if version == 1 else integer_range
        value_range = float_range if colors.dtype.kind == "f" else integer_range
        low, high = value_range or choose_value_range(*find_extrema(colors))
        scaled = (colors.astype(np.float32) - low) * (256 / (high - low))
        colors = np.nan_to_num(scaled).clip(0, 255).astype(np.uint8)
    if version > 1 and image.shape[2] in (2, 4):
        colors = _composite_alpha(colors, image[..., -1:])
    return np.ascontiguousarray(np.broadcast_to(colors, (*colors.shape[:2], 3)))


def find_extrema(colors: NDArray[Any]) -> tuple[float, float]:
    """Return the minimum and maximum of `colors`, without dead pixels, borders or no-data."""
    with np.errstate(over="ignore"):
        values = np.nan_to_num(colors.astype(np.float32), nan=0, posinf=0, neginf=0)
    values = cv2.medianBlur(np.ascontiguousarray(values), 3)
    values = values[(values > NO_DATA_THRESHOLD) & (values != 0) & (values != 2**16 - 1)]
    if not values.size or values.min() == values.max():  # a constant image, or a mask
        return 0.0, float(np.nan_to_num(colors).max())
    return float(values.min()), float(values.max())


def choose_value_range(low: float, high: float) -> tuple[float, float]:
    """Return a common bit depth's full scale if `low` to `high` spans half, or else that range."""
    for full_scale in FULL_SCALES:
        if low >= 0 and high <= full_scale <= 2 * (high - low):
            return 0.0, float(full_scale)
    return (low, high) if high > low else (low, low + 1)


def _composite_alpha(colors: NDArray[np.uint8], alpha: NDArray[Any]) -> NDArray[np.uint8]:
    """Blend `colors` onto the background level that hides the fewest visible pixels."""
    if alpha.min() == alpha.max():  # opaque, or a channel that the writer left unused
        return colors
    opacity = alpha.astype(np.float32) / alpha.max()
    visible_levels = colors[opacity[..., 0] > 0.5].mean(axis=1)
    background = min(
        BACKGROUND_LEVELS,
        key=lambda level: np.count_nonzero(abs(visible_levels - level) < MIN_BACKGROUND_CONTRAST),
    )
    return np.rint(colors * opacity + background * (1 - opacity)).astype(np.uint8)
