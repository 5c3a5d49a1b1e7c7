"""Validation of the class names of a YOLO dataset, in which a name's index is its class id."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from ....blocks.errors import InputError
from ..files import read_text
from ..path_names import fold_name
from .yolo_config import NAMES_FILE, Names, read_names

# Above the label directory, a file such as Darknet's coco.names can belong to another dataset.
DATASET_NAMES_STEMS = ("classes", "labels", "names", "obj", "_darknet")

NameEntry = tuple[int, str, int]  # class id, name, line number


def validate_names(file: Path) -> None:
    """Raise InputError if the YAML or text `file` has a blank name, or repeats a name or id."""
    is_yaml = file.suffix.lower() in (".yaml", ".yml")
    ids_by_name: dict[str, int] = {}
    class_ids = set()
    for class_id, name, line in _read_yaml_entries(file) if is_yaml else _read_text_entries(file):
        if not name:
            reason = f"class id {class_id} has a blank name; name it, or remove the line"
        elif class_id in class_ids:
            reason = f"class id {class_id} is listed twice; give each name its own id"
        elif name in ids_by_name:
            reason = f"class ids {ids_by_name[name]} and {class_id} repeat {name!r}; rename one"
        else:
            ids_by_name[name] = class_id
            class_ids.add(class_id)
            continue
        raise InputError(f"{file}:{line}: {reason}.")


def validate_agreement(expected: Names, directory: Path, *, has_labels: bool) -> None:
    """Raise InputError if a names file in `directory` gives an id another name than `expected`.

    `has_labels` says whether the directory contains label files.
    """
    files = (file for file in directory.iterdir() if NAMES_FILE.fullmatch(fold_name(file.name)))
    for file in sorted(file for file in files if not file.name.startswith(".")):
        if not has_labels and fold_name(file.stem) not in DATASET_NAMES_STEMS:
            continue
        validate_names(file)
        for class_id, name in read_names(file).by_id.items():
            expected_name = expected.by_id.get(class_id, name)
            spellings = name, re.sub(rf"^{class_id}[\s:,]+", "", name)
            if _normalize_class_name(expected_name) not in map(_normalize_class_name, spellings):
                raise InputError(
                    f"Class id {class_id} is {name!r} in {file}, but {expected_name!r} in "
                    f"{expected.file}. Correct or remove the file that does not match the labels."
                )


def _normalize_class_name(name: str) -> str:
    """Ignore case and word separators, which exporters change. `A+` and `A-` stay distinct."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", fold_name(name))


def _read_text_entries(file: Path) -> list[NameEntry]:
    lines = [(text.strip(), line) for line, text in enumerate(read_text(file).splitlines(), 1)]
    # Three lines with a blank second line are not evidence of double spacing.
    if len(lines) > 3 and not any(text for text, _ in lines[1::2]):
        lines = lines[::2]
    while lines and not lines[-1][0]:
        lines.pop()
    return [(class_id, text, line) for class_id, (text, line) in enumerate(lines)]


def _read_yaml_entries(file: Path) -> Iterator[NameEntry]:
    root = yaml.compose(read_text(file), yaml.BaseLoader)
    names = {key.value: value for key, value in root.value}["names"]
    for index, item in enumerate(names.value):
        class_id, node = (int(item[0].value), item[1]) if isinstance(item, tuple) else (index, item)
        yield class_id, node.value.strip(), node.start_mark.line + 1
