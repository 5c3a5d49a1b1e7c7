"""Normalization of file names, and detection of split names in paths."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath
from urllib.parse import unquote

SPLITS = ("train", "val", "test")

# Generic directories name a file type, not a subset: images/a/1.jpg matches labels/a/1.txt.
GENERIC = r"(?:jpeg|png)?images?|imgs?|labels?|annotations?|anns?|xmls?|jsons?|imagesets|main"
GENERIC_DIRECTORY = re.compile(GENERIC)

SPLIT = r"(train|val|test)(?:val|ing|id|idation)?"
SPLIT_DIRECTORY = re.compile(
    rf"(?:(?:obj|{GENERIC})[_ -])?{SPLIT}[_ -]?(?:\d*|data|set|dataset|{GENERIC})"
)
SPLIT_WORD = re.compile(rf"(?<![a-z]){SPLIT}(?![a-z])")


def fold_name(name: str) -> str:
    """Return `name` case-folded and in Unicode NFC, because macOS stores names in NFD."""
    return unicodedata.normalize("NFC", name).casefold()


def normalize_name(name: str) -> str:
    """Return `name` without percent-encoding, case, and punctuation other than between digits."""
    name = re.sub(r"[\W_]+", " ", fold_name(unquote(name)))
    return re.sub(r"(?<!\d) | (?!\d)", "", name)


def get_natural_sort_key(name: str) -> str:
    """Return a key for `name` that sorts frame_9 before frame_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def parse_path(text: str) -> PurePosixPath:
    """Parse the path `text` from a label file, which may have Windows separators."""
    return PurePosixPath(text.strip().replace("\\", "/"))


def is_generic_directory(name: str) -> bool:
    """Return whether `name` denotes only a file type, such as `images` or `labels`."""
    return bool(GENERIC_DIRECTORY.fullmatch(fold_name(name)))


def find_directory_split(names: Sequence[str]) -> str | None:
    """Return the split of the innermost directory in `names` like `valid` or `train2017`."""
    matches = (SPLIT_DIRECTORY.fullmatch(fold_name(name)) for name in reversed(names))
    return next((match[1] for match in matches if match), None)


def find_split_word(name: str) -> str | None:
    """Return the last split that is a word of `name`, as in `instances_val2017`."""
    return next(reversed(SPLIT_WORD.findall(fold_name(name))), None)
