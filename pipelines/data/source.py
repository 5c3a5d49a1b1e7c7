"""The inventory of a dataset's files, which the format readers share."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ..utils.output_directory import find_generated_files
from .diagnostics import Diagnostics
from .files import iter_files
from .format_detection import detect_format
from .image_index import ImageIndex
from .images import FORMAT_1_SUFFIXES, IMAGE_SUFFIXES, find_images
from .path_names import find_directory_split, is_generic_directory


class Source:
    """The files under `path`, or under its directory if it is a file.

    Args:
        path: The dataset's directory or one of its files.
        images: The directory given as `--images`.
        format_version: The storage format of the study that reads the dataset. With 1, labels are
            read as when that study was created, so that the dataset's fingerprint is unchanged.
    """

    def __init__(self, path: Path, images: Path | None, format_version: int = 2) -> None:
        self.format_version, self.is_format_1 = format_version, format_version == 1
        self.path = path
        self.root = path if path.is_dir() else path.parent
        self.image_directory = images
        self.diagnostics = Diagnostics()
        self.images = ImageIndex(images, matches_variants=not self.is_format_1)
        self.detect_format = cache(detect_format)
        self.missing_stems: set[str] = set()  # of listed images already reported as missing
        self.split_aliases: dict[str, str] = {}  # custom directory name to split
        self._files: dict[str, dict[Path, None]] = defaultdict(dict)
        self._included: set[Path] = set()

        self.include(self.root)
        if images:
            self._add_images(find_images(images))
        for directory in self.iter_parents():
            if not self.images.paths:
                children = filter(_is_dataset_subdirectory, sorted(directory.iterdir()))
                self._add_images([image for child in children for image in find_images(child)])

    def include(self, directory: Path) -> None:
        """Add the files under `directory`. A config file may refer to paths outside `root`."""
        if not self._included.isdisjoint([directory, *directory.parents]) or not directory.is_dir():
            return
        self._included.add(directory)
        images = []
        for file in iter_files(directory):
            if (suffix := file.suffix.lower()) in IMAGE_SUFFIXES:
                images.append(file)
            else:
                self._files[suffix][file] = None
        if not self.image_directory:
            self._add_images(images)

    def _add_images(self, paths: list[Path]) -> None:
        """Index `paths`, except lpsearch's outputs and HEIC or MPO files with a converted copy."""
        ignored = {path for path in paths if path.suffix.lower() not in FORMAT_1_SUFFIXES}
        if ignored and not self.is_format_1:
            stems = {path.with_suffix("") for path in paths if path not in ignored}
            ignored = {path for path in ignored if path.with_suffix("") in stems}
        excluded = ignored | find_generated_files(paths)
        self.images.add(path for path in paths if path not in excluded)

    def list_files(self, *suffixes: str) -> list[Path]:
        """Return the non-image files that have one of the lowercase `suffixes`."""
        return [file for suffix in suffixes for file in self._files[suffix]]

    def filter_by_format(self, files: list[Path], format_name: str) -> list[Path]:
        """Return the `files` whose detected format is `format_name`."""
        return [file for file in files if self.detect_format(file) == format_name]

    def iter_parents(self) -> Iterator[Path]:
        """Yield the parents of `root` while it is a subdirectory such as `labels` or `test`."""
        directory = self.root
        while _is_dataset_subdirectory(directory):
            yield (directory := directory.parent)

    def find_split(self, *files: Path) -> str | None:
        """Return the first split that the directories of `files` name, below the dataset's root."""
        for file in files:
            parts = file.parts
            for base in (self.root, self.image_directory):
                if base and parts[: len(base.parts)] == base.parts:
                    names = parts[len(base.parts) : -1]
                    names = [self.split_aliases.get(name, name) for name in names]
                    if split := find_directory_split(names):
                        return split
                    break
        return None


def _is_dataset_subdirectory(path: Path) -> bool:
    has_known_name = is_generic_directory(path.name) or bool(find_directory_split([path.name]))
    return has_known_name and path.is_dir()
