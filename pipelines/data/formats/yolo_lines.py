"""Parser for YOLO label lines, which may end in keypoints, a confidence or a track id."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..annotations import Corners, compute_bounds, parse_number
from ..files import UnreadableFileError, read_lines

SEPARATORS = re.compile(r"\s*[,;]\s*|\s+")
TOLERANCE = 0.02  # as a fraction of the image size
MIN_LINE_COUNT = 3  # fewer lines with one layout are treated as malformed
MIN_PLAUSIBLE_FRACTION = 0.8
MIN_SCORED_KEYPOINT_COUNT = 5

Values = Sequence[float]  # the numbers that follow the class id
Feature = str | tuple[str | int, str]  # a line property, overall or for one shape or value count


def read_label_lines(file: Path) -> list[tuple[int, str]]:
    """Return the line number and text of each nonblank line of `file`, without comments."""
    lines = ((line, text.partition("#")[0].strip()) for line, text in read_lines(file))
    return [(line, text) for line, text in lines if text]


class LineParser:
    """Parses lines, and resolves ambiguous ones from statistics over all label files.

    Args:
        label_files: Scanned once, at the first ambiguous line.
        has_keypoints: Whether the dataset's YAML file has `kpt_shape`.
        is_format_1: Recognize no trailing value except a box's track id, as storage format 1 did.
    """

    def __init__(self, label_files: list[Path], *, has_keypoints: bool, is_format_1: bool) -> None:
        self.label_files = label_files
        self.has_keypoints, self.is_format_1 = has_keypoints, is_format_1

    def parse_line(self, text: str) -> tuple[int, Corners]:
        """Return the class id and the box, in fractions of the image size. Raises ValueError."""
        fields = _split_fields(text)
        class_id, *values = map(parse_number, fields)
        if class_id < 0 or not class_id.is_integer():
            raise ValueError(f"{fields[0]!r} is not a class id")
        if self.has_keypoints or (len(values) == 5 and fields[-1].isdecimal()):
            values = values[:4]
        elif len(values) > 4 and not self.is_format_1:
            values = values[: self._count_coordinates(values)]
        if len(values) == 4:
            return int(class_id), _compute_corners(values)
        if len(values) < 6 or len(values) % 2:
            raise ValueError(f"{len(fields)} values, but a box has 5: class x y width height")
        return int(class_id), compute_bounds(values[::2], values[1::2])

    def _count_coordinates(self, values: Values) -> int:
        """Return how many leading `values` describe the box or polygon."""
        if _matches_keypoints(values) and self._counts["keypoints"] > self._counts["long"] / 2:
            return 4
        shape, suffix = _classify_line(values)
        match suffix:
            case "id":
                return len(values) - 1
            case "confidence" | "confidence and id" if self._has_leading_confidence(shape):
                raise ValueError(
                    "the confidence appears to precede the coordinates; move it to the end of "
                    "the line or remove it"
                )
            case "confidence" if self._has_trailing_confidence(shape):
                return len(values) - 1
            case "confidence and id":
                return len(values) - 2
            case "ambiguous" if self._has_track_ids(shape) and self._resembles_tracks(values):
                return len(values) - 2
        return len(values)

    def _resembles_tracks(self, values: Values) -> bool:
        """Return whether `values` is tracked, judging by the lines of the same length."""
        counts, length = self._counts, len(values)
        tracked_count = counts[length, "confidence and id"] + counts[length, "plausible track"]
        polygon_count = counts[length, "none"]
        return not polygon_count or (_is_plausible_track(values) and tracked_count > polygon_count)

    def _has_track_ids(self, shape: str) -> bool:
        """Return whether a 0 or 1 in the last two values is a track id, not a coordinate."""
        counts = self._counts
        if tracked_count := counts[shape, "confidence and id"]:
            return tracked_count + counts[shape, "plausible track"] > counts[shape, "none"]
        polygon_count = counts["box", "none"] + counts["polygon", "none"]
        plausible_count = counts[shape, "plausible track"]
        return (
            self._is_consistent(plausible_count)
            and plausible_count >= MIN_PLAUSIBLE_FRACTION * counts[shape, "ambiguous"]
            and plausible_count > polygon_count
        )

    def _has_trailing_confidence(self, shape: str) -> bool:
        counts = self._counts
        trailing_count = counts[shape, "fits trailing"]
        return self._has_track_ids(shape) or (
            self._is_consistent(trailing_count)
            and trailing_count >= MIN_PLAUSIBLE_FRACTION * counts[shape, "confidence"]
            and trailing_count > counts[shape, "fits leading"]
        )

    def _has_leading_confidence(self, shape: str) -> bool:
        leading_count = self._counts[shape, "fits leading"]
        return self._is_consistent(leading_count) and (
            self._counts[shape, "fits trailing"] < MIN_PLAUSIBLE_FRACTION * leading_count
        )

    def _is_consistent(self, line_count: int) -> bool:
        return line_count >= min(MIN_LINE_COUNT, self._counts["all"])

    @cached_property
    def _counts(self) -> Counter[Feature]:
        """The number of lines in the dataset that have each feature."""
        counts = Counter()
        for file in self.label_files:
            with suppress(UnreadableFileError):  # reported when the file is read for its boxes
                for _, text in read_label_lines(file):
                    with suppress(ValueError):
                        counts.update(_list_features([*map(parse_number, _split_fields(text))][1:]))
        return counts


def _split_fields(text: str) -> list[str]:
    fields = text.split()
    return SEPARATORS.split(text) if len(fields) < 5 or fields[0].endswith((",", ";")) else fields


def _classify_line(values: Values) -> tuple[str, str]:
    """Return the shape that would precede any trailing values, and what those values are."""
    shape = "box" if len(values) <= 6 else "polygon"
    if len(values) % 2:
        if values[-1].is_integer() and (shape == "box" or not 0 <= values[-1] <= 1):
            return shape, "id"
        return shape, "confidence" if 0 <= values[-1] <= 1 else "invalid"
    pairs = (values[-2], values[-1]), (values[-1], values[-2])
    track_ids = [id_ for confidence, id_ in pairs if 0 <= confidence <= 1 and id_.is_integer()]
    if any(track_id not in (0, 1) for track_id in track_ids):
        return shape, "confidence and id"
    return shape, "ambiguous" if track_ids and any(values[-2:]) else "none"


def _list_features(values: Values) -> Iterator[Feature]:
    yield "all"
    if len(values) <= 4:
        return
    if len(values) > 6:
        yield "long"
    if _matches_keypoints(values):
        yield "keypoints"
    shape, suffix = _classify_line(values)
    yield shape, suffix
    yield len(values), suffix
    if suffix == "ambiguous" and _is_plausible_track(values):
        yield shape, "plausible track"
        yield len(values), "plausible track"
    if suffix in ("confidence", "confidence and id"):
        coordinate_count = (len(values) - 1) // 2 * 2
        trailing, leading = values[:coordinate_count], values[1 : coordinate_count + 1]
        if shape == "box":
            fits_trailing, fits_leading = _is_inside_image(trailing), _is_inside_image(leading)
        else:  # a confidence that is read as a coordinate enlarges the polygon
            difference = _compute_extent(trailing) - _compute_extent(leading)
            fits_trailing, fits_leading = difference <= TOLERANCE, difference >= -TOLERANCE
        if fits_trailing:
            yield shape, "fits trailing"
        if fits_leading:
            yield shape, "fits leading"


def _is_plausible_track(values: Values) -> bool:
    """Return whether `values` is a plausible shape without its last two numbers."""
    if len(values) == 6:
        return _is_inside_image(values)
    # A polygon that the image border clips has more than one vertex on that border.
    return any(
        values[index] in (0, 1)
        and all(abs(value - values[index]) > TOLERANCE for value in values[index % 2 : -2 : 2])
        for index in (-2, -1)
    )


def _matches_keypoints(values: Values) -> bool:
    """Return whether `values` can be a box followed by triples of x, y and visibility."""
    visibilities = values[6::3]
    if len(values) < 10 and len(values) != 7:
        return False
    if all(visibility in (0, 1, 2) for visibility in visibilities):
        return 2 in visibilities[:-1] or _is_inside_image(values)
    # Predicted keypoints have a score instead. It is unrelated to the box, unlike a coordinate.
    x1, y1, x2, y2 = _compute_corners(values, margin=TOLERANCE)
    points = zip(values[4::3], values[5::3], visibilities, strict=False)
    return (
        len(visibilities) >= MIN_SCORED_KEYPOINT_COUNT
        and all(x == y == 0 or (x1 <= x <= x2 and y1 <= y <= y2) for x, y, _ in points)
        and any(not x1 <= score <= x2 or not y1 <= score <= y2 for score in visibilities)
    )


def _compute_corners(values: Values, margin: float = 0) -> Corners:
    x, y, half_width, half_height = *values[:2], values[2] / 2 + margin, values[3] / 2 + margin
    return x - half_width, y - half_height, x + half_width, y + half_height


def _is_inside_image(values: Values) -> bool:
    corners = _compute_corners(values)
    return min(values[2:4]) > 0 and min(corners) >= -TOLERANCE and max(corners) <= 1 + TOLERANCE


def _compute_extent(polygon: Values) -> float:
    x1, y1, x2, y2 = compute_bounds(polygon[::2], polygon[1::2])
    return x2 - x1 + y2 - y1
