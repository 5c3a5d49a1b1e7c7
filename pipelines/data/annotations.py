"""The unvalidated annotations that every format reader returns, and shared parsing helpers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

Corners = tuple[float, float, float, float]


class Box(NamedTuple):
    """One object, in the coordinates of its label file. `line` is its line number there."""

    label: str
    corners: Corners  # x1, y1, x2, y2
    line: int | None = None
    difficult: bool = False
    crowd: bool = False


class Labels(NamedTuple):
    """The contents of a label file for one image."""

    boxes: list[Box]
    size: tuple[float, float] | None = None  # image width and height, as stated in the file
    image_name: str = ""


class Entry(NamedTuple):
    """An image with its labels, and its split if the dataset declares one."""

    image: Path
    file: Path  # the label file
    labels: Labels
    split: str | None


@dataclass(frozen=True)
class Annotations:
    """The result of a format reader.

    Attributes:
        entries: The labeled images. An image may occur more than once.
        classes: The declared class names, in order. Undeclared names follow them, sorted.
        is_normalized: Whether coordinates are fractions of the image size instead of pixels.
    """

    entries: list[Entry]
    classes: Sequence[str] = ()
    is_normalized: bool = False


def parse_number(text: str | None) -> float:
    """Parse `text`, with a decimal point or comma. Raises ValueError unless it is finite."""
    try:
        if math.isfinite(value := float((text or "").replace(",", "."))):
            return value
    except ValueError:
        pass
    raise ValueError(f"{text[:40]!r} is not a number" if text else "a coordinate is missing")


def compute_bounds(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    """Return the bounding box of the points `xs`, `ys`. Raises ValueError for fewer than two."""
    if len(xs) != len(ys) or len(xs) < 2:
        raise ValueError("a shape needs two or more points, each with x and y")
    return min(xs), min(ys), max(xs), max(ys)


def compute_rotated_bounds(
    center: tuple[float, float],
    radii: tuple[float, float],
    degrees: float,
    *,
    is_ellipse: bool = False,
) -> Corners:
    """Return the bounding box of a rectangle or ellipse rotated by `degrees` about `center`.

    `radii` is half of the unrotated width and height, in the unit of `center`.
    """
    (x, y), (radius_x, radius_y) = center, radii
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    terms = (radius_x * cos, radius_y * sin), (radius_x * sin, radius_y * cos)
    half_width, half_height = (math.hypot(a, b) if is_ellipse else a + b for a, b in terms)
    return x - half_width, y - half_height, x + half_width, y + half_height


def parse_class_name(text: str | None) -> str:
    """Return `text` without surrounding whitespace. Raises ValueError if it is blank."""
    if not (name := (text or "").strip()):
        raise ValueError("the class name is missing")
    return name


def parse_size(width: object, height: object) -> tuple[float, float] | None:
    """Return `width` and `height` as numbers, or None if either is missing or not positive."""
    try:
        size = parse_number(str(width)), parse_number(str(height))
    except ValueError:
        return None
    return size if min(size) > 0 else None
