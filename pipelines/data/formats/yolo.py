"""Reader for YOLO, which has one text file per image and one normalized box per line."""

from functools import cache
from pathlib import Path

from ....blocks.errors import InputError
from ..annotations import Annotations, Box, Labels
from ..source import Source
from .sidecars import read_sidecars
from .yolo_config import Config, Names, choose_config, find_names_file, read_splits
from .yolo_lines import LineParser, read_label_lines
from .yolo_names import validate_agreement, validate_names

MAX_COORDINATE = 2  # a box may extend past its image, but a larger coordinate is in pixels


def read_yolo(source: Source, config_files: list[Path]) -> Annotations:
    """Read the YOLO labels of `source`, with the splits and names from one of `config_files`.

    Raises:
        InputError: The config or class names are invalid, or coordinates are in pixels.
    """
    config = choose_config(source, config_files)
    splits = read_splits(source, config) if config else {}
    label_files = source.filter_by_format(source.list_files(".txt"), "yolo")
    if not label_files:
        return Annotations([])

    parser = LabelFileParser(source, config, label_files)
    entries = read_sidecars(source, label_files, parser.parse, splits, unlabeled_is_background=True)
    if not source.is_format_1:
        parser.validate_class_names()
    return Annotations(entries, parser.list_classes(), is_normalized=True)


class LabelFileParser:
    """Parses label files, each with the class names that apply to its directory."""

    def __init__(self, source: Source, config: Config | None, label_files: list[Path]) -> None:
        self.source, self.config = source, config
        self.line_parser = LineParser(
            label_files,
            has_keypoints=bool(config and config.has_keypoints),
            is_format_1=source.is_format_1,
        )
        self.names_by_directory: dict[Path, Names | None] = {}
        self.find_names_file = cache(find_names_file)
        self.unnamed_ids: set[int] = set()
        self.lines_in_pixels: set[tuple[Path, int]] = set()

    def list_classes(self) -> list[str]:
        """Return the class names of the files parsed so far, in id order."""
        lists = [names.by_id.values() for names in self.names_by_directory.values() if names]
        if self.unnamed_ids:
            self.source.diagnostics.notes.append(
                "No data.yaml or classes.txt names the classes, so their ids are used as names."
            )
        return [*(name for names in lists for name in names), *map(str, sorted(self.unnamed_ids))]

    def parse(self, file: Path) -> Labels:
        """Return the boxes in `file`. Raises InputError for a class id without a name."""
        names, boxes = self._get_names(file.parent), []
        for line, text in read_label_lines(file):
            try:
                class_id, corners = self.line_parser.parse_line(text)
            except ValueError as error:
                self.source.diagnostics.skip_box(file, line, str(error))
                continue
            if max(corners) > MAX_COORDINATE:
                self._skip_line_in_pixels(file, line, text)
            elif names is None:
                self.unnamed_ids.add(class_id)
                boxes.append(Box(str(class_id), corners, line))
            elif class_id in names.by_id:
                boxes.append(Box(names.by_id[class_id], corners, line))
            else:
                self.validate_class_names()  # a blank name is the more specific error
                raise InputError(
                    f"{file}:{line}: class id {class_id} is not among the {len(names.by_id)} names "
                    f"in {names.file}. Ids start at 0. Add the name, or correct the id."
                )
        return Labels(boxes)

    def _skip_line_in_pixels(self, file: Path, line: int, text: str) -> None:
        """Skip the first line in pixels as a typo. A second one means that the unit is wrong."""
        reason = f"{text[:80]!r} is in pixels, but YOLO coordinates are normalized (0 to 1)"
        self.lines_in_pixels.add((file, line))
        if len(self.lines_in_pixels) > 1:
            raise InputError(f"{file}:{line}: {reason}. Divide by the image's width and height.")
        self.source.diagnostics.skip_box(file, line, reason)

    def _get_names(self, directory: Path) -> Names | None:
        if directory not in self.names_by_directory:
            names = self.config and self.config.names
            self.names_by_directory[directory] = names or self._find_names(directory)
        return self.names_by_directory[directory]

    def validate_class_names(self) -> None:
        """Raise InputError if the names in use are invalid, or if a names file contradicts them."""
        for file in sorted({names.file for names in self.names_by_directory.values() if names}):
            validate_names(file)
        if self.config and self.config.names:
            root, label_directories = self.source.root, self.names_by_directory.keys()
            parents = {parent for directory in label_directories for parent in directory.parents}
            directories = {parent for parent in parents if parent.is_relative_to(root)}
            for directory in sorted({root, *directories, *label_directories}):
                has_labels = directory in label_directories
                validate_agreement(self.config.names, directory, has_labels=has_labels)

    def _find_names(self, directory: Path) -> Names | None:
        """Return the nearest names file. LabelImg writes one per directory, and they may differ."""
        source = self.source
        parents = [parent for parent in directory.parents if parent.is_relative_to(source.root)]
        image_directories = [image.parent for image in source.images.paths[:1]]
        for candidate in (directory, *parents, *image_directories):
            if names := self.find_names_file(candidate):
                return names
        for parent in source.iter_parents():
            files = source.filter_by_format(sorted(parent.iterdir()), "yolo-config")
            config = choose_config(source, files)
            if names := (config and config.names) or self.find_names_file(parent):
                return names
        return None
