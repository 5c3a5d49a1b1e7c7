"""Notes and problems that are collected while a dataset loads, and the limit on skipped data."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ...blocks.errors import InputError
from ..utils.formatting import pluralize
from .dataset import Problem

MAX_ERROR_FRACTION = 0.2
NO_SPLIT_NOTE = "Excluded (labeled, but in no split)"


def exceeds_error_limit(error_count: int, valid_count: int) -> bool:
    """Return whether `error_count` is too high. A single error among valid items never is."""
    max_count = MAX_ERROR_FRACTION * (error_count + valid_count)
    return error_count > max_count and (error_count > 1 or not valid_count)


@dataclass
class Diagnostics:
    """Collects the notes on a dataset, and the boxes and images that are skipped."""

    notes: list[str] = field(default_factory=list)
    skipped_boxes: list[Problem] = field(default_factory=list)
    skipped_images: list[tuple[str | None, Problem]] = field(default_factory=list)  # with the split

    @property
    def problems(self) -> tuple[Problem, ...]:
        problems = {*self.skipped_boxes, *(problem for _, problem in self.skipped_images)}
        return tuple(sorted(problems, key=lambda p: (p.file, p.line or 0, p.message)))

    def skip_box(self, file: Path, line: int | None, message: str) -> None:
        """Record that the box at `line` of `file` is skipped, for the reason in `message`."""
        self.skipped_boxes.append(Problem(str(file), line, message))

    def skip_image(self, file: Path, line: int | None, message: str, split: str | None) -> None:
        """Record that an image of `split` is skipped, for the reason in `message`."""
        self.skipped_images.append((split, Problem(str(file), line, message)))

    def note_images(self, description: str, images: Collection[Path]) -> None:
        """Add a note with `description`, the number of `images` and an example, if any."""
        if images:
            count = pluralize(len(images), "image")
            self.notes.append(f"{description}: {count}, such as {min(images)}.")

    def note_shapes_without_area(self) -> None:
        note = "Points, lines and other shapes without an area are ignored."
        if note not in self.notes:
            self.notes.append(note)

    def check_skipped_fraction(self, image_counts: Counter[str | None], box_count: int) -> None:
        """Raise InputError if too many boxes, or too many images of one split, were skipped.

        Args:
            image_counts: The number of valid images in each split.
            box_count: The number of valid boxes.
        """
        _check_problem_count("boxes", self.skipped_boxes, box_count)
        for split in dict.fromkeys(split for split, _ in self.skipped_images):
            problems = [problem for other, problem in self.skipped_images if other == split]
            valid_count = image_counts[split] if split else image_counts.total()
            _check_problem_count(f"{split} images" if split else "images", problems, valid_count)


def _check_problem_count(noun: str, problems: list[Problem], valid_count: int) -> None:
    if exceeds_error_limit(count := len(problems), valid_count):
        examples = "".join(f"\n  {problem}" for problem in problems[:3])
        raise InputError(
            f"{count:,} of {count + valid_count:,} {noun} cannot be used, and at most "
            f"{MAX_ERROR_FRACTION:.0%} may be skipped. Fix or remove them. Examples:{examples}"
        )
