"""Reader for Pascal VOC, which has one XML file per image."""

from functools import partial
from pathlib import Path
from typing import cast

from ..annotations import (
    Annotations,
    Box,
    Labels,
    compute_bounds,
    parse_class_name,
    parse_number,
    parse_size,
)
from ..diagnostics import Diagnostics
from ..files import Element, UnreadableFileError, read_xml
from ..source import Source
from .sidecars import read_sidecars


def read_voc(source: Source, files: list[Path]) -> Annotations:
    """Read the VOC `files` of `source`."""
    return Annotations(read_sidecars(source, files, partial(_parse_file, source.diagnostics)))


def _parse_file(diagnostics: Diagnostics, file: Path) -> Labels:
    root = read_xml(file)
    if root.tag != "annotation":
        raise UnreadableFileError(file, f"has the root element <{root.tag}>, not <annotation>")
    boxes = []
    for element in cast(list[Element], root.findall("object")):  # not the <part>s within them
        try:
            boxes.append(_parse_box(element))
        except ValueError as error:
            diagnostics.skip_box(file, element.line, str(error))
    size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
    return Labels(boxes, size, root.findtext("filename", ""))


def _parse_box(element: Element) -> Box:
    # No offset is applied: the VOC devkit counts pixels from 1, but current tools from 0.
    tags = "xmin", "ymin", "xmax", "ymax"
    x1, y1, x2, y2 = (parse_number(element.findtext(f"bndbox/{tag}")) for tag in tags)
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
    name = parse_class_name(element.findtext("name"))
    return Box(name, compute_bounds((x1, x2), (y1, y2)), element.line, difficult)
