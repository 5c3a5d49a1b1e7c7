"""Entry creation for formats in which one file has the labels of many images."""

from collections.abc import Sequence
from pathlib import Path

from ..annotations import Entry, Labels
from ..image_index import describe_mismatch
from ..source import Source

BoxError = tuple[int | None, str]  # line number and message


def create_entry(
    source: Source,
    file: Path,
    labels: Labels,
    box_errors: Sequence[BoxError],
    split: str | None,
    line: int | None = None,
) -> Entry | None:
    """Match `labels`, read from `file` at `line`, to its image, and report `box_errors`.

    Returns None, and reports the image as skipped, if no single image matches or if every box
    failed to parse: such an image has objects, so it is not a background image.
    """
    diagnostics = source.diagnostics
    if box_errors and not labels.boxes and not source.is_format_1:
        line, message = box_errors[0]
        reason = f"no box can be read: {message}"
    else:
        for error_line, message in box_errors:
            diagnostics.skip_box(file, error_line, message)
        images = source.images.find_by_name(labels.image_name, file, split)
        if len(images) == 1:
            return Entry(images[0], file, labels, split or source.find_split(images[0]))
        reason = describe_mismatch(images)
    diagnostics.skip_image(file, line, f"{labels.image_name}: {reason}", split)
    return None
