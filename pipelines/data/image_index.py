"""Resolution of the image names and paths in label files to image files."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from .images import IMAGE_SUFFIXES
from .path_names import (
    find_directory_split,
    fold_name,
    is_generic_directory,
    normalize_name,
    parse_path,
)

Key = tuple[str, ...]

HASH_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")  # Label Studio adds it to file names
NO_IMAGE_MESSAGE = "no matching image was found; pass its directory as --images DIR"


@lru_cache(maxsize=4096)
def _get_directory_key(directory: str) -> Key:
    names = filter(None, directory.split("/"))
    return tuple(fold_name(name) for name in names if not is_generic_directory(name))


def _get_key(path: str) -> Key:
    """Return the key that a label file at `path` shares with its image.

    It consists of the case-folded stem and directories, without generic ones such as `labels`.
    """
    directory, _, name = path.rpartition("/")
    return (*_get_directory_key(directory), fold_name(name.rpartition(".")[0]))


def apply_preferences(images: list[Path], *preferences: Callable[[Path], bool]) -> list[Path]:
    """Filter `images` by each of `preferences` in turn, skipping any that no image satisfies."""
    for is_preferred in preferences:
        if len(images) > 1:
            images = [image for image in images if is_preferred(image)] or images
    return images


def describe_mismatch(images: list[Path]) -> str:
    """Return the error message for a lookup that matched no `images`, or several."""
    return f"it matches both {images[0]} and {images[1]}" if images else NO_IMAGE_MESSAGE


def _normalize_stem(stem: str) -> str:
    """Normalize `stem`, which may include an encoded directory or an image's extension."""
    path = parse_path(unquote(stem))
    return normalize_name(path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name)


class ImageIndex:
    """Looks up images by the names and paths that label files contain.

    Args:
        directory: The value of `--images`.
        matches_variants: Whether `find_variant_stems` is enabled. Format 1 had no such matching.
    """

    def __init__(self, directory: Path | None, *, matches_variants: bool = True) -> None:
        self.matches_variants = matches_variants
        self._stems_by_variant: dict[tuple[str, bool], set[str]] = defaultdict(set)
        self.directory = directory
        self.paths: list[Path] = []
        self._by_key: dict[Key, list[Path]] = defaultdict(list)
        self._by_suffix: dict[int, dict[Key, list[Path]]] = {}

    def add(self, images: Iterable[Path]) -> None:
        """Add the `images` that are not in the index yet."""
        self._by_suffix.clear()
        self._stems_by_variant.clear()
        for image in images:
            matches = self._by_key[_get_key(image.as_posix())]
            if image not in matches:
                matches.append(image)
                self.paths.append(image)

    def find_adjacent(self, file: Path) -> list[Path]:
        """Return the images with the key of `file`: next to it, or in `images` for `labels`."""
        return self._by_key.get(_get_key(file.as_posix()), [])

    def find_by_suffix(self, path: str) -> list[Path]:
        """Return the images whose keys share the longest suffix with the key of `path`."""
        key, matches = _get_key(path), []
        for length in range(1, len(key) + 1):
            if length not in self._by_suffix:
                self._by_suffix[length] = defaultdict(list)
                for other, images in self._by_key.items():
                    self._by_suffix[length][other[-length:]] += images
            matches = self._by_suffix[length].get(key[-length:], matches)
            if len(matches) < 2:
                break
        return matches

    def find_variant_stems(self, stem: str) -> list[str]:
        """Return the image stems that equal `stem` up to encoding, punctuation or a hash prefix.

        Only one of the two may have the prefix: different prefixes denote different images.
        """
        if not self.matches_variants:
            return []
        index = self._stems_by_variant  # by normalized stem, and whether a prefix was removed
        if not index:
            for image in self.paths:
                index[_normalize_stem(image.stem), False].add(image.stem)
                if HASH_PREFIX.match(image.stem):
                    index[_normalize_stem(HASH_PREFIX.sub("", image.stem)), True].add(image.stem)
        normalized, unprefixed = _normalize_stem(stem), _normalize_stem(HASH_PREFIX.sub("", stem))
        matches = index.get((normalized, False)) or index.get((normalized, True))
        matches = matches or index.get((unprefixed, False), ())
        # Among stems that differ only in punctuation, prefer the one with the same punctuation.
        decoded = unquote(HASH_PREFIX.sub("", stem))
        exact = [match for match in matches if HASH_PREFIX.sub("", match) == decoded]
        return sorted(exact or matches)

    def find_by_name(self, text: str, label_file: Path, split: str | None = None) -> list[Path]:
        """Return the images that match the name or path `text`. A valid reference matches one.

        Args:
            text: A reference to an image, possibly written on another computer.
            label_file: The file that contains `text`. Relative paths start at its directory.
            split: The split whose images are preferred.
        """
        path = parse_path(text)
        if images := self._find_by_path(path, label_file, split):
            return images
        suffix = path.suffix if path.suffix.lower() in IMAGE_SUFFIXES else ""
        stems = self.find_variant_stems(path.name.removesuffix(suffix))
        variants = (path.parent / f"{stem}{suffix or '.jpg'}" for stem in stems)
        matches = (self._find_by_path(variant, label_file, split) for variant in variants)
        return list(dict.fromkeys(chain.from_iterable(matches)))

    def _find_by_path(self, path: PurePosixPath, label_file: Path, split: str | None) -> list[Path]:
        name = str(path) if path.suffix.lower() in IMAGE_SUFFIXES else f"{path}.jpg"
        full_path = os.path.normpath((self.directory or label_file.parent) / name)
        matches = self._by_key.get(_get_key(full_path.replace(os.sep, "/")))
        matches = matches or self.find_by_suffix(name)
        # A missing val/1.jpg must not resolve to train/1.jpg.
        if path_split := find_directory_split(path.parts[-3:-1]):
            allowed = path_split, None
            matches = [i for i in matches if find_directory_split(i.parts[-3:-1]) in allowed]
        return apply_preferences(
            matches,
            lambda image: find_directory_split(image.parent.parts) == split,
            lambda image: image.parent.name == path.parent.name,
            lambda image: path.name in (image.name, image.stem),
            lambda image: fold_name(image.name) == fold_name(path.name),
        )
