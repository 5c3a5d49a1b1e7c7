"""Reader for Label Studio JSON and JSON-MIN: a list of tasks, with coordinates in percent."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from ..annotations import (
    Annotations,
    Box,
    Corners,
    Labels,
    compute_bounds,
    compute_rotated_bounds,
    parse_class_name,
    parse_size,
)
from ..diagnostics import Diagnostics
from ..files import read_json
from ..images import IMAGE_SUFFIXES
from ..path_names import find_split_word, parse_path
from ..source import Source
from .entries import BoxError, create_entry

JsonObject = dict[str, Any]

GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "points", "rle", "sequence", "vertices")
LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels", "choices")


class Result(msgspec.Struct):
    id: str | int | None = None
    value: JsonObject = {}
    original_width: object = None
    original_height: object = None


class Annotation(msgspec.Struct):
    result: list[Result] = []
    was_cancelled: bool | None = False
    ground_truth: bool | None = False
    updated_at: str | None = None


class Task(msgspec.Struct):
    data: JsonObject
    annotations: list[Annotation] = []
    completions: list[Annotation] = []  # the key before Label Studio 1.0


class Region(msgspec.Struct):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radius_x: float | None = msgspec.field(default=None, name="radiusX")
    radius_y: float | None = msgspec.field(default=None, name="radiusY")
    points: list[tuple[float, float]] | None = None
    rotation: float | None = None
    original_width: object = None
    original_height: object = None


def read_label_studio(source: Source, files: list[Path]) -> Annotations:
    """Read the exports in `files`. Raises UnreadableFileError if one is not a list of objects."""
    entries, unannotated = [], set()
    for file in files:
        split = find_split_word(file.stem) or source.find_split(file)
        tasks = read_json(file, list[JsonObject] | JsonObject)  # pyright: ignore
        regions_by_image = {}  # JSON-MIN has a row per annotation, and the last one is used
        for index, task in enumerate(tasks if isinstance(tasks, list) else [tasks], start=1):
            try:
                image_name, regions = _parse_task(task)
            except (msgspec.ValidationError, ValueError) as error:
                source.diagnostics.skip_image(file, None, f"task {index}: {error}", split)
                continue
            if regions is None:
                unannotated.add(Path(image_name))
            else:
                regions_by_image[image_name] = regions
        for image_name, regions in regions_by_image.items():
            boxes, errors = _parse_regions(regions, source.diagnostics)
            labels = Labels(boxes, None, image_name)
            entries.append(create_entry(source, file, labels, errors, split))
    source.diagnostics.note_images("Excluded (no submitted annotation)", unannotated)
    return Annotations([entry for entry in entries if entry], is_normalized=True)


def _parse_task(fields: JsonObject) -> tuple[str, list[JsonObject] | None]:
    """Return the image's name and regions. The regions are None if the task is not annotated."""
    if isinstance(fields.get("data"), dict):
        task = msgspec.convert(fields, Task, strict=False)
        submitted = [a for a in task.annotations or task.completions if not a.was_cancelled]
        submitted.sort(key=lambda a: (bool(a.ground_truth), a.updated_at or ""))
        regions = _merge_results(submitted[-1].result) if submitted else None
        return _get_image_name(task.data), regions
    results = [
        Result(None, value, value.get("original_width"), value.get("original_height"))
        for values in fields.values()
        if isinstance(values, list)
        for value in values
        if isinstance(value, dict)
    ]
    regions = _merge_results(results)
    is_submitted = (regions or fields.get("annotation_id")) and not fields.get("was_cancelled")
    return _get_image_name(fields), regions if is_submitted else None


def _get_image_name(data: JsonObject) -> str:
    """Return the path in the task's image URL. It is only compared with local file names."""
    for url in (data.get("image"), *data.values()):
        if isinstance(url, str):
            path = unquote(url.partition("?d=")[2] or url.partition("?")[0])
            if parse_path(path).suffix.lower() in IMAGE_SUFFIXES:
                return path
    raise ValueError("its data has no image URL")


def _merge_results(results: list[Result]) -> list[JsonObject]:
    """Merge the results of each region: a shape and its label can be separate results."""
    regions: dict[object, JsonObject] = defaultdict(dict)
    geometries = [repr([result.value.get(key) for key in GEOMETRY_KEYS]) for result in results]
    for result, geometry in zip(results, geometries, strict=True):
        key = result.id or geometry
        if any(name in regions[key] and name in result.value for name in LABEL_KEYS[:-1]):
            key = object()  # another labeled shape, with a repeated id or the same geometry
        size = {"original_width": result.original_width, "original_height": result.original_height}
        regions[key] = size | result.value | regions[key]
    return [region for region in regions.values() if not region.keys().isdisjoint(GEOMETRY_KEYS)]


def _parse_regions(
    regions: list[JsonObject], diagnostics: Diagnostics
) -> tuple[list[Box], list[BoxError]]:
    boxes, errors = [], []
    for index, fields in enumerate(regions, start=1):
        if "x" in fields and "height" not in fields and "radiusX" not in fields:  # a keypoint
            diagnostics.note_shapes_without_area()
            continue
        try:
            corners = _compute_corners(msgspec.convert(fields, Region, strict=False))
            names = next((fields[key] for key in LABEL_KEYS if fields.get(key)), [""])
            names = map(parse_class_name, msgspec.convert(names, list[str]))
            boxes += [Box(name, corners) for name in names]
        except (msgspec.ValidationError, ValueError) as error:
            errors.append((None, f"region {index}: {error}"))
    return boxes, errors


def _compute_corners(region: Region) -> Corners:
    """Return the bounding box in fractions of the image size. Raises ValueError."""
    if region.points:
        return compute_bounds(*zip(*((x / 100, y / 100) for x, y in region.points), strict=True))
    size = parse_size(region.original_width, region.original_height)
    if (degrees := region.rotation or 0) and not size:
        raise ValueError(f"rotation={degrees} needs original_width and original_height")
    # Rotation is defined in pixels, so x is scaled to the unit of y: percent of the image height.
    aspect_ratio = size[0] / size[1] if size else 1
    match region.x, region.y, region.width, region.height, region.radius_x, region.radius_y:
        case float(x), float(y), _, _, float(radius_x), float(radius_y):
            x, radius_x, is_ellipse = x * aspect_ratio, radius_x * aspect_ratio, True
        case float(x), float(y), float(width), float(height), _, _:
            radius_x, radius_y, is_ellipse = width * aspect_ratio / 2, height / 2, False
            cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
            x = x * aspect_ratio + radius_x * cos - radius_y * sin  # about the top-left corner
            y = y + radius_x * sin + radius_y * cos
        case _:
            raise ValueError("it is not a complete rectangle, polygon or ellipse")
    center, radii = (x, y), (radius_x, radius_y)
    x1, y1, x2, y2 = compute_rotated_bounds(center, radii, degrees, is_ellipse=is_ellipse)
    return x1 / aspect_ratio / 100, y1 / 100, x2 / aspect_ratio / 100, y2 / 100
