"""Discovery of the input files of `predict`, and the names of their annotated copies."""

from collections.abc import Sequence
from pathlib import Path

from ...blocks.errors import InputError
from ..data.files import iter_files
from ..data.images import IMAGE_SUFFIXES
from .video import is_video

OUTPUT_SUFFIXES = (".jpg", ".jpeg", ".png", ".mp4")
LABEL_SUFFIXES = ".txt", ".json", ".xml", ".csv"
IMAGE_DIRECTORY_NAMES = "images", "JPEGImages"
LABEL_DIRECTORY_NAMES = "labels", "annotations", "Annotations"

type Sources = str | Path | Sequence[str | Path]


def list_sources(sources: Sources, output_directory: Path | None) -> dict[str, Path]:
    """Find the images and videos in `sources`, which are files or directories.

    Returns:
        Each file, keyed by the unique path of its annotated copy relative to `output_directory`.

    Raises:
        InputError: A source is missing or empty, or a copy would overwrite a source.
    """
    paths = [*map(Path, [sources] if isinstance(sources, str | Path) else sources)]
    files: dict[str, Path] = {}
    used_names: set[str] = set()
    for source in paths:
        for file in _find_media_files(source, output_directory):
            root = source if len(paths) == 1 and file != source else source.parent
            name = base_name = _get_output_name(file.relative_to(root))
            number = 1
            while name.as_posix().casefold() in used_names:  # some file systems ignore case
                name = base_name.with_stem(f"{base_name.stem}-{(number := number + 1)}")
            used_names.add(name.as_posix().casefold())
            files[name.as_posix()] = file
    if output_directory:
        source_paths = {file.resolve() for file in files.values()}
        for path in map(output_directory.joinpath, files):
            if path.resolve() in source_paths:
                raise InputError(f"An annotated copy would overwrite {path}. Choose another --out.")
    return files


def has_media_only(source: Path) -> bool:
    """Return whether `source` has images or videos, and no file that could hold their labels."""
    files = list(iter_files(source)) if source.is_dir() else [source]
    label_files = (f for f in files if f.suffix.lower() in LABEL_SUFFIXES and f.stat().st_size)
    return any(map(_is_media_file, files)) and not any(label_files)


def find_dataset_root(source: Path) -> Path | None:
    """Return the labeled dataset that has `source` among its images, in a standard layout."""
    for path in (source := source.absolute()), *source.parents[:2]:
        has_labels = any((path.parent / name).is_dir() for name in LABEL_DIRECTORY_NAMES)
        if path.name in IMAGE_DIRECTORY_NAMES and has_labels:
            return path.parent
    return None


def _is_media_file(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES or is_video(file)


def _find_media_files(source: Path, output_directory: Path | None) -> list[Path]:
    """List the images and videos at `source`, except those in a nested `output_directory`."""
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f"There is no image, video or directory at {source}.")
    files = [*filter(_is_media_file, iter_files(source))]
    if output_directory and source.resolve() in output_directory.resolve().parents:
        excluded = source / output_directory.resolve().relative_to(source.resolve())
        files = [file for file in files if not file.is_relative_to(excluded)]
    if not files:
        raise InputError(f"{source} contains no images or videos.")
    return files


def _get_output_name(relative_path: Path) -> Path:
    name = Path(*(part for part in relative_path.parts if part != ".."))
    if name.suffix.lower() in OUTPUT_SUFFIXES:
        return name
    return name.with_name(name.name + (".mp4" if is_video(name) else ".jpg"))
