"""Reader for LabelMe, which has one JSON file per image."""

import math
from functools import partial
from pathlib import Path

import msgspec

from ..annotations import Annotations, Box, Labels, compute_bounds, parse_class_name, parse_size
from ..files import read_json
from ..source import Source
from .sidecars import read_sidecars

SHAPES_WITHOUT_AREA = {"point", "points", "line", "linestrip"}
RESERVED_LABELS = {"__ignore__", "_background_"}


class Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: object = None


class Document(msgspec.Struct, rename="camel"):
    shapes: list[msgspec.Raw]  # decoded individually, so that an invalid one can be skipped
    image_path: str | None = None
    image_width: object = None
    image_height: object = None


def read_labelme(source: Source, files: list[Path]) -> Annotations:
    """Read the LabelMe `files` of `source`."""
    return Annotations(read_sidecars(source, files, partial(_parse_file, source)))


def _parse_file(source: Source, file: Path) -> Labels:
    document = read_json(file, Document)
    diagnostics = source.diagnostics
    instances: dict[object, Box] = {}
    for index, raw in enumerate(document.shapes, start=1):
        try:
            shape = msgspec.json.decode(raw, type=Shape, strict=False)
            if shape.shape_type in SHAPES_WITHOUT_AREA:
                diagnostics.note_shapes_without_area()
            elif source.is_format_1:
                instances[index] = _parse_box(shape)
            elif str(shape.label).strip() not in RESERVED_LABELS:
                box = _parse_box(shape)
                # Shapes with the same label and group_id are parts of one object.
                group_id = str(shape.group_id).removesuffix(".0")
                key = index if shape.group_id in (None, "") else (box.label, group_id)
                corners = box.corners + instances.get(key, box).corners
                instances[key] = Box(box.label, compute_bounds(corners[::2], corners[1::2]))
        except (msgspec.DecodeError, ValueError) as error:
            diagnostics.skip_box(file, None, f"shape {index}: {error}")
    size = parse_size(document.image_width, document.image_height)
    return Labels(list(instances.values()), size, document.image_path or "")


def _parse_box(shape: Shape) -> Box:
    points = shape.points
    if shape.shape_type == "circle":
        (x, y), perimeter_point = points
        radius = math.dist((x, y), perimeter_point)
        points = [(x - radius, y - radius), (x + radius, y + radius)]
    corners = compute_bounds([x for x, _ in points], [y for _, y in points])
    return Box(parse_class_name(str(shape.label)), corners)
