"""Saving of contact sheets."""

import io
from pathlib import Path
from typing import Any

from ..blocks.errors import InputError
from ..pipelines.utils.filesystem import atomic_write, get_cache_directory
from ..pipelines.utils.output_directory import open_output_directory


def save_sheet(pixels: Any, user_path: Path | None, flag: str, cache_name: str) -> Path:
    """Save the RGB `pixels` as the `user_path` from `flag`, or else as `cache_name` in the cache.

    Returns:
        The path of the file.
    """
    from PIL import Image

    path = user_path or get_cache_directory("sheets") / f"{cache_name}.jpg"
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    try:
        image.save(buffer, Image.registered_extensions()[path.suffix.lower()], quality=90)
    except (KeyError, OSError, ValueError) as error:
        raise InputError(f"{flag} {path} has an unsupported suffix. Use .jpg or .png.") from error
    with (
        open_output_directory(path.parent, (), flag) as writer,
        writer.write_file(path) if user_path else atomic_write(path) as temporary_path,
    ):
        temporary_path.write_bytes(buffer.getvalue())
    return path
