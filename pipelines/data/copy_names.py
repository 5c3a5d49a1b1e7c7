"""Detection of augmented copies of an image from their file names."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from .path_names import fold_name

MAX_COPY_COUNT = 32  # more images with one base name are a numbered series, not copies
_AUGMENTATION = (
    r"(?:aug|copy|[hv]?flip|mirror|rot|tilt|crop|zoom|scale|shear|shift|blur|nois|bright|dark"
    r"|gr[ae]y|contrast)"
)
_ROBOFLOW_SUFFIX = re.compile(r"(?:_[a-z]{3,4})?\.rf\.[0-9a-f]+$")
_AUGMENTATION_AFFIX = re.compile(
    rf"^(?:{_AUGMENTATION}[a-z]*(?: of|[ _-]*\d+(?=[ _-]+(?:[a-z]|\d{{3}})))?[ _-]+)+(?=.*\d)"
    rf"|(?<=\d)[ _-]+{_AUGMENTATION}.*"
)
_COUNTER_SUFFIX = re.compile(r"(?P<base>.*\d.*?)[ _-]+\(?(?P<counter>\d+)\)?")
_SEPARATOR = re.compile(r"[ _.-]+")


def get_source_name(image: Path) -> str:
    """Return the stem of `image` without the affixes of Roboflow and augmentation scripts."""
    return _AUGMENTATION_AFFIX.sub("", _ROBOFLOW_SUFFIX.sub("", fold_name(image.stem)))


def is_marked_copy(image: Path) -> bool:
    """Return whether the name of `image` has an augmentation affix."""
    return get_source_name(image) != fold_name(image.stem)


def find_marked_families(images: Sequence[Path]) -> list[list[int]]:
    """Return groups of indices of `images` with the same source name, across directories."""
    names = [get_source_name(image) for image in images]
    directories = defaultdict(list)  # of the originals, by name
    for image, name in zip(images, names, strict=True):
        if name == fold_name(image.stem):
            directories[name].append(image.parent)

    def get_key(image: Path, name: str) -> Hashable:
        # Originals with one name in several directories are distinct, and so are their copies.
        return (name, image.parent) if len(directories[name]) > 1 else name

    return _group_indices(list(map(get_key, images, names)))


def find_derived_names(images: Sequence[Path]) -> dict[int, int]:
    """Map the index of each of `images` that extends another's name to that image's index.

    For example, `img7_0` extends `img7`.
    """
    stems = [fold_name(image.stem) for image in images]
    stem_counts = Counter(stems)
    by_path = {(image.parent, stems[index]): index for index, image in enumerate(images)}
    by_stem = {stem: index for index, stem in enumerate(stems) if stem_counts[stem] == 1}
    originals = {}
    for index, image in enumerate(images):
        for part in _list_affixes(stems[index]):
            if (original := by_path.get((image.parent, part), by_stem.get(part))) is not None:
                originals[index] = original
                break
    counts = Counter(originals.values())
    return {copy: source for copy, source in originals.items() if counts[source] <= MAX_COPY_COUNT}


def find_counter_families(images: Sequence[Path]) -> list[list[int]]:
    """Return groups of indices of `images` that differ only in a counter, as in `img7_0`."""
    matches = [_COUNTER_SUFFIX.fullmatch(fold_name(image.stem)) for image in images]
    keys = [(i.parent, m["base"]) if m else i for i, m in zip(images, matches, strict=True)]
    counters = [int(match["counter"]) if match else 0 for match in matches]
    return [family for family in _group_indices(keys) if max(counters[i] for i in family) < 100]


def _list_affixes(stem: str) -> list[str]:
    """Return the prefixes and suffixes of `stem` that a separator delimits, longest first."""
    separators = list(_SEPARATOR.finditer(stem))
    parts = [stem[: s.start()] for s in separators] + [stem[s.end() :] for s in separators]
    return sorted(filter(None, parts), key=len, reverse=True)


def _group_indices(keys: Sequence[Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return [group for group in groups.values() if 1 < len(group) <= MAX_COPY_COUNT + 1]
