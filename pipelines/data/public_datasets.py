"""Public datasets that `--data` accepts by name."""

import tarfile
from pathlib import Path

from filelock import FileLock

from ...blocks.errors import InputError
from ..utils.filesystem import get_cache_directory


def fetch_voc2007() -> Path:
    """Download Pascal VOC 2007 (870 MB) on first use, and return its directory in the cache.

    Raises:
        InputError: The download or extraction failed.
    """
    directory = get_cache_directory("voc2007")
    completion_marker = directory / "complete"
    with FileLock(directory / "lock"):
        if not completion_marker.exists():
            from torchvision.datasets import VOCDetection  # takes seconds to import

            try:
                for image_set in ("trainval", "test"):
                    VOCDetection(directory, year="2007", image_set=image_set, download=True)
            except (OSError, RuntimeError, tarfile.TarError) as error:
                raise InputError(
                    f"Pascal VOC 2007 could not be downloaded: {error}. Try again, or put its two "
                    f".tar files in {directory}."
                ) from error
            completion_marker.touch()
            for archive in directory.glob("*.tar"):
                archive.unlink()
    return directory / "VOCdevkit" / "VOC2007"
