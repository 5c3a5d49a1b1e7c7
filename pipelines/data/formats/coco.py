"""Reader for COCO JSON, which has one file per split."""

import re
from collections import defaultdict
from pathlib import Path

import msgspec

from ..annotations import (
    Annotations,
    Box,
    Corners,
    Labels,
    compute_bounds,
    compute_rotated_bounds,
    parse_number,
    parse_size,
)
from ..files import UnreadableFileError, read_json
from ..path_names import find_split_word
from ..source import Source
from .entries import BoxError, create_entry

Id = int | float | str


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: object = None
    height: object = None


class Category(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: object = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: list[float] | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"[]")  # most of the file, and rarely needed
    iscrowd: bool | float | None = False
    attributes: object = None  # CVAT stores a box's rotation here


class ImageReference(msgspec.Struct, gc=False):
    image_id: Id


class Document(msgspec.Struct):
    # Decoded individually, so that an invalid element does not invalidate the file.
    images: list[msgspec.Raw]
    annotations: list[msgspec.Raw] = []
    categories: list[Category] = []


decode_image = msgspec.json.Decoder(Image, strict=False).decode
decode_annotation = msgspec.json.Decoder(Annotation, strict=False).decode


def read_coco(source: Source, files: list[Path]) -> Annotations:
    """Read the COCO `files` of `source`. Raises UnreadableFileError for an invalid file."""
    # The official dataset also has caption and keypoint files for the same images.
    if any(file.name.startswith("instances") for file in files):
        files = [file for file in files if not file.name.startswith(("captions", "person_key"))]
    entries, classes = [], []
    for file in files:
        annotations = _read_file(source, file)
        entries += annotations.entries
        classes += annotations.classes
    return Annotations(entries, classes)


def _read_file(source: Source, file: Path) -> Annotations:
    document = read_json(file, Document)
    diagnostics = source.diagnostics
    split = find_split_word(file.stem) or source.find_split(file)
    names = {_normalize_id(c.id): str(c.name).strip() for c in document.categories}
    if not all(names.values()):
        raise UnreadableFileError(file, "a category has an empty name")

    images: dict[Id, Labels] = {}
    for index, raw in enumerate(document.images, start=1):
        try:
            image = decode_image(raw)
        except (msgspec.DecodeError, ValueError) as error:
            diagnostics.skip_image(file, None, f"image {index}: {error}", split)
            continue
        labels = Labels([], parse_size(image.width, image.height), image.file_name)
        if images.setdefault(_normalize_id(image.id), labels) != labels:
            raise UnreadableFileError(file, f"two images have the id {image.id}; make ids unique")

    used_ids = set()
    errors_by_image: dict[Id | None, list[BoxError]] = defaultdict(list)
    for index, raw in enumerate(document.annotations, start=1):
        try:
            annotation = decode_annotation(raw)
            corners = _compute_corners(annotation, applies_rotation=not source.is_format_1)
            if (labels := images.get(_normalize_id(annotation.image_id))) is None:
                raise ValueError(f"no image has the id {annotation.image_id}")
        except (msgspec.DecodeError, ValueError) as error:
            errors_by_image[_decode_image_id(raw)].append((None, f"annotation {index}: {error}"))
            continue
        if (category := _normalize_id(annotation.category_id)) not in names:
            reason = f"annotation {index} has category_id {category}, which `categories` lacks"
            raise UnreadableFileError(file, f"{reason}. Add the category, or correct the id.")
        used_ids.add(category)
        labels.boxes.append(Box(names[category], corners, crowd=bool(annotation.iscrowd)))

    entries = []
    for image_id, labels in images.items():
        if entry := create_entry(source, file, labels, errors_by_image.pop(image_id, ()), split):
            entries.append(entry)
    for errors in errors_by_image.values():  # of annotations that refer to no image
        for line, message in errors:
            diagnostics.skip_box(file, line, message)

    # Roboflow lists the parent of the classes as a category, and others list the background.
    non_classes = ["background", "__background__", "_background_"]
    non_classes += [c.supercategory for c in document.categories if c.supercategory != c.name]
    ids = sorted(names, key=lambda id_: (isinstance(id_, str), id_))
    classes = [names[id_] for id_ in ids if id_ in used_ids or names[id_] not in non_classes]
    return Annotations(entries, classes)


def _normalize_id(value: Id) -> Id:
    match = isinstance(value, str) and re.fullmatch(r"(-?\d+)(\.0+)?", value)
    return int(match[1]) if match else value


def _decode_image_id(annotation: msgspec.Raw) -> Id | None:
    try:
        return _normalize_id(msgspec.json.decode(annotation, type=ImageReference).image_id)
    except msgspec.DecodeError, ValueError:
        return None


def _compute_corners(annotation: Annotation, *, applies_rotation: bool) -> Corners:
    if annotation.bbox:
        if len(annotation.bbox) != 4:
            raise ValueError(f"bbox has {len(annotation.bbox)} numbers, not 4")
        x, y, width, height = annotation.bbox
        attributes = annotation.attributes
        if applies_rotation and isinstance(attributes, dict) and attributes.get("rotation"):
            center = x + width / 2, y + height / 2
            degrees = parse_number(str(attributes["rotation"]))
            return compute_rotated_bounds(center, (width / 2, height / 2), degrees)
        return x, y, x + width, y + height
    polygons = msgspec.json.decode(annotation.segmentation, type=list[list[float]])
    if not (values := [value for polygon in polygons for value in polygon]):
        raise ValueError("it has neither a bbox nor a polygon")
    return compute_bounds(values[::2], values[1::2])
