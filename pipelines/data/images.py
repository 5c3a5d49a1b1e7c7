"""Decoding of image files to upright 8-bit RGB."""

import io
import math
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pi_heif
from msgspec.structs import asdict
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from .config import DEFAULT_PREPROCESSING, Preprocessing
from .files import UnreadableFileError, iter_files, read_bytes
from .limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS

FORMAT_1_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".avif", ".ppm", ".pgm"}
)
IMAGE_SUFFIXES = FORMAT_1_SUFFIXES | {".jpe", ".mpo", ".jp2", ".j2k", ".heic", ".heif", ".hif"}
# Preprocessing version 1 decodes a JPEG at no less than this multiple of the target size.
FORMAT_1_DECODE_FACTOR = 4
# An allowlist, because some of Pillow's other decoders run external programs.
DECODERS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "WEBP", "TIFF", "AVIF", "JPEG2000", "HEIF")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
# A truncated JPEG is accepted if no more than the larger of these is missing.
MAX_MISSING_FRACTION, MAX_MISSING_PIXELS = 0.01, 512

# The transform for each EXIF orientation. Orientations 5 to 8 swap width and height.
EXIF_TRANSFORMS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS  # Pillow's default rejects images from some phones
pi_heif.register_heif_opener(thumbnails=False)


class DecodedImage(NamedTuple):
    """The result of `decode_image`."""

    image: Image.Image  # upright RGB, possibly at a reduced size
    width: int  # upright and at full size
    height: int
    orientation: int
    raw_pixels: NDArray[Any] | None = None  # before scaling, if deeper than 8 bits
    is_truncated: bool = False


def find_images(directory: Path) -> list[Path]:
    """Return the images under `directory` in name order, without hidden and system files."""
    return [file for file in iter_files(directory) if file.suffix.lower() in IMAGE_SUFFIXES]


def read_image(
    path: Path, longer_side: int | None = None, preprocessing: Preprocessing = DEFAULT_PREPROCESSING
) -> NDArray[np.uint8]:
    """Return upright RGB pixels (H, W, 3). See `decode_image` for arguments and errors."""
    return np.array(decode_image(path, longer_side, preprocessing).image)


def read_resized_images(
    path: Path, image_sizes: Collection[int], preprocessing: Preprocessing
) -> tuple[list[NDArray[np.uint8]], tuple[int, int]]:
    """Decode and resize an image file as the exported detector does with `preprocessing`.

    A JPEG is decoded once for each distinct reduction, so that the pixels at one size do not depend
    on the other `image_sizes`. Version 1 decodes once, for the largest size.

    Args:
        path: The file.
        image_sizes: The lengths of the longer side, in pixels.
        preprocessing: Selects the conversion to 8-bit RGB, the decoding and the resizing.

    Returns:
        Upright RGB pixels (H, W, 3) for each size, and the upright width and height of the file.

    Raises:
        UnreadableFileError: See `decode_image`.
    """
    from ..runtimes import decoding, resizing

    if preprocessing.version == 1:
        decoded = decode_image(path, FORMAT_1_DECODE_FACTOR * max(image_sizes), preprocessing)
        pixels, source_size = np.asarray(decoded.image), (decoded.width, decoded.height)
        sizes = (resizing.compute_resized_size(source_size, side) for side in image_sizes)
        return [resizing.resize_image(pixels, *size) for size in sizes], source_size

    content = read_bytes(path, MAX_IMAGE_BYTES)
    header = decoding.read_jpeg_header(content)

    @cache
    def decode_reduced(reduction: int) -> tuple[NDArray[np.uint8], DecodedImage]:
        decoded = decode_image(path, None, preprocessing, content, reduction)
        return np.asarray(decoded.image), decoded

    images, source_size = [], (0, 0)
    for image_size in image_sizes:
        reduction = decoding.choose_jpeg_reduction(header[0], image_size) if header else 1
        pixels, decoded = decode_reduced(reduction)
        source_size = decoded.width, decoded.height
        size = resizing.compute_resized_size(source_size, image_size)
        image = resizing.resize_reduced_image(
            pixels, size, source_size, reduction, decoded.orientation
        )
        images.append(np.ascontiguousarray(image))
    return images, source_size


def decode_image(
    path: Path,
    longer_side: int | None,
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING,
    content: bytes | None = None,
    reduction: int = 1,
) -> DecodedImage:
    """Decode an image file.

    Args:
        path: The file.
        longer_side: A JPEG may be decoded at a reduced size, with at least this longer side.
        preprocessing: The conversion of high-bit-depth and transparent pixels to 8-bit RGB.
        content: The file's bytes, if they have been read already.
        reduction: The exact factor (1, 2, 4 or 8) by which to reduce each side of a JPEG, if
            `longer_side` is None.

    Raises:
        UnreadableFileError: The file is missing, corrupt, too large or of an unknown format.
    """
    content = read_bytes(path, MAX_IMAGE_BYTES) if content is None else content
    try:
        try:
            return _decode_content(content, longer_side, preprocessing, reduction)
        except OSError:
            if repaired := _repair_jpeg(content):
                decoded = _decode_content(repaired, longer_side, preprocessing, reduction)
                return decoded._replace(is_truncated=True)
            raise
    except Image.DecompressionBombError:
        raise UnreadableFileError(path, f"has more than {MAX_IMAGE_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadableFileError(path, "is not an image in a supported format") from None
    except Exception as error:  # Pillow raises many exception types for corrupt files
        raise UnreadableFileError(path, f"cannot be decoded: {error}") from error


def _decode_content(
    content: bytes, longer_side: int | None, preprocessing: Preprocessing, reduction: int
) -> DecodedImage:
    try:
        image = Image.open(io.BytesIO(content), formats=DECODERS)
    except Image.UnidentifiedImageError:
        if not content.startswith(TIFF_SIGNATURES):
            raise
        _check_pixel_count(*_read_tiff_size(content))  # Pillow has no mode for float RGB
        return _decode_high_bit_depth(content, preprocessing, orientation=1)
    width, height = image.size
    _check_pixel_count(width, height)
    has_high_bit_depth = _has_high_bit_depth(image, content)
    if longer_side:
        scale = longer_side / max(width, height)
        image.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
    elif reduction > 1:
        image.draft(None, (width // reduction, height // reduction))
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    orientation = int(orientation) if orientation in EXIF_TRANSFORMS else 1
    if has_high_bit_depth and (preprocessing.version > 1 or image.mode == "F"):
        return _decode_high_bit_depth(content, preprocessing, orientation)
    rgb_image = _convert_to_rgb(image, preprocessing)
    if orientation >= 5:
        width, height = height, width
    if orientation > 1:
        rgb_image = rgb_image.transpose(EXIF_TRANSFORMS[orientation])
    return DecodedImage(rgb_image, width, height, orientation)


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError


def _read_tiff_size(content: bytes) -> tuple[int, int]:
    tags, stream = TiffImagePlugin.ImageFileDirectory_v2(content[:8]), io.BytesIO(content)
    stream.seek(tags.next)
    tags.load(stream)
    return tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]


def _has_high_bit_depth(image: Image.Image, content: bytes) -> bool:
    """Return whether channels exceed 8 bits. Pillow's mode does not show it for color images."""
    if image.mode.startswith(("I", "F")):
        return True
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return np.max(image.tag_v2.get(ExifTags.Base.BitsPerSample, 1)) > 8
    return image.format == "PNG" and content[24] > 8  # the bit depth in the IHDR chunk


def _decode_high_bit_depth(
    content: bytes, preprocessing: Preprocessing, orientation: int
) -> DecodedImage:
    """Decode with the exported detector's code, because Pillow truncates color to 8 bits."""
    from ..runtimes import decoding  # imports OpenCV, which most datasets do not need

    if (pixels := decoding.decode_image_bytes(content)) is None:
        raise ValueError("OpenCV does not support its sample format")
    rgb_image = Image.fromarray(decoding.convert_to_rgb8(pixels, **asdict(preprocessing)))
    return DecodedImage(rgb_image, *rgb_image.size, orientation, pixels)


def _convert_to_rgb(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    if image.mode.startswith("I"):  # only with format 1 preprocessing
        pixels = np.asarray(image)
    elif image.has_transparency_data:
        pixels = np.asarray(image.convert("RGBA"))
    else:
        return image if image.mode == "RGB" else image.convert("RGB")
    from ..runtimes.decoding import convert_to_rgb8

    return Image.fromarray(convert_to_rgb8(pixels, **asdict(preprocessing)))


def _repair_jpeg(content: bytes) -> bytes | None:
    """Return `content` with an end marker if it is a slightly truncated JPEG, or else None.

    The missing pixels are those that depend on the padding inserted before the marker.
    """
    if not content.startswith(b"\xff\xd8"):
        return None
    content = content.removesuffix(b"\xff")
    repaired, padded = content + b"\xff\xd9", content + b"\x2a" * len(content) + b"\xff\xd9"
    first, second = (
        np.asarray(Image.open(io.BytesIO(data), formats=["JPEG"]).convert("L"), np.int16)
        for data in (repaired, padded)
    )
    missing_count = np.count_nonzero(abs(first - second) > 8)
    max_count = max(MAX_MISSING_PIXELS, MAX_MISSING_FRACTION * first.size)
    return repaired if missing_count <= max_count else None
