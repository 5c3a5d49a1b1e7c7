"""Per-class score thresholds that reach a minimum recall. This module does not import NumPy."""

from collections.abc import Iterable, Mapping, Sequence

from ...blocks.errors import InputError, build_unknown_name_error
from ..utils.formatting import join_truncated
from .results import Assessment, ClassAccuracy, OperatingPoint

MIN_USEFUL_PRECISION = 0.25  # below it, over three of four detections are false


def check_min_recall(min_recall: Mapping[str, float], classes: Sequence[str]) -> None:
    """Raise `InputError` unless `min_recall` maps some of `classes` to values above 0, up to 1."""
    for name, recall in min_recall.items():
        if name not in classes:
            raise build_unknown_name_error("class in --min-recall", name, classes)
        if not 0 < recall <= 1:
            raise InputError(f"--min-recall {name}={recall:g} must be above 0, and at most 1.")


def select_operating_point(accuracy: ClassAccuracy, min_recall: float) -> OperatingPoint | None:
    """Return the class's own point if it has `min_recall`, or else the first that does."""
    points = list(accuracy.operating_points)
    if accuracy.min_score is not None and accuracy.precision and accuracy.recall:
        points.insert(0, OperatingPoint(accuracy.min_score, accuracy.precision, accuracy.recall))
    return next((point for point in points if point.recall >= min_recall), None)


def find_shortfall(assessment: Assessment, min_recall: Mapping[str, float]) -> str | None:
    """Return why a class of `assessment` lacks its `min_recall` at a useful precision, or None."""
    for accuracy in (each for each in assessment.classes if each.name in min_recall):
        name, recall = accuracy.name, min_recall[accuracy.name]
        if not accuracy.boxes:
            return f"The validation split has no boxes of {name}, so its recall is unknown."
        if not (point := select_operating_point(accuracy, recall)):
            best = max((each.recall for each in accuracy.operating_points), default=0)
            return f"No threshold gives {name} a recall of {recall:g}: the highest is {best:.2f}."
        if point.precision < MIN_USEFUL_PRECISION:
            return (
                f"At a recall of {recall:g}, {name} has a precision of {point.precision:.2f}, "
                f"which is below {MIN_USEFUL_PRECISION}."
            )
    return None


def describe_missed_classes(classes: Iterable[ClassAccuracy]) -> str | None:
    """Return a warning that names those of `classes` whose recall is 0, if there are any."""
    if not (names := [accuracy.name for accuracy in classes if accuracy.recall == 0]):
        return None
    listing = join_truncated(names)
    return (
        f"On validation it detects no object of: {listing}. Train for longer or at a larger size, "
        "or give a class its own threshold with --min-recall."
    )
