"""Reader for CVAT XML, for images and for video, which has one file per task or project."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from ..annotations import (
    Annotations,
    Box,
    Corners,
    Entry,
    Labels,
    compute_bounds,
    compute_rotated_bounds,
    parse_class_name,
    parse_number,
    parse_size,
)
from ..diagnostics import Diagnostics
from ..files import Element, UnreadableFileError, read_xml
from ..path_names import find_split_word
from ..source import Source
from .entries import BoxError, create_entry

SHAPES_WITH_AREA = {"box", "polygon", "ellipse", "mask"}


def read_cvat(source: Source, files: list[Path]) -> Annotations:
    """Read the CVAT `files` of `source`. Raises UnreadableFileError for an invalid file."""
    entries, classes = [], []
    for file in files:
        root = read_xml(file)
        classes += [(name.text or "").strip() for name in root.iterfind("meta//labels/label/name")]
        file_split = find_split_word(file.stem) or source.find_split(file)
        file_entries = []
        for element, labels, errors in _iter_image_labels(root, file, source.diagnostics):
            split = find_split_word(element.get("subset", "")) or file_split
            if entry := create_entry(source, file, labels, errors, split, element.line):
                file_entries.append(entry)
        entries += file_entries
        if root.find("image") is None and not source.is_format_1:
            entries += _find_background_frames(source, root, file, file_entries, file_split)
    return Annotations(entries, [name for name in classes if name])


def _find_background_frames(
    source: Source, root: Element, file: Path, labeled: list[Entry], split: str | None
) -> Iterator[Entry]:
    """Yield the video's frames that have an image file but no shape. `labeled` are the others."""
    frame_range = _parse_frame_range(root)
    shapes = (shape for shape in root.iterfind("track/*") if shape.get("outside") != "1")
    frames_with_shapes = {shape.get("frame", "").zfill(6) for shape in shapes}
    directories = {entry.image.parent for entry in labeled}  # other videos use the same names
    for image in source.images.paths:
        if (
            (image.parent in directories if directories else image.is_relative_to(file.parent))
            and (match := re.fullmatch(r"frame_(\d{6,})", image.stem, re.IGNORECASE))
            and int(match[1]) in frame_range
            and match[1] not in frames_with_shapes
        ):
            yield Entry(image, file, Labels([]), split or source.find_split(image))


def _parse_frame_range(root: Element) -> range:
    """Return the frame numbers of the job or task. The range is empty if `root` gives none."""

    def parse_integer(tag: str, default: int) -> int:
        match = re.search(r"\d{1,18}", root.findtext(f"meta//{tag}", ""))
        return int(match[0]) if match else default

    start, step = parse_integer("start_frame", 0), parse_integer("frame_filter", 1) or 1
    stop = parse_integer("stop_frame", start + (parse_integer("size", 0) - 1) * step)
    return range(start, stop + 1, step)


def _iter_image_labels(
    root: Element, file: Path, diagnostics: Diagnostics
) -> Iterator[tuple[Element, Labels, list[BoxError]]]:
    for image in cast(list[Element], root.findall("image")):
        boxes, errors = _parse_boxes(cast(Iterable[Element], image), diagnostics)
        size = parse_size(image.get("width"), image.get("height"))
        yield image, Labels(boxes, size, image.get("name", "")), errors

    tracks = root.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1:
        raise UnreadableFileError(file, "has several videos' tracks; export it as CVAT for images")
    frames = defaultdict(list)
    for track in tracks:
        for shape in track:
            if shape.get("outside") != "1":
                shape.set("label", track.get("label", ""))
                frames[shape.get("frame", "")].append(shape)
    size = parse_size(*(root.findtext(f"meta//original_size/{s}") for s in ("width", "height")))
    for frame, shapes in frames.items():
        boxes, errors = _parse_boxes(shapes, diagnostics)
        yield shapes[0], Labels(boxes, size, f"frame_{frame:0>6}"), errors


def _parse_boxes(
    shapes: Iterable[Element], diagnostics: Diagnostics
) -> tuple[list[Box], list[BoxError]]:
    boxes, errors = [], []
    for shape in shapes:
        if shape.tag not in SHAPES_WITH_AREA:
            diagnostics.note_shapes_without_area()
            continue
        flags = {a.get("name") for a in shape if (a.text or "").strip().lower() in ("true", "1")}
        try:
            name, corners = parse_class_name(shape.get("label")), _compute_corners(shape)
            boxes.append(Box(name, corners, shape.line, "difficult" in flags, "is_crowd" in flags))
        except ValueError as error:
            errors.append((shape.line, str(error)))
    return boxes, errors


def _compute_corners(shape: Element) -> Corners:
    def parse_attributes(*names: str) -> list[float]:
        return [parse_number(shape.get(name)) for name in names]

    if shape.tag == "polygon":
        points = [*map(parse_number, re.split("[,;]", shape.get("points", "")))]
        return compute_bounds(points[::2], points[1::2])
    if shape.tag == "mask":
        left, top, width, height = parse_attributes("left", "top", "width", "height")
        return left, top, left + width, top + height

    degrees = parse_number(shape.get("rotation", "0"))
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
        return compute_rotated_bounds((x, y), (radius_x, radius_y), degrees, is_ellipse=True)
    x1, y1, x2, y2 = parse_attributes("xtl", "ytl", "xbr", "ybr")
    center, radii = ((x1 + x2) / 2, (y1 + y2) / 2), (abs(x2 - x1) / 2, abs(y2 - y1) / 2)
    return compute_rotated_bounds(center, radii, degrees)
