"""Format-independent validation, which turns annotations into samples."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...blocks.errors import InputError
from ..utils.formatting import pluralize
from .annotations import Annotations, Box, Corners, Entry
from .dataset import Sample
from .diagnostics import Diagnostics, exceeds_error_limit
from .files import UnreadableFileError
from .image_metadata import ImageMetadata, inspect_images
from .source import Source

TOLERANCE = 1.02  # sizes and aspect ratios within this factor differ only by rounding
MIN_SWAPPED_SIZE_COUNT = 2
MAX_ROTATED_FRACTION = 0.1


def validate_annotations(
    annotations: Annotations, class_ids: Mapping[str, int], source: Source
) -> tuple[dict[str | None, list[Sample]], dict[Path, ImageMetadata]]:
    """Decode each image, convert its boxes to pixels of the upright image, and skip invalid ones.

    Args:
        annotations: The result of a format reader.
        class_ids: The id of each class name. Boxes of other classes are validated, then dropped.
        source: The dataset's files. Its diagnostics receive the skipped boxes and images.

    Returns:
        The samples by declared split, in path order, and the metadata of each valid image.

    Raises:
        InputError: Too many boxes or images are invalid, or the coordinates use the wrong unit.
    """
    diagnostics = source.diagnostics
    entries = _deduplicate_entries(annotations.entries, diagnostics)
    if not annotations.is_normalized:
        _check_pixel_units(entries)
    inspected = inspect_images([e.image for e in entries], source.root, source.format_version)
    if not source.is_format_1:
        entries = _discard_swapped_sizes(entries, inspected)

    samples, valid_metadata = defaultdict(list), {}
    box_count, resized_count, outside_files = 0, 0, []
    for entry in entries:
        metadata = inspected[entry.image]
        if isinstance(metadata, UnreadableFileError):
            diagnostics.skip_image(entry.image, None, metadata.reason, entry.split)
            continue
        try:
            frame = LabelFrame(1, 1) if annotations.is_normalized else _infer_frame(entry, metadata)
        except ValueError as error:
            diagnostics.skip_image(entry.file, None, str(error), entry.split)
            continue
        resized_count += frame.is_resized

        boxes, box_errors = [], []
        for box in entry.labels.boxes:
            corners = frame.convert_to_pixels(box.corners, metadata)
            clipped = _clip_box(corners, metadata)
            if not _compute_area(clipped):
                reason = "is outside the image" if _compute_area(corners) else "has no area"
                box_errors.append((box.line, f"a box of {entry.image.name} {reason}"))
                continue
            if _compute_area(clipped) < _compute_area(corners) / 2:
                outside_files.append(entry.file)
            boxes.append(Box(box.label, clipped, box.line, box.difficult, box.crowd))
        if box_errors and not boxes and not source.is_format_1:
            line, message = box_errors[0]  # the image has objects, so it is not background
            diagnostics.skip_image(entry.file, line, f"no box is valid: {message}", entry.split)
            continue
        for line, message in box_errors:
            diagnostics.skip_box(entry.file, line, message)
        box_count += len(boxes)
        samples[entry.split].append(_build_sample(entry.image, metadata, boxes, class_ids))
        valid_metadata[entry.image] = metadata

    diagnostics.check_skipped_fraction(Counter({k: len(v) for k, v in samples.items()}), box_count)
    if (count := len(outside_files)) > 2 and exceeds_error_limit(count, box_count - count):
        raise InputError(
            f"{count:,} of {box_count:,} boxes are mostly outside their images, first in "
            f"{outside_files[0]}. Check that the labels belong to these images, and that corners "
            "were not written in place of a width and height."
        )
    if resized_count:
        resized = pluralize(resized_count, "image")
        diagnostics.notes.append(f"Resized after labeling, so the boxes were scaled: {resized}.")
    return samples, valid_metadata


class LabelFrame(NamedTuple):
    """The coordinate system of an image's labels: its size, and the EXIF rotation it omits."""

    width: float
    height: float
    orientation: int = 1
    is_resized: bool = False

    def convert_to_pixels(self, corners: Corners, image: ImageMetadata) -> Corners:
        """Return `corners` in pixels of the upright `image`."""
        x1, y1, x2, y2 = corners
        x1, y1, x2, y2 = x1 / self.width, y1 / self.height, x2 / self.width, y2 / self.height
        if self.orientation >= 5:
            x1, y1, x2, y2 = y1, x1, y2, x2
        if self.orientation in (6, 7):
            x1, x2 = 1 - x2, 1 - x1
        if self.orientation in (7, 8):
            y1, y2 = 1 - y2, 1 - y1
        return x1 * image.width, y1 * image.height, x2 * image.width, y2 * image.height


def _contains_boxes(size: tuple[float, float], boxes: list[Box]) -> bool:
    max_x, max_y = size[0] * TOLERANCE, size[1] * TOLERANCE
    return all(box.corners[2] <= max_x and box.corners[3] <= max_y for box in boxes)


def _discard_swapped_sizes(
    entries: list[Entry], inspected: Mapping[Path, ImageMetadata | UnreadableFileError]
) -> list[Entry]:
    """Remove stated sizes with swapped width and height, if the boxes refer to the actual sizes.

    Boxes that fit only the actual size show that the labeling tool swapped the two values. Boxes
    that fit only the stated size show that the image was rotated. Boxes that fit both follow that
    evidence, which is counted separately for images with and without a 90-degree EXIF rotation.
    """
    groups = defaultdict(list)
    for index, entry in enumerate(entries):
        image, stated, boxes = inspected[entry.image], entry.labels.size, entry.labels.boxes
        if isinstance(image, ImageMetadata) and stated and stated == (image.height, image.width):
            fits = (_contains_boxes(size, boxes) for size in ((image.width, image.height), stated))
            groups[image.orientation >= 5, *fits].append(index)
    entries = entries.copy()
    for has_exif_rotation in (False, True):
        swapped_count = len(groups[has_exif_rotation, True, False])
        rotated_count = len(groups[has_exif_rotation, False, True])
        if swapped_count >= max(MIN_SWAPPED_SIZE_COUNT, rotated_count / MAX_ROTATED_FRACTION):
            for index in groups[has_exif_rotation, True, True]:
                labels = entries[index].labels._replace(size=None)
                entries[index] = entries[index]._replace(labels=labels)
    return entries


def _infer_frame(entry: Entry, image: ImageMetadata) -> LabelFrame:
    """Infer the frame from the size that `entry` states. Raises ValueError if none fits."""
    actual, stated, boxes = (image.width, image.height), entry.labels.size, entry.labels.boxes
    if stated is None or stated == actual or not boxes:
        return LabelFrame(*actual)

    if _contains_boxes(actual, boxes) and not _contains_boxes(stated, boxes):  # `stated` is wrong
        return LabelFrame(*actual)
    if image.orientation >= 5 and stated == actual[::-1]:  # the tool ignored EXIF
        return LabelFrame(*stated, image.orientation)
    if 1 / TOLERANCE <= (stated[0] / stated[1]) / (image.width / image.height) <= TOLERANCE:
        return LabelFrame(*stated, is_resized=True)
    sizes = "{:g}x{:g}, but its size is {}x{}".format(*stated, *actual)
    raise ValueError(f"{entry.image.name} was labeled at {sizes}")


def _clip_box(corners: Corners, image: ImageMetadata) -> Corners:
    x1, y1, x2, y2 = corners
    return max(x1, 0), max(y1, 0), min(x2, image.width), min(y2, image.height)


def _compute_area(corners: Corners) -> float:
    """Return the area, or 0 for a box so thin that its edges could be equal in float32."""
    x1, y1, x2, y2 = corners
    return (x2 - x1) * (y2 - y1) if x2 - x1 > 0.01 and y2 - y1 > 0.01 else 0


def _build_sample(
    image: Path, metadata: ImageMetadata, boxes: list[Box], class_ids: Mapping[str, int]
) -> Sample:
    boxes = [box for box in boxes if box.label in class_ids]
    return Sample(
        image,
        metadata.width,
        metadata.height,
        boxes=np.array([box.corners for box in boxes], np.float32).reshape(-1, 4),
        labels=np.array([class_ids[box.label] for box in boxes], np.int64),
        difficult=np.array([box.difficult for box in boxes], np.bool_),
        crowd=np.array([box.crowd for box in boxes], np.bool_),
        digest=int.from_bytes(metadata.pixel_hash[:8]),
        thumbnail=metadata.thumbnail,
    )


def _deduplicate_entries(entries: list[Entry], diagnostics: Diagnostics) -> list[Entry]:
    """Return one entry per image and split, in an order independent of format and OS."""

    def list_boxes(entry: Entry) -> list[tuple[str, Corners]]:
        return sorted((box.label, box.corners) for box in entry.labels.boxes)

    by_image = defaultdict(list)
    for entry in entries:
        by_image[entry.image.as_posix()].append(entry)
    kept = []
    for _, (first, *others) in sorted(by_image.items()):
        if conflicts := [other for other in others if list_boxes(other) != list_boxes(first)]:
            reason = f"{first.image.name} has different labels in {first.file}"
            diagnostics.skip_image(conflicts[0].file, None, reason, conflicts[0].split)
        else:
            kept += {entry.split: entry for entry in (first, *others)}.values()
    return kept


def _check_pixel_units(entries: list[Entry]) -> None:
    files = [e.file for e in entries for box in e.labels.boxes if 0 < max(box.corners) <= TOLERANCE]
    box_count = sum(len(entry.labels.boxes) for entry in entries)
    if exceeds_error_limit(len(files), box_count - len(files)):
        raise InputError(
            f"{files[0]}: the coordinates are normalized (0 to 1), but this format uses pixels. "
            "Multiply by the image's width and height."
        )
