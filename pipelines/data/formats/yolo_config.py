"""YOLO dataset configuration: Ultralytics YAML, Darknet `.data`, and class name files."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ....blocks.errors import InputError
from ..files import UnreadableFileError, read_lines, read_yaml
from ..path_names import find_directory_split, fold_name, is_generic_directory, parse_path
from ..source import Source
from .split_lists import SplitPaths, read_image_list

NAMES_FILE = re.compile(r"(classes|labels|names)\.txt|.*\.(names|labels)")
YAML_NULLS = ("", "~", "null", "None")


@dataclass(frozen=True)
class Names:
    """The class names that `file` defines."""

    file: Path
    by_id: dict[int, str]


@dataclass(frozen=True)
class Config:
    """A parsed config file. `splits` has each split's paths as they are written in it."""

    file: Path
    base: PurePosixPath  # the value of `path:`
    splits: dict[str, list[str]]
    names: Names | None
    has_keypoints: bool

    def resolve_path(self, text: str) -> Path | None:
        """Return the existing local path that the path `text` in the config refers to, or None."""
        return _resolve_path(parse_path(text), self.file.parent, self.base)


def choose_config(source: Source, files: list[Path]) -> Config | None:
    """Read `source.path` if it is among `files`, or else the least deeply nested of them.

    Raises:
        InputError: The choice is ambiguous, or the file is invalid.
    """
    if source.path in files:
        return read_config(source.path)
    min_depth = min((len(file.parts) for file in files), default=0)
    files = [file for file in files if len(file.parts) == min_depth]
    files = [file for file in files if file.suffix != ".data"] or files
    files = [file for file in files if file.stem in ("data", "dataset")] or files
    if len(files) > 1:
        raise InputError(f"{files[0]} and {files[1]} are both dataset configs. Pass one of them.")
    return read_config(files[0]) if files else None


def read_config(file: Path) -> Config:
    """Parse the YAML or `.data` `file`. Raises UnreadableFileError if it is invalid."""
    if file.suffix.lower() == ".data":
        pairs = (line.partition("=") for _, line in read_lines(file))
        fields = {key.strip(): value.strip() for key, _, value in pairs}
    elif not isinstance(fields := read_yaml(file), dict):
        raise UnreadableFileError(file, "should have the keys train, val and names")
    fields = {key: value for key, value in fields.items() if value not in YAML_NULLS}

    splits = {}
    for key, value in fields.items():
        if split := find_directory_split([key]):
            paths = value if isinstance(value, list) else [value]
            if not all(isinstance(path, str) for path in paths):
                raise UnreadableFileError(file, f"`{key}` should be a path or a list of paths")
            splits.setdefault(split, paths)
    base = parse_path(path if isinstance(path := fields.get("path"), str) else "")
    names = _parse_names(fields.get("names"), file)
    return Config(file, base, splits, names, "kpt_shape" in fields)


def read_names(file: Path) -> Names:
    """Return the class names in `file`, one per nonblank line."""
    return Names(file, dict(enumerate(line for _, line in read_lines(file))))


def find_names_file(directory: Path) -> Names | None:
    """Return the names from a file like `classes.txt` or `obj.names` in `directory`, if any."""
    file_names = os.listdir(directory)  # noqa: PTH208
    files = sorted(name for name in file_names if NAMES_FILE.fullmatch(fold_name(name)))
    name_lists = [read_names(directory / name) for name in files if not name.startswith(".")]
    if any(names.by_id != name_lists[0].by_id for names in name_lists):
        raise InputError(f"{' and '.join(files)} in {directory} list different classes. Keep one.")
    return name_lists[0] if name_lists else None


def read_splits(source: Source, config: Config) -> SplitPaths:
    """Return the images of each split in `config`, or no splits if `--images` replaces them.

    Raises:
        InputError: A required split's path does not exist or has no images.
    """
    locations, errors = [], {}
    for split, texts in config.splits.items():
        for text in texts:
            if location := config.resolve_path(text):
                locations.append((split, location))
                _include_split(source, config, location)
            else:
                errors[split] = f"{config.file} sets {split} to {text}, which does not exist."
    if source.image_directory and (errors or any(location.is_dir() for _, location in locations)):
        for split, texts in config.splits.items():  # directory names still identify the splits
            for text in texts:
                names = [name for name in parse_path(text).parts if not is_generic_directory(name)]
                source.split_aliases.setdefault("".join(names[-1:]), split)
        return {}

    splits: SplitPaths = {}
    for split, location in locations:
        if location.is_dir():
            prefix = f"{location}{os.sep}"
            images = [image for image in source.images.paths if str(image).startswith(prefix)]
        else:
            images = read_image_list(source, location, split)
        if images:
            splits.setdefault(split, []).extend(images)
        else:
            errors[split] = f"{config.file} sets {split} to {location}, which has no images."

    # Roboflow lists all three splits, including those that it did not export.
    for split, message in errors.items():
        listed = {image for images in splits.values() for image in images}
        unlisted = split != "test" and set(source.images.paths) - listed
        if split in splits or not listed or unlisted:
            raise InputError(f"{message} Correct the path, or pass --images DIR.")
        source.diagnostics.notes.append(message)
    return splits


def _parse_names(value: object, file: Path) -> Names | None:
    if value is None:
        return None
    if isinstance(value, str):
        if not (listed := _resolve_path(parse_path(value), file.parent, PurePosixPath())):
            raise UnreadableFileError(file, f"`names` is {value!r}, not a list or an existing file")
        return read_names(listed)
    pairs = list(value.items() if isinstance(value, dict) else enumerate(value))  # pyright: ignore
    if not all(str(id_).isdecimal() and isinstance(name, str) for id_, name in pairs):
        raise UnreadableFileError(file, "`names` should be a list of names, or map ids to names")
    return Names(file, dict(sorted((int(id_), name.strip()) for id_, name in pairs)))


def _resolve_path(path: PurePosixPath, directory: Path, base: PurePosixPath) -> Path | None:
    def iter_candidates() -> Iterator[Path]:
        if not base.is_absolute():
            # Roboflow writes ../train for a path in the config file's own directory.
            yield directory / base / re.sub(r"^\.\./", "", str(path))
            yield directory / base / path
        yield directory / path  # a copied dataset uses its own files, not the original's
        yield directory / base / path
        parts = [part for part in (base / path).parts if part not in ("/", "..")]
        for start in range(len(parts)):  # the prefix may be from another computer
            yield directory.joinpath(*parts[start:])
        yield directory.parent / path

    locations = (Path(os.path.normpath(candidate)) for candidate in iter_candidates())
    # A suffix such as `images`, without the split's name, would match every split.
    split = find_directory_split(path.parts[-2:])
    if split:
        locations = (p for p in locations if find_directory_split(p.parts[-2:]) == split)
    return next(filter(os.path.exists, locations), None)


def _include_split(source: Source, config: Config, location: Path) -> None:
    """Add the images and labels of the split at `location`, which may be outside the root."""
    if location.is_dir():
        directories = [location]
    else:
        parents = {parse_path(line).parent for _, line in read_lines(location)}
        directories = [
            _resolve_path(directory, location.parent, config.base) for directory in sorted(parents)
        ]
    for directory in filter(None, directories):
        source.include(directory)
        source.include(Path(re.sub(r"(.*)\bimages\b", r"\1labels", directory.as_posix())))
