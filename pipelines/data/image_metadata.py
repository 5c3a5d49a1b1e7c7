"""Cached per-image metadata: size, hashes, thumbnail, and whether the file can be decoded."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from ..utils.filesystem import atomic_write, get_cache_directory
from ..utils.serialization import compute_digest
from .config import Preprocessing, ValueRange
from .dataset import THUMBNAIL_SIDE
from .files import UnreadableFileError, read_bytes
from .images import decode_image
from .limits import MAX_IMAGE_BYTES

FORMAT_1_THUMBNAIL_SIDE = 16
CACHE_VERSION = 2  # increment when `ImageMetadata` or decoding changes
BATCH_SIZE = 32
THREAD_COUNT = min(8, os.cpu_count() or 1)

FileSignature = tuple[int, int, int]


class ImageMetadata(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The result of decoding one image. The field order is the cache format."""

    signature: FileSignature
    width: int
    height: int
    orientation: int
    file_hash: bytes
    pixel_hash: bytes  # equal for files that differ only in their metadata
    thumbnail: bytes  # square, grayscale
    extrema: ValueRange | None = None  # of an image that is deeper than 8 bits
    is_float: bool = False


def get_file_signature(file: Path) -> FileSignature:
    """Return the size, mtime and ctime of `file`. The ctime reveals edits that restore mtime."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def inspect_images(
    images: Sequence[Path], root: Path, format_version: int
) -> dict[Path, ImageMetadata | UnreadableFileError]:
    """Return the metadata or the decoding error of each image.

    Args:
        images: The files to inspect. Only new and modified ones are decoded.
        root: The dataset's directory, which is the cache key.
        format_version: Selects the preprocessing and the thumbnail size.
    """
    key = compute_digest([CACHE_VERSION, format_version, os.fsencode(root)])
    cache = get_cache_directory("images") / f"{key}.msgpack"
    try:
        cached = msgspec.msgpack.decode(cache.read_bytes(), type=dict[bytes, ImageMetadata])
    except FileNotFoundError, msgspec.DecodeError:
        cached = {}

    results: dict[Path, ImageMetadata | UnreadableFileError] = {}
    for image in images:
        metadata = cached.get(os.fsencode(image))
        if metadata and _is_current(metadata, image):
            results[image] = metadata

    uncached = [image for image in dict.fromkeys(images) if image not in results]
    inspect = partial(_inspect_image, format_version=format_version)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        batches = batched(uncached, BATCH_SIZE)
        for batch in pool.map(lambda batch: {image: inspect(image) for image in batch}, batches):
            results |= batch

    decoded = [image for image in uncached if isinstance(results[image], ImageMetadata)]
    if updates := {os.fsencode(image): results[image] for image in decoded}:
        with atomic_write(cache) as temporary_path:
            temporary_path.write_bytes(msgspec.msgpack.encode(cached | updates))
    return results


def _is_current(metadata: ImageMetadata, image: Path) -> bool:
    try:
        return metadata.signature == get_file_signature(image)
    except OSError:
        return False


def _inspect_image(image: Path, format_version: int) -> ImageMetadata | UnreadableFileError:
    side = FORMAT_1_THUMBNAIL_SIDE if format_version == 1 else THUMBNAIL_SIDE
    try:
        signature, content = get_file_signature(image), read_bytes(image, MAX_IMAGE_BYTES)
        decoded = decode_image(image, 2 * side, Preprocessing(format_version), content)
    except OSError as error:
        return UnreadableFileError(image, f"cannot be read: {error.strerror}")
    except UnreadableFileError as error:
        return UnreadableFileError(image, error.reason)  # the traceback would retain the pixels
    rgb_image, width, height, orientation, raw_pixels, is_truncated = decoded
    if format_version == 1 and (is_truncated or raw_pixels is not None):
        return UnreadableFileError(image, "is unsupported in format 1, which this run uses")
    pixels = (rgb_image if raw_pixels is None else raw_pixels).tobytes()
    hashes = _hash_bytes(content), _hash_bytes(b"%dx%d" % (width, height) + pixels)
    thumbnail = rgb_image.convert("L").resize((side, side), Image.Resampling.BOX).tobytes()
    metadata = ImageMetadata(signature, width, height, orientation, *hashes, thumbnail)
    if raw_pixels is None:
        return metadata
    from ..runtimes.decoding import find_extrema

    extrema = find_extrema(np.atleast_3d(raw_pixels)[..., :3])
    return msgspec.structs.replace(metadata, extrema=extrema, is_float=raw_pixels.dtype.kind == "f")


def _hash_bytes(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]
